"""Acting with tiers. Targets are an array [tiers, boards] of cells y · width + x, top first; −1 is undecided."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Mask, Observation, Rng, Tree, only_leaf
from rl_lightning.functional import mask_logits
from rl_lightning.networks.heads import GreedyHead, epsilon_random
from rl_lightning.networks.policy import Policy, outputs_for_acting, require_same_episodes

SAMPLING_EPSILON, SAMPLING_TEMPERATURE = 0.05, 0.02  # what deterministic=False means


def with_target(boards: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The boards with one more plane, which shows a cell of each."""
    n, planes, height, width = boards.shape
    joined = np.zeros((n, planes + 1, height, width), boards.dtype)
    joined[:, :-1] = boards
    joined[np.arange(n), planes, *np.divmod(cells, width)] = 1
    return joined


def seen_by(tier: int, boards: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A tier's input: the boards, and below the top also the target of the tier above."""
    return with_target(boards, targets[tier - 1]) if tier else boards


def arrivals(boards: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Whether the player stands on each target."""
    return (boards[:, 0].reshape(len(boards), -1)[np.arange(len(boards)), targets] != 0) & (targets >= 0)


def values_of(network: nn.Module, boards: np.ndarray) -> np.ndarray:
    """A network's Q-values, for acting."""
    return outputs_for_acting(lambda planes: network(only_leaf(planes).float()), network, boards)


class HierarchicalPolicy(Policy):
    """Each tier keeps its target until the player arrives, the tier above decides anew, or it gives up."""

    cells: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        mover: nn.Module,
        tiers: list[nn.Module],
        cells: np.ndarray,
        abandon_probabilities: list[float],
    ) -> None:
        super().__init__(observation_space, action_space)
        self.network, self.tiers, self.head = mover, nn.ModuleList(tiers), GreedyHead(self.actions)
        self.register_buffer("cells", torch.tensor(cells.ravel()))  # those that may be targets
        self.abandon_probabilities = np.array(abandon_probabilities)[:, None]

    @property
    def targets(self) -> np.ndarray | None:
        """After `act`, each board's targets from the top tier down: [boards, tiers]."""
        return None if self.recall is None else self.recall.T.copy()

    def annotations(self) -> dict[str, list[list[int]]]:
        return {"targets": self.recall.T.tolist()}

    def begin(self, episode_start: np.ndarray) -> None:
        if self.recall is None or episode_start.all():
            self.recall = np.full((len(self.tiers), len(episode_start)), -1)
        require_same_episodes(self.recall.shape[1], len(episode_start))
        self.recall[:, episode_start] = -1

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        boards, targets = only_leaf(observation), self.recall
        targets[self.ended(arrivals(boards, targets), rng)] = -1
        self.decide(boards, targets, SAMPLING_TEMPERATURE, rng)
        return self.move(boards, targets, action_mask, SAMPLING_EPSILON, rng)

    def carried(self) -> dict[str, np.ndarray]:
        return {"targets": np.full(len(self.tiers), -1)}

    def forward(self, observation: Tensor, action_mask: Tensor | None, targets: Tensor) -> tuple[Tree[Tensor], Tensor]:
        """The deterministic `choose` in torch, for export: actions, and the next step's targets [boards, tiers]."""
        seen = boards = observation.float()
        cells = torch.arange(len(self.cells), device=boards.device)
        anew, chosen = torch.zeros_like(targets[:, 0], dtype=torch.bool), []
        for network, target in zip(self.tiers, targets.unbind(1), strict=True):
            anew = anew | (target < 0) | (boards[:, 0].flatten(1).gather(1, target.clamp(min=0)[:, None])[:, 0] != 0)
            chosen.append(torch.where(anew, mask_logits(network(seen), self.cells).argmax(-1), target))
            seen = torch.cat([boards, (cells == chosen[-1][:, None]).float().view(-1, 1, *boards.shape[2:])], 1)
        return self.actions.to_env_tensor(self.head(self.network(seen), action_mask)), torch.stack(chosen, 1)

    def ended(self, due: np.ndarray, rng: Rng, abandon_factor: float = 1.0) -> np.ndarray:
        """Which decisions end after a step: those that are due or given up, and all below them."""
        if rng is not None:
            due = due | (rng.random(due.shape) < self.abandon_probabilities * abandon_factor)
        return np.logical_or.accumulate(due)

    def decide(self, boards: np.ndarray, targets: np.ndarray, temperature: float, rng: Rng) -> None:
        """Fill in the undecided targets, from the top down: the best cell, or a draw from softmax(Q / temperature)."""
        for tier, network in enumerate(self.tiers):
            if len(rows := (targets[tier] < 0).nonzero()[0]):
                scores = values_of(network, seen_by(tier, boards[rows], targets[:, rows]))
                if rng is not None:
                    scores = scores + temperature * rng.gumbel(size=scores.shape)
                targets[tier, rows] = np.where(self.cells.numpy(force=True), scores, -np.inf).argmax(-1)

    def move(self, boards: np.ndarray, targets: np.ndarray, action_mask: Mask, epsilon: float, rng: Rng) -> np.ndarray:
        """The mover's actions. It sees only the lowest tier's target."""
        best = self.head.choose(values_of(self.network, with_target(boards, targets[-1])), action_mask, None)
        return best if rng is None else epsilon_random(best, epsilon, self.actions, rng, action_mask)
