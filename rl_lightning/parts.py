"""Parts given as classes, objects or `class_path` dictionaries, and the plain form in which files hold them."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from rl_lightning import settings
from rl_lightning.errors import SettingError, about
from rl_lightning.settings import Settings
from rl_lightning.trust import Untrusted, import_path

Kind = TypeVar("Kind")
# A part as a setting: a class or function, its import path, or a `class_path` dictionary.
Choice = Callable[..., Any] | str | Settings

# A public class is stored under its public name, so that moving it between files breaks no checkpoint.
_OWN = ("", ".networks", ".memory", ".imitation", ".rewards", ".metareasoning", ".envs", ".envs.dialogue")
PUBLIC_MODULES = (*(f"rl_lightning{name}" for name in _OWN), "torch.nn", "torch.optim", "gymnasium.wrappers")


class Part:
    """An object whose settings are checked by the rules in its signature, and kept so that a checkpoint holds them."""

    init_args: Settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        settings.check_constructor(cls, always=cls.__module__.startswith("rl_lightning."))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        signature = inspect.signature(cls.__init__)
        try:
            bound = signature.bind_partial(None, *args, **kwargs)
        except TypeError:
            settings.check(cls.__mro__, args, kwargs, cls.__name__)  # it can say what may have been meant
            raise
        bound.apply_defaults()
        part.init_args = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is not inspect.Parameter.VAR_POSITIONAL:
                part.init_args.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
        return part

    def fresh(self) -> Self:
        """A new part with the same settings and no state, so that two agents never share one."""
        return type(self)(**self.init_args)


class NotStorable(Exception):
    """The value has no plain form: a lambda or a live environment, for instance."""


def is_spec(value: Any) -> bool:
    """Whether the value is a `{"class_path": ..., "init_args": ...}` dictionary."""
    return isinstance(value, dict) and "class_path" in value


def path_of(target: Callable[..., Any]) -> str:
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "")
    for home in (*PUBLIC_MODULES, module or ""):
        if home in sys.modules and getattr(sys.modules[home], name, None) is target:
            return f"{home}.{name}"
    raise NotStorable


def describe(value: Any) -> Any:
    """The plain form of a setting: numbers, text, arrays, lists, dictionaries and `class_path` dictionaries."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Untrusted):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if inspect.ismodule(value):  # of a PettingZoo environment
        return value.__name__
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return type(value)(describe(item) for item in value)
    if isinstance(value, dict):
        return {describe(key): describe(item) for key, item in value.items()}
    if isinstance(value, Part):
        return {"class_path": path_of(type(value)), "init_args": describe(value.init_args)}
    if isinstance(value, functools.partial) and not value.args:
        return {"class_path": path_of(value.func), "init_args": describe(value.keywords)}
    if inspect.isclass(value) or inspect.isfunction(value):
        return {"class_path": path_of(value)}
    raise NotStorable


def describe_all(given: Settings) -> Settings:
    """Settings in the form that files hold. One that has no such form is marked as unsaved."""
    described = {}
    for name, value in given.items():
        try:
            described[str(name)] = describe(value)
        except NotStorable:
            described[str(name)] = {"unsaved": type(value).__name__}
    return described


def factory(name: str, value: Any) -> Callable[..., Any]:
    """What builds a part, from a class or function, its import path, or a `class_path` dictionary."""
    if isinstance(value, str):
        value = {"class_path": value}
    if is_spec(value):
        if unknown := set(value) - {"class_path", "init_args", "dict_kwargs"}:
            raise SettingError(f"{name} has {sorted(unknown)} beside class_path. Put arguments under init_args.")
        arguments = {**(value.get("init_args") or {}), **(value.get("dict_kwargs") or {})}
        value = import_path(value["class_path"])
        if arguments and callable(value):
            value = functools.partial(value, **_build_nested(name, arguments))
    if not callable(value):
        raise SettingError(f"{name} must be a class, a function or a class_path dictionary, not {value!r}.")
    if isinstance(value, functools.partial):
        try:
            inspect.signature(value.func).bind_partial(*value.args, **value.keywords)
        except TypeError as error:
            raise SettingError(f"{name}: {getattr(value.func, '__name__', 'it')} {error}.") from None
    return value


def instance(name: str, value: Kind | Choice, kind: type[Kind]) -> Kind:
    """A new part of the given kind, from one like it, a class or a dictionary."""
    if isinstance(value, dict) and not is_spec(value):
        value = {"class_path": path_of(kind), "init_args": value.get("init_args", value)}
    with about(name):
        part = value.fresh() if isinstance(value, Part) else factory(name, value)()
        if not isinstance(part, kind):
            raise SettingError(f"{name} must be a {kind.__name__}, not a {type(part).__name__}.")
    return part


def _build_nested(name: str, value: Any) -> Any:
    """Build the parts among a part's arguments. One without `init_args`, or with too few, stays a factory."""
    if is_spec(value):
        build = factory(name, value)
        try:
            inspect.signature(build).bind()
        except (TypeError, ValueError):
            return build
        return build() if "init_args" in value else build
    if isinstance(value, dict):
        return {key: _build_nested(name, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_build_nested(name, item) for item in value]
    return value
