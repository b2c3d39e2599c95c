"""REINFORCE (Williams, 1992), with the optional baseline of Sutton and Barto (2018, section 13.4)."""

from typing import Any, ClassVar

import numpy as np

from rl_lightning import settings
from rl_lightning.agents.a2c import A2C
from rl_lightning.batch import Batch
from rl_lightning.core.bases.on_policy import OnPolicyAgent
from rl_lightning.core.update.optimizers import OptimizerFactory
from rl_lightning.memory.observations import to_numpy
from rl_lightning.settings import EnvChoice


class REINFORCE(A2C):
    """The Monte Carlo policy gradient: A2C's loss, −log π(a|s) · (G − V(s)), where G is a whole episode's return.

    Every `n_steps` it updates once, on the episodes that have ended since. An episode that spans an update was
    begun by the policy before it. At a time limit, G continues with the baseline's value, and without one it stops.
    """

    memory_lasts = True
    default_optimizer: ClassVar[OptimizerFactory] = staticmethod(OnPolicyAgent.default_optimizer)

    @settings.with_defaults(A2C, learning_rate=1e-3, n_steps=512, normalize_advantage=True, max_grad_norm=None)
    def __init__(self, env: EnvChoice | None = None, *, baseline: bool = True, **kwargs: Any) -> None:
        """
        Args:
            baseline: Subtract a learned state value from the returns.
        """
        super().__init__(env, **kwargs)
        self.baseline = baseline
        if not baseline:
            self.vf_coef = 0.0

    def build(self) -> None:
        self.update = self.make_updater("total", self.loss, *self.build_networks(critic=self.baseline))

    def usable(self, steps: Batch) -> np.ndarray:
        """The steps of episodes that ended in the newest rollout, whose returns are now known."""
        done = to_numpy(steps["terminated"] | steps["truncated"]).reshape(-1, self.n_envs)
        ends = np.where(done, np.arange(len(done))[:, None], len(done))
        next_end = np.minimum.accumulate(ends[::-1])[::-1].ravel()
        return super().usable(steps) & (len(done) - self.cycle_steps <= next_end) & (next_end < len(done))
