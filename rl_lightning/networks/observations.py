"""Observations in the library's own form: one array, or a flat dictionary of arrays, with a leading batch dimension."""

from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rl_lightning.batch import Array, Observation, Tree, map_leaves, named_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks import nesting


def _outside(array: np.ndarray, leaf: spaces.Space) -> bool:
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return False
    sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return bool(((array < leaf.start) | (array >= leaf.start + sizes)).any())


class Observations:
    """Converts an environment's observations. Nested keys are joined with "/", and a Tuple's keys are "0", "1", ..."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        remedy = "; a wrapper such as rl_lightning.envs.SelectKey can drop the rest"
        self.leaves, self._paths = nesting.leaves_of(space, "observations", remedy)
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self._dtypes = {k: np.float32 if v.dtype.kind == "f" else v.dtype for k, v in self.leaves.items()}

    def convert(self, raw: Any, copy: bool = True) -> Observation:
        """One raw observation, or a batch of them, in the library's form."""
        array = np.array if copy else np.asarray
        if not self.nested:
            return array(raw, self._dtypes[""])
        return {key: array(nesting.entry(raw, path), self._dtypes[key]) for key, path in self._paths.items()}

    def restore(self, converted: Observation) -> Any:
        """The inverse of `convert`: as the environment nests and types it."""

        def leaf(key: str, space: spaces.Space) -> np.ndarray:
            array = np.array(named_leaves(converted)[key], space.dtype)
            return array[()] if isinstance(space, spaces.Discrete) else array

        return nesting.nest(self.space, leaf)

    def checked(self, batch: Observation, name: str) -> Observation:
        """A batch that already has the library's keys, in its dtypes. Errors call it `name`."""
        given = named_leaves(batch)
        if given.keys() != self.leaves.keys():
            found, wanted = (f"the keys {sorted(x)}" if "" not in x else "no keys" for x in (given, self.leaves))
            raise SettingError(f"{name} has {found}, and the environment's has {wanted}.")
        for key, leaf in self.leaves.items():
            array, label = given[key], f"{name}/{key}" if key else name
            if array.shape[1:] != leaf.shape:
                raise SettingError(f"{label} has shape {array.shape[1:]}, and the environment's has {leaf.shape}.")
            lossy = leaf.dtype.kind != "f" and array.dtype != leaf.dtype and (array.astype(leaf.dtype) != array).any()
            if lossy or _outside(array, leaf):
                raise SettingError(f"{label} has values from {array.min()} to {array.max()}, which {leaf} cannot hold.")
        arrays = {key: given[key].astype(self._dtypes[key], copy=False) for key in self.leaves}
        return arrays if self.nested else arrays[""]

    def convert_checked(self, raw: Any) -> tuple[Observation, bool]:
        """What a user passed, as a batch, and whether it already was one."""
        try:
            kind = dict if isinstance(self.space, spaces.Dict) else tuple
            if self.nested and isinstance(raw, list) and isinstance(raw[0], kind):  # a list of observations
                converted = map_leaves(lambda *rows: np.stack(rows), *map(self.convert, raw))
            else:
                converted = self.convert(nesting.map_nested(_readable, raw))
        except (KeyError, IndexError, TypeError, ValueError):
            raise SettingError(f"Expected an observation of {self.space}, or a batch, not {raw!r:.200}.") from None
        batch_shapes = set()
        for key, leaf in self.leaves.items():
            array, where = named_leaves(converted)[key], f" at key {key!r}" if self.nested else ""
            extra = array.ndim - len(leaf.shape)
            if extra not in (0, 1) or array.shape[extra:] != leaf.shape:
                expected = f"Expected {leaf.shape}, or a batch of those."
                raise SettingError(f"The observation{where} has shape {array.shape}. {expected}")
            if not np.isfinite(array).all():
                raise SettingError(f"The observation{where} is not finite: {array!r:.200}.")
            if _outside(array, leaf):
                raise SettingError(f"The observation{where}, {array!r:.200}, is outside {leaf}.")
            batch_shapes.add(array.shape[:extra])
        if len(batch_shapes) > 1:
            raise SettingError(f"The observation's entries disagree on the batch size: {sorted(batch_shapes)}.")
        batched = batch_shapes != {()}
        return converted if batched else map_leaves(lambda array: array[None], converted), batched

    def zeros(self, *leading: int) -> Observation:
        """A placeholder with the right shapes and dtypes."""
        arrays = {key: np.zeros((*leading, *leaf.shape), self._dtypes[key]) for key, leaf in self.leaves.items()}
        return arrays if self.nested else arrays[""]


def newest(observation: Tree[Array], history: int | None) -> Tree[Array]:
    """The last frame of each window, if there is a `history`."""
    return observation if history is None else map_leaves(lambda window: window[:, -1], observation)


def start_window(observation: Observation, length: int) -> Observation:
    """[batch, length, ...]: the window at an episode's start repeats its first observation."""
    return map_leaves(lambda array: np.repeat(array[:, None], length, axis=1), observation)


def advance_window(
    window: Observation, observation: Observation, episode_start: np.ndarray | None = None
) -> Observation:
    """A new window that ends with `observation`, and begins anew in the rows where an episode starts."""

    def advance(old: np.ndarray, frame: np.ndarray) -> np.ndarray:
        new = np.concatenate([old[:, 1:], frame[:, None]], axis=1)
        if episode_start is not None:
            new[episode_start] = frame[episode_start, None]
        return new

    return map_leaves(advance, window, observation)


def _readable(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value
