"""Pass and Secret-Room (Liu et al., 2021): one agent must hold a switch while the other goes through a door."""

import math

import numpy as np

from rl_lightning import settings
from rl_lightning.envs.grid import DX, DY, GridEnv, metadata, slipped
from rl_lightning.kernels import allocating
from rl_lightning.settings import Fraction

# The state's entries after both agents' cells. Only the first is observed.
_DOORS, _DENSE, _DOOR_RADII_ENTERED, _SWITCH_RADII_ENTERED, _LAST_GOAL_ROW = range(4, 9)

_PASS_DOOR_RADII, _PASS_SWITCH_RADII = np.linspace(4, math.sqrt(242) - 1, 10), np.linspace(5.5, 14, 10)
_SECRET_DOOR_RADII, _SECRET_SWITCH_RADII = np.linspace(4, math.sqrt(82) - 1, 5), np.linspace(4, 7, 5)
_SECRET_SWITCHES = ((5, 20, 7), (20, 4, 4), (20, 12, 2), (20, 20, 1))  # x, y, and the doors that each opens


@allocating
def _reward_radii(state: np.ndarray, counter: int, radii: np.ndarray, dx: int, dy: int) -> float:
    """0.1 for each radius that is entered for the first time. `state[counter]` counts those entered so far."""
    distance, inside = math.hypot(dx, dy), 0
    for radius in radii:
        inside += distance <= radius
    new = max(inside - state[counter], 0)
    state[counter] += new
    return 0.1 * new


@allocating
def _pass_wall(x: int, y: int, door: int) -> bool:
    return x == 15 and not (door == 1 and 12 <= y <= 18)


@allocating
def _pass_switch(x: int, y: int) -> bool:
    return min((x - 3) ** 2 + (y - 24) ** 2, (x - 24) ** 2 + (y - 3) ** 2) <= 4.5**2


@allocating
def _pass_rules(state: np.ndarray, chosen: np.ndarray) -> tuple[float, bool, bool]:
    action = slipped(state, chosen)
    for i in (0, 2):
        x, y = state[i] + DX[action[i // 2]], state[i + 1] + DY[action[i // 2]]
        if 0 <= x < 30 and 0 <= y < 30 and not _pass_wall(x, y, state[_DOORS]):
            state[i], state[i + 1] = x, y
    state[_DOORS] = _pass_switch(state[0], state[1]) or _pass_switch(state[2], state[3])
    success = state[0] >= 16 and state[2] >= 16
    if not state[_DENSE]:
        return 1.0 * success, success, success
    reward = 3.0 * success
    for i in (0, 2):
        x, y = state[i], state[i + 1]
        if x >= 16:
            reward += _reward_radii(state, _SWITCH_RADII_ENTERED, _PASS_SWITCH_RADII, x - 24, y - 3)
        elif state[_DOORS]:
            reward += _reward_radii(state, _DOOR_RADII_ENTERED, _PASS_DOOR_RADII, x - 15, y - 15)
    return reward, success, success


class PassEnv(GridEnv):
    """Two rooms, with a switch in each that holds the door open. Both agents must reach the right one."""

    metadata = metadata("door")

    @settings.checked
    def __init__(self, dense: bool = False, render_mode: str | None = None, slip: Fraction = 0.0) -> None:
        """
        Args:
            dense: Reward 3 for success, and 0.1 at each stage of nearing the open door and the far switch.
            render_mode: "rgb_array" or "ansi".
            slip: The probability that an agent makes one of its three other moves instead.
        """
        start = (4, 4, 3, 3, 0, dense, 0, 0)
        super().__init__(_pass_rules, start, (30, 30, 30, 30, 2), render_mode, slip)

    def scenery(self, x: int, y: int) -> str:
        if x == 15:
            return "#" if _pass_wall(x, y, 1) else "+/"[self.state[_DOORS]]
        return "s" if _pass_switch(x, y) else "g" if x >= 16 else "."


@allocating
def _secret_wall(x: int, y: int, doors: int) -> bool:
    if x == 12:
        return not (3 <= y % 8 <= 5 and doors & (4 >> y // 8) != 0)
    return x > 12 and (y == 8 or y == 16)


@allocating
def _secret_doors(x1: int, y1: int, x2: int, y2: int) -> int:
    for x, y, doors in _SECRET_SWITCHES:
        if min((x1 - x) ** 2 + (y1 - y) ** 2, (x2 - x) ** 2 + (y2 - y) ** 2) <= 1.5**2:
            return doors
    return 0


@allocating
def _secret_rules(state: np.ndarray, chosen: np.ndarray) -> tuple[float, bool, bool]:
    action = slipped(state, chosen)
    for i in (0, 2):
        x, y = state[i] + DX[action[i // 2]], state[i + 1] + DY[action[i // 2]]
        if 0 <= x < 25 and 0 <= y < 25 and not _secret_wall(x, y, state[_DOORS]):
            state[i], state[i + 1] = x, y
    state[_DOORS] = _secret_doors(state[0], state[1], state[2], state[3])
    success = min(state[0], state[2]) >= 14 and max(state[1], state[3]) <= state[_LAST_GOAL_ROW]
    if not state[_DENSE]:
        return 1.0 * success, success, success
    reward, x, y = 3.0 * success, state[0], state[1]
    if x >= 14:
        reward += _reward_radii(state, _SWITCH_RADII_ENTERED, _SECRET_SWITCH_RADII, x - 20, y - 4)
    elif state[_DOORS] & 4:
        reward += _reward_radii(state, _DOOR_RADII_ENTERED, _SECRET_DOOR_RADII, x - 12, y - 4)
    return reward, success, success


class SecretRoomEnv(GridEnv):
    """A hall whose switch opens three rooms, each with a switch for its own door. Both must reach the top room."""

    metadata = metadata("doors")

    @settings.checked
    def __init__(
        self, dense: bool = False, strict: bool = False, render_mode: str | None = None, slip: Fraction = 0.0
    ) -> None:
        """
        Args:
            dense: Reward 3 for success, and 0.1 at each stage of agent 1 nearing the open top door and its switch.
            strict: Accept only the top room. The original also accepts the first row of the middle room.
            render_mode: "rgb_array" or "ansi".
            slip: The probability that an agent makes one of its three other moves instead.
        """
        start = (3, 3, 2, 2, 0, dense, 0, 0, 7 if strict else 9)
        super().__init__(_secret_rules, start, (25, 25, 25, 25, 8), render_mode, slip)

    def scenery(self, x: int, y: int) -> str:
        if _secret_wall(x, y, 7):
            return "#"
        if x == 12:
            return "+" if _secret_wall(x, y, self.state[_DOORS]) else "/"
        return "s" if _secret_doors(x, y, x, y) else "g" if x >= 14 and y <= self.state[_LAST_GOAL_ROW] else "."
