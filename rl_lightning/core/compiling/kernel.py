"""A function of tensors as native code, and the means to run an agent's own methods as such a function."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.compiling import cache
from rl_lightning.core.compiling.fingerprints import Function, fingerprint
from rl_lightning.core.compiling.products import Products
from rl_lightning.core.compiling.tracing import Graph, missing_compiler
from rl_lightning.errors import warn

Result = TypeVar("Result")
# A kernel holds the Python values that its function read. Whether they changed is checked at growing intervals.
_FIRST_RECHECK, _RECHECK_GROWTH = 2, 128
MOST_SHAPES = 4  # of a batch, for each of which a function gets a kernel


def flatten(batch: Batch) -> list[Tensor]:
    """A batch's tensors, as a kernel takes them."""
    tensors: list[Tensor] = []
    try:
        for field in batch.values():
            if type(field) is dict:
                tensors += [tensor.contiguous() for tensor in field.values()]
            else:
                tensors.append(field.contiguous())
    except AttributeError:
        raise Obstacle("the batch holds something other than tensors") from None
    return tensors


class Obstacle(Exception):
    """Why a function cannot be compiled, as a clause."""


def _in_brief(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {cause:.150}"


@contextmanager
def _as_obstacle() -> Iterator[None]:
    try:
        yield
    except Obstacle:
        raise
    except Exception as error:
        raise Obstacle(f"tracing or compiling failed with {_in_brief(error)}") from error


class Kernel:
    """Does what `function(inputs)` does, for contiguous inputs of the same shapes."""

    def __init__(
        self, function: Function, inputs: list[Tensor], products: Products, subject: str, cuda_graph: bool = False
    ) -> None:
        """Raises `Obstacle`, whose message calls the function `subject`."""
        self._function, self._subject, self._kind = function, subject, inputs[0].device.type
        self._uses, self._recheck_at = 1, _FIRST_RECHECK
        if missing_compiler(inputs[0].device):  # even with a cached kernel, so that the cache never changes a result
            raise Obstacle("no C++ compiler was found (install g++)")
        with _as_obstacle():
            self._fingerprint = fingerprint(function, inputs)
            self._run = self._build(inputs, products, cuda_graph)

    def _build(self, inputs: list[Tensor], products: Products, cuda_graph: bool) -> Function:
        # A library rounds a little differently from the kernels with which a run of format 1 began.
        path = cache.path_for(self._fingerprint, products) if inputs[0].is_cpu and products != "format 1" else None
        if path is not None and (cached := cache.load(path)) is not None:
            return cached
        graph = Graph(self._function, inputs, products)
        self.require_unchanged(inputs)  # or else the graph would be kept under another's fingerprint
        if path is None:
            return graph.build(inputs, cuda_graph)
        try:
            return cache.store(path, functools.partial(graph.build_library, inputs))
        except Exception as error:  # a few operations can be compiled only for the present process
            built = graph.build(inputs, cuda_graph)
            warn(f"The kernel for {self._subject} cannot be cached, because of {_in_brief(error)}")
            return built

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if not torch.is_autocast_enabled(self._kind):
            return self._run(inputs)
        torch.set_autocast_enabled(self._kind, False)  # the graph holds its own casts
        try:
            return self._run(inputs)
        finally:
            torch.set_autocast_enabled(self._kind, True)

    def recheck_soon(self) -> None:
        self._recheck_at = 0

    def require_unchanged(self, inputs: list[Tensor]) -> None:
        with _as_obstacle():
            found = fingerprint(self._function, inputs)
        if found != self._fingerprint:
            raise Obstacle(f"{self._subject} reads a Python value that changes")

    def recheck_is_due(self) -> bool:
        """To be asked before each use but the first."""
        self._uses += 1
        if due := self._uses >= self._recheck_at:
            self._recheck_at = self._uses * _RECHECK_GROWTH
        return due


def require_traceable(modules: nn.Module) -> None:
    for module in modules.modules():
        # cuDNN moves such a layer's weights whenever they were exchanged, and a kernel would go on with the old ones.
        if isinstance(module, nn.RNNBase) and not next(module.parameters()).is_cpu:
            raise Obstacle(f"the network has an nn.{type(module).__name__}, which compiles only for the CPU")


class Weights(nn.Module):
    """A module's parameters and buffers as a list, so that they can be a kernel's inputs and not its constants."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.tensors: list[Tensor] = [*self.parameters(), *self.buffers()]
        self._index = {id(tensor): i for i, tensor in enumerate(self.tensors)}

    def forward(self, function: Callable[[], Result]) -> Result:
        return function()

    def call_with(self, tensors: list[Tensor], function: Callable[[], Result]) -> Result:
        """`function()`, while `tensors` stand in for the module's own."""
        # Each module once: torch would swap a shared one's weights twice, and leave the traced ones in it.
        swapped = {
            name: tensors[self._index[id(tensor)]]
            for prefix, module in self.named_modules()
            for members in (module.named_parameters, module.named_buffers)
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
        }
        # oneDNN's LSTM hands its backward pass a workspace, which a graph does not keep.
        has_lstm, onednn = any(isinstance(each, nn.LSTM) for each in self.modules()), torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = onednn and not has_lstm  # type: ignore[assignment]
        try:
            return torch.func.functional_call(self, swapped, (function,), tie_weights=False)
        finally:
            torch.backends.mkldnn.enabled = onednn
