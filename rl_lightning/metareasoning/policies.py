"""Policies that score every computation, and stop unless one beats stopping."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_lightning import checks
from rl_lightning.batch import Mask, Observation, Rng, only_leaf
from rl_lightning.envs.deliberation.env import belief_env
from rl_lightning.envs.deliberation.problem import Problem
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.envs.deliberation.tree_information import best_paths
from rl_lightning.errors import SettingError, suggest
from rl_lightning.metareasoning.information import two_step_gains
from rl_lightning.networks import Policy
from rl_lightning.networks.heads import epsilon_random
from rl_lightning.settings import Fraction, NonNegative, checked

TIE = 1e-9
INFORMATION, PATH = ("voi_myopic", "vpi_action", "vpi_full"), ("depth", "path_mean", "path_std")
THETA = ("cost", *INFORMATION, "stop_value")
TWO_STEPS = "voi_two_steps"
_WEIGHTS = (*THETA, *PATH, "stop_bias", "stop_scale")


def best_action(scores: np.ndarray, rng: Rng) -> np.ndarray:
    """The last action wins a tie. Among others the lowest does, or with `rng` any."""
    tied = scores >= scores.max(1, keepdims=True) - TIE
    first = (tied if rng is None else tied * (1 + rng.random(tied.shape))).argmax(1)
    return np.where(tied[:, -1], scores.shape[1] - 1, first)


class ScoringPolicy(Policy):
    """A subclass writes `scores`. Sampling breaks ties at random, and takes any legal action with `epsilon`."""

    epsilon = temperature = 0.0

    def __init__(self, env: gym.Env | Problem) -> None:
        problem = env if isinstance(env, Problem) else belief_env(env).problem
        super().__init__(spaces.MultiDiscrete(problem.sizes), spaces.Discrete(problem.stop + 1))
        self.problem: Any = problem

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        """[batch, actions]. Those of illegal actions are ignored."""
        raise NotImplementedError

    def exportable(self) -> NoReturn:
        raise self._not_exportable()

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        beliefs = only_leaf(observation)
        legal = self.problem.legal(beliefs) if action_mask is None else action_mask
        scores = np.where(legal, self.scores(beliefs), -np.inf)
        if rng is not None and self.temperature:
            return (scores + self.temperature * rng.gumbel(size=scores.shape)).argmax(1)
        action = best_action(scores, rng)
        return action if rng is None else epsilon_random(action, self.epsilon, self.actions, rng, legal)


class LinearPolicy(ScoringPolicy):
    """A computation scores a weighted sum of its features, and stopping `stop_bias + stop_scale · U`."""

    vector: torch.Tensor

    @checked
    def __init__(
        self, env: gym.Env | Problem, weights: dict[str, float], epsilon: Fraction = 0.0, temperature: NonNegative = 0.0
    ) -> None:
        super().__init__(env)
        self.epsilon, self.temperature = epsilon, temperature
        self._names = (*_WEIGHTS, TWO_STEPS) if TWO_STEPS in weights else _WEIGHTS
        self.register_host_buffer("vector", torch.zeros(len(self._names), dtype=torch.float64))
        self.weights = weights

    @property
    def weights(self) -> dict[str, float]:
        """By feature. That of `cost` multiplies −cost."""
        return dict(zip(self._names, self.vector.tolist(), strict=True))

    @weights.setter
    def weights(self, weights: dict[str, float]) -> None:
        for name in weights.keys() - (names := self._names):
            raise SettingError(f"There is no weight {name!r} among {', '.join(names)}.{suggest(name, names)}")
        if any(weights.get(name) for name in PATH) and not isinstance(self.problem, Tree):
            raise SettingError(f"Only a tree has the features {', '.join(PATH)}.")
        numbers = [checks.number(name, weights.get(name, float(name == "stop_scale"))) for name in names]
        self.vector.copy_(torch.tensor(numbers, dtype=torch.float64))

    def on(self, env: gym.Env | Problem) -> Self:
        """The same weights for another problem or cost."""
        moved = copy.copy(self)
        moved.layout = None
        LinearPolicy.__init__(moved, env, self.weights, self.epsilon, self.temperature)
        return moved

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        weights, problem = self.weights, self.problem
        stop_value, scores = problem.stop_value(beliefs), np.empty((len(beliefs), problem.stop + 1))
        gains = problem.information(beliefs).reshape(-1, 3) @ [weights[name] for name in INFORMATION]
        rest = weights["stop_value"] * stop_value[:, None] - weights["cost"] * problem.costs
        scores[:, :-1] = gains.reshape(len(beliefs), -1) + rest
        if weights.get(TWO_STEPS):
            scores[:, :-1] += weights[TWO_STEPS] * two_step_gains(problem, beliefs)
        if any(weights[name] for name in PATH):
            scores[:, :-1] += best_paths(problem, beliefs) @ [weights[name] for name in PATH]
        scores[:, -1] = weights["stop_bias"] + weights["stop_scale"] * stop_value
        return scores


def _numbers(name: str, given: Sequence[float], n: int) -> list[float]:
    if np.shape(given) != (n,):
        raise checks.refuse(name, given, f"{n} numbers")
    return list(given)


class MaxQPolicy(LinearPolicy):
    """ε-greedy in the linear meta-Q function: θ · (−cost, voi_myopic, vpi_action, vpi_full, U), and U for stopping."""

    def __init__(self, env: gym.Env | Problem, theta: Sequence[float], epsilon: float = 0.0) -> None:
        super().__init__(env, dict(zip(THETA, _numbers("theta", theta, 5), strict=True)), epsilon)


class BMPSPolicy(MaxQPolicy):
    """Computes while w₁ voi_myopic + w₂ vpi_action + w₃ vpi_full − w₄ cost is above 0."""

    def __init__(self, env: gym.Env | Problem, weights: Sequence[float]) -> None:
        *gains, cost = _numbers("weights", weights, 4)
        super().__init__(env, [cost, *gains, 1.0])


class PreferencePolicy(LinearPolicy):
    """A softmax over the scores. `stop_scale` is 1 and the other weights 0, unless they are given."""

    def __init__(self, env: gym.Env | Problem, temperature: float = 1e-9, **weights: float) -> None:
        super().__init__(env, weights, temperature=temperature)
