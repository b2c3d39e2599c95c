"""Counts as a picture with axes. Pillow draws it, since a Matplotlib figure would take longer than a table's epoch."""

import functools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SIDE, _LEFT, _TOP, _RIGHT, _BOTTOM = 256, 60, 24, 84, 40  # in pixels: of the map, and of its margins
_TICKS, _BAR = 5, 12
_UNVISITED, _RAMP = (235, 235, 235), ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))


class Axis(NamedTuple):
    """Cell i stands for the value `i * step` of the variable `name`."""

    name: str
    step: int


def _colours(heat: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(heat, np.linspace(0, 1, len(_RAMP)), ramp) for ramp in np.transpose(_RAMP)], -1)


@functools.lru_cache(16)
def _frame(shape: tuple[int, ...], scale: int, x: Axis, y: Axis) -> Image.Image:
    height, width = shape[0] * scale, shape[1] * scale
    picture = Image.new("RGB", (_LEFT + width + _RIGHT, _TOP + max(height, 48) + _BOTTOM), "white")
    draw = ImageDraw.Draw(picture)
    for i in range(0, shape[1], -(-shape[1] // _TICKS)):
        at = _LEFT + (i + 0.5) * scale
        draw.line([at, _TOP + height, at, _TOP + height + 3], "black")
        draw.text((at, _TOP + height + 6), str(i * x.step), "black", anchor="mt")
    for i in range(0, shape[0], -(-shape[0] // _TICKS)):
        at = _TOP + (i + 0.5) * scale
        draw.line([_LEFT - 4, at, _LEFT - 1, at], "black")
        draw.text((_LEFT - 7, at), str(i * y.step), "black", anchor="rm")
    font = ImageFont.load_default(13)
    draw.text((_LEFT + width / 2, _TOP + height + 20), x.name, "black", font, anchor="ma")
    draw.text((4, 4), y.name, "black", font)
    draw.text((_LEFT + width + _BAR, 4), "visits", "black", font)
    bar = _colours(np.linspace(1, 0, max(height, 48)))[:, None].repeat(_BAR, 1)
    picture.paste(Image.fromarray(bar.astype(np.uint8)), (_LEFT + width + _BAR, _TOP))
    draw.text((_LEFT + width + 2 * _BAR + 4, _TOP + len(bar)), "1", "black", anchor="lb")
    return picture


def draw_heat_map(cells: np.ndarray, x: Axis, y: Axis) -> np.ndarray:
    """An image [height, width, 3] of counts [y, x]: grey where they are 0, then violet to yellow on a log scale."""
    most, scale = max(int(cells.max()), 2), _SIDE // max(cells.shape)
    colours = np.where(cells[..., None] > 0, _colours(np.log(np.maximum(cells, 1)) / math.log(most)), _UNVISITED)
    picture = _frame(cells.shape, scale, x, y).copy()
    picture.paste(Image.fromarray(colours.astype(np.uint8).repeat(scale, 0).repeat(scale, 1)), (_LEFT, _TOP))
    ImageDraw.Draw(picture).text((picture.width - _RIGHT + 2 * _BAR + 4, _TOP), f"{most:,}", "black")
    return np.asarray(picture)
