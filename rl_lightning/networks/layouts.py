"""Where a grid keeps its channels."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from gymnasium import spaces
from torch import Tensor

from rl_lightning.errors import SettingError, warn
from rl_lightning.networks.preprocessing import Image

_finding = ContextVar("finding", default=True)


@contextmanager
def finding_channels(enabled: bool) -> Iterator[None]:
    """The weights in a checkpoint of format 1 take a grid's first dimension for its channels, wherever they are."""
    token = _finding.set(enabled)
    try:
        yield
    finally:
        _finding.reset(token)


@functools.cache  # so that it warns once
def _found_last(shape: tuple[int, ...]) -> bool:
    """The two sides are the neighbours that are equal. Otherwise they are those more alike, and the longer ones."""
    first, middle, last = shape
    if (first == middle) != (middle == last):
        return first == middle
    more_alike = abs(math.log(first / middle)) < abs(math.log(last / middle))
    if first != last and more_alike == (last < first):
        return more_alike
    warn(f"CNN takes a grid of shape {shape} for [channels, height, width]. Set its channels_last to true or false.")
    return False


class Layout(NamedTuple):
    """A grid is [height, width], has channels before or after those, or is a stack of grids with channels."""

    shape: tuple[int, ...]
    channels_last: bool

    @classmethod
    def of(cls, space: spaces.Space, channels_last: bool | None) -> "Layout":
        if space.shape is None or not 2 <= len(space.shape) <= 4:
            raise SettingError(
                f"CNN needs a grid such as [channels, height, width], not {space}. For a Dict, use PerKey. "
                "Discrete observations become one-hot vectors, so declare a board as a Box."
            )
        if isinstance(space, Image) or len(space.shape) == 2:  # preprocessing has put an image's channels first
            return cls(space.shape, False)
        return cls(
            space.shape, _finding.get() and _found_last(space.shape[-3:]) if channels_last is None else channels_last
        )

    @property
    def planes(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        return math.prod(self.shape) // (height * width), height, width

    def arrange(self, grids: Tensor) -> Tensor:
        """A batch of grids as [batch, channels, height, width]."""
        grids = grids.movedim(-1, -3) if self.channels_last else grids
        return grids if len(self.shape) == 3 else grids.reshape(-1, *self.planes)
