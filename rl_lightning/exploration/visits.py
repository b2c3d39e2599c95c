"""What has been visited: states, state-action pairs, and maps of the cells."""

import math

import numpy as np

from rl_lightning.exploration.heat_maps import Axis, draw_heat_map
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Rows, Table, find_or_add, key_weights
from rl_lightning.kernels import kernel
from rl_lightning.state import Shared, State

_MOST_CELLS = 128  # along each side of a map; a wider variable is binned


@kernel
def _count(states: Rows, pairs: Rows, weights: np.ndarray, steps: Steps, before: np.ndarray) -> None:
    variables = steps.state.shape[1]
    for i in range(len(before)):
        if steps.time[i] == 0:
            find_or_add(states, steps.key[i])
        find_or_add(states, steps.next_key[i])
        key = 0
        for j in range(len(weights)):
            key += weights[j] * (steps.state[i, j] if j < variables else steps.action[i, j - variables])
        row = find_or_add(pairs, key)
        before[i] = pairs.values[row, 0]
        pairs.values[row, 0] += 1


@kernel
def _mark(cells: np.ndarray, axes: np.ndarray, states: np.ndarray) -> None:
    for i in range(len(states)):
        for k in range(len(axes)):
            x, y = states[i, axes[k, 0]] // axes[k, 2], states[i, axes[k, 1]] // axes[k, 3]
            cells[k, y % _MOST_CELLS, x % _MOST_CELLS] += 1


class Visits(Shared):
    """Counts every step, whether a memory keeps it or not."""

    def __init__(self, ranges: np.ndarray, action_counts: np.ndarray) -> None:
        self.ranges, self._weights = ranges, key_weights([*ranges, *action_counts])
        self.states, self.pairs = Table(0, np.uint32), Table(1, np.uint32)
        self.cells = np.zeros((0, _MOST_CELLS, _MOST_CELLS), np.int64)
        self._axes = np.zeros((0, 4), np.int64)

    def map_cells(self, variables: list[list[int]]) -> None:
        """Keep a map for each pair of variables. A lone variable is laid out in rows, like text."""
        axes = []
        for x, *y in variables:
            sizes = self.ranges[[x, *y]].tolist()
            axes.append([x, *y, *(-(-size // _MOST_CELLS) for size in sizes)] if y else [x, x, 1, _MOST_CELLS])
        self._axes = np.array(axes, np.int64).reshape(-1, 4)
        if len(self.cells) != len(axes):
            self.cells = np.zeros((len(axes), _MOST_CELLS, _MOST_CELLS), np.int64)

    def add(self, steps: Steps) -> np.ndarray:
        """Count the steps. Returns how often each one's state and joint action had been seen before."""
        n = len(steps.time)
        before = np.empty(n, np.int64)
        _mark(self.cells, self._axes, steps.state)
        _count(self.states.reserve(2 * n), self.pairs.reserve(n), self._weights, steps, before)
        return before

    def heat_map(self, k: int, names: list[str]) -> np.ndarray:
        """Map k as an image [height, width, 3], whose axes have the `names` of the variables."""
        x, y, x_bin, y_bin = self._axes[k].tolist()
        if x == y:
            size = min(int(self.ranges[x]), _MOST_CELLS**2)
            side = math.isqrt(size - 1) + 1
            cells = self.cells[k].ravel()[: -(-size // side) * side].reshape(-1, side)
            return draw_heat_map(cells, Axis(f"{names[x]} modulo {side}", 1), Axis(names[x], side))
        cells = self.cells[k, : -(-self.ranges[y] // y_bin), : -(-self.ranges[x] // x_bin)]
        return draw_heat_map(cells, Axis(names[x], x_bin), Axis(names[y], y_bin))

    def clear(self) -> None:
        self.states.clear()
        self.pairs.clear()
        self.cells[:] = 0

    def state_dict(self) -> State:
        """Views of the counts."""
        return {"states": self.states.state_dict(), "pairs": self.pairs.state_dict(), "cells": self.cells}

    def load_state_dict(self, state: State) -> None:
        self.states.load_state_dict(state["states"])
        self.pairs.load_state_dict(state["pairs"])
        if len(self._axes) in (0, len(state["cells"])):
            self.cells = state["cells"].copy()
