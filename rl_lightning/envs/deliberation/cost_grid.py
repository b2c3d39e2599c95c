"""A grid whose cells cost something to enter: the benchmark of best-first search."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rl_lightning import checks, settings
from rl_lightning.envs.interface import Choice, Options, ResetResult, StepResult
from rl_lightning.envs.text import TextEnv, TextMode
from rl_lightning.errors import SettingError

_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
Cell = tuple[int, int]  # row, column


class CostGridEnv(TextEnv):
    """The reward is minus the entered cell's cost, or 1 at the goal. An edge or a wall leaves the walker in place."""

    @settings.checked
    def __init__(
        self,
        size: int = 14,
        cheap_border: bool = False,
        costs: Sequence[Sequence[float | None]] | None = None,
        start: Cell | None = None,
        goal: Cell | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        """
        Args:
            size: The side of a grid whose costs are drawn from Uniform(1, 11) for each episode.
            cheap_border: Its outermost cells cost 1.
            costs: Fixed rows of costs instead, with None for a wall.
            start: Row and column. Default: two cells in from the top left, or with `costs` that corner itself.
            goal: Default: the same from the bottom right.
            render_mode: "ansi" or "human".
        """
        super().__init__(render_mode)
        self._drawn, self._cheap_border = costs is None, cheap_border
        self.costs = np.ones((checks.whole(6)("size", size),) * 2) if costs is None else _grid(costs)
        (rows, columns), margin = self.costs.shape, 2 * self._drawn
        self.start = self._cell("start", start or (margin, margin))
        self.goal = self._cell("goal", goal or (rows - 1 - margin, columns - 1 - margin))
        self.state = self.start
        self.observation_space, self.action_space = spaces.MultiDiscrete([rows, columns]), spaces.Discrete(4)

    def _is_open(self, row: int, column: int) -> bool:
        rows, columns = self.costs.shape
        return 0 <= row < rows and 0 <= column < columns and self.costs[row, column] > 0

    def _cell(self, name: str, given: Cell) -> Cell:
        cell = checks.list_of(checks.whole(0))(name, given)
        if len(cell) != 2 or not self._is_open(*cell):
            raise checks.refuse(name, given, f"the row and column of an open cell in a grid of {self.costs.shape}")
        return cell[0], cell[1]

    def distance(self) -> int:
        """The Manhattan distance to the goal."""
        return abs(self.state[0] - self.goal[0]) + abs(self.state[1] - self.goal[1])

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[np.ndarray]:
        super().reset(seed=seed)
        if self._drawn:
            self.costs = self.np_random.uniform(1, 11, self.costs.shape)
            if self._cheap_border:
                self.costs[[0, -1]] = self.costs[:, [0, -1]] = 1
        self.state = self.start
        self.show()
        return np.array(self.state), {}

    def step(self, action: Choice) -> StepResult[np.ndarray]:
        if action not in range(4):
            raise checks.refuse("The action", action, "0, 1, 2 or 3")
        cell = (self.state[0] + _MOVES[action][0], self.state[1] + _MOVES[action][1])
        self.state = cell if self._is_open(*cell) else self.state
        self.show()
        arrived = self.state == self.goal
        reward = 1.0 if arrived else -float(self.costs[self.state])
        return np.array(self.state), reward, arrived, False, {"is_success": arrived}

    def describe(self) -> str:
        cells = [["#" if np.isnan(cost) else f"{cost:.0f}" for cost in row] for row in self.costs]
        for (row, column), mark in ((self.goal, "G"), (self.state, "P")):
            cells[row][column] = mark
        return "\n".join("".join(f"{cell:>3}" for cell in row) for row in cells)


def _grid(costs: Sequence[Sequence[float | None]]) -> np.ndarray:
    try:
        grid = np.array(costs, float)
    except (TypeError, ValueError):
        grid = np.zeros(0)
    if grid.ndim != 2 or grid.size < 2 or (grid <= 0).any() or np.isinf(grid).any():
        raise SettingError(f"costs must be equally long rows of numbers above 0, or None for a wall: {costs!r:.200}.")
    return grid
