"""Named arrays that share a leading dimension. An observation is one array, or a flat dictionary of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def map_leaves(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Apply a function to an array, or to each array of a dictionary, along with the matching arrays of `others`."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item, *[other[key] for other in others]) for key, item in value.items()}
    return function(value, *others)


def named_leaves(value: Any) -> dict[str, Any]:
    """An observation's arrays by key. A lone array has the key ""."""
    return value if isinstance(value, dict) else {"": value}


def to_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """The array on the device, without a copy where possible."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    return tensor if device.type == "cpu" else tensor.to(device)


class Batch(dict[str, Any]):
    """A dictionary of fields that also read as attributes: `batch.reward`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The batch has no field {name!r}. It has {', '.join(self)}.") from None

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """The batch with a function applied to each array."""
        return Batch({k: map_leaves(function, v) if type(v) is dict else function(v) for k, v in self.items()})

    def take(self, index: Any) -> "Batch":
        """The rows at an index or slice."""
        return self.map(lambda array: array[index])

    def to(self, device: torch.device) -> "Batch":
        """The batch as tensors on a device."""
        return self.map(lambda array: to_tensor(array, device))
