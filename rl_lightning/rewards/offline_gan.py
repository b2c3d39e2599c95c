"""A reward from a GAN that is trained before the agent (Li et al., 2020): first a state encoder, then the GAN."""

from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch import Trainer
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rl_lightning import checks, settings
from rl_lightning.batch import Batch, batch_size
from rl_lightning.core.bases.fixed_data import FixedDataAgent
from rl_lightning.core.data.demonstrations import open_demonstrations
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.errors import SettingError
from rl_lightning.memory import Demonstrations
from rl_lightning.networks.models import mlp
from rl_lightning.rewards import formulas, validation
from rl_lightning.rewards.fakes import Generator, Pool
from rl_lightning.rewards.formulas import AdversarialLoss, Combination
from rl_lightning.rewards.inputs import binary_code, clip_weights, random_actions
from rl_lightning.rewards.online import GAN_ADAM
from rl_lightning.rewards.scorers import LATENT, Scorer, build_scorer
from rl_lightning.settings import Count, EnvChoice, Fraction, Positive, Rate, Settings, Whole
from rl_lightning.state import State

_WASSERSTEIN_LIMIT, _CRITIC_STEPS = 0.03, 3
_UNUSED = (
    "layer_norm",
    "network",
    "net_arch",
    "activation",
    "gamma",
    "normalize_rewards",
    "max_episodes",
    "eval_max_steps",
    "eval_share",
    "eval_updates",
)


