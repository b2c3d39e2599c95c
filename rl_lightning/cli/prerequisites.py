"""Settings written as `preset:NAME`: that preset is trained first, and its checkpoint takes their place."""

import os
import re
from collections.abc import Callable
from typing import Any

from rl_lightning.errors import about
from rl_lightning.trust import Untrusted

PREFIX = "preset:"


def needs_any(value: Any) -> bool:
    """Whether a setting, or one nested in it, names a preset. A checkpoint's word is not taken for that."""
    if isinstance(value, dict):
        return any(map(needs_any, value.values()))
    return isinstance(value, str) and value.startswith(PREFIX) and not isinstance(value, Untrusted)


def fulfil(value: Any, train: Callable[[str], str], made: dict[str, str]) -> Any:
    """The settings with each preset's name replaced by what `train(name)` returns. `made` remembers those."""
    if not needs_any(value):
        return value
    if isinstance(value, dict):
        value = dict(value)
        for key in value:
            with about(key):
                wants_replay = key == "demonstrations" and needs_any(value[key])  # which best.ckpt lacks
                value[key] = fulfil(value[key], train, made)
                value[key] = re.sub(r"best\.ckpt$", "last.ckpt", value[key]) if wants_replay else value[key]
        return value
    # Lightning starts the other ranks by running the whole command again, with this process's variables.
    variable = f"RL_LIGHTNING_MADE_{value.encode().hex()}"
    if value not in made:
        inherited = os.environ.get(variable) if os.environ.get("LOCAL_RANK", "0") != "0" else None
        made[value] = os.environ[variable] = inherited or train(value.removeprefix(PREFIX))
    return made[value]
