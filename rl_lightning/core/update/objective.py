"""What an update is, whether it runs eagerly or compiled, and what it is handed by its agent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.update.optimizers import ParameterGroup
from rl_lightning.errors import SettingError, warn
from rl_lightning.ranks import Ranks

Loss = Callable[..., Tensor | dict[str, Tensor]]
# The scalars' names; their values, and after them the gradient's norm before clipping; and the other outputs.
Outcome = tuple[list[str], Tensor, dict[str, Tensor]]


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


class CompilePlan(NamedTuple):
    """The settings `compile` and `cuda_graphs`, and the updates that are left of the budget."""

    mode: bool | Literal["auto"]
    cuda_graphs: bool
    updates_left: float


@dataclass(frozen=True)
class UpdateContext:
    """All that an updater knows of its agent. What may change during a run is a function."""

    modules: nn.Module  # holds every weight and buffer that a loss reads
    ranks: Ranks
    record: Callable[[str, float], None]
    timesteps: Callable[[], int]
    progress: Callable[[], float]
    clipping: Callable[[], Clipping]
    compile: Callable[[], CompilePlan]
    warned_of: set[str] = field(default_factory=set)  # obstacles to compiling

    def refuse_or_warn(self, what: str, obstacle: str, consequence: str = "Training") -> None:
        """Say that something cannot be compiled: in an error if that was demanded, and otherwise once."""
        if self.compile().mode is True:
            raise SettingError(f'The {what} cannot be compiled: {obstacle}. Use compile="auto" or False.')
        if self.ranks.rank == 0 and obstacle not in self.warned_of:
            self.warned_of.add(obstacle)
            warn(f"{consequence} without compiling: {obstacle}.")


class Objective(NamedTuple):
    """A loss, the parameters that descend on it, and the target networks that follow them."""

    loss: Loss
    groups: list[ParameterGroup]
    targets: list[Target]
    clipping: Clipping


def split_outputs(result: Tensor | dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
    """The loss; all scalars, with the loss first; and the other tensors."""
    outputs = result if isinstance(result, dict) else {"loss": result}
    if "loss" not in outputs or outputs["loss"].ndim:
        raise SettingError('A loss must return a scalar tensor, or a dictionary that has one under "loss".')
    loss = outputs["loss"]
    # A keyword of the loss is a tensor when it is compiled, and otherwise a number.
    ordered = {
        name: value.detach() if isinstance(value, Tensor) else loss.new_full((), value, dtype=torch.float32)
        for name, value in {"loss": loss, **outputs}.items()
    }
    scalars = {name: value.float() for name, value in ordered.items() if not value.ndim}
    return loss, scalars, {name: value for name, value in ordered.items() if value.ndim}


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What gradients of this total norm are multiplied by."""
    return (norm + 1e-6).reciprocal_().mul_(max_norm).clamp_(max=1.0)
