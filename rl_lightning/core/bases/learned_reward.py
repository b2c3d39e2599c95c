"""The part that an agent takes as `reward`: it rewrites the rewards of new steps before they are stored.

A reward that keeps learning must also bring those of a replay memory up to date.
"""

from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from rl_lightning import compat, settings
from rl_lightning.batch import Array, Batch, Tree
from rl_lightning.core.bases.extensions import Extension
from rl_lightning.core.collect import EnvFacts
from rl_lightning.core.loop.run import Run
from rl_lightning.errors import SettingError, TrainingError
from rl_lightning.memory import Memory, ReplayMemory
from rl_lightning.networks import Policy
from rl_lightning.networks.observations import newest
from rl_lightning.parts import Part
from rl_lightning.settings import NonNegative, Whole
from rl_lightning.state import State

_ROWS_AT_ONCE = 2048
_FEWEST_MEANS = 4  # before centring starts


class RewardHost(Protocol):
    """What a reward or a bonus needs of its agent."""

    facts: EnvFacts
    run: Run
    saved_structure: State | None

    @property
    def policy(self) -> Policy: ...
    @property
    def memory(self) -> Memory: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def progress(self) -> float: ...
    def record(self, name: str, value: float) -> None: ...


class LearnedReward(Part, Extension):
    """The agent learns from `env_weight · r + weight · learned`. A subclass writes `build` and `score`."""

    rewrites_steps = True
    keeps_learning = False  # if so, a replay memory also holds the environment's reward, as `env_reward`
    policy_delay = 1  # an on-policy agent learns from one rollout in this many
    agent: RewardHost

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        compat.alias_hooks(cls, pay="compute_rewards")

    def __init__(
        self, *, weight: NonNegative = 1.0, env_weight: NonNegative = 1.0, center_window: Whole = 0, **kwargs: Any
    ) -> None:
        """
        Args:
            weight: Of the learned reward.
            env_weight: Of the environment's reward.
            center_window: Subtract the mean learned reward of this many rollouts, once there are four; 0 does not.
        """
        for name in kwargs:
            advice = settings.advice(name, settings.parameters(type(self).__mro__))
            raise SettingError(f"{type(self).__name__} has no setting {name!r}.{advice}", name)
        self.weight, self.env_weight, self.center_window = weight, env_weight, center_window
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

    # What a subclass uses.

    @property
    def replayed(self) -> bool:
        """Whether the agent stores rewards, and learns from them long after."""
        return isinstance(getattr(self.agent, "memory", None), ReplayMemory)

    def newest(self, observation: Tree[Array]) -> Tree[Array]:
        """The present observation, also where the policy is recurrent and steps hold a window of them."""
        return newest(observation, self.agent.policy.history)

    # What the agent calls.

    def attach(self, agent: RewardHost) -> nn.Module:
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

    def on_steps(self, steps: list[Batch]) -> list[Batch]:
        rewards = self.compute_rewards(steps)
        if self.keeps_learning and self.replayed:
            steps = [Batch(step, env_reward=step.reward) for step in steps]
        return [Batch(step, reward=reward) for step, reward in zip(steps, rewards, strict=True)]

    def end_cycle(self) -> None:
        self.learn()

    def compute_rewards(self, steps: list[Batch]) -> np.ndarray:
        """The training rewards [steps, n_envs] of consecutive steps of the vector environment."""
        rows = Batch.join(steps)
        valid = rows.pop("valid", np.ones(len(rows.reward), bool))
        learned, record = self.learned(rows, valid), self.agent.record
        if not np.isfinite(learned).all():
            raise TrainingError(f"At step {self.agent.run.num_timesteps}: the learned reward is not finite.")
        if valid.any():
            record("train/learned_reward", float(learned[valid].mean()))
            record("train/env_reward", float(rows.reward[valid].mean()))
        if self.center_window:
            learned = learned - self._center(learned[valid])
        total = self.env_weight * rows.reward + self.weight * learned
        return total.astype(np.float32).reshape(len(steps), -1)

    pay = compute_rewards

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
        self._means = list(state["means"])
