"""Following a stored path when chance pushes the team off it.

A table has values only for the states on such a path, and one slip leads to a state that has none. A route steers back
instead. It reads the variables as coordinates, and knows how far each action moves them on average.
"""

from typing import NamedTuple

import numpy as np

from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.updates import legal
from rl_lightning.kernels import inlined, kernel

_LEAST_EXPLAINED = 0.4  # share of the variables' changes that the actions' effects must account for
_RAREST_CHANGE = 0.2  # as a share of the most changing variable's; it bounds a variable's weight in distances
TIE = 0.25  # actions within this share of the best one's gain are as good, and then the stored one is taken


class Effects(NamedTuple):
    """What actions do to the variables."""

    moves: np.ndarray  # [agents, actions, variables]: the mean change
    weights: np.ndarray  # of each variable in a squared distance. One that rarely changes counts more.


class Route(NamedTuple):
    """Waypoints, and how to follow them. Without waypoints it leaves all actions as they are."""

    states: np.ndarray  # [waypoints, variables]
    actions: np.ndarray  # [waypoints, agents]: those that were taken there
    effects: Effects
    goal: np.ndarray  # the variables in which the last waypoint is a goal, after which the team wanders; or none
    arrived: np.ndarray  # with a goal, for each environment: whether its team wanders by now
    shortcut: float = 0.0  # head for the latest waypoint that is at most this much further than the nearest

    @classmethod
    def along(cls, steps: Steps, effects: Effects) -> "Route":
        return cls(steps.state.astype(np.float64), steps.action.astype(np.int64), effects, *NO_ROUTE[3:])

    def arrays(self) -> dict[str, np.ndarray]:
        """What a checkpoint holds of a route without a goal."""
        return {"states": self.states, "actions": self.actions, **self.effects._asdict()}

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> "Route":
        """The inverse of `arrays`. Without any, the route has no waypoints."""
        if not arrays:
            return NO_ROUTE
        states, actions, *effects = (np.array(arrays[name]) for name in NO_ROUTE.arrays())
        return cls(states, actions, Effects(*effects), *NO_ROUTE[3:])


NO_ROUTE = Route(
    np.zeros((0, 0)),
    np.zeros((0, 0), np.int64),
    Effects(np.zeros((0, 0, 0)), np.zeros(0)),
    np.zeros(0, np.int64),
    np.zeros(0, bool),
)


def shows_chance(steps: Steps) -> bool:
    """Whether some state and joint action led to two different states."""
    order = np.lexsort([*steps.action.T, steps.key])
    key, action, following = steps.key[order], steps.action[order], steps.next_key[order]
    return bool(((np.diff(key) == 0) & ~np.diff(action, axis=0).any(1) & (np.diff(following) != 0)).any())


def measure_effects(steps: Steps, width: int) -> Effects | None:
    """By least squares. `None` if the variables are no coordinates that the actions move."""
    goes_on = np.diff(steps.time) == 1
    change, action = np.diff(steps.state, axis=0)[goes_on].astype(np.float64), steps.action[:-1][goes_on]
    if not change.any():
        return None
    taken = (action[:, :, None] == np.arange(width)).reshape(len(action), -1).astype(np.float64)
    moves = np.linalg.lstsq(taken, change, rcond=None)[0]
    sizes, left = np.square(change).mean(0), np.square(change - taken @ moves).mean(0)
    weights = 1 / np.maximum(sizes, _RAREST_CHANGE * sizes.max())
    if left @ weights > (1 - _LEAST_EXPLAINED) * (sizes @ weights):
        return None
    # Whole weights keep distances exact, so that an exported policy breaks their ties in the same way.
    return Effects(np.ascontiguousarray(moves.reshape(action.shape[1], width, -1)), np.rint(weights * sizes.max()))


@inlined
def _distance(route: Route, waypoint: int, states: np.ndarray, i: int) -> float:
    total = 0.0
    for variable in range(states.shape[1]):
        total += route.effects.weights[variable] * (route.states[waypoint, variable] - states[i, variable]) ** 2
    return np.sqrt(total)


@inlined
def _gain(route: Route, agent: int, action: int, target: int, states: np.ndarray, i: int) -> float:
    """How much an action is expected to move the state towards a waypoint."""
    gain = 0.0
    for variable in range(states.shape[1]):
        gain += route.effects.moves[agent, action, variable] * (route.states[target, variable] - states[i, variable])
    return gain


@inlined
def _at_goal(route: Route, states: np.ndarray, i: int) -> bool:
    matches = len(route.goal) > 0
    for variable in route.goal:
        matches &= states[i, variable] == route.states[-1, variable]
    return matches


@kernel
def steer(
    route: Route, counts: np.ndarray, states: np.ndarray, masks: np.ndarray, i: int, actions: np.ndarray, env: int
) -> bool:
    """Write into `actions[env]` what leads from `states[i]` to the next waypoint. Returns whether the route ends."""
    last, least, at = len(route.states) - 1, np.inf, 0
    for waypoint in range(last + 1):
        least = min(least, _distance(route, waypoint, states, i))
    for waypoint in range(last + 1):
        if _distance(route, waypoint, states, i) <= least + route.shortcut:
            at = waypoint
    arrives = _at_goal(route, states, i)
    at, width = last if arrives else at, route.effects.moves.shape[1]
    target = min(at + 1, last)
    for agent in range(len(counts)):
        stored, best, chosen, own = route.actions[at, agent], -np.inf, 0, -np.inf
        for action in range(counts[agent]):
            if legal(masks, i, agent * width + action):
                gain = 0.0 if arrives else _gain(route, agent, action, target, states, i)
                own = gain if action == stored else own
                if gain > best:
                    best, chosen = gain, action
        actions[env, agent] = stored if own >= best - TIE * max(best, 1.0) else chosen
    return arrives or _distance(route, last, states, i) <= 1


@kernel
def steer_all(route: Route, counts: np.ndarray, states: np.ndarray, masks: np.ndarray, actions: np.ndarray) -> None:
    for i in range(len(states)):
        steer(route, counts, states, masks, i, actions, i)
