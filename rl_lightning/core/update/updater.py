"""The one place where a loss becomes a change of weights: gradient, averaging, unscaling, clipping, step, targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.update.optimizers import ParameterGroup
from rl_lightning.errors import SettingError, TrainingError, warn
from rl_lightning.state import State

if TYPE_CHECKING:
    from rl_lightning.core.bases.gradient_agent import GradientAgent
    from rl_lightning.core.update.compiled import CompiledUpdate

Loss = Callable[..., Tensor | dict[str, Tensor]]

# Compiling takes 10 to 30 seconds the first time, and saves about a millisecond an update.
UPDATES_THAT_REPAY_COMPILING = 15_000


@dataclass
class Target:
    """A frozen `copy` of `source`, which moves `tau` of the way towards it."""

    source: nn.Module
    copy: nn.Module
    tau: float = 1.0

    def pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        return list(self.copy.parameters()), list(self.source.parameters())

    @torch.no_grad()
    def update(self, tau: float) -> None:
        torch._foreach_lerp_(*self.pairs(), tau)
        for ours, theirs in zip(self.copy.buffers(), self.source.buffers(), strict=True):
            ours.copy_(theirs)


@dataclass(frozen=True)
class Clipping:
    """Limits a gradient's entries to ±`max_value`, and then its norm, or that of each tensor, to `max_norm`."""

    max_norm: float | None = None
    each_tensor: bool = False
    max_value: float | None = None


def split_outputs(result: Tensor | dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
    """The loss; all scalars, with the loss first; and the other tensors."""
    outputs = result if isinstance(result, dict) else {"loss": result}
    if "loss" not in outputs or outputs["loss"].ndim:
        raise SettingError('A loss must return a scalar tensor, or a dictionary that has one under "loss".')
    ordered = {name: value.detach() for name, value in {"loss": outputs["loss"], **outputs}.items()}
    scalars = {name: value.float() for name, value in ordered.items() if not value.ndim}
    return outputs["loss"], scalars, {name: value for name, value in ordered.items() if value.ndim}


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What gradients of this total norm are multiplied by."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


class Updater:
    """Takes one gradient step on a loss when called, eagerly or compiled. Made by `agent.updater`."""

    def __init__(
        self,
        agent: "GradientAgent",
        name: str,
        loss: Loss,
        groups: list[ParameterGroup],
        targets: list[Target],
        every: float,
    ) -> None:
        self.agent, self.name, self.loss, self.groups, self.targets, self.every = (
            agent,
            name,
            loss,
            groups,
            targets,
            every,
        )
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.count = 0
        self.own_clipping: Clipping | None = None
        self.target_interval = 1
        self.compiled: CompiledUpdate | None = None
        self.wants_compiling: bool | None = None
        self._labels: dict[str, str] = {"loss": f"loss/{name}"}

    @property
    def clipping(self) -> Clipping:
        return self.own_clipping or Clipping(self.agent.max_grad_norm, self.agent.clip_each_tensor)

    def __getstate__(self) -> State:
        return vars(self) | {"compiled": None, "before_step": None}

    def start(self, scaler: Any = None, before_step: Callable[[Any], None] | None = None) -> None:
        """Create the optimisers. `scaler` is the Trainer's loss scaler, and `before_step` its hook, if any."""
        self.scaler, self.before_step = scaler, before_step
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
        agent = self.agent
        if self.wants_compiling is None:
            self.wants_compiling = self._repays_compiling()
        for group in self.groups:
            if group.on_a_line:
                group.follow_line(agent.progress)
        self.count += 1
        move_targets = self.count % self.target_interval == 0
        result = self._run_compiled(batch, values, move_targets) if self.wants_compiling else None
        names, numbers, outputs = result or self._run_eagerly(batch, values, move_targets)
        if not math.isfinite(numbers[0]):
            raise TrainingError(
                f"At step {agent.num_timesteps}: the {self.name} loss is {numbers[0]}, in update {self.count}. "
                "Try a lower learning_rate, max_grad_norm, or normalised observations and rewards."
            )
        record = agent.run.statistics.record
        for name, number in zip(names, numbers, strict=True):
            outputs[name] = number
            record(
                self._labels.get(name) or self._labels.setdefault(name, name if "/" in name else f"loss/{name}"), number
            )
        for group in self.groups:
            if group.scheduler is not None:
                group.step_scheduler()
        return outputs

    def _repays_compiling(self) -> bool:
        agent = self.agent
        if agent.compile_mode != "auto":
            return bool(agent.compile_mode)
        cycles = (agent.total_timesteps - agent.num_timesteps) / agent.timesteps_per_cycle
        return agent.cuda_graphs or cycles * agent.cycle_updates / self.every >= UPDATES_THAT_REPAY_COMPILING

    def _run_compiled(self, batch: Batch, values: dict[str, float], move_targets: bool) -> Any:
        if self.compiled is None:
            from rl_lightning.core.update.compiled import CompiledUpdate  # torch's compiler is slow to import

            self.compiled = CompiledUpdate(self)
        obstacle = self.compiled.prepare(batch, values)
        if obstacle is None:
            return self.compiled(values, move_targets)
        self.compiled.end_round()
        self.compiled, self.wants_compiling = None, False
        if self.agent.compile_mode is True:
            raise SettingError(f'The {self.name} update cannot be compiled: {obstacle}. Use compile="auto" or False.')
        if self.agent.run.ranks.rank == 0 and obstacle not in self.agent.obstacles_told:
            self.agent.obstacles_told.add(obstacle)
            warn(f"Training without compiling: {obstacle}.")
        return None

    def _run_eagerly(self, batch: Batch, values: dict[str, float], move_targets: bool) -> Any:
        loss, scalars, outputs = split_outputs(self.loss(batch, **values))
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
                self._step(move_targets)
        finally:
            torch.set_autocast_enabled(kind, autocast)
        return list(scalars), numbers, outputs

    def _average(self, scalars: Tensor) -> Tensor:
        """Average gradients and scalars over the ranks in one message, so that all make the same decisions."""
        ranks = self.agent.run.ranks
        if ranks.size == 1:
            return scalars
        message = torch.cat([self._flat, scalars])
        ranks.average_(message)
        self._flat.copy_(message[: len(self._flat)])
        return message[len(self._flat) :]

    @torch.no_grad()
    def _step(self, move_targets: bool) -> None:
        if self.parameters[0].grad is not self._gradients[0]:  # the Trainer drops them before each evaluation
            for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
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
            factor = clip_factor(torch.linalg.vector_norm(part), max_norm)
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

    def save(self) -> dict[str, Any]:
        groups = [group.state_dict() for group in self.groups]
        return {"count": self.count, "compiled": self.wants_compiling, "groups": groups}

    def restore(self, state: State, keep_choice: bool) -> None:
        self.count = state["count"]
        self.wants_compiling = state["compiled"] if keep_choice else None
        for group, saved in zip(self.groups, state["groups"], strict=True):
            group.load_state_dict(saved)
