"""What happens when an agent's class is called."""

import inspect
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any

from rl_lightning import compat, settings


class AgentMeta(ABCMeta):
    """Sends a call of the class to its `_construct`, so that something can follow the outermost `__init__`."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings.check_constructor(cls)
        compat.alias_hooks(cls, behave="select_action", assess="evaluate_actions")
        compat.alias_hooks(cls, pay_learned_rewards="store_scored_steps")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._construct(cls.checked_settings(args, kwargs))  # type: ignore[attr-defined]

    def checked_settings(cls, args: Sequence[Any], kwargs: settings.Settings) -> settings.Settings:
        """The arguments by name. A plain mixin may take some out of `**kwargs` without declaring them."""
        mixin = not isinstance(next(base for base in cls.__mro__ if "__init__" in vars(base)), AgentMeta)
        return settings.check(cls.__mro__, args, kwargs, cls.__name__, others=mixin)

    @property
    def __signature__(cls) -> inspect.Signature:
        """That of `__init__`, which `__call__` would hide from `help` and editors."""
        _, *parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters.values()
        return inspect.Signature(parameters, return_annotation=None)
