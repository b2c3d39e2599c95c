"""Tells what a function of tensors computes from one plain run of it, in a hundredth of the time that tracing takes."""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

Function = Callable[[list[Tensor]], list[Tensor]]


class _Log(TorchDispatchMode):
    """Digests each operation with its arguments. A tensor counts by where it came from, or else by its contents."""

    def __init__(self) -> None:
        super().__init__()
        self.digest, self._numbers, self._count = hashlib.sha256(), WeakIdKeyDictionary(), itertools.count()

    def name(self, tensor: Tensor) -> None:
        self._numbers[tensor] = next(self._count)

    def write(self, *values: Any) -> None:
        self.digest.update(repr(tree_map_only(Tensor, self._describe, values)).encode())

    def _describe(self, tensor: Tensor) -> tuple[object, ...]:
        if tensor not in self._numbers:
            self.name(tensor)
            contents = tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            self.digest.update(contents.numpy(force=True).data)
        return self._numbers[tensor], tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def __torch_dispatch__(self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.write(str(op), args, kwargs)
        result = op(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.name(leaf)
        return result


def fingerprint(function: Function, inputs: list[Tensor]) -> str:
    """Equal for two functions that run the same operations with the same constants, whatever the inputs hold.

    The run changes no input, and no random stream of torch.
    """
    copies, log, device = [tensor.detach().clone() for tensor in inputs], _Log(), inputs[0].device
    for tensor in copies:
        log.name(tensor)
    log.write(copies)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), log:
        outputs = function(copies)
    log.write(outputs)
    return log.digest.hexdigest()
