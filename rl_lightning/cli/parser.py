"""LightningCLI's parser, with errors of one or two lines."""

import re
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

import rl_lightning
from rl_lightning.core import settings
from rl_lightning.errors import SettingError, suggest


def algorithms() -> list[type]:
    """The library's algorithms. Importing them lets `--model PPO` find one by its name alone."""
    return [getattr(rl_lightning, name) for name in rl_lightning._ALGORITHMS]


class Parser(LightningArgumentParser):
    """Raises `SettingError` where the stock parser prints its whole usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if isinstance(ex, SettingError):
            raise ex
        raise SettingError(_condense(message))


def _known_names() -> set[str]:
    classes: list[Any] = [*algorithms(), Trainer]
    names = {name for cls in classes for name in settings.parameters(cls)}
    return names | {"model", "trainer", "seed_everything", "ckpt_path", "threads", "monitor", "episodes", "config"}


def _condense(message: str) -> str:
    names = ", ".join(cls.__name__ for cls in algorithms())
    if re.search(r"required.*\bmodel\b|\bmodel\b.*required", message, re.IGNORECASE):
        return f"Give --config with a preset or a file, or --model with one of {names}."
    if found := re.search(
        r"(?:[Kk]ey|[Oo]ption|nested key|accept(?: option)?) '([^']+)'(?: is not (?:expected|accepted))?$",
        message,
        re.MULTILINE,
    ) or re.search(r"[Uu]nrecognized arguments: --?([^=\s]+)", message):
        name = found[1].rpartition(".")[2]
        return f"There is no setting {found[1]!r} here.{suggest(name, _known_names() - {name})}"
    lines = [line.strip(" -") for line in message.splitlines()]
    noise = ("Subtypes:", "Errors:", "Expected a <class 'NoneType'>", "Does not validate against", "Given value type")
    text = " ".join(dict.fromkeys(line for line in lines if line and not line.startswith(noise)))
    text = re.sub(r"<class '([\w.]+)'>", r"\1", re.sub(r"Parser key \"([^\"]+)\":", r"\1:", text))
    if found := re.search(r"import path.*?: (\w+)\b", text):
        return f"{text:.300}{suggest(found[1], names.split(', '))}"
    return f"{text:.400}"
