"""An updater's whole update as one compiled graph, or as two around the all-reduce."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import Batch, to_tensor
from rl_lightning.core.compiling.kernel import MOST_SHAPES, Kernel, Obstacle, Weights, flatten, require_traceable
from rl_lightning.core.compiling.products import Products
from rl_lightning.core.update.objective import Objective, Outcome, UpdateContext, clip_factor, split_outputs
from rl_lightning.core.update.update_rules import RULES, Rule


class CompiledUpdate:
    """Compiles one program for each shape of batch.

    A program's inputs are the agent's weights and buffers, the optimisers' moments, one vector of the numbers that
    change between updates, and the batch.
    """

    def __init__(self, objective: Objective, context: UpdateContext, products: Products) -> None:
        self.objective, self.context, self.ranks, self.products = objective, context, context.ranks, products
        self.parameters = [parameter for group in objective.groups for parameter in group.parameters]
        self.device = self.parameters[0].device
        self._on_cpu = self.device.type == "cpu"
        self._programs: dict[Hashable, _Program] = {}
        self.rules: list[Rule] = []

    def _new_program(self, batch: Batch, values: dict[str, float]) -> "_Program":
        optimizers = [group.optimizer for group in self.objective.groups]
        for optimizer in optimizers:
            if type(optimizer) not in RULES or optimizer.defaults["maximize"]:
                raise Obstacle(f"the optimiser is {type(optimizer).__name__}, not plain Adam, AdamW, RAdam or RMSprop")
        require_traceable(self.context.modules)
        if len(self._programs) == MOST_SHAPES:
            raise Obstacle("the shape of the batch keeps changing")
        self.rules = self.rules or [RULES[type(o)](o, group) for o in optimizers for group in o.param_groups]
        return _Program(self, batch, values)

    def prepare(self, batch: Batch, values: dict[str, float]) -> tuple["_Program", list[Tensor]]:
        """The program for a batch, and the batch as it takes it. Raises an `Obstacle` on all ranks or on none."""
        tensors = flatten(batch)
        key = (*batch, *values, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        program = self._programs.get(key)
        if program is not None and not program.kernel.recheck_is_due():
            return program, tensors
        obstacle = None
        try:
            if program is None:
                self._programs[key] = self._new_program(batch, values)
            else:
                program.kernel.require_unchanged(program.example(tensors, values))
        except Obstacle as found:
            obstacle = str(found)
        if obstacle := next(filter(None, self.ranks.gather(obstacle)), None):
            raise Obstacle(obstacle)
        return self._programs[key], tensors

    def numbers(self, values: dict[str, float], move_targets: bool) -> list[float]:
        rates = [number for rule in self.rules for number in rule.numbers()]
        return [*rates, *[target.tau * move_targets for target in self.objective.targets], *values.values()]

    def advance(self, values: dict[str, float], move_targets: bool) -> list[float]:
        """Count one more step of the optimisers, and give its `numbers`."""
        for rule in self.rules:
            rule.step += 1
        return self.numbers(values, move_targets)

    def __call__(self, prepared: list[tuple["_Program", list[Tensor]]], rows: list[list[float]]) -> list[Outcome]:
        """Make the updates, each with its row of numbers. All rows reach the device together, and nothing is read."""
        numbers = np.array(rows, np.float32)[:, None]
        own = map(torch.from_numpy, numbers) if self._on_cpu else to_tensor(numbers, self.device).unbind()
        return [program(tensors, row) for (program, tensors), row in zip(prepared, own, strict=True)]

    def end_round(self) -> None:
        for rule in self.rules:
            rule.write_back()


class _Program:
    def __init__(self, owner: CompiledUpdate, batch: Batch, values: dict[str, float]) -> None:
        self.owner, self.objective, self.ranks = owner, owner.objective, owner.ranks
        self._layout, self._value_names = batch.map(lambda tensor: None), list(values)
        self._weights = Weights(owner.context.modules)
        held = [*self._weights.tensors, *[m for rule in owner.rules for moments in rule.moments for m in moments]]
        self._index = {id(tensor): i for i, tensor in enumerate(held)}
        self._state = [tensor.detach() for tensor in held]
        inputs = self.example(flatten(batch), values)
        how = owner.products, "the loss", owner.context.compile().cuda_graphs
        self.kernel = Kernel(self._whole if self.ranks.size == 1 else self._message, inputs, *how)
        if self.ranks.size > 1:
            self._size = sum(parameter.numel() for parameter in self.owner.parameters)
            message = torch.zeros(self._size + len(self.scalar_names), device=owner.device)
            self._finish = Kernel(self._apply_message, [*inputs[: len(held) + 1], message], *how)

    def example(self, batch: list[Tensor], values: dict[str, float]) -> list[Tensor]:
        numbers = torch.tensor([self.owner.numbers(values, True)], dtype=torch.float32, device=self.owner.device)
        return [*self._state, numbers, *[tensor.clone(memory_format=torch.contiguous_format) for tensor in batch]]

    def __call__(self, batch: list[Tensor], numbers: Tensor) -> Outcome:
        scalars, *others = self.kernel([*self._state, numbers, *batch])
        if self.ranks.size > 1:
            self.ranks.average_(scalars)
            (scalars,) = self._finish([*self._state, numbers, scalars])
        return self.scalar_names, scalars, dict(zip(self.other_names, others, strict=True))

    # The rest runs only while a graph is recorded or checked.

    def _gradients(self, inputs: list[Tensor]) -> tuple[tuple[Tensor, ...], Tensor, list[Tensor]]:
        tensors, numbers = inputs[: len(self._weights.tensors)], inputs[len(self._state)][0]
        fields = iter(inputs[len(self._state) + 1 :])
        trained = [self._index[id(parameter)] for parameter in self.owner.parameters]
        for i in trained:
            tensors[i] = tensors[i].detach().requires_grad_()
        batch = self._layout.map(lambda _: next(fields))
        values = dict(zip(self._value_names, numbers.unbind()[len(numbers) - len(self._value_names) :], strict=True))
        result = self._weights.call_with(tensors, lambda: self.objective.loss(batch, **values))
        loss, scalars, others = split_outputs(result)
        self.scalar_names, self.other_names = list(scalars), list(others)
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(loss, [tensors[i] for i in trained], materialize_grads=True)
        return gradients, torch.stack(list(scalars.values())), list(others.values())

    def _apply(self, inputs: list[Tensor], gradients: Sequence[Tensor]) -> Tensor:
        """Returns the norm [1] of the gradients as they came."""

        def traced(tensor: Tensor) -> Tensor:
            return inputs[self._index[id(tensor)]]

        clipping, squares = self.objective.clipping, [gradient.square().sum() for gradient in gradients]
        norm = clipped_norm = torch.stack(squares).sum().sqrt()
        if clipping.max_value is not None:
            gradients = [gradient.clamp(-clipping.max_value, clipping.max_value) for gradient in gradients]
            squares = [gradient.square().sum() for gradient in gradients]
            clipped_norm = torch.stack(squares).sum().sqrt()
        if (max_norm := clipping.max_norm) is not None:
            if clipping.each_tensor:
                factors = [clip_factor(square.sqrt(), max_norm) for square in squares]
            else:
                factors = [clip_factor(clipped_norm, max_norm)] * len(squares)
            gradients = [gradient * factor for gradient, factor in zip(gradients, factors, strict=True)]
        gradient_of = dict(zip(map(id, self.owner.parameters), gradients, strict=True))
        numbers = iter(inputs[len(self._state)][0].unbind())
        for rule in self.owner.rules:
            own = [next(numbers) for _ in rule.numbers()]
            for parameter, moments in zip(rule.parameters, rule.moments, strict=True):
                rule.apply(traced(parameter), gradient_of[id(parameter)], [traced(m) for m in moments], own)
        for target, tau in zip(self.objective.targets, numbers, strict=False):
            for ours, theirs in zip(*target.pairs(), strict=True):
                traced(ours).add_(tau * (traced(theirs) - traced(ours)))
            for ours, theirs in zip(target.copy.buffers(), target.source.buffers(), strict=True):
                traced(ours).copy_(torch.where(tau > 0, traced(theirs), traced(ours)))
        return norm[None]

    def _whole(self, inputs: list[Tensor]) -> list[Tensor]:
        gradients, scalars, others = self._gradients(inputs)
        return [torch.cat([scalars, self._apply(inputs, gradients)]), *others]

    def _message(self, inputs: list[Tensor]) -> list[Tensor]:
        gradients, scalars, others = self._gradients(inputs)
        return [torch.cat([*[gradient.flatten() for gradient in gradients], scalars]), *others]

    def _apply_message(self, inputs: list[Tensor]) -> list[Tensor]:
        parameters = self.owner.parameters
        pieces = inputs[-1][: self._size].split([parameter.numel() for parameter in parameters])
        gradients = [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]
        return [torch.cat([inputs[-1][self._size :], self._apply(inputs, gradients)])]
