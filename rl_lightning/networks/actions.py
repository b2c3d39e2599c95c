"""Actions in the library's own form, and their conversion to what an environment accepts.

Networks, memories and losses see only the own form: indices from 0, or flat float32 vectors in which every bounded
dimension spans [-1, 1]. A Dict or Tuple action is one vector that holds both kinds.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from rl_lightning.batch import Mask, Tree
from rl_lightning.devices import constant
from rl_lightning.errors import SettingError
from rl_lightning.networks import nesting


class Actions(ABC):
    """Converts the actions of one space. All arrays have a leading batch dimension."""

    space: spaces.Space
    choices: "DiscreteActions | None" = None  # the part that a mask applies to

    @abstractmethod
    def to_env(self, action: np.ndarray) -> Any:
        """Actions that the environment accepts: within its bounds, of its dtype, and nested as its space is."""

    @abstractmethod
    def from_env(self, action: Any, name: str) -> np.ndarray:
        """The inverse of `to_env`, which likewise clips to a Box's bounds. Errors call the actions `name`."""

    @abstractmethod
    def to_env_tensor(self, action: Tensor) -> Tree[Tensor]:
        """`to_env` in torch, for export. Nested keys are joined with "/"."""

    @abstractmethod
    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        """Uniform draws among the legal actions."""

    def is_legal(self, action: np.ndarray, action_mask: np.ndarray) -> np.ndarray:
        """For each action of a batch, whether its mask allows it."""
        return self.maskable.is_legal(action, action_mask)

    def join_mask(self, raw: Any, n: int = 1) -> np.ndarray:
        """The masks of `n` environments as booleans [n, options], with one entry for each option of each choice.

        With several choices, each environment gives one mask per choice, as Gymnasium's `sample` takes them, or
        those masks joined end to end.
        """
        flat, options = _flatten(raw), self.maskable.options
        if flat.size != n * options:
            needed = f"{self.space} needs {options} for each"
            raise SettingError(f"The action mask has {flat.size} entries for {n} observation(s), but {needed}.")
        return flat.reshape(n, options)

    def convert_mask(self, raw: Any, n: int) -> np.ndarray:
        """The masks of `n` environments in the library's form."""
        return self.maskable.pad_mask(self.join_mask(raw, n))

    @property
    def maskable(self) -> "DiscreteActions":
        if self.choices is None:
            raise SettingError(f"An action mask needs discrete actions, not {self.space}.")
        return self.choices

    @property
    def discrete(self) -> "DiscreteActions":
        if not isinstance(self, DiscreteActions):
            raise SettingError(f"A value or a probability for each action needs discrete actions, not {self.space}.")
        return self

    @property
    def continuous(self) -> "ContinuousActions":
        if not isinstance(self, ContinuousActions):
            raise SettingError(f"A Gaussian or deterministic policy, or a Q-critic, needs a Box, not {self.space}.")
        return self


class DiscreteActions(Actions):
    """Discrete actions as indices [batch]; MultiDiscrete and MultiBinary ones as indices [batch, choices].

    A mask is boolean, [batch, width] or [batch, choices, width], where `width` is the largest number of options.
    """

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self.space = space
        self._shape = tuple(space.shape or ())
        if isinstance(space, spaces.Discrete):
            self.sizes, self._start = np.array(space.n, np.int64), np.array(space.start, np.int64)
        elif isinstance(space, spaces.MultiDiscrete):
            self.sizes, self._start = space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
        else:
            self.sizes, self._start = np.full(int(np.prod(self._shape)), 2), np.array(0)
        self.choices, self.width, self.options = self, int(self.sizes.max()), int(self.sizes.sum())
        self.exists = np.arange(self.width) < self.sizes[..., None]
        self._unchanged = self._shape == self.sizes.shape and not self._start.any() and space.dtype == np.int64

    def to_env(self, action: np.ndarray) -> np.ndarray:
        if self._unchanged:
            return action
        return (action + self._start).reshape(-1, *self._shape).astype(self.space.dtype)

    def from_env(self, action: ArrayLike | list[ArrayLike], name: str) -> np.ndarray:
        given = _batch_of(action, self._shape, name)
        index = given.reshape(len(given), *self.sizes.shape) - self._start
        if (wrong := ((index < 0) | (index >= self.sizes) | (index % 1 != 0)).reshape(len(given), -1).any(1)).any():
            raise SettingError(f"{name} {np.asarray(action)[wrong.argmax()]} is outside {self.space}.")
        return index.astype(np.int64)

    def is_legal(self, action: np.ndarray, action_mask: np.ndarray) -> np.ndarray:
        return np.asarray(np.take_along_axis(action_mask, action[..., None], -1).reshape(len(action), -1).all(1))

    def to_env_tensor(self, action: Tensor) -> Tensor:
        return (action + constant(self._start, action.device)).reshape(-1, *self._shape)

    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        legal = self.exists if action_mask is None else action_mask
        return np.where(legal, rng.random((n, *self.exists.shape)), -1).argmax(-1)

    def pad_mask(self, joined: np.ndarray) -> np.ndarray:
        """From [batch, options] to the library's form."""
        if self.options == self.exists.size:
            return joined.reshape(-1, *self.exists.shape)
        mask = np.zeros((len(joined), *self.exists.shape), bool)
        mask[:, self.exists] = joined
        return mask


