"""Boards as text and as pictures."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rl_lightning.envs.puzzle import objects as o

_SIDE, _FINE = 32, 4  # pixels of a cell, and how much larger it is drawn in order to smooth it
_COLOURS = {"yellow": "#e6b800", "red": "#d53e3e", "blue": "#2b6cb0"}
_GEM_COLOURS = ("#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#8e6bd1", "#d55e00", "#5f9ea0", "#a0a000", "#999999")
_TARGET_COLOURS = ("#e00070", "#7030d0")  # the mover's target, and the one above it

# Shapes in hundredths of a cell: ImageDraw's method, its points, and the colour.
_Shape = tuple[str, Sequence[int], str]
_SHAPES: dict[str, list[_Shape]] = {
    "wall": [("rectangle", (0, 0, 100, 100), "#3c3c46")],
    "dirt": [("rectangle", (0, 0, 100, 100), "#cdb28e")],
    "depot": [("rectangle", (6, 6, 94, 94), "#b9d3ee")],
    "goal": [("rectangle", (24, 10, 32, 90), "#3c3c46"), ("polygon", (32, 10, 86, 32, 32, 54), "#1a9850")],
    **{
        f"{name}_door": [("rectangle", (14, 4, 86, 96), colour), ("ellipse", (64, 46, 78, 60), "white")]
        for name, colour in _COLOURS.items()
    },
    **{
        f"{name}_key": [
            ("ellipse", (8, 30, 48, 70), colour),
            ("polygon", (40, 44, 92, 44, 92, 72, 78, 72, 78, 56, 40, 56), colour),
        ]
        for name, colour in _COLOURS.items()
    },
    "gold": [("ellipse", (22, 22, 78, 78), "#c99700"), ("ellipse", (30, 30, 70, 70), "#ffd633")],
    **{f"gem_{i}": [("polygon", (50, 2, 98, 50, 50, 98, 2, 50), colour)] for i, colour in enumerate(_GEM_COLOURS, 1)},
    "rock": [("polygon", (6, 70, 18, 22, 56, 6, 92, 36, 94, 80, 50, 96), "#808088")],
    "coconut": [("ellipse", (12, 12, 88, 88), "#6b4226")],
    "player": [("ellipse", (34, 8, 66, 40), "#101018"), ("polygon", (50, 30, 80, 92, 20, 92), "#101018")],
    "parcel": [("rectangle", (48, 52, 94, 94), "#b5793c")],
    "monster": [
        ("polygon", (10, 92, 10, 8, 32, 30, 68, 30, 90, 8, 90, 92), "#a01818"),
        *(("ellipse", (x, 46, x + 18, 64), "white") for x in (24, 58)),
    ],
}


@functools.cache
def _tile(cell: int, marks: tuple[int, ...]) -> np.ndarray:
    side = _SIDE * _FINE
    image = Image.new("RGB", (side, side), "#f5f5f0")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, side, side), outline="#e0e0d8", width=_FINE)
    for name, shapes in _SHAPES.items():
        for method, points, colour in shapes if cell & o.BITS[name] else ():
            getattr(draw, method)([point * side / 100 for point in points], fill=colour)
        if cell & o.BITS[name] and name.startswith("gem"):
            draw.text((side / 2, side / 2), name[-1], "black", ImageFont.load_default(side * 0.55), anchor="mm")
    for level in marks:
        inset, colour = 3 * _FINE * level, _TARGET_COLOURS[level % len(_TARGET_COLOURS)]
        draw.rectangle((inset, inset, side - inset, side - inset), outline=colour, width=3 * _FINE)
    return np.asarray(image.reduce(_FINE))


def picture(board: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    """[height, width, 3], with a frame around each target. They are given from the top tier down."""
    marks = [tuple(level for level, cell in enumerate(targets[::-1]) if cell == i) for i in range(board.size)]
    tiles = np.array([_tile(int(cell), own) for cell, own in zip(board.flat, marks, strict=True)])
    return np.vstack([np.hstack(row) for row in tiles.reshape(*board.shape, _SIDE, _SIDE, 3)])


def text(board: np.ndarray, targets: Sequence[int]) -> str:
    """The board as a map, and below it the targets."""
    shown = [(o.BITS[name], o.SYMBOLS[name]) for name in ("player", *reversed(_SHAPES))]
    rows = ["".join(next((symbol for bit, symbol in shown if cell & bit), ".") for cell in row) for row in board]
    places = [f"x {cell % board.shape[1]}, y {cell // board.shape[1]}" for cell in targets if cell >= 0]
    return "\n".join([*rows, *(f"; target: {place}" for place in places), ""])
