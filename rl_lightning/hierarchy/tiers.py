"""What every tier does: choose a cell, wait, store one transition for the decision, and learn Q from those."""

from dataclasses import dataclass, field

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.update.updater import Updater
from rl_lightning.functional import greedy_value, q_learning_loss, td_target
from rl_lightning.hierarchy.policy import HierarchicalPolicy
from rl_lightning.memory import ReplayMemory
from rl_lightning.ranks import Ranks
from rl_lightning.state import State


class BoardArrays:
    """Its attributes are arrays about the running games. A resume with another number of boards starts them afresh."""

    def state_dict(self) -> State:
        return {name: array.copy() for name, array in vars(self).items()}

    def load_state_dict(self, state: State) -> None:
        if all(state[name].shape == array.shape for name, array in vars(self).items()):
            vars(self).update({name: np.array(state[name]) for name in vars(self)})


class Decisions(BoardArrays):
    """The decisions that wait for their outcome, as arrays [tiers, boards]. A `cell` of −1 is no decision."""

    def __init__(self, tiers: int, n: int, space: spaces.Space) -> None:
        dtype = np.float32 if np.dtype(space.dtype).kind == "f" else space.dtype
        self.cell, self.steps = np.full((tiers, n), -1), np.zeros((tiers, n), np.int64)
        self.reward = np.zeros((tiers, n), np.float32)  # the game's, since the decision
        self.board = np.zeros((tiers, n, *(space.shape or ())), dtype)  # at the decision

    def begin(self, tier: int, rows: np.ndarray, boards: np.ndarray) -> None:
        """Note the boards on which some cells were just chosen."""
        self.board[tier, rows], self.steps[tier, rows], self.reward[tier, rows] = boards[rows], 0, 0

    def wait(self, reward: np.ndarray) -> None:
        self.steps += 1
        self.reward += reward


@dataclass(eq=False)
class Tier:
    """Q-learning from replay for one network: a tier's, or the mover's."""

    name: str
    network: nn.Module
    target: nn.Module
    memory: ReplayMemory
    gamma: float
    batch_size: int
    every: int = 1  # it learns once for this many updates of the mover
    among: HierarchicalPolicy | None = None  # if given, it chooses among that policy's target cells
    update: Updater = field(init=False)
    _has_data: bool = False

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            # y = r + γ max Q′(s′, ·), with one discount for a decision, however many steps it took
            legal = batch.get("next_action_mask") if self.among is None else self.among.cells
            next_value = greedy_value(self.target(batch.next_observation.float()), legal)
            target = td_target(batch.reward, batch.discount, next_value)
        return q_learning_loss(self.network(batch.observation.float()), batch.action, target)[0]

    def store(self, **fields: np.ndarray) -> None:
        """Add finished decisions. Each is a transition by itself."""
        fields |= {"reward": fields["reward"].astype(np.float32), "truncated": ~fields["terminated"]}
        for i in range(len(fields["action"])):
            self.memory.add(Batch({name: array[i : i + 1] for name, array in fields.items()}))

    def has_data(self, ranks: Ranks) -> bool:
        """Whether it has something to learn from on every rank. Every rank must call it."""
        self._has_data = self._has_data or not ranks.any(not len(self.memory))
        return self._has_data

    def restart(self) -> None:
        """A run starts or resumes, perhaps without its memory."""
        self._has_data = False
