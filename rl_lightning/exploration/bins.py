"""Any state as whole numbers, so that its visits can be counted."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rl_lightning.batch import Observation, named_leaves
from rl_lightning.networks.observations import Observations

CELLS = 2**12  # of a variable. Values beyond those share the first or the last.
_HUGE = 1e30  # many environments write "unbounded" as the largest float


class Bins(NamedTuple):
    """Equal bins for each variable, which go on beyond the range that they were fitted to."""

    origin: np.ndarray
    width: np.ndarray

    def cells(self, values: np.ndarray) -> np.ndarray:
        return (np.floor((values - self.origin) / self.width) + CELLS // 2).clip(0, CELLS - 1).astype(np.int32)


class StateVariables:
    """The numbers of a team's state, or else of all its agents' observations, in one row."""

    def __init__(self, observations: Observations, prefix: str) -> None:
        self._leaves = {key: leaf for key, leaf in observations.leaves.items() if key.partition("/")[0] == prefix}
        self.names = [f"{key}[{i}]" for key, leaf in self._leaves.items() for i in range(int(np.prod(leaf.shape)))]

    def values(self, observation: Observation) -> np.ndarray:
        """[batch, variables]."""
        entries = [named_leaves(observation)[key] for key in self._leaves]
        return np.concatenate([entry.reshape(len(entry), -1) for entry in entries], 1, dtype=np.float32)

    def fit(self, values: np.ndarray, bins: int, bin_width: float | list[float] | None) -> Bins:
        """A bin for each whole number; or `bins` of them between a variable's bounds, or else over its `values`."""
        low, high = (np.concatenate(each) for each in zip(*map(_bounds, self._leaves.values()), strict=True))
        bounded = (np.abs(low) < _HUGE) & (np.abs(high) < _HUGE)
        low, high = np.where(bounded, low, values.min(0)), np.where(bounded, high, values.max(0))
        if bin_width is not None:
            width = np.broadcast_to(np.array(bin_width, np.float64), low.shape).copy()
            return Bins(
                low + (values[0] - low) // width * width, width
            )  # counted from the values, however far the bound
        integers = np.concatenate(
            [np.full(leaf.shape, leaf.dtype.kind != "f").ravel() for leaf in self._leaves.values()]
        )
        whole = integers & (high - low < CELLS // 2)
        # A little more than the range, so that the upper bound falls into the last bin.
        width = np.where(high > low, high - low, 1.0) * (1 + 1e-6) / bins
        return Bins(np.where(whole, low - 0.5, low), np.where(whole, 1.0, width))


def _bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        return space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low = np.ravel(space.start).astype(np.float64)
        return low, low + np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    return np.zeros(space.shape or ()).ravel(), np.ones(space.shape or ()).ravel()
