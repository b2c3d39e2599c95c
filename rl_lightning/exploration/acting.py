"""Kernels that choose actions and record steps. Both ways of playing an episode use them, and so agree exactly."""

from typing import NamedTuple

import numpy as np

from rl_lightning.envs.compiled import SEEDS, Rules
from rl_lightning.errors import TrainingError
from rl_lightning.exploration.routes import NO_ROUTE, Route, steer
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Rows, copy_row, find
from rl_lightning.exploration.updates import Rule, legal, update
from rl_lightning.kernels import below, copy_entries, inlined, kernel, uniform

NO_ACTION = -1
_PATIENCE = 2  # a team gives up a goal after this many times the steps of the way there


class Behaviour(NamedTuple):
    """How a team acts during one cycle. It never changes `q` or `counts`, which stay equal on all ranks.

    With `online`, a row of `own` stands in for that of `q`. The team then learns after every step, in `own` and
    `own_counts`, as private copies of the rows that it touches. Otherwise it maximises (1 − mixing) × own + mixing × q.
    """

    q: Rows
    counts: Rows
    own: Rows
    own_counts: Rows
    rule: Rule
    online: bool = False
    mixing: float = 1.0
    epsilon: float = 0.0
    repeat_probability: float = 0.0
    route: Route = NO_ROUTE  # which overrules the tables, until it has led to its goal


class Cycle(NamedTuple):
    """What the kernels work on, from a cycle's first step to its last."""

    team: Behaviour
    steps: Steps  # room to record in
    layout: np.ndarray  # three rows: each variable's lowest value, its range, and its weight in the key
    actions: np.ndarray  # [environments, agents]: the latest ones
    stream: np.ndarray


@inlined
def choose(team: Behaviour, key: int, masks: np.ndarray, actions: np.ndarray, env: int, stream: np.ndarray) -> None:
    """Replace the previous actions in `actions[env]`. Ties are exact; an empty `stream` gives them to the first."""
    q, own, sizes = team.q.values, team.own.values, team.rule.actions
    row, own_row, width = find(team.q, key), find(team.own, key), q.shape[1] // len(sizes)
    mixing = 1.0 * (own_row < 0) if team.online else team.mixing
    for agent in range(len(sizes)):
        at_random = team.epsilon > 0 and uniform(stream) < team.epsilon
        best, chosen, ties, may_repeat = -np.inf, 0, 0, False
        for action in range(sizes[agent]):
            column, value = agent * width + action, 0.0
            if not legal(masks, env, column):
                continue
            if own_row >= 0 and not at_random:
                value += (1 - mixing) * own[own_row, column]
            if row >= 0 and not at_random:
                value += mixing * q[row, column]
            if value > best:
                best, ties, may_repeat = value, 0, False
            if value == best:
                ties += 1
                may_repeat |= action == actions[env, agent]
                if ties == 1 or (len(stream) and below(stream, ties) == 0):
                    chosen = action
        if not (may_repeat and team.repeat_probability > 0 and uniform(stream) < team.repeat_probability):
            actions[env, agent] = chosen


@kernel
def choose_all(team: Behaviour, keys: np.ndarray, masks: np.ndarray, actions: np.ndarray, stream: np.ndarray) -> None:
    for env in range(len(keys)):
        choose(team, keys[env], masks, actions, env, stream)


@kernel
def _learn_privately(team: Behaviour, steps: Steps, i: int) -> None:
    copy_row(team.own, team.q, steps.key[i])
    copy_row(team.own, team.q, steps.next_key[i])
    copy_row(team.own_counts, team.counts, steps.key[i])
    update(team.own, team.own_counts, team.rule, steps, i, np.float64(steps.reward[i]))


@inlined
def _key(states: np.ndarray, env: int, layout: np.ndarray) -> int:
    key = 0
    for variable in range(layout.shape[1]):
        value = states[env, variable] - layout[0, variable]
        if not 0 <= value < layout[1, variable]:
            raise TrainingError("The training environment gave an observation outside its observation_space.")
        key += value * layout[2, variable]
    return key


