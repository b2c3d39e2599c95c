"""What the two-agent grid tasks share: their moves, their metadata and their picture."""

from collections.abc import Sequence

import numpy as np

from rl_lightning import checks
from rl_lightning.envs.compiled import CompiledEnv, Rules
from rl_lightning.kernels import allocating, draw

DX, DY = (0, 0, -1, 1), (-1, 1, 0, 0)  # up, down, left, right; y grows downwards

# Each kind of cell: its character, and its colour.
_LOOKS = {
    ".": (245, 245, 240),  # floor
    "g": (200, 232, 200),  # where the agents, or the box, must go
    "s": (250, 225, 150),  # within reach of a switch
    "#": (60, 60, 70),
    "+": (150, 90, 40),  # a closed door
    "/": (228, 205, 180),  # an open one
    "B": (150, 90, 40),
    "1": (0, 114, 178),
    "2": (213, 94, 0),
    "&": (130, 60, 160),  # both agents
}
_PIXELS = 16
_SLIP, _SLIP_UNIT = 10, 10**12  # the entry of the state that holds `slip`, as a whole number of 1 / unit


@allocating
def slipped(state: np.ndarray, action: np.ndarray) -> tuple[int, int]:
    """Both agents' moves. Each is one of the three others instead, with the probability that the state holds."""
    first, second = action[0], action[1]
    if state[_SLIP]:
        if draw(state) * _SLIP_UNIT < state[_SLIP]:
            first = (first + 1 + int(3 * draw(state))) % 4
        if draw(state) * _SLIP_UNIT < state[_SLIP]:
            second = (second + 1 + int(3 * draw(state))) % 4
    return first, second


def metadata(*others: str) -> dict[str, int | list[str] | list[list[int]]]:
    """Of a task whose state is both agents' cells, and then the named variables."""
    names, owners = ["x1", "y1", "x2", "y2", *others], [[0, 1], [2, 3]]
    return {"render_modes": ["rgb_array", "ansi"], "render_fps": 10, "variables": names, "agent_variables": owners}


class GridEnv(CompiledEnv):
    """Two agents with four moves each. A subclass writes `scenery`."""

    def __init__(
        self, rules: Rules, start: Sequence[int], ranges: Sequence[int], render_mode: str | None, slip: float = 0.0
    ) -> None:
        start = [*start, *[0] * (_SLIP - len(start)), round(slip * _SLIP_UNIT)]
        super().__init__(rules, start, ranges, actions=(4, 4), chance=slip > 0)
        self.render_mode = checks.one_of(None, *self.metadata["render_modes"])("render_mode", render_mode)

    def scenery(self, x: int, y: int) -> str:
        """The character of a cell without its agents."""
        raise NotImplementedError

    def render(self) -> str | np.ndarray | None:
        if self.render_mode is None:
            return None
        size = range(self.observation_space.nvec[0])
        cells = [[self.scenery(x, y) for x in size] for y in size]
        x1, y1, x2, y2 = self.state[:4]
        cells[y1][x1] = "1"
        cells[y2][x2] = "&" if (x1, y1) == (x2, y2) else "2"
        if self.render_mode == "ansi":
            return "".join("".join(row) + "\n" for row in cells)
        colours = np.array([[_LOOKS[cell] for cell in row] for row in cells], np.uint8)
        return colours.repeat(_PIXELS, 0).repeat(_PIXELS, 1)
