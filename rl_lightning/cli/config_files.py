"""Reads YAML as people save it, and tidies settings into the form that the parser takes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.errors import SettingError
from rl_lightning.files import read_text

FORMAT_VERSION = 1
_EXPONENT_FORM = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, and refuses a key that is given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for i, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:i]):
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+0123456789."))


def read(path: Path) -> dict[str, Any]:
    """The settings in a file."""
    try:
        config = yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if r"\t" in str(error.problem) else ""
        if error.context_mark and error.problem_mark and error.context_mark.line < error.problem_mark.line:
            hint = f", {error.context} that begins in line {error.context_mark.line + 1}"
            raise SettingError(f"{path}{line}: {error.problem}{hint}.") from None
        raise SettingError(f"{path}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise SettingError(f"Cannot read {path} as YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(config, dict):
        raise SettingError(f"{path} must hold settings such as `model:` and `trainer:`, not {config!r:.60}.")
    if config.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SettingError(
            f"{path} has format_version {config['format_version']}, and this release reads {FORMAT_VERSION}. "
            "Upgrade rl_lightning."
        )
    return config


def _entries(node: Any) -> Iterator[tuple[str, str | None, int]]:
    """Each key, its value if that is a single one, and its line."""
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        key, value = item if isinstance(item, tuple) else (None, item)
        single = value.value if isinstance(value, yaml.ScalarNode) else None
        yield str(key.value) if key else "", single, (key or value).start_mark.line + 1
        yield from _entries(value)


def line_behind(message: str, path: Path, typed: set[str]) -> int | None:
    """The line of a file that an error is about: a key that it begins with or quotes, or else a name that it shows."""
    typed = {name.rpartition(".")[2] for name in typed}
    entries = [entry for entry in _entries(yaml.compose(read_text(path), _Loader)) if entry[0] not in typed]
    message = message.partition(" Did you mean")[0]
    named = re.findall(r"(?:^(?:Each entry of )?|(?:setting|argument|key) '?)(?:\w+\.)*(\w+)", message)
    named += re.findall(r"(\w+): ", message)
    for name in reversed(named):
        found = [(value, line) for key, value, line in entries if key == name not in ("model", "init_args", "trainer")]
        if found:  # of several with one name, the one whose value is shown
            return next((line for value, line in found if value and value in message), found[0][1])
    words = set(re.findall(r"[\w./:-]*\w", message))
    for key, value, line in entries:
        name = (value or "").removeprefix("preset:")
        if re.search(r"[A-Za-z]", name) and (name in words or (key == "class_path" and name.split(".")[-1] in words)):
            return line
    return None


def inline(text: str | None) -> Any:
    """A typed value as YAML, or as it stands if it is none."""
    try:
        return yaml.load(text or "", _Loader)
    except yaml.YAMLError:
        return text


def tidy(value: Any, name: str = "") -> Any:
    """The value with whole numbers such as `1e5` as integers, and with tuples as lists.

    An environment's arguments stay as they are, and so does 1.0, which the Trainer tells from 1.
    """
    if "env_kwargs" in name:
        return value
    if isinstance(value, dict):
        return {key: tidy(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [tidy(item) for item in value]
    is_number = isinstance(value, float) or (isinstance(value, str) and _EXPONENT_FORM.match(value))
    if is_number and 1 < float(value) < 2**63 and float(value).is_integer():
        return int(float(value))
    return value
