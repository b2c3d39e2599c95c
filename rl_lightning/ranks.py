"""The few things that ranks tell each other. Every rank must make the same calls, in the same order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    """This process among `size` of them. With one rank, every call returns at once."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of an array over the ranks."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor)
        return tensor.numpy(force=True)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on some rank."""
        return flag if self.size == 1 else bool(self.total(np.array([int(flag)]))[0])

    def average_(self, tensor: torch.Tensor) -> None:
        """Replace a tensor by its mean over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size

    def share_(self, tensor: torch.Tensor) -> None:
        """Replace a tensor by rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def gather(self, value: Any, everywhere: bool = True) -> list[Any]:
        """Every rank's value, on every rank or on rank 0 alone."""
        values = [value] * self.size
        if self.size > 1 and everywhere:
            dist.all_gather_object(values, value)
        elif self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None)
        return values
