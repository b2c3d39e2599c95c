"""Reads config files, and tidies settings into the form that the parser takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.errors import SettingError
from rl_lightning.files import Location
from rl_lightning.settings import Settings
from rl_lightning.yaml_files import EXPONENT_FORM, Loader, PastLimit, reading, text_of

FORMAT_VERSION = 2  # in 1, a setting at its default yields to init_from's


def read(path: Location) -> Settings:
    with reading(path):
        config = yaml.load(text_of(path), Loader)
    if not isinstance(config, dict):
        raise SettingError(f"{path} must hold settings such as `model:` and `trainer:`, not {config!r:.60}.")
    if config.get("format_version", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
        raise SettingError(
            f"{path} has format_version {config['format_version']}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade rl_lightning."
        )
    return config


def without_init_args(key: str) -> str:
    """A setting's dotted name as it is typed."""
    return ".".join(word for word in key.split(".") if word != "init_args")


def _lines(node: yaml.Node | None, above: str = "") -> Iterator[tuple[str, int]]:
    """Each setting's dotted name, and its line."""
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        if isinstance(item, tuple):
            yield (key := without_init_args(f"{above}{item[0].value}")), item[0].start_mark.line + 1
            yield from _lines(item[1], f"{key}.")
        else:
            yield from _lines(item, above)


def line_of(key: str, path: Path) -> int | None:
    """The line of a setting in a file, or else that of the part which it belongs to."""
    lines = dict(reversed(list(_lines(yaml.compose(text_of(path), Loader)))))
    while key not in lines and key.count(".") > 1:
        key = key.rpartition(".")[0]
    return lines.get(key)


def inline(text: str | None, name: str = "A value") -> Any:
    """A typed value as YAML, or as it stands if it is none."""
    try:
        return yaml.load(text or "", Loader)
    except PastLimit as error:
        raise SettingError(f"{name}: {error.problem}.") from None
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
    is_number = isinstance(value, float) or (isinstance(value, str) and EXPONENT_FORM.match(value))
    if is_number and 1 < float(value) < 2**63 and float(value).is_integer():
        return int(float(value))
    return value
