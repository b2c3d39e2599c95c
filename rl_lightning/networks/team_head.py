"""From each agent's outputs to the team's joint action."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import Array, Mask, Rng
from rl_lightning.devices import constant
from rl_lightning.networks.actions import Actions, DiscreteActions
from rl_lightning.networks.heads import Head
from rl_lightning.networks.roster import Group, Roster
from rl_lightning.networks.team_networks import take


def _shape_of(actions: Actions) -> tuple[int, ...]:
    return actions.sizes.shape if isinstance(actions, DiscreteActions) else (-1,)


class TeamHead(Head):
    """A head for each group. It reads [batch, agents, outputs], and gives each agent's log-probability and entropy."""

    def __init__(self, roster: Roster, make: Callable[[Actions], Head]) -> None:
        super().__init__()
        self.roster, heads = roster, [make(group.actions) for group in roster.groups]
        self.heads, self.size = nn.ModuleList(heads), max(head.size for head in heads)
        self.squash = any(head.squash for head in heads)
        self._column_order = np.argsort(np.concatenate([group.columns.ravel() for group in roster.groups]))
        self._agent_order = np.argsort(np.concatenate([group.members for group in roster.groups]))

    def _split(self, outputs: Array, action_mask: Array | None) -> Iterator[tuple[Group, Any, Array, Array | None]]:
        """Each group, its head, and its members' outputs and masks as one batch."""
        for group, head in zip(self.roster.groups, self.heads, strict=True):
            own, mask = take(outputs, group.members)[..., : head.size], None
            if action_mask is not None and (choices := group.actions.choices) is not None:
                rows = take(action_mask.reshape(len(outputs), -1, action_mask.shape[-1]), group.choices)
                mask = rows[..., : choices.width].reshape(-1, *choices.exists.shape)
            yield group, head, own.reshape(-1, own.shape[-1]), mask

    def legal(self, action_mask: Tensor | None, device: torch.device) -> Tensor:
        """For agents with one choice each: which padded outputs are legal actions, [batch or 1, agents, size]."""
        mask = constant(self.roster.actions.maskable.exists, device) if action_mask is None else action_mask
        return mask.reshape(-1, len(self.roster), self.size)

    def _join(self, actions: list[Tensor], n: int) -> Tensor:
        joint = take(torch.cat([each.reshape(n, -1) for each in actions], 1), self._column_order)
        return joint.reshape(n, *_shape_of(self.roster.actions)) if self._is_discrete else joint.float()

    @property
    def _is_discrete(self) -> bool:
        return isinstance(self.roster.actions, DiscreteActions)

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self._join([head(own, mask) for _, head, own, mask in self._split(outputs, action_mask)], len(outputs))

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        n = len(outputs)
        parts = [head.choose(own, mask, rng).reshape(n, -1) for _, head, own, mask in self._split(outputs, action_mask)]
        joint = np.concatenate(parts, 1, dtype=np.int64 if self._is_discrete else np.float32)
        return joint[:, self._column_order].reshape(n, *_shape_of(self.roster.actions))

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        n, parts = len(outputs), []
        for group, head, own, mask in self._split(outputs, action_mask):
            taken = take(action.reshape(n, -1), group.columns).reshape(len(own), *_shape_of(group.actions))
            taken = taken.long() if isinstance(group.actions, DiscreteActions) else taken
            parts.append([each.reshape(n, -1) for each in head.log_prob_and_entropy(own, taken, mask)])
        log_prob, entropy = (take(torch.cat(each, 1), self._agent_order) for each in zip(*parts, strict=True))
        return log_prob, entropy

    def action_std(self, outputs: Tensor) -> Tensor | None:
        found = (head.action_std(own) for _, head, own, _ in self._split(outputs, None))
        means = [each.mean() for each in found if each is not None]
        return torch.stack(means) if means else None


def epsilon_random_each(
    action: np.ndarray, epsilon: float | np.ndarray, actions: Actions, rng: np.random.Generator, action_mask: Mask
) -> np.ndarray:
    """A joint action in which each agent, by itself, takes a random legal choice with probability `epsilon`."""
    return np.where(rng.random(action.shape) < epsilon, actions.random(len(action), rng, action_mask), action)
