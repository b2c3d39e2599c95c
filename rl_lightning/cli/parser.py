"""LightningCLI's parser, with errors of one or two lines."""

import re
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

import rl_lightning
from rl_lightning import networks, settings
from rl_lightning.errors import SettingError, suggest

_UNKNOWN_KEY = r"(?:[Kk]ey|[Oo]ption|accept(?: option)?) '([^']+)'(?: is not (?:expected|accepted))?$"
_UNKNOWN_OPTION = r"[Uu]nrecognized arguments: --?([^=\s]+)"
_UNKNOWN_IN_PART = r'key "(\w*(?:optimizer|scheduler|network|noise))".*There is no setting (\S+)'
_OWN_NAMES = "model trainer seed_everything ckpt_path threads monitor episodes config run_folder class_path init_args"
_NOISE = ("Subtypes:", "Errors:", "Expected a <class 'NoneType'>", "Does not validate against", "Given value type")


def algorithms() -> list[type]:
    """The library's algorithms. Importing them lets `--model PPO` find one by its name alone."""
    return [getattr(rl_lightning, name) for name in rl_lightning._ALGORITHMS]


class Parser(LightningArgumentParser):
    """Raises `SettingError` where the stock parser prints its whole usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if isinstance(ex, SettingError):
            raise ex
        raise SettingError(_condense(re.sub(r"Given value: (NestedArg|Namespace)\(.*", "", message)))

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """Without the lists of known subclasses, which run to hundreds of torch's modules."""
        return re.sub(r",\s+known\s+subclasses:[^)]*\)", ")", super().format_help(*args, **kwargs))


def _settings_of(classes: list[Any]) -> set[str]:
    return {name for cls in classes if isinstance(cls, type) for name in settings.parameters(cls.__mro__)}


def _unknown(key: str) -> str:
    """Names the first word of a dotted key that is no setting, or else the last, and what may have been meant."""
    public = [getattr(module, name) for module in (rl_lightning, networks) for name in module.__all__]
    words, known = key.split("."), _settings_of([Trainer, *public]) | set(_OWN_NAMES.split())
    wrong = next((i for i, word in enumerate(words) if word not in known), len(words) - 1)
    advice = settings.advice(words[wrong], known - {words[wrong]})
    return f"There is no setting {'.'.join(words[: wrong + 1])!r} here.{advice}"


def _misplaced(option: str) -> str | None:
    """For an option that lacks its `model.` or `trainer.`."""
    homes = [
        home for home, classes in (("model", algorithms()), ("trainer", [Trainer])) if option in _settings_of(classes)
    ]
    return f"There is no option --{option}. Did you mean --{homes[0]}.{option}?" if homes else None


def _condense(message: str) -> str:
    """The gist of the parser's message. A nested parser's error passes through here once for each level."""
    names = [cls.__name__ for cls in algorithms()]
    if re.search(r"required.*\bmodel\b|\bmodel\b.*required", message, re.IGNORECASE):
        return f"Give --config with a preset or a file, or --model with one of {', '.join(names)}."
    if found := re.search(_UNKNOWN_KEY, message, re.MULTILINE):
        return _unknown(found[1])
    if found := re.search(_UNKNOWN_OPTION, message):
        return _misplaced(found[1]) or _unknown(found[1])
    if found := re.search(_UNKNOWN_IN_PART, message, re.DOTALL):
        return f"{found[1]} has no setting {found[2]}. Its class must be named first, as in --model.{found[1]} CLASS."
    if found := re.search(r"There is no setting '[^']*' here\..*", message):
        return found[0]
    lines = [line.strip(" -") for line in message.splitlines()]
    text = " ".join(dict.fromkeys(line for line in lines if line and not line.startswith(_NOISE)))
    text = re.sub(r"<class '([\w.]+)'>", r"\1", re.sub(r'Parser key "([^"]+)":', r"\1:", text))
    if found := re.search(r"import path.*?: (\w+)\b", text):
        if near := suggest(found[1], names):
            return f"There is no algorithm {found[1]!r}.{near}"
        return f"{text:.300}"
    return f"{text:.400}"
