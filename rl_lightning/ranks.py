"""The few things that ranks tell each other. Every rank must make the same calls, in the same order."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rl_lightning.batch import to_tensor

Value = TypeVar("Value")


@dataclass
class Ranks:
    """This process among `size` of them. With one rank, every call returns at once."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def join(self, rank: int, size: int, device: torch.device) -> None:
        """Take a place among the Trainer's processes. Parts are handed this object long before that is known."""
        self.rank, self.size, self.device = rank, size, device

    def share_of(self, items: int) -> range:
        """This rank's part of some work."""
        return range(items * self.rank // self.size, items * (self.rank + 1) // self.size)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of an array over the ranks."""
        if self.size == 1:
            return values
        tensor = to_tensor(np.array(values), self.device)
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

    def gather(self, value: Value, everywhere: bool = True) -> list[Value]:
        """Every rank's value, on every rank or on rank 0 alone."""
        values = [value] * self.size
        if self.size > 1 and everywhere:
            dist.all_gather_object(values, value)
        elif self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None)
        return values

    def send(self, values: np.ndarray, rank: int) -> None:
        """Send an array to a rank that calls `receive`."""
        dist.send(torch.tensor(values, device=self.device), rank)

    def receive(self, size: int, dtype: torch.dtype, rank: int) -> np.ndarray:
        tensor = torch.empty(size, dtype=dtype, device=self.device)
        dist.recv(tensor, rank)
        return tensor.numpy(force=True)
