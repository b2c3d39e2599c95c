"""Where a name becomes code, and what a checkpoint may name without `trust=True`.

Text from such a checkpoint is marked as it is read, and carries its mark wherever it is passed: into a part's
arguments, a worker process, or an agent that starts from its weights. Nothing in the file can remove the mark.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from rl_lightning.errors import CheckpointError, SettingError, suggest

_PACKAGES = "rl_lightning.", "torch.nn.", "torch.optim.", "gymnasium.wrappers.", "gymnasium.envs.", "lightning.pytorch."
# By name, since environments use this module and import no torch.
_KINDS = {"Module", "Optimizer", "LRScheduler", "Env", "Part"}
_KINDS |= {"Callback", "Logger", "Precision", "Profiler", "Strategy"}  # the Trainer's


class Untrusted(str):
    """Text from the file `source`."""

    source: str


def mark(value: Any, source: str, vouched_for: Callable[[str], bool] = lambda text: False) -> Any:
    """A file's settings with their text marked. A foreign `class_path` is refused now, not only once it is needed."""
    if isinstance(value, str) and not vouched_for(value):
        value = Untrusted(value)
        value.source = source
    elif isinstance(value, dict):
        value = {mark(key, source, vouched_for): mark(item, source, vouched_for) for key, item in value.items()}
        require(value.get("class_path"))
    elif type(value) in (list, tuple, set):
        value = type(value)(mark(item, source, vouched_for) for item in value)
    return value


def is_own(path: str) -> bool:
    """Whether a path names a network, optimiser, environment or other part of this package or of one it stands on."""
    if not path.startswith(_PACKAGES) or "._" in path:
        return False
    try:
        found = import_path(str(path))
    except SettingError:
        return False
    known = isinstance(found, type) and found.__module__.startswith(_PACKAGES)
    return known and any(base.__name__ in _KINDS for base in found.__mro__)


def require(*names: Any) -> None:
    """Refuse marked text that names foreign code."""
    for name in names:
        if isinstance(name, Untrusted) and not is_own(name):
            raise CheckpointError(
                f"{name.source} names {name:.200}, and using it would import and run that code. "
                "If you trust the file, pass trust=True (--trust on the command line)."
            )


def import_path(path: str) -> Any:
    """The object at an import path. Every path that a setting gives is imported here."""
    require(path)
    module, _, name = path.rpartition(".") if isinstance(path, str) else ("", "", "")
    if not module or module.startswith("."):
        raise SettingError(f"{path!r} is not an import path. Write it in full, such as torch.optim.AdamW.")
    try:
        home = import_module(module)
    except ImportError as error:
        raise SettingError(f"Cannot import {path}: {error}.") from None
    if not hasattr(home, name):
        raise SettingError(f"{module} has no {name}.{suggest(name, dir(home))}")
    return getattr(home, name)


def imported(path: str) -> Any:
    """The object at a path whose module is imported already, or else `None`."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def env_id(name: str) -> str:
    """An id that may go to Gymnasium, which imports the module of a "module:Id"."""
    require(name if ":" in name else None)
    return str(name)
