"""Tells what a function of tensors computes from one plain run of it, in a fraction of the time that tracing takes."""

import hashlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[[list[Tensor]], list[Tensor]]


def bytes_of(tensor: Tensor) -> np.ndarray:
    """The contents of a tensor of any dtype, layout and device."""
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy(force=True)


class _Log(TorchDispatchMode):
    """Digests each operation with its arguments. A tensor counts by where it came from, or else by its contents."""

    def __init__(self) -> None:
        super().__init__()
        self.digest, self._count = hashlib.sha256(), itertools.count()
        self._known: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id, which a later tensor may take over

    def name(self, result: Any) -> None:
        if isinstance(result, Tensor):
            self._known[id(result)] = weakref.ref(result), next(self._count)
        elif isinstance(result, list | tuple):
            for each in result:
                self.name(each)

    def write(self, *values: Any) -> None:
        self.digest.update(repr(self._describe(values)).encode())

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe(each) for each in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._known or self._known[id(value)][0]() is not value:
            self.name(value)
            self.digest.update(bytes_of(value).data)
        return self._known[id(value)][1], *value.shape, value.stride(), value.dtype, value.device

    def __torch_dispatch__(self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.write(str(op), args, *(kwargs or {}).items())
        self.name(result := op(*args, **kwargs or {}))
        return result


def fingerprint(function: Function, inputs: list[Tensor]) -> str:
    """Equal for two functions that run the same operations with the same constants, whatever the inputs hold.

    The run changes no input, and no random stream of torch.
    """
    copies, log, device = [tensor.detach().clone() for tensor in inputs], _Log(), inputs[0].device
    log.name(copies)
    log.write(copies)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), log:
        outputs = function(copies)
    log.write(outputs)
    return log.digest.hexdigest()
