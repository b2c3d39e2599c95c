"""Sampling coins of unknown bias, each with a Beta belief: the Bernoulli bandit, and the stopping problem."""

import functools
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rl_lightning import checks
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief

Number = TypeVar("Number", float, np.ndarray)


@dataclass(frozen=True)
class Bandit(Problem):
    """A belief has each arm's successes and failures, α − 1 and β − 1. Stopping's reward is the best arm's mean."""

    cost: float
    n_arms: int
    max_samples: int

    def __post_init__(self) -> None:
        arms, samples = self.n_arms, self.max_samples
        vars(self).update(sizes=np.full(2 * arms, samples + 1), stop=arms, horizon=samples, n_draws=arms * samples)
        vars(self).update(costs=np.full(arms, self.cost))

    def worth(self, alpha: Number, beta: Number) -> Number:
        """The expected reward of acting on an arm."""
        return alpha / (alpha + beta)

    def computable(self, beliefs: np.ndarray) -> np.ndarray:
        return (beliefs.sum(1, keepdims=True) < self.max_samples).repeat(self.n_arms, 1)

    def stop_value(self, beliefs: np.ndarray) -> np.ndarray:
        return self.worth(beliefs[:, ::2] + 1, beliefs[:, 1::2] + 1).max(1)

    def _counts(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return beliefs.reshape(-1, self.n_arms, 2)[np.arange(len(beliefs)), actions]

    def chances(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        parameters = self._counts(beliefs, actions) + 1
        return parameters / parameters.sum(1, keepdims=True)

    def made(self, beliefs: np.ndarray) -> np.ndarray:
        return beliefs[:, ::2] + beliefs[:, 1::2]

    def after(self, beliefs: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        beliefs = beliefs.copy()
        beliefs[np.arange(len(beliefs)), 2 * actions + outcomes] += 1
        return beliefs

    def information(self, beliefs: np.ndarray) -> np.ndarray:
        alpha, beta = beliefs[:, ::2] + 1, beliefs[:, 1::2] + 1
        rival, mean = rivals(self.worth(alpha, beta)), alpha / (alpha + beta)
        win, loss = (np.maximum(self.worth(*after), rival) for after in ((alpha + 1, beta), (alpha, beta + 1)))
        informed = np.broadcast_arrays(mean * win + (1 - mean) * loss, *self._knowing(alpha, beta, rival))
        return np.maximum(np.stack(informed, -1) - self.stop_value(beliefs)[:, None, None], 0)

    def _knowing(self, alpha: np.ndarray, beta: np.ndarray, rival: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """U once an arm's bias is known, and once all are: E[max θ] = 1 − ∫ Π F."""
        cdf, weights = _quadrature(self.max_samples, self.n_arms)
        return _expected_maximum(alpha, beta, rival), (1 - cdf[alpha - 1, beta - 1].prod(1) @ weights)[:, None]

    def computation_name(self, action: int) -> str:
        return f"arm{action}"

    def outcome_names(self, action: int) -> list[str]:
        return ["success", "failure"]

    def decision_name(self, belief: np.ndarray) -> str:
        return f"take arm{self.worth(belief[::2] + 1, belief[1::2] + 1).argmax()}"

    def belief(self, given: WrittenBelief) -> np.ndarray:
        if isinstance(given, dict) and not given:
            return np.zeros(2 * self.n_arms, np.int64)
        try:
            counts = np.array(given.replace(",", " ").split() if isinstance(given, str) else given, float).ravel() - 1
        except (TypeError, ValueError):
            counts = np.zeros(0)
        if len(counts) != 2 * self.n_arms or (counts % 1).any() or counts.min() < 0 or counts.sum() > self.max_samples:
            wanted = f"{self.n_arms} pair(s) (α, β) of whole numbers from 1, after at most {self.max_samples} samples"
            raise checks.refuse("A belief", given, wanted)
        return counts.astype(np.int64)

    def encode(self, belief: np.ndarray) -> str:
        return " ".join(f"{alpha},{beta}" for alpha, beta in belief.reshape(-1, 2) + 1)

    def describe(self, belief: np.ndarray) -> str:
        return "\n".join(f"{arm}: Beta({a}, {b})" for arm, (a, b) in enumerate(belief.reshape(-1, 2) + 1))


@dataclass(frozen=True)
class Stopping(Bandit):
    """One coin. Stopping bets on its next side, for a reward of 1 or −1."""

    def worth(self, alpha: Number, beta: Number) -> Number:
        return abs(alpha - beta) / (alpha + beta)

    def _knowing(self, alpha: np.ndarray, beta: np.ndarray, rival: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value = 4 * _expected_maximum(alpha, beta, 0.5) - 2 * alpha / (alpha + beta) - 1  # |2θ − 1|
        return value, value

    def computation_name(self, action: int) -> str:
        return "toss"

    def decision_name(self, belief: np.ndarray) -> str:
        return f"bet on {self.outcome_names(0)[belief.argmax()]}"


def rivals(worth: np.ndarray) -> np.ndarray:
    """For each arm, the worth of the best other one."""
    ranked = np.sort(np.pad(worth, ((0, 0), (1, 0)), constant_values=-np.inf))
    return np.where(worth == ranked[:, -1:], ranked[:, -2:-1], ranked[:, -1:])


def _expected_maximum(alpha: np.ndarray, beta: np.ndarray, floor: float | np.ndarray) -> np.ndarray:
    """E[max(θ, floor)] for θ ~ Beta(α, β)."""
    from scipy.special import betainc  # slow to import

    return floor * betainc(alpha, beta, floor) + alpha / (alpha + beta) * (1 - betainc(alpha + 1, beta, floor))


@functools.lru_cache(4)
def _quadrature(max_samples: int, n_arms: int) -> tuple[np.ndarray, np.ndarray]:
    """Each belief's F at Gauss's points, and their weights. Π F is a polynomial, so the quadrature is exact."""
    from scipy.special import betainc

    points, weights = np.polynomial.legendre.leggauss((max_samples + n_arms) // 2 + 1)
    parameters = np.arange(1, max_samples + 2)
    return betainc(parameters[:, None, None], parameters[:, None], (points + 1) / 2), weights / 2
