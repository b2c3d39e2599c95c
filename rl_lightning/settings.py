"""Settings are a constructor's arguments, and each one's rule stands in its annotation: `tau: Fraction = 0.005`."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, TypeVar, Union, get_args, get_origin

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.errors import SettingError, suggest

Settings = dict[str, Any]  # by name
Constructor = TypeVar("Constructor", bound=Callable[..., None])


class ClassPath(dict[str, Any]):
    """A `class_path` dictionary that need not have all the arguments, since `env_kwargs` may have the rest."""


EnvChoice = str | ClassPath | Callable[[], gym.Env] | gym.vector.VectorEnv
Count = Annotated[int, checks.count]
Whole = Annotated[int, checks.whole(0)]
Number = Annotated[float, checks.number]
Positive = Annotated[float, checks.positive]
NonNegative = Annotated[float, checks.non_negative]
Fraction = Annotated[float, checks.fraction]
Interval = Annotated[tuple[float, float], checks.interval]
Widths = list[Count]  # a rule on the whole list would hide it from the parser, and so its `+=`
Keywords = Annotated[Settings, checks.mapping]
# A number, or [start, end] over the budget.
NumberSchedule = Annotated[float | tuple[float, float], checks.schedule(checks.number)]
Rate = Annotated[float | tuple[float, float], checks.schedule(checks.non_negative)]
FractionSchedule = Annotated[float | tuple[float, float], checks.schedule(checks.fraction)]

_ELSEWHERE = {  # Stable-Baselines3's settings that have another place here
    "policy": "The network follows the observation space.",
    "policy_kwargs": "Give net_arch, activation, network or optimizer directly.",
    "activation_fn": "Give activation.",
    "n_steps": "For n-step returns in replay, give memory=ReplayMemory(n_steps=...).",
    "replay_buffer_class": "Give memory=ReplayMemory(...), with hindsight=True for HerReplayBuffer.",
    **dict.fromkeys(
        ("lstm_hidden_size", "n_lstm_layers"),
        "Give network=partial(rl_lightning.networks.LSTM, hidden_size=..., num_layers=...).",
    ),
    "shared_lstm": "Give share_features_extractor.",
    "enable_critic_lstm": "For a critic without an LSTM, give critic_network=rl_lightning.networks.MLP.",
    "use_sde_at_warmup": 'Give warmup_policy="agent".',
    "seed": "Seed with lightning.seed_everything, or --seed_everything.",
    "device": "That is the Trainer's accelerator.",
    "tensorboard_log": "That is the Trainer's default_root_dir.",
    "verbose": "That is the Trainer's enable_progress_bar.",
}


def advice(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, on what to give in place of an unknown setting; empty if there is none."""
    return f" {_ELSEWHERE[name]}" if name in _ELSEWHERE else suggest(name, known)


class Unsaved:
    """Stands in for a setting that a checkpoint could not hold, and raises if it is needed."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SettingError(
            f"The checkpoint could not hold {self.name}, which was a lambda, a local definition or a live object. "
            f"Give it again: rl_lightning.load(path, {self.name}=...)."
        )


def is_unsaved(value: Any) -> bool:
    """Whether a setting's plain form only marks its absence."""
    return isinstance(value, dict) and set(value) == {"unsaved"}


def options(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def _stated_rule(kinds: tuple[Any, ...]) -> checks.Rule | None:
    return next((r for kind in kinds for r in getattr(kind, "__metadata__", ()) if isinstance(r, checks.Rule)), None)


def _rule(parameter: Parameter, implied: bool) -> checks.Rule | None:
    """The rule in an annotation. With `implied`, `bool`, `Literal` and `list` are rules too."""
    kinds = options(parameter.annotation)
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    rule, (first, *others) = _stated_rule(kinds), kinds
    if get_origin(first) is list and others in ([], [type(None)]):
        entries = _stated_rule(get_args(first))
        rule = checks.list_of(entries or (lambda _, entry: entry)) if entries or implied else None
    if rule is None and implied and all(kind in (bool, type(None)) or get_origin(kind) is Literal for kind in kinds):
        rule = checks.one_of(*[True, False] * (bool in kinds), *words) if words else checks.flag
    if rule is None:
        return None
    exempt = [*words, *[None] * (type(None) in kinds or parameter.default is None)]
    return checks.Rule(lambda name, item: item if isinstance(item, str | None) and item in exempt else rule(name, item))


class Setting(NamedTuple):
    """An argument of a constructor, and its rule if it has one."""

    parameter: Parameter
    rule: checks.Rule | None


@functools.cache
def _declared(init: Callable[..., None]) -> list[Setting]:
    signature, ours = inspect.signature(init), str(getattr(init, "__module__", "")).startswith("rl_lightning.")
    with suppress(NameError, AttributeError, TypeError):  # postponed annotations may name what only a checker imports
        signature = inspect.signature(init, eval_str=True)
    return [Setting(each, _rule(each, ours)) for each in list(signature.parameters.values())[1:]]


def parameters(classes: Sequence[type]) -> dict[str, Setting]:
    """The settings of a chain of classes, as far as `**kwargs` leads, less those in a class's `fixed_settings`."""
    found: dict[str, Setting] = {}
    fixed: set[str] = set()
    for base in (base for base in classes if "__init__" in vars(base)):
        declared = _declared(vars(base)["__init__"])
        for setting in declared:
            name, kind = setting.parameter.name, setting.parameter.kind
            if kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL) and name not in fixed:
                found.setdefault(name, setting)
        if not any(setting.parameter.kind is Parameter.VAR_KEYWORD for setting in declared):
            break
        fixed.update(vars(base).get("fixed_settings", ()))
    return found


