"""An updater's whole update as one compiled graph, or as two around the all-reduce."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.update.objective import Loss, Objective, Outcome, UpdateContext, clip_factor, split_outputs
from rl_lightning.core.update.tracing import Graph, missing_compiler
from rl_lightning.core.update.update_rules import RULES, Rule

_MOST_SHAPES = 4
# A graph holds the Python values that the loss read. It is recorded again at growing intervals to see if they changed.
_FIRST_RECHECK, _RECHECK_GROWTH = 2, 128


class _Caller(nn.Module):
    """Lets `functional_call` swap the agent's tensors around any function."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, function: Loss) -> Tensor | dict[str, Tensor]:
        return function()


def _flatten(batch: Batch) -> list[Tensor]:
    tensors: list[Tensor] = []
    for field in batch.values():
        if type(field) is dict:
            tensors += [tensor.contiguous() for tensor in field.values()]
        else:
            tensors.append(field.contiguous())
    return tensors


class CompiledUpdate:
    """Compiles one program for each shape of batch.

    A program's inputs are the agent's weights and buffers, the optimisers' moments, one vector of the numbers that
    change between updates, and the batch.
    """

    def __init__(self, objective: Objective, context: UpdateContext) -> None:
        self.objective, self.context, self.ranks = objective, context, context.ranks
        self.parameters = [parameter for group in objective.groups for parameter in group.parameters]
        self._programs: dict[Hashable, _Program] = {}
        self._calls, self._recheck_at = 0, _FIRST_RECHECK
        self.rules: list[Rule] = []

    def _obstacle(self) -> str | None:
        for group in self.objective.groups:
            if type(group.optimizer) not in RULES or group.optimizer.defaults["maximize"]:
                return f"the optimiser is {type(group.optimizer).__name__}, not plain Adam, AdamW or RMSprop"
        for module in self.context.modules.modules():
            if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.modules.batchnorm._BatchNorm):
                return f"the network has a {type(module).__name__}"
        if missing_compiler(self.parameters[0].device):
            return "no C++ compiler was found (install g++)"
        if len(self._programs) == _MOST_SHAPES:
            return "the shape of the batch keeps changing"
        return None

    def prepare(self, batch: Batch, values: dict[str, float]) -> str | None:
        """Get ready to update on this batch. Returns why that is impossible, which all ranks agree on, or `None`."""
        try:
            self._batch = _flatten(batch)
        except AttributeError:
            return "the batch holds something other than tensors"
        key = (*batch, *values, *[(tensor.shape, tensor.dtype) for tensor in self._batch])
        program = self._programs.get(key)
        self._calls += 1
        if program is not None and self._calls < self._recheck_at:
            self._program = program
            return None
        obstacle = None
        try:
            if program is not None:
                self._recheck_at = self._calls * _RECHECK_GROWTH
                if program.outdated(self._batch):
                    obstacle = "the loss reads a Python value that changes"
            elif (obstacle := self._obstacle()) is None:
                optimizers = [group.optimizer for group in self.objective.groups]
                self.rules = self.rules or [RULES[type(o)](o, group) for o in optimizers for group in o.param_groups]
                program = self._programs[key] = _Program(self, batch, list(values))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            obstacle = f"tracing or compiling failed with {type(error).__name__}: {cause:.150}"
        if program is not None:
            self._program = program
        return next(filter(None, self.ranks.gather(obstacle)), None)

    def numbers(self, values: list[float], move_targets: bool) -> list[float]:
        rates = [number for rule in self.rules for number in rule.numbers()]
        return [*rates, *[target.tau * move_targets for target in self.objective.targets], *values]

    def __call__(self, values: dict[str, float], move_targets: bool) -> Outcome:
        for rule in self.rules:
            rule.step += 1
        return self._program(self._batch, self.numbers(list(values.values()), move_targets))

    def end_round(self) -> None:
        for rule in self.rules:
            rule.write_back()


