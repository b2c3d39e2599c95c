"""The errors whose message is all that a user needs. The command line prints them without a traceback."""

import difflib
import logging
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class Error(Exception):
    """Base of the library's errors."""


class SettingError(Error, ValueError):
    """A setting, space or input that cannot work. `key` is the setting at fault, such as "memory.n_steps", if known."""

    def __init__(self, message: str = "", key: str = "") -> None:
        super().__init__(message)
        self.key = key


class CheckpointError(Error, ValueError):
    """A checkpoint that cannot be read, trusted, written or fitted to the agent."""


class TrainingError(Error, RuntimeError):
    """A fault during a run, such as a non-finite observation or loss."""


@contextmanager
def about(key: str) -> Iterator[None]:
    """A `SettingError` from within concerns this setting, or one inside it."""
    try:
        yield
    except SettingError as error:
        error.key = f"{key}.{error.key}".rstrip(".")
        raise


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that proposes the nearest known word; empty if none is near."""
    lowered = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), lowered, n=1)
    return f" Did you mean {lowered[near[0]]}?" if near else ""


def install_hint(extra: str) -> str:
    return f'Install it from a checkout of rl_lightning with: {sys.executable} -m pip install ".[{extra}]"'


def require_extra(module: str, extra: str, user: str) -> ModuleType:
    """An optional module, or else an error that says who needs it and how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise SettingError(f"{user} needs the package {module}. {install_hint(extra)}") from None


def warn(message: str) -> None:
    """Say one line that the user should know. It goes to the `rl_lightning` logger, and so by default to stderr."""
    logging.getLogger("rl_lightning").warning(message)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings and logs, such as torch's notes on its own internals while it compiles or exports."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def printable(text: object) -> str:
    """On one line, and with nothing that steers a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], str(text))


def say(text: str) -> None:
    """Print, with an escape for each letter that the terminal lacks, such as an emoji."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
