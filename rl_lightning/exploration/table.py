"""Sparse tables: a row for each key that was written, and implicit zeros for all others."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.kernels import copy_entries, inlined, kernel
from rl_lightning.state import Shared, State


def key_weights(ranges: Sequence[int]) -> np.ndarray:
    """The weights whose dot product with a vector of variables is its key.

    They are the place values of a mixed-radix number where that fits in 63 bits. Beyond, they make a 64-bit hash.
    """
    sizes = [int(size) for size in ranges]
    if math.prod(sizes) <= 2**63:
        return np.array([math.prod(sizes[i + 1 :]) % 2**63 for i in range(len(sizes))], np.int64)
    return np.frombuffer(hashlib.shake_128(b"rl_lightning").digest(8 * len(sizes)), "<i8") | 1


class Rows(NamedTuple):
    """A table as kernels take it. Rows stand in the order in which they were added."""

    slots: np.ndarray  # an open-addressing index into the rows, at most half full; -1 is free
    keys: np.ndarray
    values: np.ndarray
    size: np.ndarray  # one entry: the rows in use


@inlined
def _slot(slots: np.ndarray, keys: np.ndarray, key: int) -> int:
    last = len(slots) - 1
    slot = np.int64((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & last
    while slots[slot] >= 0 and keys[slots[slot]] != key:
        slot = (slot + 1) & last
    return int(slot)


@inlined
def find(rows: Rows, key: int) -> int:
    """The key's row, or -1."""
    return rows.slots[_slot(rows.slots, rows.keys, key)]


@inlined
def find_or_add(rows: Rows, key: int) -> int:
    """The key's row, which starts as zeros. `Table.reserve` must have made room for it."""
    slot = _slot(rows.slots, rows.keys, key)
    if rows.slots[slot] < 0:
        rows.slots[slot] = rows.size[0]
        rows.keys[rows.size[0]] = key
        rows.size[0] += 1
    return rows.slots[slot]


@inlined
def copy_row(target: Rows, source: Rows, key: int) -> None:
    """Give `target` the key's row, unless it has one or `source` has none."""
    row = find(source, key)
    if row >= 0 and find(target, key) < 0:
        copy_entries(source.values, row, target.values, find_or_add(target, key))


@kernel
def _index(slots: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(keys)):
        slots[_slot(slots, keys, keys[row])] = row


class Table(Shared):
    """Owns `rows`, and lets them grow between kernels."""

    def __init__(self, width: int, dtype: type = np.float64) -> None:
        self._allocate(np.zeros(0, np.int64), np.zeros((0, width), dtype), 0)

    def _allocate(self, keys: np.ndarray, values: np.ndarray, extra: int) -> None:
        size = len(keys)
        capacity = 1 << (size + extra).bit_length()
        slots, room = np.full(2 * capacity, -1, np.int32), np.zeros((capacity, values.shape[1]), values.dtype)
        self.rows = Rows(slots, np.zeros(capacity, np.int64), room, np.array([size]))
        self.rows.keys[:size], self.rows.values[:size] = keys, values
        if size:
            _index(self.rows.slots, self.rows.keys[:size])

    def __len__(self) -> int:
        return int(self.rows.size[0])

    def __contains__(self, key: int) -> bool:
        return find(self.rows, key) >= 0

    def __setitem__(self, key: int, values: ArrayLike) -> None:
        rows = self.reserve(1)
        rows.values[find_or_add(rows, key)] = values

    def __getitem__(self, key: int) -> np.ndarray:
        """A copy of the key's values."""
        row, values = find(self.rows, key), self.rows.values
        return values[row].copy() if row >= 0 else np.zeros_like(values[0])

    def reserve(self, extra: int) -> Rows:
        """The rows, with room for this many more."""
        if len(self) + extra > len(self.rows.keys):
            self._allocate(**self.state_dict(), extra=extra)
        return self.rows

    def clear(self) -> None:
        if size := len(self):
            self.rows.slots.fill(-1)
            self.rows.values[:size] = self.rows.size[0] = 0

    def state_dict(self) -> State:
        """Views of the rows in use."""
        return {"keys": self.rows.keys[: len(self)], "values": self.rows.values[: len(self)]}

    def load_state_dict(self, state: State) -> None:
        self._allocate(state["keys"], state["values"], 0)
