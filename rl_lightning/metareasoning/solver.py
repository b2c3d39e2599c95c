"""The exact optimum: V(b) = max(U(b), max over computations of E[V(b′)] − cost)."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rl_lightning import checks
from rl_lightning.envs.deliberation.arms import Bandit
from rl_lightning.envs.deliberation.env import DecisionEnv, MouselabEnv, belief_env
from rl_lightning.envs.deliberation.problem import WrittenBelief
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.errors import SettingError
from rl_lightning.metareasoning.branch_values import BranchValues
from rl_lightning.metareasoning.policies import ScoringPolicy
from rl_lightning.metareasoning.simulation import MAX_BELIEFS
from rl_lightning.metareasoning.values import Values
from rl_lightning.parts import Part


class Solution(ScoringPolicy):
    """The optimal values of a problem, and a policy that follows them."""

    def __init__(self, env: gym.Env, max_beliefs: int) -> None:
        super().__init__(env)
        self._values = (BranchValues if isinstance(self.problem, Tree | Bandit) else Values)(self.problem, max_beliefs)
        self._limit, self.value = max_beliefs, float(self.values(self.problem.belief({})[None])[0])

    @property
    def n_beliefs(self) -> int:
        """How many were needed so far."""
        return self._values.n_beliefs

    @property
    def policy(self) -> ScoringPolicy:
        """An optimal policy, which can be an expert."""
        return self

    def values(self, beliefs: np.ndarray) -> np.ndarray:
        """V of a batch of observations."""
        return self._values(beliefs)

    def worth(self, test: int | str) -> float:
        """By how much the optimum would fall if a computation, given by its number or name, could not be made."""
        problem = self.problem
        action = (
            problem.action_named(test) if isinstance(test, str) else checks.one_of(*range(problem.stop))("test", test)
        )
        return max(self.value - float(Values(problem, self._limit, action)(problem.belief({})[None])[0]), 0.0)

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        problem = self.problem
        return np.column_stack([problem.expected(beliefs, self.values) - problem.costs, problem.stop_value(beliefs)])

    def q(self, revealed: WrittenBelief) -> dict[int, float]:
        """The optimal value of each legal action. `revealed` is as for `features`."""
        scores = self.scores(self.problem.belief(revealed)[None])[0].tolist()
        return {action: value for action, value in enumerate(scores) if value > -np.inf}

    def forward(self, observation: ArrayLike, action_mask: ArrayLike | None = None) -> np.ndarray | np.integer:
        """The optimal action, so that the policy can also be called as a function."""
        return self.act(observation, action_mask=action_mask)


def solve(env: gym.Env, max_beliefs: int = MAX_BELIEFS) -> Solution:
    """Solve a Decision, Mouselab, Bandit or Stopping environment exactly, or stop with an error at `max_beliefs`.

    The solution has the `value` of the blank belief, `q(revealed)`, each test's `worth(test)`, and a `policy`.
    """
    return Solution(belief_env(env), checks.count("max_beliefs", max_beliefs))


class OptimalExpert(Part):
    """The optimal policy, as an expert that a config file can name. It takes Mouselab's settings, or `problem`."""

    def __init__(
        self,
        preset: str | None = None,
        cost: float = 1.0,
        branching: Any = None,
        priors: Any = None,
        problem: Any = None,
    ) -> None:
        if problem is not None and (preset, cost, branching, priors) != (None, 1, None, None):
            raise SettingError("OptimalExpert takes either a problem, or the settings of a Mouselab tree.")
        self.policy = solve(MouselabEnv(preset, cost, branching, priors) if problem is None else DecisionEnv(problem))

    def __call__(self, observation: ArrayLike) -> np.ndarray | np.integer:
        return self.policy(observation)
