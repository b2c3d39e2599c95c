"""A copy in RAM of a small policy's weights. The CPU acts with it in less time than a device takes to answer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

_MOST_WEIGHTS = 2**18  # a megabyte, which is fetched after each burst of updates
_MOST_MULTIPLICATIONS = 2**23  # in one step, counted as if every layer were dense
_MOST_INPUTS = 2**12  # of one observation. A convolution over more takes far more multiplications than it has weights.
# cuDNN would lay a recurrent layer's weights out anew after each exchange, and TorchScript keeps its own.
_UNEXCHANGEABLE = nn.RNNBase | torch.jit.ScriptModule


class HostCopy:
    """Inside `with`, the copy stands in for the module's own tensors. It is a `Reader`, and reading renews it."""

    def __init__(self, module: nn.Module) -> None:
        holders: list[dict[str, Any]] = [own for each in module.modules() for own in (each._parameters, each._buffers)]
        self._places = [(holder, name) for holder in holders for name in holder if holder[name] is not None]
        self._copies = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in self.unread()]
        self._read_at: list[tuple[int, int]] = []
        self.largest_batch = _MOST_MULTIPLICATIONS // sum(tensor.numel() for tensor in self._copies)

    @classmethod
    def if_suitable(cls, module: nn.Module, inputs: int, trial: Callable[[], object]) -> Self | None:
        """For a module on a device, whose observations have `inputs` numbers. `trial` runs the module once."""
        tensors = [*module.parameters(), *module.buffers()]
        if all(tensor.is_cpu for tensor in tensors) or any(tensor.layout != torch.strided for tensor in tensors):
            return None
        small = inputs <= _MOST_INPUTS and sum(tensor.numel() for tensor in tensors) <= _MOST_WEIGHTS
        if not small or any(isinstance(each, _UNEXCHANGEABLE) for each in module.modules()):
            return None
        with (copy := cls(module)), torch.random.fork_rng(devices=[]):
            before = copy._versions()
            try:
                trial()
            except Exception:  # such as from a tensor that it keeps on the device in a plain attribute
                return None
            return copy if copy._versions() == before else None  # or else it keeps a state, which would be lost

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(tensor), tensor._version) for tensor in self.unread() if not tensor.is_inference()]

    @property
    def outdated(self) -> bool:
        """Whether a tensor was changed since it was read. Kernels, and changes through `data`, leave no such trace."""
        return self._versions() != self._read_at

    def unread(self) -> list[Tensor]:
        return [holder[name] for holder, name in self._places]

    def take_in(self, arrived: list[Tensor]) -> None:
        torch._foreach_copy_(self._copies, arrived)
        self._read_at = self._versions()

    def _put(self, tensors: list[Tensor]) -> None:
        for (holder, name), tensor in zip(self._places, tensors, strict=True):
            holder[name] = tensor

    def __enter__(self) -> None:
        self._own = self.unread()
        self._put(self._copies)

    def __exit__(self, *error: Any) -> None:
        self._put(self._own)
