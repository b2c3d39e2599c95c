"""The part that an agent takes as `reward`: it rewrites the rewards of new steps before they are stored."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from rl_lightning import checks, settings
from rl_lightning.batch import Batch, map_leaves
from rl_lightning.errors import SettingError, TrainingError, suggest
from rl_lightning.memory import ReplayMemory
from rl_lightning.parts import Part
from rl_lightning.state import State

if TYPE_CHECKING:
    from rl_lightning.core.bases.gradient_agent import GradientAgent

_ROWS_AT_ONCE = 2048
_FEWEST_MEANS = 4  # before centring starts


class LearnedReward(Part):
    """The agent learns from `env_weight · r + weight · learned`. A subclass writes `build` and `score`."""

    policy_delay = 1  # an on-policy agent learns from one rollout in so many
    agent: "GradientAgent"

    def __init__(self, *, weight: float = 1.0, env_weight: float = 1.0, center_window: int = 0, **kwargs: Any) -> None:
        """
        Args:
            weight: Of the learned reward.
            env_weight: Of the environment's reward.
            center_window: Subtract the mean learned reward of so many rollouts, once there are four; 0 does not.
        """
        for name in kwargs:
            known = settings.parameters(type(self).__mro__)
            raise SettingError(f"{type(self).__name__} has no setting {name!r}.{suggest(name, known)}")
        self.weight = checks.non_negative("weight", weight)
        self.env_weight = checks.non_negative("env_weight", env_weight)
        self.center_window = checks.whole(0)("center_window", center_window)
        self._means: list[float] = []
        if not (self.weight or self.env_weight):
            raise SettingError("With weight and env_weight both 0, every reward would be 0.")

    # What a subclass writes.

    def build(self) -> nn.Module:
        """The networks. They become `agent.reward_model`, and so move to its device and into its checkpoints."""
        raise NotImplementedError

    def score(self, steps: Batch) -> torch.Tensor:
        """The learned reward [batch] of transitions, which are tensors on the agent's device."""
        raise NotImplementedError

    def learn(self) -> None:
        """Called on every rank after each cycle."""

    def check_fit(self) -> None:
        """Refuse what would fail later, before a step is taken."""

    def structure(self) -> State:
        """See `Agent.structure`."""
        return {}

    def shared_state(self) -> State:
        """See `Agent.shared_state`."""
        return {}

    def load_shared_state(self, state: State) -> None:
        """Restore `shared_state`."""

    # What a subclass uses.

    @property
    def replayed(self) -> bool:
        """Whether the agent stores rewards, and learns from them long after."""
        return isinstance(getattr(self.agent, "memory", None), ReplayMemory)

    def newest(self, observation: Any) -> Any:
        """The present observation, also where the policy is recurrent and steps hold a window of them."""
        return map_leaves(lambda window: window[:, -1], observation) if self.agent.policy.history else observation

    # What the agent calls.

    def attach(self, agent: "GradientAgent") -> nn.Module:
        """Refuse an unsound pairing, or else build the networks for this agent."""
        self.agent = agent
        if self.replayed and getattr(agent.memory, "hindsight", False):
            raise SettingError(
                "A learned reward cannot be used with hindsight, which replaces the stored rewards by the "
                "environment's for other goals. Leave out one of them."
            )
        if self.replayed and self.center_window:
            raise SettingError(
                f"center_window needs an on-policy agent: {type(agent).__name__} would replay rewards that were "
                "centred on different means. Set it to 0."
            )
        return self.build()

    def pay(self, steps: list[Batch]) -> np.ndarray:
        """The training rewards [steps, n_envs] of consecutive steps of the vector environment."""
        rows = Batch(map_leaves(lambda *arrays: np.concatenate(arrays), *steps))
        valid = rows.pop("valid", np.ones(len(rows.reward), bool))
        learned, record = self.learned(rows, valid), self.agent.record
        if not np.isfinite(learned).all():
            raise TrainingError(f"At step {self.agent.num_timesteps}: the learned reward is not finite.")
        if valid.any():
            record("train/learned_reward", float(learned[valid].mean()))
            record("train/env_reward", float(rows.reward[valid].mean()))
        if self.center_window:
            learned = learned - self._center(learned[valid])
        total = self.env_weight * rows.reward + self.weight * learned
        return total.astype(np.float32).reshape(len(steps), -1)

    def learned(self, rows: Batch, valid: np.ndarray) -> np.ndarray:
        """`score` for arrays, in full precision. `valid` is false where an environment was only reset."""
        device, starts = self.agent.device, range(0, len(valid), _ROWS_AT_ONCE)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            scores = [self.score(rows.take(slice(i, i + _ROWS_AT_ONCE)).to(device)) for i in starts]
        return torch.cat(scores).numpy(force=True)

    def _center(self, learned: np.ndarray) -> float:
        total, count = self.agent.run.ranks.total(np.array([learned.sum(), len(learned)], np.float64))
        if count:
            self._means = [*self._means, float(total / count)][-self.center_window :]
        return float(np.mean(self._means)) if len(self._means) >= min(_FEWEST_MEANS, self.center_window) else 0.0

    def state_dict(self) -> State:
        """What a resume needs on this rank, beside the networks."""
        return {"means": list(self._means)}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self._means = list(state["means"])
