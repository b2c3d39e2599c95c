"""How a part of an agent gets into a checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rl_lightning.trust import Untrusted

# Named numbers, text, arrays and tensors, also in lists and dictionaries: all that a checkpoint can hold.
State = dict[str, Any]


@dataclass(eq=False)
class Pieces:
    """An array that a checkpoint stores piece by piece, because joining the pieces would take too much RAM."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterable[np.ndarray]]  # its elements in order, in arrays of any shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        flat = [np.empty(0, self.dtype), *(piece.flatten() for piece in self.read())]
        return np.concatenate(flat, dtype=dtype).reshape(self.shape)

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


def is_plain(value: Any) -> bool:
    """Whether a checkpoint gives the value back as it is."""
    if type(value) in (dict, list, tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" or isinstance(value, np.str_)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Untrusted)


@runtime_checkable
class Stateful(Protocol):
    """A part with a state. As an attribute of an agent, it is saved and restored for each rank."""

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> None: ...


class Shared:
    """Marks a `Stateful` whose state is equal on all ranks. Its agent saves it once, in `shared_state`."""
