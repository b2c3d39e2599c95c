"""One set of parameters with its optimiser, learning rate and scheduler."""

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from rl_lightning import parts, trust
from rl_lightning.errors import CheckpointError, SettingError, TrainingError
from rl_lightning.functional import Schedule, scheduled
from rl_lightning.state import State

OptimizerFactory = Callable[[Iterable], torch.optim.Optimizer]
SchedulerFactory = Callable[[torch.optim.Optimizer], LRScheduler]

_FUSED = (torch.optim.Adam, torch.optim.AdamW)


@dataclass(frozen=True)
class Optimization:
    """The settings `optimizer`, `learning_rate` and `lr_scheduler`, whose names start with `prefix`."""

    optimizer: OptimizerFactory
    learning_rate: Schedule
    lr_scheduler: SchedulerFactory | None = None
    prefix: str = ""

    def __post_init__(self) -> None:
        trust.require(self.optimizer, self.lr_scheduler)


class ParameterGroup:
    """Parameters that one optimiser trains. `start` creates it, once they are on their device."""

    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler | None = None

    def __init__(self, parameters: list[nn.Parameter], settings: Optimization) -> None:
        self.parameters, self.settings = parameters, settings
        self.on_a_line = isinstance(settings.learning_rate, tuple)
        if self.on_a_line and settings.lr_scheduler is not None:
            raise SettingError(f"Give {settings.prefix}learning_rate as one number when there is an lr_scheduler.")

    def start(self) -> None:
        settings, name = self.settings, f"{self.settings.prefix}optimizer"
        build, rate = parts.factory(name, settings.optimizer), scheduled(settings.learning_rate, 0.0)
        try:
            self.optimizer = build(self.parameters)
        except (TypeError, ValueError) as error:
            raise SettingError(f"{name} is built as {name}(parameters), which failed: {error}", name) from error
        if not isinstance(self.optimizer, torch.optim.Optimizer) or isinstance(self.optimizer, torch.optim.LBFGS):
            raise SettingError(f"{name} must build an Optimizer that needs no closure, not {type(self.optimizer)}.")
        default = inspect.signature(type(self.optimizer).__init__).parameters.get("lr")
        own, usual = self.optimizer.defaults.get("lr"), getattr(default, "default", inspect.Parameter.empty)
        given = "lr" in getattr(build, "keywords", ()) or usual not in (inspect.Parameter.empty, own)
        if given and own != rate:
            raise SettingError(f"{name} has lr={own}. Leave it out, and set {settings.prefix}learning_rate instead.")
        for group in self.optimizer.param_groups:
            group["lr"] = rate
            if type(self.optimizer) in _FUSED and group["fused"] is None and group["foreach"] is None:
                group["fused"] = self.parameters[0].device.type in _get_fused_kernels_supported_devices()
        if settings.lr_scheduler is not None:
            self._start_scheduler(f"{settings.prefix}lr_scheduler")

    def _start_scheduler(self, name: str) -> None:
        try:
            self.scheduler = parts.factory(name, self.settings.lr_scheduler)(self.optimizer)
        except (TypeError, ValueError) as error:
            raise SettingError(f"{name} is built as {name}(optimizer), which failed: {error}") from error
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise SettingError(f"{name} steps after every update, with no metric, so ReduceLROnPlateau cannot work.")

    def step_scheduler(self) -> None:
        assert self.scheduler is not None
        try:
            self.scheduler.step()
        except ValueError as error:
            raise TrainingError(f"{self.settings.prefix}lr_scheduler steps once for each update: {error}") from error

    def follow_line(self, progress: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = scheduled(self.settings.learning_rate, progress)

    def _identity(self) -> State:
        try:
            scheduler = parts.describe(self.settings.lr_scheduler)
        except parts.NotStorable:
            scheduler = None
        return {
            "optimizer": type(self.optimizer).__name__,
            "lr_scheduler": self.scheduler and type(self.scheduler).__name__,
            "lr_scheduler.init_args": scheduler.get("init_args") or {} if isinstance(scheduler, dict) else {},
        }

    def state_dict(self) -> State:
        state = self.optimizer.state_dict()
        scheduler = self.scheduler and _without_functions(self.scheduler.state_dict())
        learned = {"moments": state["state"], "groups": state["param_groups"], "scheduler": scheduler}
        return self._identity() | learned | {"rate": scheduled(self.settings.learning_rate, 0.0)}

    def load_state_dict(self, state: State) -> None:
        """Restore what was learned. Settings stay as they are now, so that an override takes effect."""
        for name, value in self._identity().items():
            saved = state[name]
            if any(saved[k] != value[k] for k in value.keys() & saved.keys()) if "args" in name else saved != value:
                raise CheckpointError(
                    f"The run has {self.settings.prefix}{name} {saved}, and cannot resume with {value}. "
                    "To start a new run from these weights, use init_from."
                )
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": copy.deepcopy(state["moments"]), "param_groups": groups})
        if self.scheduler is not None:
            factor = scheduled(self.settings.learning_rate, 0.0) / state["rate"] if state["rate"] else 1.0
            self.scheduler.load_state_dict(_scale_rates(state["scheduler"], factor))
            for group, saved in zip(self.optimizer.param_groups, state["groups"], strict=True):
                group["lr"] = saved["lr"] * factor
                if "max_momentum" in saved:  # cyclic schedulers move the momentum too
                    group.update({key: saved[key] for key in ("betas", "momentum") if key in saved})


def _without_functions(state: State) -> State:
    return {key: value for key, value in state.items() if not callable(value)}


def _scale_rates(state: State, factor: float) -> State:
    scaled: State = {key: [rate * factor for rate in state[key]] for key in ("base_lrs", "_last_lr") if key in state}
    if "_schedulers" in state:
        scaled["_schedulers"] = [_scale_rates(inner, factor) for inner in state["_schedulers"]]
    return state | scaled
