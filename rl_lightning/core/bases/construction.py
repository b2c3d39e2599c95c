"""What happens when an agent's class is called."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from rl_lightning import compat, settings


class AgentMeta(type(Protocol)):  # type: ignore[misc]  # so that an agent may also be an ABC or fulfil a Protocol
    """Sends a call of the class to its `_construct`, so that something can follow the outermost `__init__`."""

    _is_protocol = False  # Python 3.11's isinstance reads it

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings.check_constructor(cls, always=True)
        compat.alias_hooks(cls, behave="select_action", assess="evaluate_actions")
        compat.alias_hooks(cls, pay_learned_rewards="store_scored_steps")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._construct(cls.checked_settings(args, kwargs))

    def checked_settings(cls, args: Sequence[Any], kwargs: settings.Settings) -> settings.Settings:
        classes = [base for base in cls.__mro__ if "__init__" in vars(base)]
        mixins = [isinstance(base, AgentMeta) for base in classes].index(True)
        return settings.check(classes, args, kwargs, cls.__name__, mixins)

    @property
    def __signature__(cls) -> inspect.Signature:
        """That of `__init__`, which `__call__` would hide from `help` and editors."""
        _, *parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters.values()
        return inspect.Signature(parameters, return_annotation=None)
