"""Storage for one entry of the observations before and after each transition.

A transition is addressed by its slot, `row * n_envs + environment`. With a `device`, the data lives there.
"""

from typing import Any

import numpy as np
import torch

from rl_lightning.batch import to_tensor
from rl_lightning.devices import CPU
from rl_lightning.errors import SettingError
from rl_lightning.state import Pieces, State

Stored = np.ndarray | torch.Tensor  # a tensor if there is a device

# From this size, finding an observation's frames costs less than keeping it twice.
_LARGE_BYTES = 1024
_PIECE_ELEMENTS = 2**21


def to_numpy(array: Stored) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: torch.device | None) -> Any:
    if device is None:
        return np.zeros(shape, dtype)
    return torch.zeros(shape, dtype=torch.from_numpy(np.zeros(0, dtype)).dtype, device=device)


def placed(array: Stored, device: torch.device | None) -> Any:
    """A tensor on the device, or without one a NumPy array."""
    return to_numpy(array) if device is None else to_tensor(array, device)


def saved(array: Stored) -> np.ndarray | Pieces:
    """An array's contents, without a copy of it in RAM."""
    if isinstance(array, np.ndarray) or array.is_cpu or not len(array):
        return to_numpy(array)
    parts = array.flatten().split(_PIECE_ELEMENTS)
    return Pieces(tuple(array.shape), to_numpy(array[:0]).dtype, lambda: map(to_numpy, parts))


def restore(array: Stored, contents: np.ndarray | Pieces) -> None:
    source = np.asarray(contents)
    if isinstance(array, np.ndarray):
        array[: len(source)] = source
    else:
        array[: len(source)].copy_(torch.from_numpy(source))


def moved(array: Stored, filled: int, device: torch.device | None) -> Any:
    """An array on another device, or in RAM. Only its first rows are in use, and the rest takes no RAM."""
    if isinstance(array, np.ndarray) and device is None:
        return array
    if isinstance(array, np.ndarray) and device != CPU:
        restore(copy := zeros(array.shape, array.dtype, device), array[:filled])
    elif isinstance(array, torch.Tensor) and device is None and not array.is_cpu:
        copy = np.zeros(array.shape, to_numpy(array[:0]).dtype)
        torch.from_numpy(copy[:filled]).copy_(array[:filled])
    else:
        copy = placed(array, device)
    return copy


class _Store:
    """The few array operations in which NumPy and torch differ."""

    def __init__(self, rows: int, n_envs: int, device: torch.device | None) -> None:
        self.rows, self.n_envs, self.device = rows, n_envs, device

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return zeros(shape, dtype, self.device)

    def native(self, array: Stored) -> Any:
        return placed(array, self.device)

    def take(self, array: Stored, index: Stored) -> Stored:
        return array.take(index, 0) if isinstance(array, np.ndarray) else array[self.native(index)]


class Pairs(_Store):
    """Keeps both observations of every transition."""

    def __init__(self, rows: int, example: np.ndarray, device: torch.device | None) -> None:
        super().__init__(rows, len(example), device)
        shape = (rows * self.n_envs, *example.shape[1:])
        self._before, self._after = self.zeros(shape, example.dtype), self.zeros(shape, example.dtype)

    def write(self, time: int, before: np.ndarray, after: np.ndarray, valid: np.ndarray | None) -> None:
        """One step or several, which do not pass the ring's end."""
        first = time % self.rows * self.n_envs
        if self.device is not None:
            before, after = self.native(before), self.native(after)
        self._before[first : first + len(before)] = before
        self._after[first : first + len(before)] = after

    def move(self, device: torch.device | None, count: int) -> None:
        self._before = moved(self._before, count * self.n_envs, device)
        self._after, self.device = moved(self._after, count * self.n_envs, device), device

    def read(self, slots: Stored, count: int, after: bool) -> Stored:
        return self.take(self._after if after else self._before, slots)

    def state_dict(self, count: int) -> State:
        filled = count * self.n_envs
        return {"before": saved(self._before[:filled]), "after": saved(self._after[:filled])}

    def load_state_dict(self, state: State) -> None:
        restore(self._before, state["before"])
        restore(self._after, state["after"])


