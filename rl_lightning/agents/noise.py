"""Noise that deterministic policies explore with. It is added to actions that span [-1, 1]."""

import math

import numpy as np

from rl_lightning.functional import scheduled
from rl_lightning.parts import Part
from rl_lightning.settings import NonNegative, Positive, Rate
from rl_lightning.state import State


class ActionNoise(Part):
    """Base of noise processes. One that keeps a state also writes `reset`, `state_dict` and `load_state_dict`."""

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator, progress: float) -> np.ndarray:
        """Noise [n_envs, action size], when `progress` of the budget is spent."""
        raise NotImplementedError

    def reset(self, ended: np.ndarray) -> None:
        """Start anew in the environments whose episode ended."""


class GaussianNoise(ActionNoise):
    """Independent normal noise."""

    def __init__(self, sigma: Rate = 0.1) -> None:
        """
        Args:
            sigma: The deviation: a number, or [start, end] over the budget.
        """
        self.sigma = sigma

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator, progress: float) -> np.ndarray:
        return scheduled(self.sigma, progress) * rng.standard_normal(shape)


class OrnsteinUhlenbeckNoise(ActionNoise):
    """Noise that drifts, dx = −θ x dt + σ dW, from 0 at each episode's start."""

    def __init__(self, sigma: Rate = 0.2, theta: NonNegative = 0.15, dt: Positive = 0.01) -> None:
        """
        Args:
            sigma: The strength of the random part: a number, or [start, end] over the budget.
            theta: The pull back to 0.
            dt: The time that one step stands for.
        """
        self.sigma, self.theta, self.dt = sigma, theta, dt
        self._position = np.zeros((0, 0))

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator, progress: float) -> np.ndarray:
        kept = self._position * (1 - self.theta * self.dt) if self._position.shape == shape else 0
        self._position = kept + scheduled(self.sigma, progress) * math.sqrt(self.dt) * rng.standard_normal(shape)
        return self._position

    def reset(self, ended: np.ndarray) -> None:
        if len(self._position) == len(ended):
            self._position = self._position * ~ended[:, None]

    def state_dict(self) -> State:
        return {"position": self._position}

    def load_state_dict(self, state: State) -> None:
        self._position = np.array(state["position"])
