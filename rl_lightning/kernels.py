"""How loops that cannot be vectorised are compiled, and their random numbers."""

import functools
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import dumps

from rl_lightning.errors import warn

Result = TypeVar("Result")


class _CheckedEntries(CompileResultCacheImpl):
    """Machine code with a checksum, since numba would run a damaged copy."""

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}.checked", abiflags)  # numba's own reader must not meet them

    def reduce(self, cres: Any) -> tuple[int, bytes]:
        content = dumps(super().reduce(cres))
        return zlib.crc32(content), content

    def rebuild(self, target_context: Any, payload: tuple[int, bytes]) -> Any:
        checksum, content = payload
        return super().rebuild(target_context, pickle.loads(content)) if zlib.crc32(content) == checksum else None


class _OptionalCache(FunctionCache):
    """What cannot be read is compiled again, and what cannot be written is not kept."""

    _impl_class = _CheckedEntries

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file may raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            _say_uncached()


@functools.cache
def _say_uncached() -> None:
    warn("Compiled loops cannot be kept, so each start compiles them again. Set NUMBA_CACHE_DIR to a writable folder.")


def _compiler(**options: Any) -> Callable[[Callable[..., Result]], "Dispatcher[Callable[..., Result]]"]:
    """`numba.njit(cache=True)`, but a cache that is read-only, full or damaged only costs time."""

    def compiled(function: Callable[..., Result]) -> "Dispatcher[Callable[..., Result]]":
        dispatcher: Any = numba.njit(**options)(function)
        try:
            dispatcher._cache = _OptionalCache(function)
        except (OSError, RuntimeError):  # numba found no folder that it may write
            _say_uncached()
        return dispatcher

    return compiled


# A kernel allocates nothing, and so can do without reference counts, which would take most of a table update's time.
kernel, inlined = _compiler(_nrt=False), _compiler(_nrt=False, forceinline=True)
allocating = _compiler()  # for a loop that may make arrays or dictionaries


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


@inlined
def draw(state: np.ndarray) -> float:
    """A draw from [0, 1), for the rules of a `CompiledEnv` with chance. It advances the state's last entry."""
    return uniform(state[-1:].view(np.uint64))
