"""Reads YAML as people save it, and tidies settings into the form that the parser takes."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.errors import SettingError
from rl_lightning.files import Location, read_text
from rl_lightning.settings import Settings

FORMAT_VERSION = 2  # in 1, a setting at its default yields to init_from's
_EXPONENT_FORM = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
MOST_BYTES, MOST_LEVELS, MOST_VALUES = 2**20, 32, 50_000


class _PastLimit(yaml.MarkedYAMLError):
    pass


class Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number. Refuses a key that is given twice, and what is too large once aliases are expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._level = 0
        self._sizes: dict[int, tuple[int, int, int]] = {}  # of each whole node: levels, values and characters

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._level += 1
        self._require_within(self._level, len(self._sizes), 0, mark)
        node = super().compose_node(parent, index)
        self._level -= 1
        if is_alias and id(node) not in self._sizes:
            raise _PastLimit(problem="an alias stands inside what it refers to", problem_mark=mark)
        if isinstance(node, yaml.ScalarNode):
            self._sizes[id(node)] = 1, 1, len(node.value)
        elif not is_alias:
            inner = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            levels, values, characters = zip((0, 1, 0), *(self._sizes[id(each)] for each in inner), strict=True)
            self._sizes[id(node)] = max(levels) + 1, sum(values), sum(characters)
            self._require_within(*self._sizes[id(node)], mark)
        return node

    @staticmethod
    def _require_within(levels: int, values: int, characters: int, mark: Any) -> None:
        if levels > MOST_LEVELS:
            raise _PastLimit(problem=f"a config may be nested at most {MOST_LEVELS} levels deep", problem_mark=mark)
        if values > MOST_VALUES or characters > MOST_BYTES:
            limit = f"{MOST_VALUES:,} values and {MOST_BYTES >> 20} MB"
            raise _PastLimit(problem=f"with its aliases expanded, a config may hold at most {limit}", problem_mark=mark)

    def construct_scalar(self, node: Any) -> Any:
        """JSON writes an emoji as two escapes, which PyYAML leaves apart."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+0123456789."))


def text_of(path: Location) -> str:
    if path.is_file() and (size := path.stat().st_size) > MOST_BYTES:
        raise SettingError(f"{path} has {size:,} bytes, and a config may have at most {MOST_BYTES >> 20} MB.")
    return read_text(path)


def read(path: Location) -> Settings:
    try:
        config = yaml.load(text_of(path), Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        hint = " Indent with spaces, not tabs." if mark and mark.buffer and mark.buffer[mark.pointer] == "\t" else ""
        if error.context_mark and mark and error.context_mark.line < mark.line:
            hint = f", {error.context} that begins in line {error.context_mark.line + 1}"
            raise SettingError(f"{path}{line}: {error.problem}{hint}.") from None
        raise SettingError(f"{path}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise SettingError(f"Cannot read {path} as YAML: {str(error).splitlines()[0]}") from None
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
    except _PastLimit as error:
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
    is_number = isinstance(value, float) or (isinstance(value, str) and _EXPONENT_FORM.match(value))
    if is_number and 1 < float(value) < 2**63 and float(value).is_integer():
        return int(float(value))
    return value
