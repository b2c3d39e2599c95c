"""Reads YAML as people save it, within limits of size and nesting."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from rl_lightning.errors import SettingError
from rl_lightning.files import Location, read_text

EXPONENT_FORM = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9][\d_]*)?(\.\d*)?([eE][-+]?\d+)?")
_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"
MOST_BYTES, MOST_LEVELS, MOST_VALUES = 2**20, 32, 50_000


class PastLimit(yaml.MarkedYAMLError):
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
            raise PastLimit(problem="an alias stands inside what it refers to", problem_mark=mark)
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
            raise PastLimit(problem=f"a config may be nested at most {MOST_LEVELS} levels deep", problem_mark=mark)
        if values > MOST_VALUES or characters > MOST_BYTES:
            limit = f"{MOST_VALUES:,} values and {MOST_BYTES >> 20} MB"
            raise PastLimit(problem=f"with its aliases expanded, a config may hold at most {limit}", problem_mark=mark)

    def construct_scalar(self, node: Any) -> Any:
        """JSON writes an emoji as two escapes, which PyYAML leaves apart."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        if {"unknowns", "decisions"} <= {key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)}:
            _keep_names(node)  # of a problem for rl_lightning/Decision-v0, wherever it stands
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, list("-+0123456789."))


def _keep_names(node: yaml.Node, is_name: bool = False) -> None:
    """Make a decision problem's names read as they are written, though YAML takes `no` for false and `010` for 8."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _keep_names(key, is_name=True)
            _keep_names(value, key.value in ("about", "after", "given"))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_names(item, is_name)
    elif node.value not in ("", "<<") and (is_name or not (node.tag == _NULL or _PLAIN_NUMBER.fullmatch(node.value))):
        node.tag = _TEXT


def text_of(path: Location) -> str:
    if path.is_file() and (size := path.stat().st_size) > MOST_BYTES:
        raise SettingError(f"{path} has {size:,} bytes, and a config may have at most {MOST_BYTES >> 20} MB.")
    return read_text(path)


@contextmanager
def reading(path: Location | str) -> Iterator[None]:
    """YAML's errors become ours, with the file and the line."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        hint = (
            " Indent with spaces, not tabs." if mark and mark.buffer and mark.buffer[mark.pointer or 0] == "\t" else ""
        )
        if error.context_mark and mark and error.context_mark.line < mark.line:
            hint = f", {error.context} that begins in line {error.context_mark.line + 1}"
            raise SettingError(f"{path}{line}: {error.problem}{hint}.") from None
        raise SettingError(f"{path}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise SettingError(f"Cannot read {path} as YAML: {str(error).splitlines()[0]}") from None
