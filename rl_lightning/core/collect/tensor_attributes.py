"""What a tensor environment holds in its attributes, also inside lists, dictionaries, dataclasses and modules."""

import copy
import dataclasses
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.compiling.fingerprints import bytes_of
from rl_lightning.envs.tensor import TensorEnv

_GYMNASIUMS = ("spec", "metadata", "render_mode", "observation_space", "action_space", "_np_random_seed")
_Change = Callable[[str, Any], Any]  # gets a value's path, and the value


def _rebuilt(value: Any, change: _Change, path: str) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _rebuilt(item, change, f"{path}[{key!r}]") for key, item in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, change, f"{path}[{i}]") for i, item in enumerate(value))
    fields = dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__")
    if isinstance(value, nn.Module) or fields:
        result = copy.copy(value)
        vars(result).update({name: _rebuilt(item, change, f"{path}.{name}") for name, item in vars(value).items()})
        return result
    return change(path, value)


def changed(env: TensorEnv, change: _Change) -> dict[str, Any]:
    """The attributes, with their containers copied and each value in them changed."""
    shared = {name: each for base in type(env).__mro__[::-1] for name, each in vars(base).items()}
    own = {name: each for name, each in shared.items() if isinstance(each, Tensor)} | vars(env)
    return {name: _rebuilt(each, change, name) for name, each in own.items() if name not in _GYMNASIUMS}


def values(env: TensorEnv) -> dict[str, Any]:
    found: dict[str, Any] = {}
    changed(env, found.setdefault)
    return found


def tensors(env: TensorEnv) -> dict[str, Tensor]:
    return {path: value for path, value in values(env).items() if isinstance(value, Tensor)}


def move(env: TensorEnv, device: torch.device) -> None:
    for module in (each for each in vars(env).values() if isinstance(each, nn.Module)):
        module.to(device)  # in place, since its owner may go on training it
    if any(tensor.device != device for tensor in tensors(env).values()):
        vars(env).update(changed(env, lambda _, value: value.to(device) if isinstance(value, Tensor) else value))


def _stream_state(value: Any) -> object:
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return value.get_state()[1].tobytes(), value.get_state()[2:]  # type: ignore[index]
    if isinstance(value, random.Random):
        return value.getstate()
    return value.get_state().numpy().tobytes() if isinstance(value, torch.Generator) else None


def marks(env: TensorEnv) -> dict[str, tuple[Any, object]]:
    """Each value, and what shows a change inside it. No tensor is read, so this also works while tracing."""

    def inside(value: Any) -> object:
        if isinstance(value, Tensor):
            return None if value.is_inference() else value._version
        if isinstance(value, np.ndarray):
            return zlib.crc32(value.tobytes())
        return None if isinstance(value, torch.Generator) else _stream_state(value)

    return {path: (value, inside(value)) for path, value in values(env).items()}


def first_change(env: TensorEnv, before: dict[str, tuple[Any, object]], kind: type = object) -> str | None:
    """The path of a value of this kind that is new, or differs from its `marks`."""
    for path, (value, inside) in marks(env).items():
        if isinstance(value, kind) and (
            path not in before or before[path][0] is not value or before[path][1] != inside
        ):
            return path
    return None


def checksums(env: TensorEnv) -> dict[str, int]:
    """Of each number, array, tensor and random generator, to be compared in another process."""
    sums = {}
    for path, value in values(env).items():
        if isinstance(value, Tensor):
            value = bytes_of(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
            sums[path] = zlib.crc32(value.tobytes())
        elif (plain := value if isinstance(value, int | float) else _stream_state(value)) is not None:
            sums[path] = zlib.crc32(repr(plain).encode())
    return sums


def global_streams() -> object:
    """The state of Python's and NumPy's global random numbers, which a kernel cannot draw."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
