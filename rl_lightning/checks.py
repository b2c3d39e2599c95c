"""Rules for settings. Each takes a name and a value, and returns the value in its plain form or raises."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, TypeVar

from rl_lightning.errors import SettingError

Plain = TypeVar("Plain")
Check = Callable[[str, Any], Plain]


@dataclass(frozen=True, repr=False)
class Rule(Generic[Plain]):
    """A check that can also stand in a signature, as in `tau: Annotated[float, checks.fraction]`."""

    check: Check[Plain]
    wanted: str = ""  # for the command line's help

    def __call__(self, name: str, value: Any) -> Plain:
        return self.check(name, value)

    def __repr__(self) -> str:
        return self.wanted or self.check.__name__.strip("_")


def refuse(name: str, value: Any, wanted: str) -> SettingError:
    """The error for a setting that is not what is wanted."""
    return SettingError(f"{name} must be {wanted}, not {value!r}.", key=name)


def _number(wanted: str, holds: Callable[[float], bool], convert: Callable[[Any], Plain]) -> Rule[Plain]:
    def rule(name: str, value: Any) -> Plain:
        finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
        if not (finite and holds(float(value))):
            raise refuse(name, value, wanted)
        return convert(value)

    return Rule(rule, wanted)


def whole(least: int) -> Rule[int]:
    """A whole number from `least` up. `1e5` counts as one."""
    return _number(f"a whole number of at least {least}", lambda x: x >= least and x.is_integer(), int)


count = whole(1)
number = _number("a finite number", lambda x: True, float)
positive = _number("a number above 0", lambda x: x > 0, float)
non_negative = _number("a number of at least 0", lambda x: x >= 0, float)
fraction = _number("a number from 0 to 1", lambda x: 0 <= x <= 1, float)


@Rule
def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise refuse(name, value, "true or false")
    return bool(value)


@Rule
def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise refuse(name, value, "a dictionary")
    return dict(value)


def one_of(*options: Plain) -> Rule[Plain]:

    def rule(name: str, value: Plain) -> Plain:
        if value not in options:
            raise refuse(name, value, f"one of {', '.join(map(repr, options))}")
        return options[options.index(value)]

    return Rule(rule)


def list_of(item: Check[Plain]) -> Rule[list[Plain]]:
    """A list whose entries each obey a rule."""

    def rule(name: str, value: list[Plain]) -> list[Plain]:
        if not isinstance(value, list | tuple):
            raise refuse(name, value, "a list")
        return [item(f"Each entry of {name}", entry) for entry in value]

    return Rule(rule, f"each {item!r}" if isinstance(item, Rule) else "a list")


@Rule
def interval(name: str, value: tuple[float, float]) -> tuple[float, float]:
    """`[lowest, highest]`."""
    if not isinstance(value, list | tuple) or len(value) != 2 or number(name, value[0]) > number(name, value[1]):
        raise refuse(name, value, "[lowest, highest]")
    return float(value[0]), float(value[1])


def schedule(item: Check[float]) -> Rule[float | tuple[float, float]]:
    """A number, or `[start, end]` for a straight line over the budget."""

    def rule(name: str, value: float | tuple[float, float]) -> float | tuple[float, float]:
        if isinstance(value, list | tuple) and len(value) == 2:
            return item(name, value[0]), item(name, value[1])
        if isinstance(value, list | tuple) or callable(value):
            raise refuse(name, value, "a number, or [start, end] for a straight line")
        return item(name, value)

    return Rule(rule, repr(item))
