"""Dataset aggregation (Ross et al., 2011)."""

from typing import Any

import numpy as np

from rl_lightning import checks
from rl_lightning.batch import Batch
from rl_lightning.core.bases.agent import EnvChoice
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.errors import SettingError
from rl_lightning.functional import Schedule, scheduled
from rl_lightning.imitation.cloning import Cloning


class DAgger(Cloning, OffPolicyAgent):
    """The expert labels every state that a mixture of expert and learner visits.

    The paper trains to convergence between batches of episodes. Here updates alternate with steps, as in replay.
    """

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        expert: Any = None,
        beta: Schedule = (1.0, 0.0),
        beta_fraction: float = 0.5,
        learning_starts: int = 1000,
        batch_size: int = 128,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            expert: A function of the observation, its import path, or a checkpoint.
            beta: The probability of taking the expert's action: a number, or [start, end].
            beta_fraction: The share of the steps after the warm-up over which beta moves.
            learning_starts: Environment steps of warm-up before the first update.
            batch_size: Transitions in each rank's update.
        """
        super().__init__(env, expert=expert, learning_starts=learning_starts, batch_size=batch_size, **kwargs)
        if expert is None:
            raise SettingError(
                "DAgger needs an expert: a function of the observation, its import path or a checkpoint."
            )
        if self.memory.hindsight:
            raise SettingError("DAgger cannot use hindsight: an expert's label holds only for the real goal.")
        self.beta = checks.schedule(checks.fraction)("beta", beta)
        self.beta_fraction = checks.fraction("beta_fraction", beta_fraction)
        self._latest = Batch()

    def behave(self, observation: Any, action_mask: np.ndarray | None) -> np.ndarray:
        self._latest["label"] = super().expert_action(observation, action_mask)  # whoever acts
        return super().behave(observation, action_mask)

    def expert_action(self, observation: Any, action_mask: np.ndarray | None) -> np.ndarray:
        return self._latest["label"]

    @property
    def current_beta(self) -> float:
        """The probability that the expert's action is taken, once the warm-up is over."""
        start = min(self.learning_starts, self.num_timesteps)
        progress = (self.num_timesteps - start) / max(self.total_timesteps - start, 1)
        return scheduled(self.beta, progress, self.beta_fraction)

    def explore(self, observation: Any, action_mask: np.ndarray | None) -> np.ndarray:
        beta = self.current_beta
        self.record("train/beta", beta)
        action, by_expert = self.policy.choose(observation, action_mask, None), self.rng.random(self.n_envs) < beta
        action[by_expert] = self._latest["label"][by_expert]
        return action

    def remember(self, step: Batch) -> None:
        super().remember(Batch(step, label=self._latest["label"]))

    def remember_demonstration(self, step: Batch) -> None:
        super().remember(Batch(step, label=step["action"]))
