"""The features of a computation: by how much knowing something would raise the expected stop value."""

import functools
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from scipy.special import betainc

from rl_lightning import checks
from rl_lightning.envs.deliberation.arms import Bandit, Stopping
from rl_lightning.envs.deliberation.env import belief_env
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.metareasoning.tree_information import tree_information


class Features(NamedTuple):
    """The gains from knowing the clicked node; it with its ancestors and descendants; and every node. And U."""

    voi_myopic: float
    vpi_action: float
    vpi_full: float
    stop_value: float


def features(env: gym.Env, revealed: WrittenBelief, click: int) -> Features:
    """The exact features of an action. Those of stopping are 0, but for `stop_value`.

    Args:
        env: A Mouselab, Bandit or Stopping environment.
        revealed: A mapping from node to reward; for arms, their (α, β); or the text of either.
        click: A legal action.
    """
    problem = belief_env(env).problem
    belief = problem.belief(revealed)[None]
    click = checks.one_of(*problem.legal(belief)[0].nonzero()[0].tolist())("click", click)
    gains = [0.0] * 3 if click == problem.stop else information(problem, belief)[0, click].tolist()
    return Features(*gains, stop_value=float(problem.stop_value(belief)[0]))  # type: ignore[misc]


def information(problem: Problem, beliefs: np.ndarray) -> np.ndarray:
    """[batch, computations, 3]: the first three features."""
    if isinstance(problem, Tree):
        return tree_information(problem, beliefs)
    assert isinstance(problem, Bandit)
    alpha, beta, stop_value = beliefs[:, ::2] + 1, beliefs[:, 1::2] + 1, problem.stop_value(beliefs)[:, None]
    rival, mean = rivals(problem.worth(alpha, beta)), alpha / (alpha + beta)
    win, loss = (np.maximum(problem.worth(*after), rival) for after in ((alpha + 1, beta), (alpha, beta + 1)))
    if isinstance(problem, Stopping):  # |2θ − 1| = 4 max(θ, ½) − 2θ − 1
        action = full = 4 * _expected_maximum(alpha, beta, 0.5) - 2 * mean - 1
    else:
        action, full = _expected_maximum(alpha, beta, rival), _expected_best(problem, alpha, beta)[:, None]
    informed = np.broadcast_arrays(mean * win + (1 - mean) * loss, action, full)
    return np.maximum(np.stack(informed, -1) - stop_value[..., None], 0)


def rivals(worth: np.ndarray) -> np.ndarray:
    """For each arm, the worth of the best other one."""
    ranked = np.sort(np.pad(worth, ((0, 0), (1, 0)), constant_values=-np.inf))
    return np.where(worth == ranked[:, -1:], ranked[:, -2:-1], ranked[:, -1:])


def _expected_maximum(alpha: np.ndarray, beta: np.ndarray, floor: float | np.ndarray) -> np.ndarray:
    """E[max(θ, floor)] for θ ~ Beta(α, β)."""
    return floor * betainc(alpha, beta, floor) + alpha / (alpha + beta) * (1 - betainc(alpha + 1, beta, floor))


def _expected_best(bandit: Bandit, alpha: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """E[max θ] = 1 − ∫ Π F. The product is a polynomial, so Gauss's quadrature is exact."""
    cdf, weights = _quadrature(bandit.max_samples, bandit.n_arms)
    return 1 - cdf[alpha - 1, beta - 1].prod(1) @ weights


@functools.lru_cache(4)
def _quadrature(max_samples: int, n_arms: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss((max_samples + n_arms) // 2 + 1)
    parameters = np.arange(1, max_samples + 2)
    return betainc(parameters[:, None, None], parameters[:, None], (points + 1) / 2), weights / 2
