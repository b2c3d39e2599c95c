"""The cycle of learners from fixed data."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any, Literal

import numpy as np
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from rl_lightning.batch import Batch
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect import Collector, EnvFacts
from rl_lightning.core.data import log_spaces
from rl_lightning.core.data.demonstrations import arrays_as_demonstrations
from rl_lightning.core.data.sources import DemonstrationSource
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.core.diagnostics import ValueUnits
from rl_lightning.core.estimates import judge
from rl_lightning.core.estimates.held_out import HeldOut
from rl_lightning.core.loop.dataset import Round
from rl_lightning.core.store import loading
from rl_lightning.errors import SettingError, say, warn
from rl_lightning.memory import Demonstrations
from rl_lightning.memory.logs.kinds import ActionType, Reading
from rl_lightning.settings import Count, EnvChoice, Fraction, Keywords, Positive, Whole
from rl_lightning.state import State

_EPOCHS = 100  # unless the Trainer says otherwise
_EVALUATIONS = 10  # in a budget of updates


class FixedDataAgent(GradientAgent):
    """Learns from shuffled demonstrations, one batch a cycle. An environment only gives the spaces, and evaluates.
    Without one, the spaces are inferred from the demonstrations, and some of those are held out to evaluate on.

    A batch has `observation`, `action` and any `action_mask`; a whole episode is padded, and has `weight`. With
    `learns_from_rewards` it also has `reward`, `next_observation`, `discount` and any `next_action_mask`.
    An epoch is one pass over the demonstrations, and `num_timesteps` counts the steps that were learned from.
    """

    learns_from_rewards = steps_environments = needs_env = False
    reward_scale: float | None = None  # once it is known
    _budget_setting = "total_timesteps"

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        demonstrations: Annotated[Any, arrays_as_demonstrations] = None,
        columns: Keywords | None = None,
        action_type: ActionType | None = None,
        action_names: list[str | float] | None = None,
        expert: Any = None,
        expert_episodes: Count = 200,
        expert_epsilon: Fraction = 0.0,
        batch_size: Count | Literal["episode"] = 128,
        total_timesteps: Count | None = None,
        eval_share: Fraction = 0.2,
        eval_updates: Whole = judge.UPDATES,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            demonstrations: A .csv, .parquet or .npz file; a .ckpt with a replay memory; "minari:ID"; or "env" for the
                environment's own. In Python, also a DataFrame or a dictionary of arrays.
            columns: A table's own names, such as {episode: patient, observation: [age, pulse], action: dose}.
            action_type: Without an environment, whether actions that are whole numbers are choices or amounts.
            action_names: The words of a table's actions, in the order of their numbers. Default: the alphabet's.
            expert: Without demonstrations, they are first recorded from this: a function of the observation, its
                import path, or a checkpoint.
            expert_episodes: How many episodes are recorded.
            expert_epsilon: The share of their steps that take a random action instead.
            batch_size: Shuffled steps in each rank's update, or "episode" for one whole episode.
            total_timesteps: The budget, in demonstrated steps learned from. Default: total_updates if the agent has
                that setting; otherwise the Trainer's max_epochs, or else 100 epochs.
            eval_share: Without an environment, the share of the episodes that is held out to evaluate on.
            eval_updates: Updates of the fitted Q evaluation on those; 0 leaves it out.
        """
        super().__init__(env, total_timesteps=total_timesteps or 1, **kwargs)
        if env is None and demonstrations is None:
            raise SettingError(
                f'{type(self).__name__} needs demonstrations, or an environment such as env="CartPole-v1".'
            )
        names = (
            None
            if action_names is None
            else [f"{each:.12g}" if isinstance(each, float) else str(each) for each in action_names]
        )
        self.demonstrations = DemonstrationSource(
            demonstrations, expert, expert_episodes, Reading(columns, action_type, names), expert_epsilon
        )
        self.batch_size, self._epochs = batch_size, _EPOCHS if total_timesteps is None else None
        self._epoch_is_a_pass = kwargs.get("epoch_timesteps") is None
        self._held_out_part = HeldOut(
            eval_share if self.eval_episodes and not self.has_simulator else 0.0, eval_updates
        )
        self._transitions: Transitions | None = None
        self._order: tuple[tuple[int, int], np.ndarray] | None = None
        if not self.has_simulator:
            self.main_score = "eval/value" if self.learns_from_rewards and eval_updates else "eval/log_likelihood"

    def configure_offline(self, *, total_updates: Count = 50_000, reward_scale: Positive | None = None) -> None:
        """The settings of an agent that `learns_from_rewards`.

        Args:
            total_updates: The budget, over all ranks, unless total_timesteps is given.
            reward_scale: Multiplies the rewards for learning. Default: so that their root mean square is 1.
        """
        if self.batch_size == "episode" or self.reward is not None or self.reward_scaler is not None:
            raise SettingError(
                f"{type(self).__name__} learns from shuffled steps and their logged rewards. It takes no reward, no "
                'normalize_rewards and no batch_size "episode". To scale the rewards, give reward_scale.'
            )
        if self._epochs is not None:
            self.total_timesteps, self._budget_setting = total_updates * self.batch_size, "total_updates"
        if self._epoch_is_a_pass:
            self.epoch_timesteps = -(-self.total_timesteps // _EVALUATIONS)
        self._epochs, self._epoch_is_a_pass = None, False
        # Weights from elsewhere keep the scale that they were trained with.
        learned = self.saved_structure or (
            loading.structure_of(self.init_from) if self.init_from and self.saved_structure is None else {}
        )
        self.reward_scale = reward_scale or learned.get("reward_scale")

    def value_layers(self) -> list[nn.Module]:
        """The last layers of the networks whose outputs are values, which `init_from` turns into raw units."""
        return []

    def structure(self) -> State:
        if not self.learns_from_rewards:
            return super().structure()
        own = {id(weight) for layer in self.value_layers() for weight in layer.parameters()}
        names = [name for name, weight in self.named_parameters() if id(weight) in own and self.reward_scale]
        return super().structure() | {"reward_scale": self.reward_scale, "value_weights": names}

    def find_facts(self) -> EnvFacts:
        if self.has_simulator:
            return (self.eval_source() if self.source.env is None else self.source).inspect()
        if not (self.learns_from_rewards or self.init_from):  # a table's columns have any scale
            self.normalize_observations = self.hparams["normalize_observations"] = True
        facts, episodes = self.demonstrations.infer_facts(self.source)
        if not self._held_out_part.share or episodes < 2:
            self.main_score = None
        return facts

    def after_build(self) -> None:
        super().after_build()
        if self.carried_states is not None:
            raise SettingError(
                f"{type(self).__name__} learns from single steps, so its network cannot carry a state. "
                "Use the window of rl_lightning.networks.Recurrent."
            )

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        if self._epochs is not None:
            self._epochs = trainer.max_epochs if (trainer.max_epochs or -1) > 0 else _EPOCHS
        name, outcomes = type(self).__name__, self.learns_from_rewards
        self.demonstrations.check(self.data_context, self.policy, name, self.num_timesteps > 0, outcomes)
        if outcomes and self.demonstrations.given and self.transitions.demonstrations.reward is None:
            raise SettingError(
                f"{name} learns from rewards, and the log has none. Give columns={{reward: NAME}}, or use BC."
            )

    @property
    def finished(self) -> bool:
        return super().finished if self._epochs is None else self.run.epochs >= self._epochs

    @property
    def budget_setting(self) -> str:
        return self._budget_setting if self._epochs is None else "trainer.max_epochs"

    def for_training(self, demonstrations: Demonstrations) -> Demonstrations:
        """The episodes to learn from."""
        return demonstrations

    @property
    def transitions(self) -> Transitions:
        """The demonstrations, which are read or recorded on first use."""
        if self._transitions is None:
            everything = Transitions(self.for_training(self.demonstrations.open(self.data_context)), self.policy, False)
            kept = self._held_out_part.split(everything, self.policy, self.gamma)
            self._transitions = everything.of_episodes(kept, self.learns_from_rewards)
        return self._transitions

    def train_dataloader(self) -> DataLoader[Round]:
        self.run.open()  # the length of an epoch follows from the demonstrations
        return super().train_dataloader()

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        self.demonstrations.agree(self.data_context, self.run.ranks)
        steps, reward = self.transitions, self.transitions.demonstrations.reward
        if self.learns_from_rewards and self.reward_scale is None and reward is not None:
            self.reward_scale = float(1 / (np.sqrt(np.square(reward, dtype=np.float64).mean()) or 1))
        shows = not self.has_simulator or (
            self._trainer and self.trainer.progress_bar_callback and self.demonstrations.given
        )
        if shows and not self.run.ranks.rank:
            say(f"{log_spaces.in_words(self.facts)}\n{self._held_out_part.in_words(steps)}")
        if self._epoch_is_a_pass:
            self.epoch_timesteps = self._batches_per_pass * self.timesteps_per_cycle
        if self._epochs is not None:
            done = self.num_timesteps // self.epoch_timesteps
            self.total_timesteps = (done + self._epochs - self.run.epochs) * self.epoch_timesteps
        if self.normalize_observations and not self.num_timesteps:
            for observations in self.transitions.in_chunks():
                self.policy.preprocess.update(observations, lambda sums: sums)  # every rank sees them all

    @property
    def _batches_per_pass(self) -> int:
        if self.batch_size == "episode":
            return -(-len(self.transitions.length) // self.run.ranks.size)
        return -(-len(self.transitions) // (self.batch_size * self.run.ranks.size))

    @property
    def timesteps_per_cycle(self) -> int:
        each = round(self.transitions.length.mean()) if self.batch_size == "episode" else self.batch_size
        return each * self.run.ranks.size

    def _draw(self, items: int, each: int) -> np.ndarray:
        """This rank's part of the present batch. A pass's order follows from its number, and so needs no saving."""
        ranks = self.run.ranks
        number, batch = divmod(self.num_timesteps // self.timesteps_per_cycle, self._batches_per_pass)
        if self._order is None or self._order[0] != (self.run.seed, number):
            rng = np.random.default_rng([self.run.seed, number, 1, 1])
            self._order = (self.run.seed, number), rng.permutation(items)
        first = (batch * ranks.size + ranks.rank) * each
        return self._order[1].take(np.arange(first, first + each), mode="wrap")  # a last batch fills up from the start

    def complete(self, batch: Batch) -> Batch:
        """Add to a batch of arrays what the loss needs."""
        return batch

    def experience(self) -> Iterator[Batch]:
        transitions = self.transitions
        if self.batch_size == "episode":
            # Padded to the longest, so that all batches have one shape.
            (episode,), time = self._draw(len(transitions.length), 1), np.arange(transitions.length.max())
            length = transitions.length[episode]
            batch = transitions.read(transitions.first_step[episode] + time % length, outcomes=False)
            batch["weight"] = ((time < length) * len(time) / length).astype(np.float32)
        else:
            batch = transitions.read(self._draw(len(transitions), self.batch_size), self.learns_from_rewards)
        if self.learns_from_rewards:
            batch["reward"] *= np.float32(self.reward_scale or 1)
            batch["discount"] = ~batch.pop("terminated") * np.float32(self.gamma)
            del batch["truncated"]
        self.num_timesteps += self.timesteps_per_cycle
        yield self.complete(batch).to(self.device)

    @property
    def _value_units(self) -> ValueUnits | None:
        return ValueUnits(self.gamma, self.reward_scale) if self.reward_scale else None

    def validation_step(self, batch: int, batch_idx: int) -> None:
        if self.has_simulator:
            super().validation_step(batch, batch_idx)
        else:
            self._judge(self.eval_deterministic, self.finished or self.current_epoch + 1 == self.trainer.max_epochs)

    def test_step(self, batch: int, batch_idx: int) -> None:
        if self.has_simulator:
            super().test_step(batch, batch_idx)
        else:
            self._judge(self.test_options.get("deterministic", True), True)

    def _judge(self, deterministic: bool, final: bool) -> None:
        value = final or self.learns_from_rewards  # cloning's many epochs do without the costly value
        self.transitions  # noqa: B018 (it holds episodes out)
        scores = {} if self.run.ranks.rank else self._held_out_part.scores(deterministic, value, final)
        if scores := self.run.ranks.gather(scores)[0]:
            self.last_evaluation = scores
            self.log_evaluation(scores)

    def test_report(self) -> str:
        return super().test_report() if self.has_simulator else self._held_out_part.report

    def shared_state(self) -> State:
        recorded = self.demonstrations.state_dict() if self.save_memory else {}
        return super().shared_state() | recorded | {"checksum": self.demonstrations.checksum()}

    def load_shared_state(self, state: State) -> None:
        super().load_shared_state(state)
        self.demonstrations.load_state_dict(state)
        if self.demonstrations.given and state.get("checksum") is not None:
            self.demonstrations.open(self.data_context)
            if state["checksum"] != self.demonstrations.checksum() and not self.run.ranks.rank:
                held = " Episodes that it learned from may now be held out, which flatters eval/*." * (
                    not self.has_simulator
                )
                warn(f"The demonstrations have changed since the checkpoint, so the run does not resume exactly.{held}")
        self._transitions = None