class OfflineGAN(FixedDataAgent):
    """Learns D(s, a), the probability that a pair comes from the demonstrations. Agents take it in a `FrozenReward`.

    Its discriminator sees a state's embedding and an action's code. A variant overrides
    `scorer_structure`, `build_decoders` and `encoder_loss`.
    """

    main_score, draws_in_test, needs_env = "eval/auc", True, True

    policy: Scorer  # type: ignore[assignment]

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        encoder: Literal["vae", "autoencoder", "none"] = "vae",
        action_code: Literal["one_hot", "segmented", "binary"] = "one_hot",
        total_timesteps: Count = 448_000,
        encoder_timesteps: Whole = 256_000,
        batch_size: Count = 64,
        learning_rate: Rate = 5e-4,
        encoder_learning_rate: Positive = 1e-3,
        random_action_share: Fraction = 0.5,
        dropout: Fraction = 0.3,
        adversarial_loss: AdversarialLoss = "cross_entropy",
        pool_size: Whole = 0,
        eval_episodes: Whole = 10,
        eval_demonstrations: Any = None,
        test_demonstrations: Any = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            encoder: What embeds states. With "none" there is no first stage.
            action_code: For Discrete actions: one-hot, the environment's action_features, or the index's bits.
            total_timesteps: The budget of both stages, in demonstrated steps learned from.
            encoder_timesteps: How many of them train the state encoder, which is then frozen.
            batch_size: Shuffled steps in each rank's update.
            learning_rate: Of discriminator and generator: a number, or [start, end] over the budget.
            encoder_learning_rate: Of the first stage.
            random_action_share: The share of fake batches that are real states with random actions. A generator
                makes the others.
            dropout: In the discriminator, and in an autoencoder.
            adversarial_loss: "wasserstein" clips weights to ±0.03, takes three steps for each of the generator's,
                and uses RMSprop by default.
            pool_size: Keep this many generated batches, and replay one half of the time.
            eval_episodes: The demonstrations' last episodes, held out for evaluation; 0 turns evaluation off.
            eval_demonstrations: Evaluate on these, and hold nothing out.
            test_demonstrations: What `test` scores. Default: those of evaluation.
        """
        kwargs.update(total_timesteps=total_timesteps, batch_size=batch_size, eval_episodes=eval_episodes)
        super().__init__(env, learning_rate=learning_rate, **kwargs)
        known = settings.defaults(FixedDataAgent)
        if unused := [name for name in _UNUSED if name in kwargs and kwargs[name] != known[name]]:
            raise SettingError(f"{type(self).__name__} has no use for {unused[0]}. Leave it out.", unused[0])
        if dropout == 1:
            raise checks.refuse("dropout", dropout, "below 1")
        self.encoder_kind, self.action_code, self.adversarial_loss = encoder, action_code, adversarial_loss
        self.encoder_timesteps, self.random_action_share, self.dropout = encoder_timesteps, random_action_share, dropout
        self.encoder_optimization = Optimization(self.optimization.optimizer, encoder_learning_rate, prefix="encoder_")
        if kwargs.get("optimizer") is None:
            optimizer = torch.optim.RMSprop if adversarial_loss == "wasserstein" else GAN_ADAM
            self.optimization = Optimization(optimizer, learning_rate, self.optimization.lr_scheduler)
        self.pool = Pool(pool_size)
        self._eval_demonstrations, self._test_demonstrations = eval_demonstrations, test_demonstrations
        self._held_out: Demonstrations | None = None
        self._report = ""

    # What a variant overrides.

    def scorer_structure(self) -> State:
        """What `build_scorer` needs."""
        structure = {"encoder": self.encoder_kind, "action_table": None, "combination": 0}
        if self.action_code == "one_hot":
            return structure
        if not isinstance(self.action_space, spaces.Discrete):
            raise SettingError(f"action_code {self.action_code!r} needs Discrete actions, not {self.action_space}.")
        n = int(self.action_space.n)
        if self.action_code == "binary":
            return structure | {"action_table": binary_code(n)}
        saved = self.saved_structure
        table = saved["scorer"]["action_table"] if saved else self.from_env("action_features")
        if table is None or table.ndim != 2 or len(table) != n:
            raise SettingError(
                f'action_code "segmented" needs an environment with action_features, a row for each of its {n} '
                'actions. Use "one_hot".'
            )
        return structure | {"action_table": table}

    def build_decoders(self) -> nn.Module | None:
        """The networks that only the first stage uses, or `None` if there is no such stage."""
        width = self.policy.preprocess.size
        if self.encoder_kind == "none":
            return None
        return mlp(LATENT, [98], width) if self.encoder_kind == "vae" else mlp(LATENT, [196], width, "tanh")

    def encoder_loss(self, batch: Batch) -> dict[str, Tensor]:
        """The first stage's loss."""
        scorer = self.policy
        assert self.decoders is not None
        state, binary = scorer.preprocess(batch.observation), scorer.preprocess.binary
        if self.encoder_kind == "autoencoder":
            outputs = self.decoders(scorer.encode(state, self.dropout)).float()
            return {"loss": formulas.reconstruction_loss(outputs, state, binary).mean()}
        mean, log_variance = scorer.encoder(state).float().chunk(2, -1)
        latent = mean + (0.5 * log_variance).exp() * torch.randn(mean.shape, device=mean.device)
        reconstruction = formulas.reconstruction_loss(self.decoders(latent).float(), state, binary).mean()
        kl = formulas.gaussian_kl(mean, log_variance).mean()
        return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}

    # Training.

    def from_env(self, name: str) -> np.ndarray | None:
        """An attribute of the environment, as an array, or `None`."""
        with self.source.sample() as env:
            value = getattr(env.unwrapped, name, None)
        return None if value is None else np.asarray(value)

    def build(self) -> None:
        normalization = [self.normalize_observations, self.clip_obs, self.min_obs_std]
        structure = self.scorer_structure() | {"normalization": normalization}
        self.policy = build_scorer(self.observation_space, self.action_space, structure)
        self.decoders = self.build_decoders()
        if self.decoders is None:
            self.encoder_timesteps = 0
        elif self.encoder_timesteps >= self.total_timesteps:
            raise SettingError(
                f"encoder_timesteps, {self.encoder_timesteps:,}, leaves nothing of total_timesteps, "
                f"{self.total_timesteps:,}, for the discriminator. Lower the first, or raise the second."
            )
        every = self.total_timesteps / (self.total_timesteps - self.encoder_timesteps)
        self.update = self.make_updater("discriminator", self.loss, self.policy.discriminator, every=every)
        self.generator: Generator | None = None
        if self.random_action_share < 1:
            self.generator = Generator(self.policy.embedding_size, self.policy.code.outputs)
            self.update_generator = self.make_updater("generator", self.generator_loss, self.generator, every=every)
        if self.encoder_timesteps and self.decoders is not None:
            trained = [(network, self.encoder_optimization) for network in (self.policy.encoder, self.decoders)]
            every = self.total_timesteps / self.encoder_timesteps
            self.update_encoder = self.make_updater("encoder", self.encoder_loss, *trained, every=every)

    def structure(self) -> State:
        return {"scorer": self.policy.structure, "scores_from": self.encoder_timesteps}

    def policy_settings(self) -> Settings:
        return {name: getattr(self, name) for name in ("normalize_observations", "clip_obs", "min_obs_std")}

    def for_training(self, demonstrations: Demonstrations) -> Demonstrations:
        if self._eval_demonstrations is not None or not self.eval_episodes:
            return demonstrations
        return self._split(demonstrations)[0]

    def _split(self, demonstrations: Demonstrations) -> list[Demonstrations]:
        episodes, held = list(demonstrations), self.eval_episodes
        if held >= len(episodes):
            raise SettingError(
                f"eval_episodes holds out {held} of {len(episodes)} demonstrated episodes, which leaves none to "
                "learn from. Lower it, or give eval_demonstrations."
            )
        return [Demonstrations.from_episodes(part) for part in (episodes[:-held], episodes[-held:])]

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        if self.eval_episodes and (self._eval_demonstrations is not None or self.demonstrations.given):
            Transitions(self.held_out(), self.policy)

    def complete(self, batch: Batch) -> Batch:
        mask = batch.pop("action_mask", None)
        if self._in_second_stage and self.rng.random() < self.random_action_share:
            batch["random_action"] = random_actions(self.policy.actions, batch.action, self.rng, mask)
        return batch

    @property
    def _in_second_stage(self) -> bool:
        return self.num_timesteps > self.encoder_timesteps

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        real, fake = self.policy.logits(batch.embedding, batch.code, self.dropout).chunk(2)
        return {"loss": formulas.discriminator_loss(real, fake, self.adversarial_loss)}

    def generator_loss(self, batch: Batch) -> Tensor:
        assert self.generator is not None
        embedding, code = self.generator(batch.embedding, self.policy.code)
        fake = self.policy.logits(embedding, code, self.dropout)
        return formulas.generator_loss(fake, self.adversarial_loss)

    def learn_from(self, batch: Batch) -> None:
        if not self._in_second_stage:
            self.update_encoder.step(batch)
            return
        scorer, wasserstein = self.policy, self.adversarial_loss == "wasserstein"
        with torch.no_grad():
            embedding, code = scorer.embed(batch.observation), scorer.code(batch.action)
            if "random_action" in batch or self.generator is None:
                fake: tuple[Tensor, ...] = embedding, scorer.code(batch.random_action)
            else:
                fake = self.pool.exchange(self.generator(embedding, scorer.code), self.rng)
        self.update.step(Batch(embedding=torch.cat([embedding, fake[0]]), code=torch.cat([code, fake[1]])))
        if wasserstein:
            clip_weights(scorer.discriminator, _WASSERSTEIN_LIMIT)
        if self.generator is not None and not (wasserstein and self.update.count % _CRITIC_STEPS):
            self.update_generator.step(Batch(embedding=embedding))

    # Scoring and validation.

    def score(self, observation: Any, action: ArrayLike, combination: Combination | None = None) -> np.ndarray | float:
        """D for a raw observation and an action as the environment takes it, or for a batch of each."""
        observation, batched = self.policy.observations.convert_checked(observation)
        action = self.policy.actions.from_env(action if batched else [action], "The action")
        if len(action) != batch_size(observation):
            raise SettingError(f"Each observation needs one action, and there are {len(action)} actions.")
        scores = self.policy.score(observation, action, combination)
        return scores if batched else float(scores[0])

    def held_out(self, demonstrations: Demonstrations | str | None = None) -> Demonstrations:
        """The given demonstrations, or else those of evaluation."""
        if demonstrations is not None:
            return open_demonstrations(demonstrations, self.source, self.facts)
        if self._held_out is None and self._eval_demonstrations is not None:
            self._held_out = open_demonstrations(self._eval_demonstrations, self.source, self.facts)
        elif self._held_out is None:
            if not self.eval_episodes:
                raise SettingError("No demonstrations were held out, as eval_episodes is 0. Give test_demonstrations.")
            self.demonstrations.load_state_dict(self.run.saved_shared_state)
            self._held_out = self._split(self.demonstrations.open(self.data_context))[1]
        return self._held_out

    def validate(
        self,
        demonstrations: Demonstrations | str | None = None,
        *,
        combination: Combination | None = None,
        seed: int = 0,
    ) -> dict[str, float]:
        """How well it tells demonstrated pairs from the same states with another action, such as "auc".

        Args:
            demonstrations: Default: those of evaluation.
            combination: Of a multi-level model's levels. Default: its own.
            seed: Of the other actions.
        """
        return validation.score_pairs(self.policy, self.held_out(demonstrations), combination, seed).figures()

    def validation_step(self, batch: int, batch_idx: int) -> None:
        self.log_evaluation(self.validate())

    def test_step(self, batch: int, batch_idx: int) -> None:
        demonstrations, seed = self.held_out(self._test_demonstrations), self.test_options.get("seed", 0)
        if episodes := self.test_options.get("episodes"):
            demonstrations = Demonstrations.from_episodes(list(demonstrations)[:episodes])
        panels = validation.score_combinations(self.policy, demonstrations, seed)
        self.log_evaluation(next(iter(panels.values())).figures())
        self._report = validation.report(panels, len(demonstrations), self.num_timesteps, self.boards)

    def test_report(self) -> str:
        return self._report


RewardModel = OfflineGAN
