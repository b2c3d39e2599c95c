"""The rules of a decision problem over beliefs, for batches. The environments and the simulator both follow them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

WrittenBelief = str | Mapping[int, float] | ArrayLike  # its text; rewards by node; or each arm's (α, β)


class _Dimensions:
    """What follows from a problem's fields. They are no fields themselves, since checkpoints hold those."""

    sizes: np.ndarray  # how many values each entry of a belief can take
    stop: int  # the last action, which ends the episode
    horizon: int  # the most computations in an episode
    n_draws: int  # the length of an instance


@dataclass(frozen=True)
class Problem(_Dimensions):
    """A belief is a row of whole numbers, all 0 at the start. Actions below `stop` are computations.

    An *instance* is a row of uniform draws, one for each computation that could be made. It fixes their outcomes
    without changing their distribution, whatever belief an episode starts from.
    """

    cost: float

    def computable(self, beliefs: np.ndarray) -> np.ndarray:
        """Which computations are legal, [batch, stop]."""
        raise NotImplementedError

    def stop_value(self, beliefs: np.ndarray) -> np.ndarray:
        """U: the expected reward of acting now."""
        raise NotImplementedError

    def chances(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The probabilities of each computation's outcomes, [batch, outcomes]."""
        raise NotImplementedError

    def draw_of(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Which of an instance's draws decides each computation."""
        raise NotImplementedError

    def after(self, beliefs: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """The beliefs once the outcomes are seen."""
        raise NotImplementedError

    def belief(self, given: WrittenBelief) -> np.ndarray:
        """A belief from the form in which users write it, or from its text."""
        raise NotImplementedError

    def encode(self, belief: np.ndarray) -> str:
        """A belief as one line of text."""
        raise NotImplementedError

    def describe(self, belief: np.ndarray) -> str:
        """A belief for people to read."""
        raise NotImplementedError

    def payoff(self, beliefs: np.ndarray, instances: np.ndarray) -> np.ndarray:
        """The reward for stopping."""
        return self.stop_value(beliefs)

    def legal(self, beliefs: np.ndarray) -> np.ndarray:
        """The action mask."""
        return np.hstack([self.computable(beliefs), np.ones((len(beliefs), 1), bool)])

    def compute(self, beliefs: np.ndarray, actions: np.ndarray, instances: np.ndarray) -> np.ndarray:
        """The beliefs after a computation on each instance."""
        draws = instances[np.arange(len(beliefs)), self.draw_of(beliefs, actions)]
        return self.after(beliefs, actions, outcome_of(self.chances(beliefs, actions), draws))


def outcome_of(chances: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The outcomes that uniform draws pick among `chances` [..., outcomes]."""
    bounds = chances.cumsum(-1)
    return (draws[..., None] * bounds[..., -1:] >= bounds).sum(-1)
