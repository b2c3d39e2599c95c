"""Actions in the library's own form, and their conversion to what an environment accepts.

Networks, memories and losses see only the own form: indices from 0, or flat float32 vectors in which every bounded
dimension spans [-1, 1].
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from rl_lightning.batch import Mask
from rl_lightning.errors import SettingError


class Actions(ABC):
    """Converts the actions of one space. All arrays have a leading batch dimension."""

    space: spaces.Space

    @abstractmethod
    def to_env(self, action: np.ndarray) -> np.ndarray:
        """Actions that the environment accepts: within its bounds, and of its dtype."""

    @abstractmethod
    def from_env(self, action: ArrayLike | list[ArrayLike], name: str) -> np.ndarray:
        """The inverse of `to_env`, which likewise clips to a Box's bounds. Errors call the actions `name`."""

    @abstractmethod
    def to_env_tensor(self, action: Tensor) -> Tensor:
        """`to_env` in torch, for export."""

    @abstractmethod
    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        """Uniform draws among the legal actions."""

    @property
    def discrete(self) -> "DiscreteActions":
        if not isinstance(self, DiscreteActions):
            raise SettingError(f"An action mask, or a value for each action, needs discrete actions, not {self.space}.")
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
        self.width = int(self.sizes.max())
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
        """For each action of a batch, whether its mask allows it."""
        return np.asarray(np.take_along_axis(action_mask, action[..., None], -1).reshape(len(action), -1).all(1))

    def to_env_tensor(self, action: Tensor) -> Tensor:
        return (action + torch.as_tensor(self._start, device=action.device)).reshape(-1, *self._shape)

    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        legal = self.exists if action_mask is None else action_mask
        return np.where(legal, rng.random((n, *self.exists.shape)), -1).argmax(-1)

    def convert_mask(self, raw: ArrayLike, n: int) -> np.ndarray:
        """The mask of `n` environments.

        With several choices, each environment gives one mask per choice, as Gymnasium's `sample` takes them, or
        those masks joined end to end.
        """
        flat = _flatten(raw)
        options = int(self.sizes.sum())
        if flat.size != n * options:
            needed = f"{self.space} needs {options} for each"
            raise SettingError(f"The action mask has {flat.size} entries for {n} observation(s), but {needed}.")
        mask = np.zeros((n, *self.exists.shape), bool)
        mask[:, self.exists] = flat.reshape(n, options)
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
    if isinstance(raw, list | tuple) or getattr(raw, "dtype", None) == np.dtype(object):
        return np.concatenate([_flatten(item) for item in raw]) if len(raw) else np.zeros(0, bool)
    return np.asarray(raw).ravel() != 0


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

    def to_env(self, action: np.ndarray) -> np.ndarray:
        scaled = np.minimum(np.maximum(self._centre + self._radius * action, self._low), self._high)
        return (np.rint(scaled) if self._whole else scaled).astype(self.space.dtype).reshape(-1, *self.space.shape)

    def from_env(self, action: ArrayLike | list[ArrayLike], name: str) -> np.ndarray:
        given = _batch_of(action, self.space.shape, name).reshape(-1, self.size).clip(self._low, self._high)
        return ((given - self._centre) / np.where(self._radius, self._radius, 1)).astype(np.float32)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        centre, radius, low, high = map(action.new_tensor, (self._centre, self._radius, self._low, self._high))
        scaled = torch.clamp(centre + radius * action, low, high)
        return (scaled.round().long() if self._whole else scaled).reshape(-1, *self.space.shape)

    def random(self, n: int, rng: np.random.Generator, action_mask: Mask = None) -> np.ndarray:
        return rng.uniform(-1, 1, (n, self.size)).astype(np.float32)


def actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Box):
        return ContinuousActions(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space)
    raise SettingError(f"{type(space).__name__} actions are not supported.")
