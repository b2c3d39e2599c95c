"""Earlier names that keep working: modules that moved, and hooks that were renamed."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDERS = {
    "bases": "agent fixed_data gradient_agent learned_reward normalization off_policy on_policy",
    "loop": "dataset lightning_internals progress run signals statistics trainer_checks",
    "data": "demonstrations env_demonstrations experts",
    "store": "checkpoints",
    "output": "exporting",
    "update": "compiled optimizers update_rules updater",
    "compiling": "tracing",
    "collect": "collector environments evaluation spaces vector",
}
# For each earlier module, the modules that now have its contents.
MOVED = {f"core.{name}": [f"core.{folder}.{name}"] for folder, names in _FOLDERS.items() for name in names.split()} | {
    "core.actor_critic": ["core.bases.gradient_agent"],
    "core.loading": ["core.store.records", "core.store.loading", "core.bases.agent"],
    "core.ranks": ["ranks"],
    "core.recording": ["core.collect.restoring"],
    "core.settings": ["settings"],
    "core.trainer_hooks": ["core.loop.lifecycle"],
    "core.video": [],
    "core.video.camera": ["core.output.camera"],
    "core.video.films": ["core.output.video"],
    "core.video.window": ["core.output.window"],
    "metareasoning.tree_information": ["envs.deliberation.tree_information"],
    "rewards.reward_model": ["rewards.offline_gan"],
}


class MovedModules(MetaPathFinder, Loader):
    """Imports an earlier module as one with the contents of its successors."""

    def find_spec(self, name: str, *place: Any, **target: ModuleType | None) -> ModuleSpec | None:
        moved = name.startswith("rl_lightning.") and name.partition(".")[2] in MOVED
        return ModuleSpec(name, self, is_package=name.endswith("video")) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(f"rl_lightning.{home}") for home in MOVED[module.__name__.partition(".")[2]]]
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


def _called_alike(*methods: Callable[..., Any]) -> bool:
    """False for a hook and a subclass's own helper that needs another number of arguments."""
    first, second = (inspect.signature(method).parameters.values() for method in methods)
    shared = {p.name for p in first} & {p.name for p in second}
    counts = {sum(p.default is p.empty or p.name in shared for p in each) for each in (first, second)}
    return len(counts) == 1 or any(p.kind is p.VAR_POSITIONAL for p in (*first, *second))


def alias_hooks(cls: type, **renamed: str) -> None:
    """Give a new class each `old="new"` hook under both names, so that either can be called or overridden."""
    for names in renamed.items():
        nearest = vars(next((base for base in cls.__mro__ if vars(base).keys() & names), cls))
        for name, other in (names, names[::-1]):
            own, inherited = getattr(cls, name, None), getattr(cls, other, None)
            if nearest.keys() & names == {name} and callable(own) and _called_alike(own, inherited or own):
                setattr(cls, other, nearest[name])
