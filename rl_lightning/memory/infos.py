"""Each transition's info, kept for hindsight as JSON: equal ones then share their memory, and a checkpoint is quick."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rl_lightning.envs.interface import Info
from rl_lightning.errors import SettingError
from rl_lightning.state import State

_MOST_ENTRIES = 1024  # of one array or list


class _NotKept(Exception):
    pass


def _pack(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size <= _MOST_ENTRIES:
        return {"array": value.tolist(), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, dict):
        return {"dict": _pack([list(pair) for pair in value.items()])}
    if isinstance(value, list | tuple) and len(value) <= _MOST_ENTRIES:
        return list(map(_pack, value)) if isinstance(value, list) else {"tuple": list(map(_pack, value))}
    raise _NotKept


def _unpack(packed: dict[str, Any]) -> Any:
    if "array" in packed:
        return np.array(packed["array"], packed["dtype"]).reshape(packed["shape"])[()]
    return dict(packed["dict"]) if "dict" in packed else tuple(packed["tuple"])


def encode(info: Info) -> str:
    """A list of each key, with its value if that can be kept."""
    entries = []
    for key, value in info.items():
        entries.append([str(key)])
        with suppress(_NotKept):
            entries[-1].append(_pack(value))
    return sys.intern(json.dumps(entries))


class StoredInfo(dict[str, Any]):
    """A step's info. Asking for a value that could not be kept is an error, and never gives a default."""

    def __init__(self, text: str, truncated: bool) -> None:
        entries = json.loads(text, object_hook=_unpack)
        super().__init__((entry for entry in entries if len(entry) == 2), truncated=truncated)
        self._lost = [entry[0] for entry in entries if len(entry) == 1]

    def __contains__(self, key: object) -> bool:
        if key in self._lost:
            raise SettingError(
                f"Hindsight keeps numbers, text and arrays of up to {_MOST_ENTRIES} entries, also in lists and "
                f"dictionaries. The environment's goal rules read info[{key!r}], which is none of those."
            )
        return super().__contains__(key)

    def __missing__(self, key: str) -> Any:
        self.__contains__(key)
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key) if self.__contains__(key) else default


class UnreadInfo(dict[str, Any]):
    """Holds only "truncated", and notes whether more was wanted. Most rules want nothing, which spares the decoding."""

    wanted = False

    def __missing__(self, key: str) -> Any:
        self.wanted = True
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self.wanted |= key != "truncated"
        return key == "truncated"

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key) if self.__contains__(key) else default

    def _wanting(self) -> Info:
        self.wanted = True
        return {"truncated": self["truncated"]}

    def __iter__(self) -> Iterator[str]:
        return iter(self._wanting())

    def __len__(self) -> int:
        return len(self._wanting())

    def __bool__(self) -> bool:
        return True

    def keys(self) -> Any:
        return self._wanting().keys()

    def values(self) -> Any:
        return self._wanting().values()

    def items(self) -> Any:
        return self._wanting().items()

    def copy(self) -> Info:
        return self._wanting()

    def pop(self, key: str, *default: Any) -> Any:
        return self._wanting().pop(key, *default)


def save(texts: np.ndarray) -> State:
    """Each different text once, and for each slot its number. A slot without one has 0."""
    numbers = {text: i for i, text in enumerate(dict.fromkeys(["", *texts]))}
    return {"texts": "\n".join(numbers), "numbers": np.fromiter(map(numbers.__getitem__, texts), np.int32, len(texts))}


def load(state: State) -> np.ndarray:
    return np.array([sys.intern(text) for text in state["texts"].split("\n")], object)[state["numbers"]]
