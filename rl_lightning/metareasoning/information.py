"""The features of a computation: by how much knowing something would raise the expected stop value."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.envs.deliberation.env import belief_env
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief, distinct


class Features(NamedTuple):
    """The gains from a computation's outcome, from knowing all that it bears on, and from knowing everything. And U."""

    voi_myopic: float
    vpi_action: float
    vpi_full: float
    stop_value: float


def features(env: gym.Env, revealed: WrittenBelief, click: int | str) -> Features:
    """The features of an action. Those of stopping are 0, but for `stop_value`.

    Args:
        env: A Decision, Mouselab, Bandit or Stopping environment.
        revealed: A mapping from test to outcome, or from node to reward; for arms, their (α, β); or the text of any.
        click: A legal action, or a test's name.
    """
    problem = belief_env(env).problem
    belief, action = problem.belief(revealed)[None], problem.action_named(click) if isinstance(click, str) else click
    action = checks.one_of(*problem.legal(belief)[0].nonzero()[0].tolist())("click", action)
    gains = [0.0] * 3 if action == problem.stop else problem.information(belief)[0, action].tolist()
    return Features(*gains, stop_value=float(problem.stop_value(belief)[0]))  # type: ignore[misc]


def two_step_gains(problem: Problem, beliefs: np.ndarray) -> np.ndarray:
    """[batch, computations]: the expected rise of U if one more computation may follow, less the cost of that one."""

    def with_one_more(later: np.ndarray) -> np.ndarray:
        further = np.where(problem.computable(later), problem.myopic_gains(later) - problem.costs, 0).max(1, initial=0)
        return problem.stop_value(later) + further

    beliefs, where = distinct(beliefs)
    return problem.expected_rise(beliefs, with_one_more)[where]
