"""The built-in levels. As in the original game, nothing checks that a board can be won."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from rl_lightning.envs.puzzle import objects as o
from rl_lightning.envs.puzzle.objects import Level, gems
from rl_lightning.errors import SettingError

SIZE = 9
_ALWAYS = o.PLAYER | o.WALL | o.GOAL
_LIGHTS = o.GOLD | o.RED_KEY | o.RED_DOOR | o.BLUE_KEY | o.BLUE_DOOR
_Cell = tuple[int, int]  # y, x


def _scatter(board: np.ndarray, kinds: list[int], rng: Generator, allowed: np.ndarray | None = None) -> np.ndarray:
    """Put each kind on an empty cell of its own."""
    free = np.flatnonzero(board == 0 if allowed is None else (board == 0) & allowed)
    board.flat[rng.permutation(free)[: len(kinds)]] = kinds
    return board


def _put(board: np.ndarray, kind: int, x: int | np.integer, y: int | np.integer) -> None:
    """A draw on an occupied cell is dropped."""
    board[y, x] = board[y, x] or kind


def _gems(board: np.ndarray, rng: Generator, n: int, chance: float) -> np.ndarray:
    present = [o.FIRST_GEM << i for i, draw in enumerate(rng.random(n).tolist()) if draw < chance]
    return _scatter(board, [o.PLAYER, o.GOAL, *present], rng)


def _doors_and_key(board: np.ndarray, rng: Generator) -> np.ndarray:
    if rng.random() < 0.9:
        (y,), (x,) = np.nonzero(_scatter(board, [o.GOLD], rng) == o.GOLD)
        for dx, dy in zip(o.DX, o.DY, strict=True):
            _put(board, o.YELLOW_DOOR * (rng.random() < 0.975), x + dx, y + dy)
    return _scatter(board, [o.PLAYER, o.GOAL, o.YELLOW_KEY * (rng.random() < 0.9)], rng)


def _door(rng: Generator) -> int:
    return o.RED_DOOR if rng.random() < 0.5 else o.BLUE_DOOR


def _keys(board: np.ndarray, rng: Generator, draws: int, lowest_row: int) -> np.ndarray:
    for key in (o.RED_KEY, o.BLUE_KEY):
        for y, x in rng.permutation(np.argwhere(board == 0))[:draws]:
            board[y, x] = key * (3 <= x <= 4 and y <= lowest_row)
    return board


def _lights1(board: np.ndarray, rng: Generator) -> np.ndarray:
    board[3, 3], board[7, 7], board[1, 1] = o.PLAYER, o.GOAL, o.GOLD * (rng.random() < 0.8)
    board[1:7, 2] = board[2:8, 6] = o.WALL
    for x, y in ((2, 7), (6, 1)):
        board[y, x] = _door(rng) * (rng.random() < 0.8)
    return _keys(board, rng, draws=4, lowest_row=7)


def _lights2(board: np.ndarray, rng: Generator) -> np.ndarray:
    k = rng.integers(3)
    board[1:8, [1, 7]] = o.DIRT
    board[1:6, 2] = board[7, 1:3] = board[2:8, 6] = o.WALL
    board[3, 3], board[7, 7], board[1, 1], board[5 - k, 6] = o.PLAYER, o.GOAL, o.GOLD, o.ROCK
    for x, y in ((2, 6), (6, 1), (7, 6 - k)):
        board[y, x] = _door(rng)
    return _keys(board, rng, draws=3, lowest_row=5)


def _maze(board: np.ndarray, rng: Generator, errands: bool) -> np.ndarray:
    height, width = board.shape
    board[:] = o.WALL
    found: list[_Cell] = [(2 * int(rng.integers(height // 2)) + 1, 2 * int(rng.integers(width // 2)) + 1)]
    frontier = found.copy()
    while frontier:
        y, x = frontier.pop(rng.integers(len(frontier)))
        for dx, dy in zip(o.DX, o.DY, strict=True):
            if 0 < y + 2 * dy < height and 0 < x + 2 * dx < width and (cell := (y + 2 * dy, x + 2 * dx)) not in found:
                board[y + dy, x + dx] = board[cell] = 0
                found.append(cell)
                frontier.append(cell)
    # A cell is found after those on the way to it, so the door never hides a key, and the last cell is a leaf.
    picked = [0, *np.sort(rng.permutation(len(found) - 2)[:3]) + 1, -1]
    for i, kind in zip(picked, (o.PLAYER, o.YELLOW_KEY, o.YELLOW_KEY, o.YELLOW_DOOR, o.GOAL), strict=True):
        board[found[i]] = kind
    return _scatter(board, [o.GOLD] * 3 + [o.PARCEL, o.DEPOT], rng) if errands else board


def _rocks(board: np.ndarray, rng: Generator) -> np.ndarray:
    board[7, 1], board[1, 7] = o.PLAYER, o.GOAL
    outside = np.ones(board.shape, bool)
    outside[5:8, 1:4] = False
    _scatter(board, [o.ROCK] * 25, rng, outside)[board == 0] = o.DIRT
    return board


def _coconuts(board: np.ndarray, rng: Generator) -> np.ndarray:
    _scatter(board, [o.PLAYER, o.GOAL], rng)
    for x in rng.integers(2, 7, 2):
        _put(board, o.WALL, x, 4)
    for y, x in enumerate(rng.integers(2, 7, 3), 1):
        _put(board, o.ROCK, x, y)
        _put(board, o.COCONUT * (board[y, x] == o.ROCK), x, y + 4)
    for _ in range(rng.integers(1, 3)):
        _put(board, o.COCONUT, rng.integers(2, 6), rng.integers(5, 8))
    board[board == 0] = o.DIRT
    return board


def _monsters(board: np.ndarray, rng: Generator) -> np.ndarray:
    for x, y in rng.integers(1, 8, (12, 2)):
        if 2 <= x <= 6 and 2 <= y <= 6 and np.count_nonzero(board[y - 1 : y + 2, x - 1 : x + 2]) < 4:
            board[y, x] = o.WALL
    return _scatter(board, [o.PLAYER, o.GOAL, *[o.MONSTER, o.GOLD] * 4], rng)


def _chain(first: int, last: int) -> dict[int, int]:
    return {number: gems(number - 1) for number in range(first + 1, last + 1)}


def _gem_level(n: int, chance: float, needs: dict[int, int], **gone: int) -> tuple[Callable, int, dict]:
    fill = functools.partial(_gems, n=n, chance=chance)
    return fill, gems(*range(1, n + 1)), {"max_steps": 100, "needs": needs, **gone}


# How to fill a frame, the objects beside player, wall and goal, and the other fields of the level.
_LEVELS: dict[str, tuple[Callable, int, dict]] = {
    "diamonds1": _gem_level(4, 0.7, _chain(1, 4), all_gone=gems(4)),
    "diamonds2": _gem_level(6, 0.75, _chain(1, 3) | _chain(4, 6), all_gone=gems(3, 6)),
    "diamonds3": _gem_level(5, 0.8, {3: gems(1, 2), 4: gems(3), 5: gems(3)}, one_gone=gems(4, 5)),
    "diamonds4": _gem_level(4, 0.7, _chain(1, 4), all_gone=gems(1, 2, 3, 4)),
    "strict5": _gem_level(5, 1.0, _chain(1, 5), all_gone=gems(1, 2, 3, 4, 5)),
    "doors-and-key": (_doors_and_key, o.GOLD | o.YELLOW_KEY | o.YELLOW_DOOR, {}),
    "lights1": (_lights1, _LIGHTS, {}),
    "lights2": (_lights2, _LIGHTS | o.DIRT | o.ROCK, {}),
    "maze": (functools.partial(_maze, errands=True), o.GOLD | o.YELLOW_KEY | o.YELLOW_DOOR | o.PARCEL | o.DEPOT, {}),
    "plain-maze": (functools.partial(_maze, errands=False), o.YELLOW_KEY | o.YELLOW_DOOR, {}),
    "rocks": (_rocks, o.DIRT | o.ROCK, {}),
    "coconuts": (_coconuts, o.GOLD | o.DIRT | o.ROCK | o.COCONUT, {}),
    "monsters": (_monsters, o.GOLD | o.MONSTER | o.HEADINGS, {}),
}
NAMES = tuple(_LEVELS)
_OF_ONE_SIZE = ("lights1", "lights2", "rocks", "coconuts", "monsters")


def built_in(name: str, width: int = SIZE, height: int = SIZE) -> Level:
    """A level by its name. The size includes the ring of walls."""
    if name in _OF_ONE_SIZE and (width, height) != (SIZE, SIZE):
        raise SettingError(f"The level {name} is always {SIZE}×{SIZE}, not {width}×{height}.")
    if "maze" in name and (min(width, height) < 7 or not width % 2 or not height % 2):
        raise SettingError(f"A maze needs odd sides of at least 7, not {width}×{height}.")
    if min(width, height) < 3 or (width - 2) * (height - 2) < 8:
        raise SettingError(f"The level {name} needs 8 cells inside its walls, which {width}×{height} has not.")
    fill, objects, fields = _LEVELS[name]
    frame = np.pad(np.zeros((height - 2, width - 2), np.int32), 1, constant_values=o.WALL)
    return Level(fill, _ALWAYS | objects, frame, **fields)
