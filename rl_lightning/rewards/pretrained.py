"""The rewards that start from an offline reward model: frozen, or fine-tuned beside the policy."""

import os
from typing import Any, Self

from torch import Tensor, nn

from rl_lightning import checks, settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.learned_reward import LearnedReward
from rl_lightning.core.collect import require_same_spaces
from rl_lightning.core.store import checkpoints, records
from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.rewards import formulas
from rl_lightning.rewards.formulas import Combination, Transform
from rl_lightning.rewards.offline_gan import OfflineGAN
from rl_lightning.rewards.online import OnlineReward, warn_of_one_sign
from rl_lightning.rewards.scorers import Scorer, build_scorer
from rl_lightning.settings import Settings, Whole
from rl_lightning.state import State


class _Pretrained(LearnedReward):
    """Copies a reward model's scorer into the agent, whose checkpoints then need the model no more."""

    scorer: Scorer

    def _choose(self, model: str | os.PathLike[str] | OfflineGAN | None, combination: Combination | None) -> None:
        if not isinstance(model, str | os.PathLike | OfflineGAN | None):
            raise checks.refuse("model", model, "an OfflineGAN, a MultiLevelGAN, or the checkpoint of one")
        self._model, self.combination = model, combination
        self.init_args["model"] = os.fspath(model) if isinstance(model, str | os.PathLike) else None

    def fresh(self) -> Self:
        arguments: Settings = {**self.init_args, "model": self._model}
        return type(self)(**arguments)

    def structure(self) -> State:
        return {"scorer": self.scorer.structure, "model": self.init_args["model"]}

    def _load_scorer(self) -> Scorer:
        agent, saved = self.agent, self.agent.saved_structure
        if saved is None:
            self.scorer = self._read()
        elif "scorer" not in saved or self.init_args["model"] not in (None, saved["model"]):
            raise CheckpointError(
                "A run resumes with the reward that its checkpoint holds. To change it, start a new run with init_from."
            )
        else:
            self.scorer = build_scorer(agent.facts.observation_space, agent.facts.action_space, saved["scorer"])
        self.scorer.checked(self.combination)
        self.scorer.from_own_file, self._model = True, self.init_args["model"]
        return self.scorer.requires_grad_(False)

    def _read(self) -> Scorer:
        model = self._model
        if model is None:
            raise SettingError(f"{type(self).__name__} needs a model: an OfflineGAN's or MultiLevelGAN's checkpoint.")
        if isinstance(model, OfflineGAN):
            name, facts, steps, structure = "The reward model", model.facts, model.num_timesteps, model.structure()
            weights = model.policy.state_dict()
        else:
            checkpoint = checkpoints.read(model)
            record, name = checkpoints.record_of(checkpoint), str(model)
            facts, steps, structure = records.saved_facts(record), record["num_timesteps"], record.get("structure", {})
            if "scores_from" not in structure:
                raise CheckpointError(f"{name} holds a {record['algorithm']}, not an OfflineGAN or a MultiLevelGAN.")
            saved = checkpoint["state_dict"]
            weights = {key.removeprefix("policy."): saved[key] for key in saved if key.startswith("policy.")}
        if steps <= structure["scores_from"]:
            raise CheckpointError(f"{name} has an untrained discriminator, at step {steps:,}. Finish its training.")
        scorer = build_scorer(facts.observation_space, facts.action_space, structure["scorer"])
        scorer.layout = facts.layout
        require_same_spaces(scorer, self.agent.facts, "the environment", name)
        records.require_same_weights(scorer.state_dict(), weights, name)
        scorer.load_state_dict(weights)
        return scorer


class FrozenReward(_Pretrained):
    """The reward of an offline model that stays as it is. It works with every agent that learns from rewards."""

    def __init__(
        self,
        model: Any = None,
        *,
        combination: Combination | None = None,
        transform: Transform = "log_d",
        center_window: Whole | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            model: The checkpoint of an OfflineGAN or a MultiLevelGAN, or such a model itself.
            combination: Of a multi-level model's levels. Default: the model's own.
            transform: From the model's probability D to the reward.
            center_window: Subtract the mean learned reward of this many rollouts, once there are four; 0 does not.
                Default: 10 for an on-policy agent, and 0 with replay.
        """
        super().__init__(center_window=center_window or 0, **kwargs)
        self._choose(model, combination)
        self.transform, self._default_window = transform, center_window is None

    def build(self) -> nn.Module:
        if self._default_window and not self.replayed:
            self.center_window = 10
        return self._load_scorer()

    def check_fit(self) -> None:
        warn_of_one_sign(self, self.transform, 'Use the transform "logit", or an env_weight above 0.')

    def score(self, steps: Batch) -> Tensor:
        d = self.scorer(self.newest(steps.observation), steps.action, self.combination)
        return formulas.transformed(d, self.transform)


class FineTunedReward(_Pretrained, OnlineReward):
    """An offline model whose discriminator keeps learning against the policy. Its encoder stays frozen."""

    @settings.with_defaults(OnlineReward, n_epochs=4, max_grad_value=0.5)
    def __init__(self, model: Any = None, *, combination: Combination | None = None, **kwargs: Any) -> None:
        """
        Args:
            model: The checkpoint of an OfflineGAN or a MultiLevelGAN, or such a model itself.
            combination: Of a multi-level model's levels. Default: the model's own.
        """
        super().__init__(**kwargs)
        self._choose(model, combination)

    def build_networks(self) -> nn.Module:
        self._load_scorer().discriminator.requires_grad_(True)
        return self.scorer

    def inputs(self, steps: Batch) -> Batch:
        return Batch(embedding=self.scorer.embed(self.newest(steps.observation)), code=self.scorer.code(steps.action))

    def logits(self, inputs: Batch) -> Tensor:
        return self.scorer.logits(inputs.embedding, inputs.code)

    def probability(self, inputs: Batch) -> Tensor:
        return formulas.combined(super().probability(inputs), self.scorer.checked(self.combination))
