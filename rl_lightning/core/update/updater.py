"""The one place where a loss becomes a change of weights: gradient, averaging, unscaling, clipping, step, targets."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.batch import Batch
from rl_lightning.core.update import objective
from rl_lightning.core.update.objective import Clipping, Loss, Objective, Outcome, Target, UpdateContext
from rl_lightning.core.update.optimizers import ParameterGroup
from rl_lightning.errors import CheckpointError, SettingError, TrainingError, warn
from rl_lightning.state import Shared, State

if TYPE_CHECKING:
    from rl_lightning.core.update.compiled import CompiledUpdate

# Compiling takes 10 to 30 seconds the first time, and saves about a millisecond an update.
UPDATES_THAT_REPAY_COMPILING = 15_000


class Updater(Shared):
    """Takes one gradient step on a loss when called, eagerly or compiled. Made by `agent.make_updater`."""

    def __init__(
        self, name: str, loss: Loss, groups: list[ParameterGroup], targets: list[Target], context: UpdateContext
    ) -> None:
        self.name, self.loss, self.groups, self.targets, self.context = name, loss, groups, targets, context
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.count, self.started, self.target_interval = 0, False, 1
        self.every = 1.0  # it is called once in this many of the agent's updates
        self.own_clipping: Clipping | None = None
        self.compiled: CompiledUpdate | None = None
        self.wants_compiling: bool | None = None
        self._labels: dict[str, str] = {"loss": f"loss/{name}"}

    @property
    def clipping(self) -> Clipping:
        return self.own_clipping or self.context.clipping()

    def __getstate__(self) -> State:
        return vars(self) | {"compiled": None, "before_step": None}

    def start(
        self, scaler: torch.amp.GradScaler | None = None, before_step: Callable[[Optimizer], None] | None = None
    ) -> None:
        """Create the optimisers. `scaler` is the Trainer's loss scaler, and `before_step` its hook, if any."""
        self.scaler, self.before_step, self.started = scaler, before_step, True
        self.compiled = self.wants_compiling = None
        for group in self.groups:
            group.start()
        sizes = [parameter.numel() for parameter in self.parameters]
        self._flat = self.parameters[0].new_zeros(sum(sizes))
        self._gradients = [part.view_as(p) for part, p in zip(self._flat.split(sizes), self.parameters, strict=True)]
        self._pairs = [target.pairs() for target in self.targets]
        self._copy_buffers = any(True for target in self.targets for _ in target.source.buffers())

    def __call__(self, batch: Batch, **values: float) -> dict[str, Any]:
        """Update on a batch. `values` are numbers that change during a run, and reach the loss by name.

        Returns the loss's outputs: scalars as floats, averaged over the ranks and logged, and the rest as tensors.
        """
        context = self.context
        if self.wants_compiling is None:
            self.wants_compiling = self._repays_compiling()
        for group in self.groups:
            if group.on_a_line:
                group.follow_line(context.progress())
        self.count += 1
        move_targets = self.count % self.target_interval == 0
        result = self._run_compiled(batch, values, move_targets) if self.wants_compiling else None
        names, numbers, tensors = result or self._run_eagerly(batch, values, move_targets)
        if not math.isfinite(numbers[0]):
            raise TrainingError(
                f"At step {context.timesteps()}: the {self.name} loss is {numbers[0]}, in update {self.count}. "
                "Try a lower learning_rate, max_grad_norm, or normalised observations and rewards."
            )
        labels, record = self._labels, context.record
        outputs: dict[str, Tensor | float] = {**tensors}
        for name, number in zip(names, numbers, strict=True):
            outputs[name] = number
            record(labels.get(name) or labels.setdefault(name, name if "/" in name else f"loss/{name}"), number)
        for group in self.groups:
            if group.scheduler is not None:
                group.step_scheduler()
        return outputs

    def _repays_compiling(self) -> bool:
        plan = self.context.compile()
        if plan.mode != "auto":
            return plan.mode
        return plan.cuda_graphs or plan.updates_left / self.every >= UPDATES_THAT_REPAY_COMPILING

    def _run_compiled(self, batch: Batch, values: dict[str, float], move_targets: bool) -> Outcome | None:
        if self.scaler is not None:
            obstacle: str | None = "16-mixed scales the loss (bf16-mixed compiles)"
        elif self.before_step is not None:
            obstacle = "an on_before_optimizer_step hook needs to see the gradients"
        else:
            if self.compiled is None:
                from rl_lightning.core.update.compiled import CompiledUpdate  # torch's compiler is slow to import

                whole = Objective(self.loss, self.groups, self.targets, self.clipping)
                self.compiled = CompiledUpdate(whole, self.context)
            if (obstacle := self.compiled.prepare(batch, values)) is None:
                return self.compiled(values, move_targets)
        self.end_round()
        self.compiled, self.wants_compiling, context = None, False, self.context
        if context.compile().mode is True:
            raise SettingError(f'The {self.name} update cannot be compiled: {obstacle}. Use compile="auto" or False.')
        if context.ranks.rank == 0 and obstacle not in context.warned_of:
            context.warned_of.add(str(obstacle))
            warn(f"Training without compiling: {obstacle}.")
        return None

    def _run_eagerly(self, batch: Batch, values: dict[str, float], move_targets: bool) -> Outcome:
        loss, scalars, outputs = objective.split_outputs(self.loss(batch, **values))
        kind = loss.device.type
        autocast = torch.is_autocast_enabled(kind)
        torch.set_autocast_enabled(kind, False)
        try:
            # autograd.grad leaves other networks' gradients uncomputed, and never wakes DDP's own reducer.
            scaled = loss if self.scaler is None else self.scaler.scale(loss)
            gradients = torch.autograd.grad(scaled, self.parameters, materialize_grads=True)
            torch._foreach_copy_(self._gradients, gradients)
            numbers = self._average(torch.stack(list(scalars.values()))).tolist()
            if math.isfinite(numbers[0]):
                with torch.no_grad():
                    self._step(move_targets)
        finally:
            torch.set_autocast_enabled(kind, autocast)
        return list(scalars), numbers, outputs

    def _average(self, scalars: Tensor) -> Tensor:
        """Average gradients and scalars over the ranks in one message, so that all make the same decisions."""
        ranks = self.context.ranks
        if ranks.size == 1:
            return scalars
        message = torch.cat([self._flat, scalars])
        ranks.average_(message)
        self._flat.copy_(message[: len(self._flat)])
        return message[len(self._flat) :]

    def _step(self, move_targets: bool) -> None:
        for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:  # the Trainer drops them, and another updater may share the parameter
                parameter.grad = gradient
        scaler, clipping = self.scaler, self.clipping
        max_norm = clipping.max_norm or 0.0
        for group in self.groups:
            if scaler is not None:
                scaler.unscale_(group.optimizer)
            if self.before_step is not None:
                self.before_step(group.optimizer)
        if clipping.max_value is not None:
            self._flat.clamp_(-clipping.max_value, clipping.max_value)
        for part in () if not max_norm else self._gradients if clipping.each_tensor else [self._flat]:
            factor = objective.clip_factor(torch.linalg.vector_norm(part), max_norm)
            # An overflow makes the scaler skip that optimiser's step. It must not spread to another's gradients.
            part *= factor if scaler is None else factor.nan_to_num(0.0)
        for group in self.groups:
            group.optimizer.step() if scaler is None else scaler.step(group.optimizer)
        if scaler is not None:
            scaler.update()
        for target, pairs in zip(self.targets, self._pairs, strict=True) if move_targets else ():
            target.update(target.tau) if self._copy_buffers else torch._foreach_lerp_(*pairs, target.tau)

    def end_round(self) -> None:
        if self.compiled is not None:
            self.compiled.end_round()

    def state_dict(self) -> State:
        groups = [group.state_dict() for group in self.groups]
        return {"count": self.count, "compiled": self.wants_compiling, "groups": groups}

    def load_state_dict(self, state: State) -> None:
        if len(state["groups"]) != len(self.groups):
            raise CheckpointError(
                "A run cannot resume with the critic's optimiser joined to, or split from, the actor's. "
                "To start a new run from these weights, use init_from."
            )
        self.count, self.wants_compiling = state["count"], state["compiled"]
        for group, saved in zip(self.groups, state["groups"], strict=True):
            group.load_state_dict(saved)