@kernel
def _follow_route(team: Behaviour, steps: Steps, i: int, actions: np.ndarray, env: int) -> None:
    route, time = team.route, steps.time[i]
    if not len(route.goal):
        steer(route, team.rule.actions, steps.state, steps.action_mask, i, actions, env)
    elif time == 0 or not route.arrived[env]:
        ends = steer(route, team.rule.actions, steps.state, steps.action_mask, i, actions, env)
        route.arrived[env] = ends or time > _PATIENCE * len(route.states)


@inlined
def _begin_step(cycle: Cycle, i: int, states: np.ndarray, masks: np.ndarray, env: int) -> None:
    """Choose the actions of one environment, and write what is known of step `i` before they are taken."""
    team, steps, layout, actions, stream = cycle
    steps.key[i] = _key(states, env, layout)
    choose(team, steps.key[i], masks, actions, env, stream)
    for variable in range(layout.shape[1]):
        steps.state[i, variable] = states[env, variable] - layout[0, variable]
    copy_entries(masks, env, steps.action_mask, i)
    if len(team.route.states):
        _follow_route(team, steps, i, actions, env)
    copy_entries(actions, env, steps.action, i)


@kernel
def advance(
    cycle: Cycle, cursors: np.ndarray, outcome: tuple[np.ndarray, ...], states: np.ndarray, masks: np.ndarray
) -> None:
    """Between two steps of a vector environment: finish recording the last one, and choose the next one's actions.

    Each environment writes at its own entry of `cursors`, which stays put where the last step was not `valid`.
    """
    team, steps, layout, actions, _ = cycle
    valid, rewards, terminated, truncated, next_states, next_masks = outcome
    for env in range(len(cursors)):
        i = cursors[env]
        if valid[env]:
            steps.reward[i], steps.terminated[i], steps.success[i] = rewards[env], terminated[env], False
            steps.next_key[i] = _key(next_states, env, layout)
            copy_entries(next_masks, env, steps.next_action_mask, i)
            if team.online:
                _learn_privately(team, steps, i)
            steps.time[i + 1] = 0 if terminated[env] or truncated[env] else steps.time[i] + 1
            cursors[env] = i = i + 1
        if steps.time[i] == 0:
            actions[env] = NO_ACTION
        _begin_step(cycle, i, states, masks, env)


@kernel
def play(
    cycle: Cycle,
    rules: Rules,
    start: np.ndarray,
    limits: tuple[int, int, int, bool],
    states: np.ndarray,
    ended: np.ndarray,
) -> tuple[int, int]:
    """Play whole episodes by an environment's compiled rules, and return the numbers of steps and of ended episodes.

    `limits` are the fewest steps in all, the most, the time limit, and whether the rules have chance. `states` has
    room for a batch of one state. Each episode's return, length and success go to a row of `ended`.
    """
    (team, steps, layout, actions, stream), (fewest, most, time_limit, chance) = cycle, limits
    state, action, masks = states[0], actions[0], steps.action_mask
    episodes, time, total = 0, 0, 0.0
    for i in range(most):
        if time == 0:
            for entry in range(len(start)):
                state[entry] = start[entry]
            if chance:
                state[-1] = below(stream, SEEDS)
            action[:] = NO_ACTION
        steps.time[i] = time
        _begin_step(cycle, i, states, masks, 0)
        reward, terminated, success = rules(state, action)
        done = terminated or time + 1 == time_limit
        steps.reward[i], steps.next_key[i] = reward, _key(states, 0, layout)
        steps.terminated[i], steps.success[i] = terminated, done and success
        if not np.isfinite(steps.reward[i]):
            raise TrainingError("The training environment gave a non-finite reward.")
        if team.online:
            _learn_privately(team, steps, i)
        time, total = time + 1, total + reward
        if done:
            ended[episodes, 0], ended[episodes, 1], ended[episodes, 2] = total, time, success
            episodes, time, total = episodes + 1, 0, 0.0
            if i + 1 >= fewest:
                return i + 1, episodes
    return most, episodes