def defaults(cls: type) -> Settings:
    known = (setting.parameter for setting in parameters(cls.__mro__).values())
    return {each.name: each.default for each in known if each.default is not each.empty}


def check(classes: Sequence[type], args: Sequence[Any], kwargs: Settings, owner: str, mixins: int = 0) -> Settings:
    """The arguments by name, checked and plain. The first `mixins` classes may take or rewrite undeclared ones."""
    known = parameters(classes)
    positional = [name for name, setting in known.items() if setting.parameter.kind is not Parameter.KEYWORD_ONLY]
    if len(args) > len(positional) or kwargs.keys() & set(positional[: len(args)]):
        hint = f" {_ELSEWHERE['policy']}" if str(args[0]).endswith("Policy") else ""
        allowed = f"only {', '.join(positional)}" if positional else "nothing"
        raise SettingError(f"{owner} takes {allowed} by position. Name its other settings.{hint}")
    given = dict(zip(positional, args, strict=False)) | kwargs
    for name, value in given.items():
        if name not in known and not mixins:
            raise SettingError(f"{owner} has no setting {name!r}.{advice(name, known)}", key=name)
        if name in known and (rule := known[name].rule) is not None and not isinstance(value, Unsaved):
            try:
                given[name] = rule(name, value)
            except SettingError as error:
                if not mixins or name in parameters(classes[:mixins]):
                    raise SettingError(str(error), key=name) from None
    return given


def checked(init: Constructor) -> Constructor:
    """Make a constructor apply its rules, also to what a subclass passes on."""

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        classes = type(self).__mro__
        own = next(i for i, cls in enumerate(classes) if vars(cls).get("__init__") is construct)
        given = check(classes[own:], args, kwargs, type(self).__name__)
        # An agent notes what a subclass passes on without declaring it, since it will do so again when it is loaded.
        vars(self).get("_passed_on", set()).update(given.keys() - parameters(classes[:own]).keys())
        init(self, **given)

    return construct  # type: ignore[return-value]


def check_constructor(cls: type, always: bool) -> None:
    """Apply `checked` to a new class's constructor: always, or only if it states a rule."""
    if (init := vars(cls).get("__init__")) and (always or any(setting.rule for setting in _declared(init))):
        cls.__init__ = checked(init)  # type: ignore[misc]


def _with_settings(wrapper: Callable[..., None], init: Constructor, added: list[Parameter], help: str) -> Constructor:
    """A constructor's wrapper, whose signature and docstring show the settings that it adds."""
    *own, rest = inspect.signature(init).parameters.values()
    functools.update_wrapper(wrapper, init).__doc__ = f"\n{inspect.getdoc(init) or 'Args:'}{help}"
    vars(wrapper)["__signature__"] = inspect.Signature([*own, *added, rest], return_annotation=None)
    return wrapper  # type: ignore[return-value]


def including(method: Callable[..., None]) -> Callable[[Constructor], Constructor]:
    """Give a constructor a method's arguments too, with their help, and call the method with them once it is done."""
    _, *group = inspect.signature(method).parameters.values()

    def extend(init: Constructor) -> Constructor:
        def construct(self: Any, *args: Any, **kwargs: Any) -> None:
            taken = {each.name: kwargs.pop(each.name) for each in group if each.name in kwargs}
            init(self, *args, **kwargs)
            method(self, **taken)

        return _with_settings(construct, init, group, str(inspect.getdoc(method)).partition("Args:")[2])

    return extend


def with_defaults(parent: type, **changed: Any) -> Callable[[Constructor], Constructor]:
    """Give a constructor other defaults for some of its parent's settings, which keep their rules and their help."""
    added = [parameters(parent.__mro__)[name].parameter.replace(default=changed[name]) for name in changed]
    docs = "\n".join(inspect.getdoc(vars(base).get("__init__")) or "" for base in parent.__mro__)
    help = "".join(entry for name in changed for entry in re.findall(rf"\n {{4}}{name}: .*(?:\n {{8}}.*)*", docs)[:1])
    return lambda init: _with_settings(lambda *args, **kwargs: init(*args, **changed | kwargs), init, added, help)


def differ(old: Any, new: Any) -> bool:
    """Whether two recorded settings differ. An argument that the parser has filled in as `None` is no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        return any(differ(old.get(key), new.get(key)) for key in old.keys() | new.keys())
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(differ, old, new))
    return not np.array_equal(old, new) if np.ndarray in (type(old), type(new)) else bool(old != new)
