"""States and actions as the flat vectors that reward networks read."""

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Mask, Tree, named_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks.actions import Actions, DictActions, DiscreteActions
from rl_lightning.networks.moments import CLIP
from rl_lightning.networks.observations import Observations
from rl_lightning.networks.preprocessing import Preprocessor


@torch.no_grad()
def clip_weights(network: nn.Module, limit: float) -> None:
    """Keep a Wasserstein critic's slope bounded (Arjovsky et al., 2017)."""
    for parameter in network.parameters():
        parameter.clamp_(-limit, limit)


class StateVector(Preprocessor):
    """An observation as [batch, size]. `binary` marks the entries that are always 0 or 1."""

    binary: Tensor

    def __init__(
        self, observations: Observations, normalize: bool = False, clip: float = CLIP, min_std: float = 0.0
    ) -> None:
        super().__init__(observations, normalize, clip, min_std)
        # Preprocessing flattens as Gymnasium does: one-hot for Discrete and MultiDiscrete, and otherwise by entry.
        leaves = observations.leaves.values()
        binary = [not isinstance(leaf, spaces.Box) for leaf in leaves for _ in range(spaces.flatdim(leaf))]
        self.size = len(binary)
        self.register_buffer("binary", torch.tensor(binary), persistent=False)

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        entries = [entry.flatten(1) for entry in named_leaves(super().forward(observation)).values()]
        return entries[0] if len(entries) == 1 else torch.cat(entries, -1)


class ActionCode(nn.Module):
    """An action as [batch, size]: its row of `table`; or else one-hot for each choice, or a Box's own values."""

    table: Tensor | None
    exists: Tensor

    def __init__(self, actions: Actions, table: np.ndarray | None = None) -> None:
        super().__init__()
        if isinstance(actions, DictActions):
            raise SettingError(f"A learned reward needs discrete actions or a Box, not {actions.space}.")
        self.discrete = isinstance(actions, DiscreteActions)
        self.outputs = actions.discrete.exists.size if self.discrete else actions.continuous.size  # what `relax` takes
        self.size = self.outputs if table is None else table.shape[1]
        self.bounded = not self.discrete and actions.continuous.bounded  # the environment clips such actions
        self.register_buffer("table", None if table is None else torch.tensor(table).float(), persistent=False)
        if self.discrete:
            self.register_buffer("exists", torch.tensor(actions.discrete.exists), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        if not self.discrete:
            return action.clamp(-1, 1) if self.bounded else action
        if self.table is not None:
            return self.table[action]
        zeros = torch.zeros(*action.shape, self.exists.shape[-1], device=action.device)
        return zeros.scatter(-1, action.unsqueeze(-1), 1.0).flatten(1)

    def relax(self, outputs: Tensor) -> Tensor:
        """The code of an action drawn from a generator's outputs, by straight-through Gumbel-softmax if discrete."""
        if not self.discrete:
            return outputs.tanh() if self.bounded else outputs
        logits = outputs.unflatten(-1, self.exists.shape).masked_fill(~self.exists, -1e4)
        one_hot = F.gumbel_softmax(logits, tau=0.8, hard=True).flatten(1)
        return one_hot if self.table is None else (one_hot @ self.table).float()


def binary_code(n: int) -> np.ndarray:
    """Each of `n` indices in as few bits as they need, lowest first."""
    return (np.arange(n)[:, None] >> np.arange(max((n - 1).bit_length(), 1))) & 1


def random_actions(actions: Actions, given: np.ndarray, rng: np.random.Generator, mask: Mask) -> np.ndarray:
    """A random legal action for each given one. Discrete ones differ from it wherever a second one is legal."""
    if not isinstance(actions, DiscreteActions):
        return actions.random(len(given), rng)
    legal = np.broadcast_to(actions.exists if mask is None else mask, (len(given), *actions.exists.shape))
    drawn = actions.random(len(given), rng, legal)
    free = (legal.sum(-1) > 1).reshape(len(given), -1).any(-1)
    while len(rows := (free & (drawn == given).reshape(len(given), -1).all(-1)).nonzero()[0]):
        drawn[rows] = actions.random(len(rows), rng, legal[rows])
    return drawn
