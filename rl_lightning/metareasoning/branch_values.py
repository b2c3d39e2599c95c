"""Optimal values of trees and bandits, whose branches are interchangeable, so that far fewer beliefs are needed."""

import math
from typing import Any

import numba
import numpy as np
from numba.typed import Dict

from rl_lightning.envs.deliberation.arms import Bandit
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.kernels import allocating, copy_entries, kernel
from rl_lightning.metareasoning.branches import Arms, Classes, Subtrees
from rl_lightning.metareasoning.simulation import TooManyBeliefs
from rl_lightning.metareasoning.values import require_room
from rl_lightning.state import State

_BRANCH_BELIEF_COST = 50  # a belief about one branch takes about this many times the memory of a whole one


@kernel
def _canonical(state: np.ndarray, classes: Classes, binomials: np.ndarray) -> int:
    """Drop each branch whose best case cannot beat another's worst, and sort. Returns the multiset's rank."""
    safest, floor, best = 0, -np.inf, (-np.inf, -np.inf, 0)
    for i in range(len(state)):
        # Ties must not depend on the order, or a sorted state would be reduced further, and never be found again.
        safety = (classes.lowest[state[i]], classes.highest[state[i]], state[i])
        if safety > best:
            safest, floor, best = i, safety[0], safety
    for i in range(len(state)):
        own, j = 0 if i != safest and classes.highest[state[i]] <= floor else state[i], i
        while j and state[j - 1] > own:
            state[j] = state[j - 1]
            j -= 1
        state[j] = own
    rank = 0
    for i in range(len(state)):
        rank += binomials[i, state[i]]
    return rank


@allocating
def _new_values() -> Dict:
    return Dict.empty(numba.int64, numba.float64)


@allocating
def _solve(
    states: np.ndarray, classes: Classes, binomials: np.ndarray, cost: float, horizon: int, values: Dict, limit: int
) -> tuple[np.ndarray, int]:
    """V of each state, depth first, and the number of beliefs known. Past the limit, it gives up."""
    n, result = states.shape[1], np.zeros(len(states))
    stack, after = np.zeros((1 + horizon * horizon * n * classes.chances.shape[1], n), np.int64), np.zeros(n, np.int64)
    for row in range(len(states)):
        copy_entries(states, row, stack, 0)
        top = 0
        while top >= 0:
            state, at = stack[top], top
            rank = _canonical(state, classes, binomials)
            if rank not in values:
                best, spent = -np.inf, 0
                for own in state:
                    best, spent = max(best, classes.worth[own]), spent + classes.spent[own]
                for i in range(n if spent < horizon else 0):
                    if i and state[i] == state[i - 1]:
                        continue
                    for move in range(classes.first_move[state[i]], classes.first_move[state[i] + 1]):
                        q = -cost
                        for k in range(classes.chances.shape[1]):
                            if classes.chances[move, k]:
                                for j in range(n):
                                    after[j] = state[j]
                                after[i] = classes.successors[move, k]
                                value = values.get(_canonical(after, classes, binomials), np.inf)
                                if value == np.inf:  # so solve that one first, and come back
                                    top += 1
                                    for j in range(n):
                                        stack[top, j] = after[j]
                                q += classes.chances[move, k] * value
                        best = max(best, q)
                if top > at:
                    continue
                values[rank] = best
                if len(values) > limit:
                    return result, len(values)
            result[row] = values[rank]
            top -= 1
    return result, len(values)


class BranchValues:
    """V of a batch of beliefs. `n_beliefs` were needed so far."""

    def __init__(self, problem: Tree | Bandit, max_beliefs: int) -> None:
        self._problem, self._limit = problem, max_beliefs
        kind: Any = Subtrees if isinstance(problem, Tree) else Arms
        require_room(kind.count(problem) * _BRANCH_BELIEF_COST, max_beliefs)
        self._branches = kind(problem)
        n, kinds = self._branches.classify(problem.belief({})[None]).shape[1], len(self._branches.classes.worth)
        if math.comb(kinds + n, n) >= 2**63:
            raise TooManyBeliefs(f"{n} branches of {kinds:,} kinds have too many beliefs to solve. Use BMPS.")
        self._binomials = np.array([[math.comb(own + i, i + 1) for own in range(kinds)] for i in range(n)])
        self._values, self.n_beliefs = _new_values(), 0

    def __call__(self, beliefs: np.ndarray) -> np.ndarray:
        rules = self._branches.classes, self._binomials, self._problem.cost, self._problem.horizon
        result, self.n_beliefs = _solve(self._branches.classify(beliefs), *rules, self._values, self._limit)
        require_room(self.n_beliefs, self._limit)
        return result

    def __getstate__(self) -> State:
        return {**vars(self), "_values": None}  # numba's dictionaries cannot be copied

    def __setstate__(self, state: State) -> None:
        vars(self).update(state, _values=_new_values())
