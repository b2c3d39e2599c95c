"""Rules for choosing computations that learn nothing."""

import gymnasium as gym
import numpy as np

from rl_lightning.envs.deliberation.arms import Bandit, rivals
from rl_lightning.envs.deliberation.problem import Problem, distinct
from rl_lightning.metareasoning.policies import BMPSPolicy, ScoringPolicy


class MetaGreedyPolicy(BMPSPolicy):
    """Values a computation as if it were the last."""

    def __init__(self, env: gym.Env | Problem) -> None:
        super().__init__(env, (1, 0, 0, 1))


class FullDeliberationPolicy(ScoringPolicy):
    """Makes every allowed computation. It samples arms in turn."""

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        return np.pad(1 / (1 + self.problem.made(beliefs)), ((0, 0), (0, 1)))


class BlinkeredPolicy(ScoringPolicy):
    """Values a computation exactly, as if later ones could only concern the same arm (Hay et al., 2012).

    In a tree, they could only concern descendants of the node that was clicked last. In a decision problem,
    they could only repeat the last test, or be tests that must come after it.
    """

    def __init__(self, env: gym.Env | Problem) -> None:
        super().__init__(env)
        self._arm_values: dict[tuple[int, int, int, float], float] = {}

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        problem, scores = self.problem, np.zeros((len(beliefs), self.problem.stop + 1))
        scores[:, -1] = problem.stop_value(beliefs)
        if not isinstance(problem, Bandit):  # whose arms' values are worth remembering
            scores[:, :-1] = np.transpose([self._compute(beliefs, action) for action in range(problem.stop)])
            return scores
        alpha, beta, left = beliefs[:, ::2] + 1, beliefs[:, 1::2] + 1, problem.horizon - beliefs.sum(1, keepdims=True)
        cases = np.broadcast_arrays(alpha, beta, left, rivals(problem.worth(alpha, beta)))
        values = list(map(self._sample, *(each.ravel().tolist() for each in cases)))
        scores[:, :-1] = np.reshape(values, alpha.shape)
        return scores

    def _compute(self, beliefs: np.ndarray, action: int) -> np.ndarray:
        problem, values = self.problem, np.full(len(beliefs), -np.inf)
        if (legal := problem.computable(beliefs)[:, action]).any():
            rows, chances, after = problem.successors(beliefs[legal], np.full(legal.sum(), action))
            after, where = distinct(after)
            later = [problem.stop_value(after), *(self._compute(after, each) for each in problem.follow_ups(action))]
            values[legal] = np.bincount(rows, chances * np.max(later, 0)[where]) - problem.costs[action]
        return values

    def _sample(self, alpha: int, beta: int, left: int, rival: float) -> float:
        if not left:
            return -np.inf
        if (key := (alpha, beta, left, rival)) not in self._arm_values:
            win, loss = (
                max(self.problem.worth(*after), rival, self._sample(*after, left - 1, rival))
                for after in ((alpha + 1, beta), (alpha, beta + 1))
            )
            self._arm_values[key] = (alpha * win + beta * loss) / (alpha + beta) - self.problem.cost
        return self._arm_values[key]
