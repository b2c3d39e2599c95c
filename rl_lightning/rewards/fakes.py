"""Where an offline discriminator's fake pairs come from: a generator, and a pool of its earlier output."""

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.networks.models import mlp
from rl_lightning.rewards.inputs import ActionCode
from rl_lightning.state import State

_NOISE = 128


class Generator(nn.Module):
    """Turns noise into a state's embedding and an action."""

    def __init__(self, embedding_size: int, action_outputs: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential(*mlp(_NOISE, [128], 128), nn.ReLU())
        self.state, self.action = mlp(128, [100, 64], embedding_size), mlp(128, [96, 96], action_outputs)

    def forward(self, like: Tensor, code: ActionCode) -> tuple[Tensor, Tensor]:
        """As many embeddings and action codes as `like` has rows."""
        hidden = self.trunk(torch.randn(len(like), _NOISE, device=like.device))
        return self.state(hidden).float(), code.relax(self.action(hidden).float())


class Pool:
    """Earlier batches of fakes, which keep the discriminator from forgetting what the generator has left behind."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._batches: list[tuple[Tensor, ...]] = []

    def exchange(self, batch: tuple[Tensor, ...], rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Keep a new batch. Returns it, or half of the time an earlier one."""
        if not self._size:
            return batch
        earlier = self._batches[rng.integers(len(self._batches))] if self._batches else batch
        self._batches.append(batch)
        del self._batches[: -self._size]
        if rng.random() < 0.5 or earlier[0].shape != batch[0].shape:
            return batch
        return tuple(tensor.to(batch[0].device) for tensor in earlier)

    def state_dict(self) -> State:
        return {"batches": list(self._batches)}

    def load_state_dict(self, state: State) -> None:
        self._batches = [tuple(tensor.clone() for tensor in batch) for batch in state["batches"]]