class Frames(_Store):
    """Keeps each frame once.

    An observation is a stack of `depth` frames, newest last, or with a depth of 1 a single frame. Each transition adds
    the newest frame of its next observation. An observation that does not continue the last one, as at an episode's
    start, is kept whole beside the ring.
    """

    def __init__(self, rows: int, example: np.ndarray, device: torch.device | None, depth: int) -> None:
        super().__init__(rows, len(example), device)
        self.depth, self.shape = depth, example.shape[1:]
        self._stacked = (self.n_envs, depth, *(self.shape[1:] if depth > 1 else self.shape))
        self._length = rows + depth  # the oldest transition still needs the frames before it
        self._frames = self.zeros((self._length * self.n_envs, *self._stacked[2:]), example.dtype)
        self._age = np.zeros(rows * self.n_envs, np.int32)  # steps since a whole observation, up to `depth`
        self._whole: dict[int, np.ndarray] = {}  # by time * n_envs + environment, oldest first
        self._last = np.zeros(self._stacked, example.dtype)
        self._next_age = np.zeros(self.n_envs, np.int32)

    def write(self, time: int, before: np.ndarray, after: np.ndarray, valid: np.ndarray | None) -> None:
        n = self.n_envs
        before, after = before.reshape(self._stacked), after.reshape(self._stacked)
        valid = np.ones(n, bool) if valid is None else valid
        if ((before[:, 1:] != after[:, :-1]).reshape(n, -1).any(1) & valid).any():
            raise SettingError(f"The observations are not stacks of {self.depth} frames that move on by one each step.")
        age = np.where((before == self._last).reshape(n, -1).all(1) & valid, self._next_age, 0)
        for env in (age == 0).nonzero()[0]:
            self._whole[time * n + int(env)] = before[env].copy()
        while self._whole and (oldest := next(iter(self._whole))) // n <= time - self._length:
            del self._whole[oldest]
        first, row = time % self._length * n, time % self.rows * n
        self._frames[first : first + n] = self.native(after[:, -1])
        self._age[row : row + n] = age
        self._last[:] = after
        self._next_age = np.where(valid, np.minimum(age + 1, self.depth), 0)

    def move(self, device: torch.device | None, count: int) -> None:
        self._frames, self.device = moved(self._frames, count * self.n_envs, device), device

    def read(self, slots: np.ndarray, count: int, after: bool) -> Stored:
        row, env = np.divmod(slots, self.n_envs)
        time = count - 1 - (count - 1 - row) % self.rows
        times = time[:, None] + np.arange(after - self.depth, after)
        stacks = self.take(self._frames, times % self._length * self.n_envs + env[:, None])
        age = self._age[slots]
        for i in (age + after < self.depth).nonzero()[0]:
            older = self._whole[(time[i] - age[i]) * self.n_envs + env[i]][age[i] + after :]
            stacks[i, : len(older)] = self.native(older)
        return stacks.reshape(len(slots), *self.shape)

    def state_dict(self, count: int) -> State:
        ring = {"frames": saved(self._frames[: count * self.n_envs]), "age": self._age[: count * self.n_envs]}
        stacks = list(self._whole.values())
        whole = Pieces((len(stacks), *self._stacked[1:]), self._last.dtype, lambda: stacks)
        beside = {"whole_at": list(self._whole), "whole": whole}
        return {**ring, **beside, "last": self._last, "next_age": self._next_age}

    def load_state_dict(self, state: State) -> None:
        restore(self._frames, state["frames"])
        self._age[: len(state["age"])] = state["age"]
        stacks = zip(state["whole_at"], np.asarray(state["whole"]), strict=True)
        self._whole = {at: np.array(stack) for at, stack in stacks}
        self._last[:], self._next_age[:] = state["last"], state["next_age"]


def bytes_per_row(example: np.ndarray, frame_stack: int, pairs: bool = False) -> int:
    """What one step of the vector environment takes."""
    if pairs or example[0].nbytes < _LARGE_BYTES:
        return 2 * example.nbytes
    return example.nbytes // frame_stack + 4 * len(example)


def store_for(
    rows: int, example: np.ndarray, frame_stack: int, device: torch.device | None, pairs: bool = False
) -> Pairs | Frames:
    """The storage that suits observations like `example`, [n_envs, ...]."""
    if pairs or example[0].nbytes < _LARGE_BYTES:
        return Pairs(rows, example, device)
    return Frames(rows, example, device, frame_stack)
