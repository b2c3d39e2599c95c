"""The info of a Gymnasium vector environment: an array for each key, and under "_key" which environments gave it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rl_lightning.envs.interface import Info

_LISTS = (list, tuple)


def row(info: Info, i: int, n: int, keys: Sequence[str] | None = None) -> Info:
    """What one of `n` environments gave, under some keys or all."""
    found = {}
    for key in info if keys is None else keys:
        if key not in info or (keys is None and str(key).startswith("_") and key[1:] in info):
            continue
        value, given = info[key], info.get(f"_{key}")
        if given is not None and not given[i]:
            continue
        if isinstance(value, dict):
            found[key] = row(value, i, n)
        else:
            has_rows = (getattr(value, "ndim", 0) or isinstance(value, _LISTS)) and len(value) == n
            found[key] = value[i] if has_rows else value
    return found


def add_whole(vector: VectorEnv, batched: Info, info: Info, i: int) -> Info:
    """Gymnasium's `_add_info`, except that a key whose values differ in type or shape holds them as objects."""
    for key, value in info.items():
        held = batched.get(key)
        if held is None or _fits(held, value):
            batched = type(vector)._add_info(vector, batched, {key: value}, i)
            continue
        objects = np.full(vector.num_envs, None)
        for j in np.flatnonzero(batched[f"_{key}"]).tolist():
            objects[j] = row(batched, j, vector.num_envs, (key,))[key]
        objects[i], batched[f"_{key}"][i], batched[key] = value, True, objects
    return batched


def _fits(held: Any, value: Any) -> bool:
    if isinstance(held, dict) or isinstance(value, dict):
        return isinstance(held, dict) and isinstance(value, dict)
    if not isinstance(value, np.ndarray | np.generic | int | float):
        return held.dtype.kind == "O" and held.ndim == 1
    return held.shape[1:] == np.shape(value) and held.dtype == np.asarray(value).dtype
