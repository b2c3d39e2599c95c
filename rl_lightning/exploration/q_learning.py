"""Tabular Q-learning (Watkins, 1989), optionally with a bonus for rarely taken actions."""

from typing import Any

import numpy as np

from rl_lightning.batch import Batch
from rl_lightning.exploration.acting import Behaviour
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Table
from rl_lightning.exploration.tabular_agent import SHARED_CYCLE_STEPS, Clearable, TabularAgent
from rl_lightning.exploration.updates import Rule, learn
from rl_lightning.settings import EnvChoice, Fraction, NonNegative


class QLearning(TabularAgent):
    """ε-greedy Q-learning on a sparse table, for one agent or a team of independent learners."""

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        count_bonus: NonNegative = 0.0,
        exploration_fraction: Fraction = 1.0,
        exploration_initial_eps: Fraction | None = None,
        exploration_final_eps: Fraction = 0.0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            count_bonus: Each agent's reward gains this, over the square root of its visits to the state and action.
            exploration_fraction: The share of the budget over which epsilon falls.
            exploration_initial_eps: Each agent's first probability of a random action. Default: 1; with a bonus, 0.1.
            exploration_final_eps: The last one.
        """
        super().__init__(env, **kwargs)
        if exploration_initial_eps is None:
            exploration_initial_eps = 0.1 if count_bonus else 1.0
        self.epsilon, self.exploration_fraction = (exploration_initial_eps, exploration_final_eps), exploration_fraction
        self.count_bonus = count_bonus

    def build(self) -> None:
        super().build()
        self.counts, self._own, self._own_counts = (Table(self.policy.width) for _ in range(3))

    def behaviour(self, most_steps: int) -> Behaviour:
        # Values change after every step, but in private copies. `learn_from` repeats those updates on the real table,
        # along with the other ranks'.
        self._own.clear()
        self._own_counts.clear()
        epsilon = self.current_epsilon()
        self._rule = Rule(self.policy.action_counts, self.scheduled(self.learning_rate), self.gamma, self.count_bonus)
        own = self._own.reserve(2 * most_steps), self._own_counts.reserve(most_steps)
        return Behaviour(self.policy.table.rows, self.counts.rows, *own, self._rule, online=True, epsilon=epsilon)

    def fewest_steps(self) -> int:
        # Short episodes share a cycle. Schedules stand still during one, so it stays a small part of the budget.
        return max(min(self.total_timesteps // self.n_envs // 1000, SHARED_CYCLE_STEPS), 1)

    def learn_from(self, batch: Batch) -> None:
        n = len(batch.time)
        learn(self.policy.table.reserve(n), self.counts.reserve(n), self._rule, Steps(**batch), np.arange(n), True)

    def memories(self) -> dict[str, Clearable]:
        return super().memories() | {"counts": self.counts}
