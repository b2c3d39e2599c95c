"""The exact optimum: V(b) = max(U(b), max over computations of E[V(b′)] − cost)."""

import math
from typing import Any

import gymnasium as gym
import numba
import numpy as np
from numba.typed import Dict
from numpy.typing import ArrayLike

from rl_lightning import checks
from rl_lightning.envs.deliberation.env import MouselabEnv, belief_env
from rl_lightning.envs.deliberation.problem import WrittenBelief
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.errors import SettingError
from rl_lightning.kernels import allocating, copy_entries, kernel
from rl_lightning.metareasoning.branches import Arms, Classes, Subtrees
from rl_lightning.metareasoning.policies import ScoringPolicy
from rl_lightning.metareasoning.simulation import MAX_BELIEFS
from rl_lightning.parts import Part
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


class Solution(ScoringPolicy):
    """The optimal values of a problem, and a policy that follows them. `n_beliefs` were needed so far."""

    def __init__(self, env: gym.Env, max_beliefs: int) -> None:
        super().__init__(env)
        kind, self._limit = Subtrees if isinstance(self.problem, Tree) else Arms, max_beliefs
        self._require(kind.count(self.problem) * _BRANCH_BELIEF_COST)
        self._branches = kind(self.problem)
        start = self.problem.belief({})[None]
        n, kinds = self._branches.classify(start).shape[1], len(self._branches.classes.worth)
        if math.comb(kinds + n, n) >= 2**63:
            raise SettingError(f"{n} branches of {kinds:,} kinds have too many beliefs to solve. Use BMPS.")
        self._binomials = np.array([[math.comb(own + i, i + 1) for own in range(kinds)] for i in range(n)])
        self._values, self.n_beliefs = _new_values(), 0
        self.value = float(self.values(start)[0])

    def _require(self, beliefs: int) -> None:
        if beliefs > self._limit:
            raise SettingError(
                f"Solving this exactly needs room for more than {self._limit:,} beliefs. Raise max_beliefs, at about "
                "60 bytes each; or use a smaller problem, or BMPS."
            )

    @property
    def policy(self) -> ScoringPolicy:
        """An optimal policy, which can be an expert."""
        return self

    def values(self, beliefs: np.ndarray) -> np.ndarray:
        """V of a batch of observations."""
        problem, branches = self.problem, self._branches
        rules = branches.classes, self._binomials, problem.cost, problem.horizon
        result, self.n_beliefs = _solve(branches.classify(beliefs), *rules, self._values, self._limit)
        self._require(self.n_beliefs)
        return result

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        problem, q = self.problem, np.full((len(beliefs), self.problem.stop + 1), -np.inf)
        q[:, -1] = problem.stop_value(beliefs)
        rows, actions = problem.computable(beliefs).nonzero()
        if len(rows):
            chances = problem.chances(beliefs[rows], actions)
            pair, outcomes = chances.nonzero()
            later = self.values(problem.after(beliefs[rows[pair]], actions[pair], outcomes))
            q[rows, actions] = np.bincount(pair, chances[pair, outcomes] * later) - problem.cost
        return q

    def q(self, revealed: WrittenBelief) -> dict[int, float]:
        """The optimal value of each legal action. `revealed` is as for `features`."""
        scores = self.scores(self.problem.belief(revealed)[None])[0].tolist()
        return {action: value for action, value in enumerate(scores) if value > -np.inf}

    def forward(self, observation: ArrayLike, action_mask: ArrayLike | None = None) -> np.ndarray | np.integer:
        """The optimal action, so that the policy can also be called as a function."""
        return self.act(observation, action_mask=action_mask)

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_values": None}  # numba's dictionaries cannot be copied

    def __setstate__(self, state: State) -> None:
        super().__setstate__({**state, "_values": _new_values()})


def solve(env: gym.Env, max_beliefs: int = MAX_BELIEFS) -> Solution:
    """Solve a Mouselab, Bandit or Stopping environment exactly, or stop with an error at `max_beliefs`.

    The solution has the `value` of the blank belief, `q(revealed)`, and a `policy`.
    """
    return Solution(belief_env(env), checks.count("max_beliefs", max_beliefs))


class OptimalExpert(Part):
    """The optimal Mouselab policy, as an expert that a config file can name. It takes the environment's settings."""

    def __init__(self, preset: str | None = None, cost: float = 1.0, branching: Any = None, priors: Any = None) -> None:
        self.policy = solve(MouselabEnv(preset, cost, branching, priors))

    def __call__(self, observation: ArrayLike) -> np.ndarray | np.integer:
        return self.policy(observation)