def _batch_of(action: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        given = np.asarray(action, np.float64)
    except (TypeError, ValueError):
        given = np.array(np.nan)
    if not np.isfinite(given).all():
        raise SettingError(f"{name} must be finite numbers of shape {shape}, not {action[0]!r:.200}.")
    if given.shape[1:] != shape and {given.shape[1:], shape} != {(), (1,)}:
        raise SettingError(f"{name} has shape {given.shape[1:]}, and the environment's has {shape}.")
    return given


def _flatten(raw: Any) -> np.ndarray:
    listed = isinstance(raw, list | tuple) or (isinstance(raw, np.ndarray) and raw.dtype.kind == "O" and raw.ndim)
    if listed and not all(map(np.isscalar, raw)):
        return np.concatenate([_flatten(item) for item in raw])
    flat = np.asarray(list(raw) if listed else raw).ravel()
    # A list of the legal actions would be misread, and so would a mask that is added to logits.
    if flat.dtype.kind not in "biuf" or (flat.dtype.kind != "b" and np.count_nonzero(flat != flat.astype(bool))):
        raise SettingError(f"An action mask has 1 for each legal action and 0 for the others, unlike {raw!r:.200}.")
    return flat.astype(bool)


class ContinuousActions(Actions):
    """Box actions as float32 vectors [batch, size]. A dimension with an infinite bound keeps its own scale."""

    space: spaces.Box

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self._low, self._high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self.size = len(self._low)
        # Many environments write "unbounded" as the largest float.
        finite = (np.abs(self._low) < 1e30) & (np.abs(self._high) < 1e30)
        self.bounded = bool(finite.all())
        low, high = np.where(finite, self._low, -1.0), np.where(finite, self._high, 1.0)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self._whole = space.low.dtype.kind != "f"

    @property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """An action `a` is `centre + radius * a` in the environment. A dimension with one value has a radius of 1."""
        return self._centre, np.where(self._radius, self._radius, 1)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        scaled = np.minimum(np.maximum(self._centre + self._radius * action, self._low), self._high)
        return (np.rint(scaled) if self._whole else scaled).astype(self.space.dtype).reshape(-1, *self.space.shape)

    def from_env(self, action: ArrayLike | list[ArrayLike], name: str) -> np.ndarray:
        given = _batch_of(action, self.space.shape, name).reshape(-1, self.size).clip(self._low, self._high)
        centre, radius = self.centre_and_radius
        return ((given - centre) / radius).astype(np.float32)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        arrays = self._centre, self._radius, self._low, self._high
        centre, radius, low, high = (constant(array, action.device, action.dtype) for array in arrays)
        scaled = torch.clamp(centre + radius * action, low, high)
        return (scaled.round().long() if self._whole else scaled).reshape(-1, *self.space.shape)

    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        return rng.uniform(-1, 1, (n, self.size)).astype(np.float32)


class DictActions(Actions):
    """Dict and Tuple actions as float32 vectors: the index of each discrete choice, and then all Box entries.

    `choices` and `box` convert those two parts, each as if it were one space.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space, (leaves, self._paths) = space, nesting.leaves_of(space, "actions")
        converters = {key: actions_of(leaf) for key, leaf in leaves.items()}
        self._discrete = {key: each for key, each in converters.items() if isinstance(each, DiscreteActions)}
        self._boxes = {key: each for key, each in converters.items() if isinstance(each, ContinuousActions)}
        sizes = [size for each in self._discrete.values() for size in each.sizes.ravel().tolist()]
        reach = [1.0 if each.bounded else np.inf for each in self._boxes.values() for _ in range(each.size)]
        self.n_choices = len(sizes)
        self.choices = DiscreteActions(spaces.MultiDiscrete(sizes)) if sizes else None
        self.box = ContinuousActions(spaces.Box(-np.array(reach), np.array(reach), dtype=np.float64)) if reach else None
        widths = {key: each.sizes.size for key, each in self._discrete.items()}
        widths |= {key: each.size for key, each in self._boxes.items()}
        ends = itertools.accumulate(widths.values())
        self._columns = {key: slice(end - widths[key], end) for key, end in zip(widths, ends, strict=True)}

    def to_env(self, action: np.ndarray) -> Any:
        def leaf(key: str, space: spaces.Space) -> np.ndarray:
            part = action[:, self._columns[key]]
            if key in self._boxes:
                return self._boxes[key].to_env(part)
            return self._discrete[key].to_env(part.astype(np.int64).reshape(-1, *self._discrete[key].sizes.shape))

        return nesting.nest(self.space, leaf)

    def from_env(self, action: Any, name: str) -> np.ndarray:
        """`action` is a list of actions, or one array for each entry: nested, or under the joined keys."""
        try:
            if isinstance(action, list):
                action = {key: [nesting.entry(each, path) for each in action] for key, path in self._paths.items()}
            given = nesting.flatten(action)
            entries = {key: given[key] for key in self._columns}
        except (KeyError, IndexError, TypeError):
            raise SettingError(f"{name} must have the entries {list(self._paths)}, unlike {action!r:.200}.") from None
        converters = {**self._discrete, **self._boxes}
        parts = [converters[key].from_env(each, f"{name} at key {key!r}") for key, each in entries.items()]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32)

    def to_env_tensor(self, action: Tensor) -> Tree[Tensor]:
        entries = {key: each.to_env_tensor(action[:, self._columns[key]]) for key, each in self._boxes.items()}
        entries |= {
            key: each.to_env_tensor(action[:, self._columns[key]].long()) for key, each in self._discrete.items()
        }
        return {key: entries[key] for key in self._paths}

    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        parts = [part.random(n, rng, action_mask) for part in (self.choices, self.box) if part is not None]
        return np.concatenate(parts, 1, dtype=np.float32)

    def is_legal(self, action: np.ndarray, action_mask: np.ndarray) -> np.ndarray:
        return self.maskable.is_legal(action[:, : self.n_choices].astype(np.int64), action_mask)

    def join_mask(self, raw: Any, n: int = 1) -> np.ndarray:
        """A mask may also be nested as the action is. An entry that is absent or `None` allows everything."""
        if isinstance(raw, list) and len(raw) == n and all(isinstance(each, dict | tuple) for each in raw):
            return np.concatenate([self.join_mask(each) for each in raw])
        listed = isinstance(raw, tuple | list) and not all(map(np.isscalar, raw))
        if not (isinstance(raw, dict) or (listed and isinstance(self.space, spaces.Tuple))):
            return super().join_mask(raw, n)
        given = dict(_masks_by_key(self.space, raw, ()))
        if unused := given.keys() - self._discrete.keys():
            raise SettingError(f"The action mask has an entry for {min(unused)!r}, which is no discrete action.")
        rows = [
            each.join_mask(given[key], n) if key in given else np.ones((n, each.options), bool)
            for key, each in self._discrete.items()
        ]
        return super().join_mask(np.concatenate(rows, 1) if rows else (), n)


def _masks_by_key(space: spaces.Space | None, raw: Any, path: nesting.Path) -> Iterator[tuple[str, Any]]:
    inner = {} if space is None else nesting.children(space)
    if inner and isinstance(raw, dict | tuple | list):
        for key, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
            yield from _masks_by_key(inner.get(key), item, (*path, key))
    elif raw is not None:
        yield nesting.key_of(path), raw


def actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Box):
        return ContinuousActions(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    if nesting.children(space):
        return DictActions(space)
    raise SettingError(f"{type(space).__name__} actions are not supported.")
