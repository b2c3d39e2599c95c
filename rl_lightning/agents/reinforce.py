"""REINFORCE (Williams, 1992), with the optional baseline of Sutton and Barto (2018, section 13.4)."""

from typing import Any

import numpy as np

from rl_lightning.agents.a2c import A2C
from rl_lightning.batch import Batch
from rl_lightning.core.bases.on_policy import OnPolicyAgent
from rl_lightning.core.collect.environments import EnvChoice
from rl_lightning.settings import Count, Positive, Rate


class REINFORCE(A2C):
    """The Monte Carlo policy gradient: A2C's loss, −log π(a|s) · (G − V(s)), where G is a whole episode's return.

    Every `n_steps` it updates once, on the episodes that have ended since. An episode that spans an update was
    begun by the policy before it. At a time limit, G continues with the baseline's value, and without one it stops.
    """

    memory_lasts = True
    default_optimizer = OnPolicyAgent.default_optimizer

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        learning_rate: Rate = 1e-3,
        n_steps: Count = 512,
        baseline: bool = True,
        normalize_advantage: bool = True,
        max_grad_norm: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            learning_rate: A number, or [start, end] over the budget.
            n_steps: Steps of the vector environment between updates.
            baseline: Subtract a learned state value from the returns.
            normalize_advantage: Standardise the returns, less the baseline, in each update.
            max_grad_norm: Clips the norm of each update's gradient.
        """
        super().__init__(
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            normalize_advantage=normalize_advantage,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.baseline = baseline
        if not baseline:
            self.vf_coef = 0.0

    def build(self) -> None:
        self.update = self.make_updater("total", self.loss, *self.build_networks(critic=self.baseline))

    def usable(self, steps: Batch) -> np.ndarray:
        """The steps of episodes that ended in the newest rollout, whose returns are now known."""
        done = (steps["terminated"] | steps["truncated"]).reshape(-1, self.n_envs)
        ends = np.where(done, np.arange(len(done))[:, None], len(done))
        next_end = np.minimum.accumulate(ends[::-1])[::-1].ravel()
        return super().usable(steps) & (len(done) - self.cycle_steps <= next_end) & (next_end < len(done))
