"""A method of an agent that takes a batch and gives one, without gradients, as a kernel for each shape of batch."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.compiling.kernel import MOST_SHAPES, Kernel, Obstacle, Weights, flatten, require_traceable
from rl_lightning.core.compiling.products import Products


class BatchFunction:
    """Called as `function(batch, *constants)` is. Raises an `Obstacle`, and has then changed nothing."""

    def __init__(self, function: Callable[..., Batch], module: nn.Module, products: Products, subject: str) -> None:
        """The function may read the module's weights. Errors call it `subject`."""
        self._function, self._products, self._subject = function, products, subject
        self._weights = Weights(module)
        self._state = [tensor.detach() for tensor in self._weights.tensors]
        self._kernels: dict[Hashable, Kernel] = {}
        self._outputs: dict[Hashable, Batch] = {}  # their layouts

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of an agent gets no kernels, which would read the original's weights

    def recheck(self) -> None:
        """Have the next call see whether the function still computes the same."""
        for kernel in self._kernels.values():
            kernel.recheck_soon()

    def __call__(self, batch: Batch, *constants: Hashable) -> Batch:
        kernel, layout, tensors = self._prepare(batch, constants)
        outputs = iter(kernel(self._state + tensors))
        return layout.map(lambda _: next(outputs))

    def scan(self, carried: Batch, fixed: Batch, parts: Batch, times: int, *constants: Hashable) -> Batch:
        """Call the function several times, on the fields of `carried` and `fixed`, and an equal share of `parts`.

        Its first outputs are the next call's `carried`. Returns the last of those, and the other outputs joined.
        """
        shares = [tensor.chunk(times) for tensor in flatten(parts)]
        first = parts.map(lambda tensor: tensor[: len(tensor) // times])
        kernel, layout, tensors = self._prepare(Batch(carried, **fixed, **first), constants)
        n = len(flatten(carried))
        current, same, others = tensors[:n], tensors[n : len(tensors) - len(shares)], []
        for time in range(times):
            outputs = kernel([*self._state, *current, *same, *[each[time] for each in shares]])
            current = outputs[:n]
            others.append(outputs[n:])
        joined = iter([*current, *(others[0] if times == 1 else map(torch.cat, zip(*others, strict=True)))])
        return layout.map(lambda _: next(joined))

    def _prepare(self, batch: Batch, constants: tuple[Hashable, ...]) -> tuple[Kernel, Batch, list[Tensor]]:
        """The kernel for a batch, the layout of its outputs, and the batch's tensors."""
        tensors = flatten(batch)
        key = (*batch, *constants, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = self._build(key, batch.map(lambda _: None), constants, tensors)
        elif kernel.recheck_is_due():
            kernel.require_unchanged(self._state + tensors)
        return kernel, self._outputs[key], tensors

    def _build(self, key: Hashable, layout: Batch, constants: tuple[Hashable, ...], inputs: list[Tensor]) -> Kernel:
        require_traceable(self._weights)
        if len(self._kernels) == MOST_SHAPES:
            raise Obstacle("the shape of the batch keeps changing")

        @torch.no_grad()
        def function(tensors: list[Tensor]) -> list[Tensor]:
            fields = iter(tensors[len(self._state) :])
            batch = layout.map(lambda _: next(fields))
            outputs = self._weights.call_with(tensors, lambda: self._function(batch, *constants))
            self._outputs[key] = outputs.map(lambda _: None)
            return flatten(outputs)

        examples = [*self._state, *[tensor.clone() for tensor in inputs]]
        return Kernel(function, examples, self._products, self._subject)
