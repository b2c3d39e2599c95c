"""Rules for choosing computations that learn nothing."""

import gymnasium as gym
import numpy as np

from rl_lightning.envs.deliberation.problem import Problem
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.metareasoning.information import rivals
from rl_lightning.metareasoning.policies import BMPSPolicy, ScoringPolicy


class MetaGreedyPolicy(BMPSPolicy):
    """Values a computation as if it were the last."""

    def __init__(self, env: gym.Env | Problem) -> None:
        super().__init__(env, (1, 0, 0, 1))


class FullDeliberationPolicy(ScoringPolicy):
    """Makes every allowed computation. It samples arms in turn."""

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        made = beliefs if isinstance(self.problem, Tree) else beliefs[:, ::2] + beliefs[:, 1::2]
        return np.pad(1 / (1 + made), ((0, 0), (0, 1)))


class BlinkeredPolicy(ScoringPolicy):
    """Values a computation exactly, as if later ones could only concern the same arm (Hay et al., 2012).

    In a tree, they could only concern descendants of the node that was clicked last.
    """

    def __init__(self, env: gym.Env | Problem) -> None:
        super().__init__(env)
        self._arm_values: dict[tuple[int, int, int, float], float] = {}

    def scores(self, beliefs: np.ndarray) -> np.ndarray:
        problem, scores = self.problem, np.zeros((len(beliefs), self.problem.stop + 1))
        scores[:, -1] = problem.stop_value(beliefs)
        if isinstance(problem, Tree):
            for node in range(1, problem.stop):
                scores[:, node] = self._click(beliefs, node)
            return scores
        alpha, beta, left = beliefs[:, ::2] + 1, beliefs[:, 1::2] + 1, problem.horizon - beliefs.sum(1, keepdims=True)
        cases = np.broadcast_arrays(alpha, beta, left, rivals(problem.worth(alpha, beta)))
        values = list(map(self._sample, *(each.ravel().tolist() for each in cases)))
        scores[:, :-1] = np.reshape(values, alpha.shape)
        return scores

    def _click(self, beliefs: np.ndarray, node: int) -> np.ndarray:
        tree, hidden = self.problem, beliefs[:, node] == 0
        values, k = np.full(len(beliefs), -np.inf), tree.sizes[node] - 1
        after = beliefs[hidden].repeat(k, 0)
        after[:, node] = np.arange(len(after)) % k + 1
        best, descendant = tree.stop_value(after), node + 1
        while len(after) and descendant < tree.stop and tree.depth[descendant] > tree.depth[node]:
            best, descendant = np.maximum(best, self._click(after, descendant)), descendant + 1
        values[hidden] = best.reshape(-1, k) @ tree.outcomes[1, node, :k] - tree.cost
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
