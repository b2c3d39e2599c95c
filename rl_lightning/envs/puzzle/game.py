"""A batch of boards of one level: what the single and the vector environment share."""

import os
from pathlib import Path

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rl_lightning import checks
from rl_lightning.envs.interface import Choice
from rl_lightning.envs.puzzle import levels, maps, rules
from rl_lightning.envs.puzzle.objects import BITS, GOAL, N_GEMS, PLAYER, Level
from rl_lightning.errors import SettingError, suggest


def open_level(level: str | os.PathLike[str], width: int | None, height: int | None) -> Level:
    size = {name: n for name, n in {"width": width, "height": height}.items() if n is not None}
    if not isinstance(level, str | os.PathLike):
        raise checks.refuse("level", level, "a name, a map, or the path of one")
    if (name := str(level).lower().replace("_", "-")) in levels.NAMES:
        return levels.built_in(name, **size)
    if "\n" not in str(level) and not os.path.isfile(Path(level).expanduser()):
        hint = suggest(name, levels.NAMES)
        raise SettingError(f"The level {str(level)!r} is no file, and none of {', '.join(levels.NAMES)}.{hint}")
    if size:
        raise SettingError("A map has its own size. Leave width and height out.")
    return maps.from_map(level)


class Game:
    """`n` boards. It starts no board by itself."""

    def __init__(self, n: int, level: Level, max_steps: int | None, failure: float) -> None:
        self.level, self.max_steps, self.failure = level, max_steps or level.max_steps, failure
        self.boards = np.zeros((n, *level.frame.shape), np.int32)
        self.steps, self.streams = np.zeros(n, np.int64), np.zeros((n, 1), np.uint64)
        self._kinds = np.array([BITS[name] for name in level.planes], np.int32)
        self._needs = np.array([level.needs.get(i + 1, 0) for i in range(N_GEMS)], np.int32)
        self.observation_space = spaces.Box(0, 1, (len(self._kinds), *level.frame.shape), np.uint8)
        self.target_cells = level.frame == 0
        self.deletable_planes = [i for i, kind in enumerate(self._kinds) if not kind & (PLAYER | GOAL)]

    def start(self, i: int, rng: np.random.Generator) -> None:
        self.boards[i] = self.level.generate(self.level.frame.copy(), rng)
        self.steps[i], self.streams[i] = 0, rng.bit_generator.random_raw()

    def step(self, actions: ArrayLike | list[Choice]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each board's reward, and whether its game is terminated or truncated."""
        moves, rewards, level = np.asarray(actions), np.zeros(len(self.boards)), self.level
        if moves.shape != rewards.shape or moves.dtype.kind not in "iu" or moves.min() < 0 or moves.max() > 3:
            raise SettingError(f"Each of {len(rewards)} board(s) needs an action from 0 to 3, not {actions!r:.200}.")
        if not self.boards[0].any():
            raise SettingError("Call reset before step.")
        conditions = self._needs, level.all_gone, level.one_gone
        rules.step(self.boards, moves.astype(np.int64), *conditions, self.failure, self.streams, rewards)
        self.steps += 1
        terminated = rewards != 0
        return rewards, terminated, (self.steps >= self.max_steps) & ~terminated

    def observe(self, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        boards = self.boards[rows]
        planes = np.empty((len(boards), *self.observation_space.shape), np.uint8)
        rules.draw_planes(boards.reshape(len(boards), -1), self._kinds, planes.reshape(*planes.shape[:2], -1))
        return planes

    def delete(self, cells: ArrayLike) -> None:
        """Empty one cell of each board, or none for −1. The player, the goal and the outer walls stay."""
        cells, inside = np.asarray(cells), self.target_cells.ravel()
        if cells.shape != self.steps.shape or cells.dtype.kind not in "iu" or cells.max() >= inside.size:
            raise SettingError(f"Each board needs a cell's index below {inside.size}, or -1, not {cells!r:.200}.")
        rows = ((cells >= 0) & inside[cells.clip(0)]).nonzero()[0]
        self.boards.reshape(len(cells), -1)[rows, cells[rows]] &= PLAYER | GOAL
