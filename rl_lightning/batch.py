"""Named arrays that share a leading dimension. An observation is one array, or a flat dictionary of arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from rl_lightning.devices import CPU, download, upload

Leaf = TypeVar("Leaf")
Mapped = TypeVar("Mapped")
Array = TypeVar("Array", np.ndarray, torch.Tensor)
Tree: TypeAlias = Leaf | dict[str, Leaf]
Observation: TypeAlias = Tree[np.ndarray]  # until it is drawn for learning, and becomes a Tree[Tensor]
Rng = np.random.Generator | None  # what an action is sampled with; `None` asks for the deterministic one
Mask = np.ndarray | None  # true for each legal action; `None` if all are legal
Index = int | slice | Sequence[int] | np.ndarray | torch.Tensor


def map_leaves(function: Callable[..., Mapped], value: Tree[Leaf], *others: Any) -> Tree[Mapped]:
    """Apply a function to an array, or to each array of a dictionary, along with the matching arrays of `others`."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item, *[other[key] for other in others]) for key, item in value.items()}  # type: ignore[misc]
    return function(value, *others)


def named_leaves(value: Tree[Leaf]) -> dict[str, Leaf]:
    """An observation's arrays by key. A lone array has the key ""."""
    return value if isinstance(value, dict) else {"": value}


def only_leaf(value: Tree[Array]) -> Array:
    """The array of an observation whose space is known not to be a Dict or a Tuple."""
    assert not isinstance(value, dict)
    return value


def batch_size(value: Tree[Array]) -> int:
    """The leading dimension."""
    return len(next(iter(value.values())) if isinstance(value, dict) else value)


def to_tensor(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """The array on the device, without a copy where possible."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    return tensor.cpu() if device == CPU else upload([tensor], device)[0]


class Batch(dict[str, Any]):
    """A dictionary of fields that also read and write as attributes: `batch.reward`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The batch has no field {name!r}. It has {', '.join(self)}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        (vars(self) if hasattr(Batch, name) else self)[name] = value  # a field called `values` would not read back

    def __delattr__(self, name: str) -> None:
        del self[name]

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of several batches, one after another."""

        def join(*arrays: Any) -> Any:
            return torch.cat(arrays) if isinstance(arrays[0], torch.Tensor) else np.concatenate(arrays)

        return cls(named_leaves(map_leaves(join, *batches)))

    def map(self, function: Callable[[Any], Mapped]) -> "Batch":
        """The batch with a function applied to each array."""
        return Batch({k: map_leaves(function, v) if type(v) is dict else function(v) for k, v in self.items()})

    def take(self, index: Index) -> "Batch":
        return self.map(lambda array: array[index])

    def to(self, device: torch.device) -> "Batch":
        """The batch as tensors on a device, which they reach in one message."""
        if device == CPU and all(type(field) is np.ndarray for field in self.values()):  # in half the time
            return Batch(zip(self, map(torch.from_numpy, self.values()), strict=True))
        tensors: list[torch.Tensor] = []
        self.map(lambda array: tensors.append(torch.from_numpy(array) if isinstance(array, np.ndarray) else array))
        moved = iter(download(tensors) if device == CPU else upload(tensors, device))
        return self.map(lambda _: next(moved))


def as_arrays(tensors: Batch) -> Batch:
    """A batch in NumPy, after one wait for the device. What was in RAM already is not copied."""
    return tensors.to(CPU).map(lambda tensor: tensor.numpy(force=True))
