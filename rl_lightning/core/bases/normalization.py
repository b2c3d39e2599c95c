"""Keeps the running statistics of observations and rewards up to date, and equal on all ranks."""

import numpy as np
import torch
from torch import nn

from rl_lightning.batch import Batch, Observation, map_leaves
from rl_lightning.core.bases.extensions import Extension
from rl_lightning.networks import NetworkPolicy
from rl_lightning.networks.moments import CLIP, Standardizer
from rl_lightning.networks.observations import newest
from rl_lightning.ranks import Ranks
from rl_lightning.state import State

# Vector steps between updates of the observation statistics, each of which costs an all-reduce.
_STEPS_PER_UPDATE = 16


class ObservationTracker(Extension):
    """Collects observations, and adds them to the policy's statistics between cycles.

    The statistics stand still from the start of a rollout to its last update, so PPO's first ratio is 1.
    """

    follows_tensors = True

    def __init__(self, policy: NetworkPolicy, ranks: Ranks) -> None:
        self._policy, self._ranks = policy, ranks
        self._pending: list[Observation] = []

    def start_run(self) -> None:
        # Ranks must update together, also if some have just joined the run.
        if len(set(self._ranks.gather(len(self._pending)))) > 1:
            self._pending = []

    def on_stored(self, step: Batch) -> None:
        self._pending.append(newest(step["observation"], self._policy.history))

    def end_cycle(self) -> None:
        if len(self._pending) >= _STEPS_PER_UPDATE:
            observations = map_leaves(lambda *rows: np.concatenate(rows), *self._pending)
            self._policy.preprocess.update(observations, self._ranks.total)
            self._pending = []

    def state_dict(self) -> State:
        return {"pending": list(self._pending)}

    def load_state_dict(self, state: State) -> None:
        self._pending = list(state["pending"])


class RewardScaler(nn.Module, Extension):
    """Divides rewards by the running deviation of the discounted return (Engstrom et al., 2020), and clips to ±10."""

    follows_tensors = True

    def __init__(self, gamma: float, ranks: Ranks) -> None:
        super().__init__()
        self.returns = Standardizer(())
        self.tracker, self._ranks = ReturnTracker(gamma), ranks

    def on_stored(self, step: Batch) -> None:
        self.tracker.add(step)

    def end_collect(self) -> None:
        self.returns.update(np.concatenate(self.tracker.pending), self._ranks.total)
        self.tracker.pending = []

    def on_batch(self, batch: Batch) -> Batch:
        return Batch(batch, reward=self(batch["reward"]))

    def forward(self, reward: torch.Tensor) -> torch.Tensor:
        return (reward * self.returns.scale).clamp(-CLIP, CLIP)


class ReturnTracker:
    """Each environment's discounted return so far."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._running = np.zeros(1)
        self.pending: list[np.ndarray] = []

    def add(self, step: Batch) -> None:
        if len(self._running) != len(step["reward"]):
            self._running = np.zeros(len(step["reward"]))
        returns = self._running * self._gamma + step["reward"]
        self.pending.append(returns[step["valid"]] if "valid" in step else returns)
        self._running = returns * ~(step["terminated"] | step["truncated"])

    def state_dict(self) -> State:
        return {"running": self._running}

    def load_state_dict(self, state: State) -> None:
        self._running = np.array(state["running"])
