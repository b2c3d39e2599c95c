"""The one place where a loss becomes a change of weights: gradient, averaging, unscaling, clipping, step, targets."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rl_lightning.batch import Batch
from rl_lightning.core.compiling.kernel import Obstacle
from rl_lightning.core.compiling.products import Products, best_products
from rl_lightning.core.update import objective
from rl_lightning.core.update.compiled import CompiledUpdate
from rl_lightning.core.update.objective import Clipping, Loss, Objective, Outcome, Target, UpdateContext
from rl_lightning.core.update.optimizers import ParameterGroup
from rl_lightning.devices import read_together
from rl_lightning.errors import CheckpointError, TrainingError
from rl_lightning.state import Shared, State

# Compiling saves about a millisecond an update. It takes 10 to 30 seconds, but only in the first run of its kind.
UPDATES_THAT_REPAY_COMPILING = 5_000
_KEPT_TD_ERRORS = 16  # batches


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
        self.products: Products = "blas"
        self._unread: list[Outcome] = []
        self._latest: tuple[list[str], list[float]] = [], []  # the scalars of the last update that was read
        self._labels: dict[str, str] = {"loss": f"loss/{name}"}
        self._norm_label = f"train/grad_norm/{name}"
        self.td_errors: deque[Tensor] = deque(maxlen=_KEPT_TD_ERRORS)  # of the latest updates that were read

    @property
    def clipping(self) -> Clipping:
        return self.own_clipping or self.context.clipping()

    def __getstate__(self) -> State:
        return vars(self) | {"compiled": None, "before_step": None, "td_errors": deque(maxlen=_KEPT_TD_ERRORS)}

    def start(
        self, scaler: torch.amp.GradScaler | None = None, before_step: Callable[[Optimizer], None] | None = None
    ) -> None:
        """Create the optimisers. `scaler` is the Trainer's loss scaler, and `before_step` its hook, if any."""
        self.scaler, self.before_step, self.started = scaler, before_step, True
        self.compiled = self.wants_compiling = None
        self.products, self._unread = best_products(), []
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
        tensors = self.step(batch, **values)
        self.read()
        return tensors | dict(zip(*self._latest, strict=True))

    def step(self, batch: Batch, **values: float) -> dict[str, Tensor]:
        """Update on a batch without waiting for the scalars, which a later `read` logs. Returns the other outputs."""
        return self.many([batch], **values)[0]

    def many(self, batches: Iterable[Batch], **values: float) -> list[dict[str, Tensor]]:
        """`step` for each batch in turn. Compiled updates then follow each other with nothing between them."""
        batches = list(batches)
        outcomes = self._run_compiled(batches, values) if batches and self.compiles() else None
        if outcomes is None:
            return [self._run_eagerly(batch, values, move_targets) for batch, move_targets in self._turns(batches)]
        self._unread += outcomes
        return [tensors for _, _, tensors in outcomes]

    def _turns(self, batches: list[Batch]) -> Iterator[tuple[Batch, bool]]:
        """Each batch, and whether the targets move after it. Meanwhile, the learning rates are those of its update."""
        for group in self.groups:
            if group.on_a_line:
                group.follow_line(self.context.progress())
        for batch in batches:
            self.count += 1
            yield batch, self.count % self.target_interval == 0
            for group in self.groups:
                if group.scheduler is not None:
                    group.step_scheduler()

    def read(self) -> None:
        """Fetch the scalars of the updates since the last call, all at once. Log them, and refuse a non-finite loss."""
        read_together(self)

    def unread(self) -> list[Tensor]:
        scalars = [scalars for _, scalars, _ in self._unread]
        return scalars if len(scalars) < 2 else [torch.cat(scalars)]

    def take_in(self, arrived: list[Tensor]) -> None:
        unread, self._unread = self._unread, []
        numbers, labels, record, end = arrived[0].tolist(), self._labels, self.context.record, 0
        for count, (names, _, outputs) in enumerate(unread, self.count - len(unread) + 1):
            *own, norm = numbers[end : (end := end + len(names) + 1)]
            if not math.isfinite(own[0]):
                raise TrainingError(
                    f"At step {self.context.timesteps()}: the {self.name} loss is {own[0]}, in update {count}. "
                    "Try a lower learning_rate, max_grad_norm, or normalised observations and rewards."
                )
            for name, number in zip(names, own, strict=True):
                record(labels.get(name) or labels.setdefault(name, name if "/" in name else f"loss/{name}"), number)
            if math.isfinite(norm):  # a loss scaler overflows on purpose now and then
                record(self._norm_label, norm)
            if "td_error" in outputs:
                self.td_errors.append(outputs["td_error"])
        self._latest = names, own

    def compiles(self) -> bool:
        """Whether updates are to be compiled. The first call decides, by the updates that are then left."""
        if self.wants_compiling is None:
            self.wants_compiling = self._repays_compiling()
        return self.wants_compiling

    def _repays_compiling(self) -> bool:
        plan = self.context.compile()
        if plan.mode != "auto":
            return plan.mode
        return plan.cuda_graphs or plan.updates_left / self.every >= UPDATES_THAT_REPAY_COMPILING

    def _run_compiled(self, batches: list[Batch], values: dict[str, float]) -> list[Outcome] | None:
        try:
            if self.scaler is not None:
                raise Obstacle("16-mixed scales the loss (bf16-mixed compiles)")
            if self.before_step is not None:
                raise Obstacle("an on_before_optimizer_step hook needs to see the gradients")
            if self.compiled is None:
                whole = Objective(self.loss, self.groups, self.targets, self.clipping)
                self.compiled = CompiledUpdate(whole, self.context, self.products)
            compiled = self.compiled
            prepared = [compiled.prepare(batch, values) for batch in batches]
        except Obstacle as obstacle:
            self._stop_compiling(str(obstacle))
            return None
        return compiled(prepared, [compiled.advance(values, move_targets) for _, move_targets in self._turns(batches)])

    def _stop_compiling(self, obstacle: str) -> None:
        self.end_round()
        self.compiled, self.wants_compiling = None, False
        self.context.refuse_or_warn(f"{self.name} update", obstacle)

    def _run_eagerly(self, batch: Batch, values: dict[str, float], move_targets: bool) -> dict[str, Tensor]:
        loss, scalars, outputs = objective.split_outputs(self.loss(batch, **values))
        kind = loss.device.type
        autocast = torch.is_autocast_enabled(kind)
        torch.set_autocast_enabled(kind, False)
        try:
            # autograd.grad leaves other networks' gradients uncomputed, and never wakes DDP's own reducer.
            scaled = loss if self.scaler is None else self.scaler.scale(loss)
            gradients = torch.autograd.grad(scaled, self.parameters, materialize_grads=True)
            torch._foreach_copy_(self._gradients, gradients)
            averaged = self._average(torch.stack(list(scalars.values())))
            norm = torch.linalg.vector_norm(self._flat, keepdim=True)
            unscaled = norm if self.scaler is None else norm / self.scaler.scale(torch.ones_like(norm))
            self._unread.append((list(scalars), torch.cat([averaged, unscaled]), outputs))
            if kind == "cpu":  # where reading waits for nothing, a broken loss is refused before it reaches the weights
                self.read()
            with torch.no_grad():
                self._step(move_targets, norm)
        finally:
            torch.set_autocast_enabled(kind, autocast)
        return outputs

    def _average(self, scalars: Tensor) -> Tensor:
        """Average gradients and scalars over the ranks in one message, so that all make the same decisions."""
        ranks = self.context.ranks
        if ranks.size == 1:
            return scalars
        message = torch.cat([self._flat, scalars])
        ranks.average_(message)
        self._flat.copy_(message[: len(self._flat)])
        return message[len(self._flat) :]

    def _step(self, move_targets: bool, norm: Tensor) -> None:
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
        untouched = scaler is None and self.before_step is None and clipping.max_value is None
        for part in () if not max_norm else self._gradients if clipping.each_tensor else [self._flat]:
            own_norm = norm if untouched and part is self._flat else torch.linalg.vector_norm(part)
            factor = objective.clip_factor(own_norm, max_norm)
            # An overflow makes the scaler skip that optimiser's step. It must not spread to another's gradients.
            part *= factor if scaler is None else factor.nan_to_num(0.0)
        for group in self.groups:
            group.optimizer.step() if scaler is None else scaler.step(group.optimizer)
        if scaler is not None:
            scaler.update()
        for target, pairs in zip(self.targets, self._pairs, strict=True) if move_targets else ():
            target.update(target.tau) if self._copy_buffers else torch._foreach_lerp_(*pairs, target.tau)

    def end_round(self) -> None:
        self.read()
        if self.compiled is not None:
            self.compiled.end_round()

    def state_dict(self) -> State:
        groups = [group.state_dict() for group in self.groups]
        return {"count": self.count, "compiled": self.wants_compiling, "products": self.products, "groups": groups}

    def load_state_dict(self, state: State) -> None:
        if len(state["groups"]) != len(self.groups):
            raise CheckpointError(
                "A run cannot resume with the critic's optimiser joined to, or split from, the actor's. "
                "To start a new run from these weights, use init_from."
            )
        self.count, self.wants_compiling = state["count"], state["compiled"]
        self.products = state.get("products", "format 1")
        for group, saved in zip(self.groups, state["groups"], strict=True):
            group.load_state_dict(saved)
