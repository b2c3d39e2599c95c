"""Push-Box (Liu et al., 2021): a box that moves only when both agents push it."""

import numpy as np

from rl_lightning import checks, settings
from rl_lightning.envs.grid import DX, DY, GridEnv, metadata, slipped
from rl_lightning.kernels import allocating
from rl_lightning.settings import Count, Fraction

# The state's entries after both agents' cells. Only the box is observed.
_BOX_X, _BOX_Y, _DENSE, _FIRST_PUSH, _DISTANCE_PAID, _CENTRE = range(4, 10)


@allocating
def _in_box(state: np.ndarray, x: int, y: int) -> bool:
    return abs(x - state[_BOX_X]) <= 1 and abs(y - state[_BOX_Y]) <= 1


@allocating
def _at_border(state: np.ndarray) -> bool:
    centre = state[_CENTRE]
    return max(abs(state[_BOX_X] - centre), abs(state[_BOX_Y] - centre)) == centre - 1


@allocating
def _rules(state: np.ndarray, chosen: np.ndarray) -> tuple[float, bool, bool]:
    action = slipped(state, chosen)
    dx, dy, first_push = DX[action[0]], DY[action[0]], state[_FIRST_PUSH]
    centre = state[_CENTRE]
    pushing = _in_box(state, state[0] + dx, state[1] + dy) and _in_box(state, state[2] + dx, state[3] + dy)
    if pushing and action[0] == action[1] and not _at_border(state):
        state[_BOX_X] += dx
        state[_BOX_Y] += dy
        if first_push < 0:
            state[_FIRST_PUSH] = action[0]
    for i in (0, 2):
        x, y = state[i] + DX[action[i // 2]], state[i + 1] + DY[action[i // 2]]
        if 0 <= x <= 2 * centre and 0 <= y <= 2 * centre and not _in_box(state, x, y):
            state[i], state[i + 1] = x, y
    success = _at_border(state)
    reward = 1.0 * success
    if state[_DENSE] and first_push >= 0:
        distance = (state[_BOX_X] - centre) * DX[first_push] + (state[_BOX_Y] - centre) * DY[first_push]
        if distance > state[_DISTANCE_PAID]:
            state[_DISTANCE_PAID] = distance
            reward += 0.1
    return reward, success, success


class PushBoxEnv(GridEnv):
    """The agents must push a 3×3 box, side by side, until it touches the border."""

    metadata = metadata("box_x", "box_y")

    @settings.checked
    def __init__(
        self, dense: bool = False, render_mode: str | None = None, slip: Fraction = 0.0, size: Count = 15
    ) -> None:
        """
        Args:
            dense: Also reward 0.1 whenever the box is further than before in the direction of its first move.
            render_mode: "rgb_array" or "ansi".
            slip: The probability that an agent makes one of its three other moves instead.
            size: The side of the board, which is odd. The box starts in the middle, with the agents beside it.
        """
        if size < 9 or size % 2 == 0:
            raise checks.refuse("size", size, "an odd number from 9 up")
        self.size, centre = size, size // 2
        start = (*[centre + 4] * 2, *[centre + 2] * 2, centre, centre, dense, -1, 0, centre)
        super().__init__(_rules, start, (size,) * 6, render_mode, slip)

    def scenery(self, x: int, y: int) -> str:
        return "B" if _in_box(self.state, x, y) else "g" if {x, y} & {0, self.size - 1} else "."
