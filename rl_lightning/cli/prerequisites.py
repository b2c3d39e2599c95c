"""Settings written as `preset:NAME`: that preset is trained first, and its checkpoint takes their place."""

import os
from collections.abc import Callable
from typing import Any

PREFIX = "preset:"


def needs_any(value: Any) -> bool:
    """Whether a setting, or one nested in it, names a preset."""
    if isinstance(value, dict):
        return any(map(needs_any, value.values()))
    return isinstance(value, str) and value.startswith(PREFIX)


def fulfil(value: Any, train: Callable[[str], str], made: dict[str, str]) -> Any:
    """The settings with each preset's name replaced by what `train(name)` returns. `made` remembers those."""
    if not needs_any(value):
        return value
    if isinstance(value, dict):
        return {key: fulfil(item, train, made) for key, item in value.items()}
    # Lightning starts the other ranks by running the whole command again, with this process's variables.
    variable = f"RL_LIGHTNING_MADE_{value.encode().hex()}"
    if value not in made:
        inherited = os.environ.get(variable) if os.environ.get("LOCAL_RANK", "0") != "0" else None
        made[value] = os.environ[variable] = inherited or train(value.removeprefix(PREFIX))
    return made[value]
