"""What a checkpoint may name without `trust=True`: importing a name from a stranger's file runs their code."""

import importlib.util
import re
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

from rl_lightning import parts
from rl_lightning.errors import CheckpointError, SettingError

_PACKAGES = (
    "rl_lightning.",
    "torch.nn.",
    "torch.optim.",
    "gymnasium.wrappers.",
    "gymnasium.envs.",
    "lightning.pytorch.",
)
_KINDS = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, gym.Env, parts.Part),
    *(Callback, Logger, Precision, Profiler, Strategy),
)


def _is_own(path: Any) -> bool:
    if not isinstance(path, str) or not path.startswith(_PACKAGES) or "._" in path:
        return False
    try:
        found = parts.import_path(path)
    except SettingError:
        return False
    return isinstance(found, type) and issubclass(found, _KINDS) and found.__module__.startswith(_PACKAGES)


def _could_be_imported(text: str) -> bool:
    if not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", text):
        return False
    try:
        return importlib.util.find_spec(text.partition(".")[0]) is not None  # finds, and imports nothing
    except ValueError:
        return True


def foreign_name(value: Any, key: Any = None) -> Any:
    """The first name in the settings that needs trust, or `None`."""
    if isinstance(value, dict):
        return next(filter(None, (foreign_name(item, name) for name, item in value.items())), None)
    if isinstance(value, list | tuple) and key != "class_path":
        return next(filter(None, (foreign_name(item, key) for item in value)), None)
    if isinstance(value, str) and (
        str(key).endswith("demonstrations") or (key in ("expert", "init_from", "model") and value.endswith(".ckpt"))
    ):
        return None  # read as a file, and never imported
    if key == "class_path" or (isinstance(value, str) and _could_be_imported(value)):
        return None if _is_own(value) else value
    return value if key in ("env", "eval_env") and isinstance(value, str) and ":" in value else None


def require_trusted(saved: dict[str, Any], path: Any) -> None:
    """Refuse saved settings that name code outside this package, torch, Gymnasium and Lightning."""
    if name := foreign_name(saved):
        raise CheckpointError(
            f"{path} names {name}, and opening it would import and run that code. "
            "If you trust the file, pass trust=True (--trust on the command line)."
        )
