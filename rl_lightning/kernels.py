"""How loops that cannot be vectorised are compiled, and their random numbers."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

Result = TypeVar("Result")

# A kernel allocates nothing, and so can do without reference counts, which would take most of a table update's time.
_OPTIONS: dict[str, Any] = {"cache": True, "_nrt": False}
kernel, inlined = numba.njit(**_OPTIONS), numba.njit(**_OPTIONS, forceinline=True)
allocating = numba.njit(cache=True)  # for a loop that does make arrays or dictionaries


class Direct(Generic[Result]):
    """Calls a kernel with arguments whose types never change. Finding those out takes numba longer than a step."""

    def __init__(self, kernel: "Dispatcher[Callable[..., Result]]") -> None:
        self._kernel = kernel
        self._compiled: Callable[..., Result] | None = None

    def __call__(self, *args: Any) -> Result:
        if self._compiled is None:
            self._compiled = self._kernel.compile(tuple(map(numba.typeof, args)))
        return self._compiled(*args)


@inlined
def copy_entries(source: np.ndarray, i: int, target: np.ndarray, j: int) -> None:
    """`target[j] = source[i]`, which numba would do through a temporary array."""
    for column in range(source.shape[1]):
        target[j, column] = source[i, column]


def new_stream(seed: int) -> np.ndarray:
    """The state of a SplitMix64 generator. Handing one of NumPy's to a kernel costs more than a whole step."""
    return np.array([seed % 2**64], np.uint64)


@inlined
def uniform(stream: np.ndarray) -> float:
    """A draw from [0, 1)."""
    stream[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = stream[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inlined
def below(stream: np.ndarray, n: int) -> int:
    """A draw from 0 to n − 1."""
    return int(uniform(stream) * n)