class _Program:
    def __init__(self, owner: CompiledUpdate, batch: Batch, value_names: list[str]) -> None:
        self.owner, self.objective, self.ranks = owner, owner.objective, owner.ranks
        self._layout, self._value_names = batch.map(lambda tensor: None), value_names
        self._caller = _Caller(owner.context.modules)
        self._named = dict(self._caller.named_parameters()) | dict(self._caller.named_buffers())
        held = [*self._named.values(), *[m for rule in owner.rules for moments in rule.moments for m in moments]]
        self._index = {id(tensor): i for i, tensor in enumerate(held)}
        self._numbers = torch.tensor(owner.numbers([0.0] * len(value_names), True), device=owner.parameters[0].device)
        self._numbers_view = self._numbers.numpy() if self._numbers.is_cpu else None
        self._kind = self._numbers.device.type
        self._state = [*[tensor.detach() for tensor in held], self._numbers]
        inputs = self._state + [tensor.clone() for tensor in _flatten(batch)]
        cuda_graphs = owner.context.compile().cuda_graphs
        self._first = self._whole if self.ranks.size == 1 else self._message
        self._graph = Graph(self._first, inputs)
        self._run = self._graph.build(inputs, cuda_graphs)
        if self.ranks.size > 1:
            self._size = sum(parameter.numel() for parameter in self.owner.parameters)
            inputs = [*self._state, self._numbers.new_zeros(self._size + len(self.scalar_names))]
            self._finish = Graph(self._apply_message, inputs).build(inputs, cuda_graphs)

    def outdated(self, batch: list[Tensor]) -> bool:
        return Graph(self._first, self._state + [t.clone() for t in batch]).fingerprint != self._graph.fingerprint

    def __call__(self, batch: list[Tensor], numbers: list[float]) -> Outcome:
        if self._numbers_view is None:
            self._numbers.copy_(torch.tensor(numbers))
        else:
            self._numbers_view[:] = numbers
        autocast = torch.is_autocast_enabled(self._kind)
        torch.set_autocast_enabled(self._kind, False)  # the graph holds its own casts
        try:
            scalars, *others = self._run(self._state + batch)
            if self.ranks.size > 1:
                self.ranks.average_(scalars)
                (scalars,) = self._finish([*self._state, scalars])
        finally:
            torch.set_autocast_enabled(self._kind, autocast)
        return self.scalar_names, scalars.tolist(), dict(zip(self.other_names, others, strict=True))

    # The rest runs only while a graph is recorded.

    def _gradients(self, inputs: list[Tensor]) -> tuple[tuple[Tensor, ...], Tensor, list[Tensor]]:
        tensors, numbers = inputs[: len(self._named)], inputs[len(self._state) - 1]
        fields = iter(inputs[len(self._state) :])
        trained = [self._index[id(parameter)] for parameter in self.owner.parameters]
        for i in trained:
            tensors[i] = tensors[i].detach().requires_grad_()
        batch = self._layout.map(lambda _: next(fields))
        values = dict(zip(self._value_names, numbers.unbind()[len(numbers) - len(self._value_names) :], strict=True))
        # Each module once: torch would swap a shared one's weights twice, and leave the traced ones in it.
        swapped = {
            name: tensors[self._index[id(tensor)]]
            for prefix, module in self._caller.named_modules()
            for members in (module.named_parameters, module.named_buffers)
            for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
        }
        result = torch.func.functional_call(
            self._caller, swapped, (lambda: self.objective.loss(batch, **values),), tie_weights=False
        )
        loss, scalars, others = split_outputs(result)
        self.scalar_names, self.other_names = list(scalars), list(others)
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(loss, [tensors[i] for i in trained], materialize_grads=True)
        return gradients, torch.stack(list(scalars.values())), list(others.values())

    def _apply(self, inputs: list[Tensor], gradients: Sequence[Tensor]) -> None:
        def traced(tensor: Tensor) -> Tensor:
            return inputs[self._index[id(tensor)]]

        clipping = self.objective.clipping
        if clipping.max_value is not None:
            gradients = [gradient.clamp(-clipping.max_value, clipping.max_value) for gradient in gradients]
        if (max_norm := clipping.max_norm) is not None:
            squares = [gradient.square().sum() for gradient in gradients]
            if clipping.each_tensor:
                factors = [clip_factor(square.sqrt(), max_norm) for square in squares]
            else:
                factors = [clip_factor(torch.stack(squares).sum().sqrt(), max_norm)] * len(squares)
            gradients = [gradient * factor for gradient, factor in zip(gradients, factors, strict=True)]
        gradient_of = dict(zip(map(id, self.owner.parameters), gradients, strict=True))
        numbers = iter(inputs[len(self._state) - 1].unbind())
        for rule in self.owner.rules:
            own = [next(numbers) for _ in rule.numbers()]
            for parameter, moments in zip(rule.parameters, rule.moments, strict=True):
                rule.apply(traced(parameter), gradient_of[id(parameter)], [traced(m) for m in moments], own)
        for target, tau in zip(self.objective.targets, numbers, strict=False):
            for ours, theirs in zip(*target.pairs(), strict=True):
                traced(ours).add_(tau * (traced(theirs) - traced(ours)))
            for ours, theirs in zip(target.copy.buffers(), target.source.buffers(), strict=True):
                traced(ours).copy_(torch.where(tau > 0, traced(theirs), traced(ours)))

    def _whole(self, inputs: list[Tensor]) -> list[Tensor]:
        gradients, scalars, others = self._gradients(inputs)
        self._apply(inputs, gradients)
        return [scalars, *others]

    def _message(self, inputs: list[Tensor]) -> list[Tensor]:
        gradients, scalars, others = self._gradients(inputs)
        return [torch.cat([*[gradient.flatten() for gradient in gradients], scalars]), *others]

    def _apply_message(self, inputs: list[Tensor]) -> list[Tensor]:
        parameters = self.owner.parameters
        pieces = inputs[-1][: self._size].split([parameter.numel() for parameter in parameters])
        self._apply(inputs, [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)])
        return [inputs[-1][self._size :].clone()]
