"""Reads YAML as people save it, and tidies settings into the form that the parser takes."""

import re
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.core.settings import COUNTS
from rl_lightning.errors import SettingError
from rl_lightning.files import read_text

FORMAT_VERSION = 1
_COUNT_NAMES = {name for names in COUNTS.values() for name in names.split()}


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, and refuses a key that is given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for i, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:i]):
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read(path: Path) -> dict[str, Any]:
    """The settings in a file."""
    try:
        config = yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if r"\t" in str(error.problem) else ""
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


def inline(text: str | None) -> Any:
    """A typed value as YAML, or as it stands if it is none."""
    try:
        return yaml.load(text or "", _Loader)
    except yaml.YAMLError:
        return text


def tidy(value: Any, name: str = "") -> Any:
    """The value with counts such as `1e5` as integers, and with tuples as lists."""
    if isinstance(value, dict):
        return {key: item if str(key).endswith("env_kwargs") else tidy(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [tidy(item) for item in value]
    if name.rpartition(".")[2] in _COUNT_NAMES and isinstance(value, float | str):
        try:
            return int(float(value)) if float(value).is_integer() else value
        except ValueError:
            return value
    return value
