"""Weighted per-decision importance sampling (Precup et al., 2000)."""

import numpy as np


def importance_sampling(ratio: np.ndarray, reward: np.ndarray, length: np.ndarray, gamma: float) -> tuple[float, float]:
    """A policy's discounted value, and the effective number of episodes that it rests on.

    `ratio` is the policy's probability of each logged action over the logging policy's, episode after episode.
    """
    first, weight, value = length.cumsum() - length, np.ones(len(length)), 0.0
    for time in range(length.max()):
        (running,) = (length > time).nonzero()
        weight[running] *= ratio[first[running] + time]  # an episode that has ended keeps its weight
        if not weight.any():
            return value, 0.0
        weight /= weight.sum()
        value += gamma**time * float(weight[running] @ reward[first[running] + time])
    return value, float(1 / np.square(weight).sum())
