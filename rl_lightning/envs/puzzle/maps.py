"""Reads a user's own level from a text map."""

import functools
import re
from pathlib import Path

import numpy as np

from rl_lightning.envs.puzzle import objects as o
from rl_lightning.envs.puzzle.objects import Level, gems
from rl_lightning.errors import SettingError
from rl_lightning.files import FilePath, read_text

_KINDS = {".": 0, " ": 0} | {symbol: o.BITS[name] for name, symbol in o.SYMBOLS.items() if symbol}
# What a kind on the map can bring about.
_BRINGS = {o.RED_KEY: o.BLUE_KEY, o.BLUE_KEY: o.RED_KEY, o.COCONUT: o.GOLD, o.MONSTER: o.HEADINGS}
_Line = tuple[int, str]


class _Fault(Exception):
    """Has a line, a column and a cause."""


def from_map(level: FilePath) -> Level:
    """The level that a map, or a file with one, describes."""
    inline = isinstance(level, str) and "\n" in level
    try:
        return _parse(str(level) if inline else read_text(Path(level).expanduser()))
    except _Fault as fault:
        line, column, cause = fault.args
        raise SettingError(f"{'The map' if inline else level}, line {line}, column {column}: {cause}.") from None


def _parse(text: str) -> Level:
    lines = [(number, line.partition(";")[0].rstrip()) for number, line in enumerate(text.splitlines(), 1)]
    board = _board([line for line in lines if line[1] and ">" not in line[1]])
    present = int(np.bitwise_or.reduce(board, None))
    numbers = [number for number in range(1, o.N_GEMS + 1) if gems(number) & present]
    orders = [line for line in lines if ">" in line[1]]
    needs = _needs(orders, numbers) if orders else dict(zip(numbers[1:], map(gems, numbers), strict=False))
    objects = functools.reduce(int.__or__, (more for kind, more in _BRINGS.items() if kind & present), present)
    frame = board & o.WALL
    frame[1:-1, 1:-1] = 0
    return Level(lambda frame, rng: board, objects | o.WALL, frame, needs=needs, all_gone=gems(*numbers))


def _board(rows: list[_Line]) -> np.ndarray:
    if not rows:
        raise _Fault(1, 1, "there is no board")
    indent = min(len(row) - len(row.lstrip()) for _, row in rows)
    width, players = len(rows[0][1]), 0
    for number, row in rows:
        for column, symbol in enumerate(row[indent:], indent + 1):
            if symbol not in _KINDS:
                raise _Fault(number, column, f"{symbol!r} is none of the symbols {' '.join(''.join(_KINDS).split())}")
            if (players := players + (symbol == "P")) > 1:
                raise _Fault(number, column, "this is a second player")
        if len(row) != width:
            cause = f"this row has {len(row) - indent} cells, and the first has {width - indent}. Write . for floor"
            raise _Fault(number, min(len(row), width) + 1, cause)
    board = np.array([[_KINDS[symbol] for symbol in row[indent:]] for _, row in rows], np.int32)
    for name in ("player", "goal", *["depot"] * bool((board == o.PARCEL).any())):
        if not (board == o.BITS[name]).any():
            raise _Fault(rows[0][0], indent + 1, f"the board that starts here has no {name}, {o.SYMBOLS[name]}")
    return board


def _needs(orders: list[_Line], numbers: list[int]) -> dict[int, int]:
    """From lines such as `1 2 > 3 > 4`."""
    needs: dict[int, int] = {}
    for line, text in orders:
        before, group = 0, 0
        for word in re.finditer(r">|[^\s,>]+|$", text):
            if word[0] in (">", ""):
                if not group:
                    raise _Fault(line, word.start() + 1, "each side of > needs a gem's number")
                before, group = group, 0
            elif word[0] not in map(str, numbers):
                raise _Fault(line, word.start() + 1, f"the board has no gem {word[0]!r}")
            else:
                needs[int(word[0])] = needs.get(int(word[0]), 0) | before
                group |= gems(int(word[0]))
                if _is_circular(needs):
                    raise _Fault(line, word.start() + 1, f"gem {word[0]} would have to come before itself")
    return needs


def _is_circular(needs: dict[int, int]) -> bool:
    left = list(needs)
    for _ in needs:
        left = [number for number in left if needs[number] & gems(*left)]
    return bool(left)
