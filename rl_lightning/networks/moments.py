"""Running mean and variance."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import to_tensor

CLIP, EPSILON = 10.0, 1e-8


class Standardizer(nn.Module):
    """Standardises by running statistics, and clips to ±`clip`. Only `update` changes the statistics."""

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], clip: float = CLIP, min_std: float = 0.0) -> None:
        super().__init__()
        self.clip, self.min_std = clip, min_std
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        # Count, mean and variance stay in float64 on the CPU, whatever device and dtype the module moves to.
        self._moments = np.zeros((3, *shape))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-self.clip, self.clip)

    def update(self, values: np.ndarray, total: Callable[[np.ndarray], np.ndarray] = lambda sums: sums) -> None:
        """Add the rows of `values`. `total` sums an array over all ranks, so that all keep equal statistics."""
        count, mean, variance = self._moments
        offset = values.astype(np.float64) - mean
        added, first, second = total(np.stack([np.full_like(mean, len(values)), offset.sum(0), (offset**2).sum(0)]))
        if not added.any():
            return
        shift = first / (count + added)
        variance = np.maximum((count * variance + second) / (count + added) - shift**2, 0)
        self.assign(count + added, mean + shift, variance)

    def assign(self, count: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
        """Replace the statistics."""
        self._moments = np.stack([count, mean, variance])
        pair = torch.from_numpy(np.stack([mean, 1 / np.maximum(np.sqrt(variance + EPSILON), self.min_std)]))
        torch._foreach_copy_([self.mean, self.scale], to_tensor(pair.to(self.mean.dtype), self.mean.device).unbind())

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._moments)

    def set_extra_state(self, state: Tensor) -> None:
        self._moments = state.cpu().numpy().copy()
