"""Sampling coins of unknown bias, each with a Beta belief: the Bernoulli bandit, and the stopping problem."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rl_lightning import checks
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief

Number = TypeVar("Number", float, np.ndarray)


@dataclass(frozen=True)
class Bandit(Problem):
    """A belief has each arm's successes and failures, α − 1 and β − 1. Stopping's reward is the best arm's mean."""

    n_arms: int
    max_samples: int

    def __post_init__(self) -> None:
        arms, samples = self.n_arms, self.max_samples
        vars(self).update(sizes=np.full(2 * arms, samples + 1), stop=arms, horizon=samples, n_draws=arms * samples)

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

    def draw_of(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return actions * self.max_samples + self._counts(beliefs, actions).sum(1)

    def after(self, beliefs: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        beliefs = beliefs.copy()
        beliefs[np.arange(len(beliefs)), 2 * actions + outcomes] += 1
        return beliefs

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
