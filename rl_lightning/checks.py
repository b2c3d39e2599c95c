"""Rules for settings. Each takes a name and a value, and returns the value in its plain form or raises."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from rl_lightning.errors import SettingError

Rule = Callable[[str, Any], Any]


def refuse(name: str, value: Any, wanted: str) -> SettingError:
    """The error for a setting that is not what is wanted."""
    return SettingError(f"{name} must be {wanted}, not {value!r}.")


def _number(wanted: str, holds: Callable[[float], bool], convert: type = float) -> Rule:
    def rule(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
            raise refuse(name, value, wanted)
        if not holds(float(value)):
            raise refuse(name, value, wanted)
        return convert(value)

    return rule


def whole(least: int) -> Rule:
    """A whole number from `least` up. `1e5` counts as one."""
    return _number(f"a whole number of at least {least}", lambda x: x >= least and x.is_integer(), int)


count = whole(1)
number = _number("a finite number", lambda x: True)
positive = _number("a number above 0", lambda x: x > 0)
non_negative = _number("a number of at least 0", lambda x: x >= 0)
fraction = _number("a number from 0 to 1", lambda x: 0 <= x <= 1)


def flag(name: str, value: Any) -> bool:
    """True or false."""
    if value not in (True, False):
        raise refuse(name, value, "true or false")
    return bool(value)


def mapping(name: str, value: Any) -> dict[str, Any]:
    """A dictionary of keyword arguments."""
    if not isinstance(value, dict):
        raise refuse(name, value, "a dictionary")
    return dict(value)


def one_of(*options: Any) -> Rule:
    """One of a few values."""

    def rule(name: str, value: Any) -> Any:
        if value not in options:
            raise refuse(name, value, f"one of {', '.join(map(repr, options))}")
        return options[options.index(value)]

    return rule


def list_of(item: Rule) -> Rule:
    """A list whose entries each obey a rule."""

    def rule(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise refuse(name, value, "a list")
        return [item(f"Each entry of {name}", entry) for entry in value]

    return rule


def interval(name: str, value: Any) -> tuple[float, float]:
    """`[lowest, highest]`."""
    if not isinstance(value, list | tuple) or len(value) != 2 or number(name, value[0]) > number(name, value[1]):
        raise refuse(name, value, "[lowest, highest]")
    return float(value[0]), float(value[1])


def schedule(item: Rule) -> Rule:
    """A number, or `[start, end]` for a straight line over the budget."""

    def rule(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == 2:
            return tuple(item(name, end) for end in value)
        if isinstance(value, list | tuple) or callable(value):
            raise refuse(name, value, "a number, or [start, end] for a straight line")
        return item(name, value)

    return rule
