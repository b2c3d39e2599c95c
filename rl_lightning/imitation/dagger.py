"""Dataset aggregation (Ross et al., 2011)."""

from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch, Mask, Observation
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.errors import SettingError
from rl_lightning.functional import scheduled
from rl_lightning.imitation import cloning
from rl_lightning.settings import EnvChoice, Fraction, FractionSchedule


class DAgger(OffPolicyAgent):
    """The expert labels every state that a mixture of expert and learner visits.

    The paper trains to convergence between batches of episodes. Here updates alternate with steps, as in replay.
    """

    default_net_arch = [128, 128]
    learns_from_rewards = False

    @settings.with_defaults(OffPolicyAgent, learning_starts=1000, batch_size=128, learning_rate=1e-3)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        expert: Any = None,
        beta: FractionSchedule = (1.0, 0.0),
        beta_fraction: Fraction = 0.5,
        continuous_loss: cloning.ContinuousLoss = "mse",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            expert: A function of the observation, its import path, or a checkpoint.
            beta: The probability of taking the expert's action: a number, or [start, end].
            beta_fraction: The share of the steps after the warm-up over which beta moves.
            continuous_loss: For Box actions, the squared error or a diagonal Gaussian's negative log-likelihood.
                Discrete ones always take the cross-entropy over the legal actions.
        """
        super().__init__(env, expert=expert, **kwargs)
        if expert is None:
            raise SettingError("DAgger needs an expert: a function of observations, its import path or a checkpoint.")
        if self.memory.hindsight:
            raise SettingError("DAgger cannot use hindsight: an expert's label holds only for the real goal.")
        self.beta, self.beta_fraction, self.continuous_loss = beta, beta_fraction, continuous_loss
        self._latest = Batch()

    def build(self) -> None:
        self.policy = self.make_policy(cloning.head_for(self.actions, self.continuous_loss))
        self.update = self.make_updater("imitation", self.loss, self.policy)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return cloning.loss(self.policy, batch)

    def learn_from(self, batch: Batch) -> Tensor:
        return self.update.step(batch)["errors"]

    def select_action(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        self._latest["label"] = super().expert_action(observation, action_mask)  # whoever acts
        return super().select_action(observation, action_mask)

    def expert_action(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        return self._latest["label"]

    @property
    def current_beta(self) -> float:
        """The probability that the expert's action is taken, once the warm-up is over."""
        start = min(self.learning_starts, self.num_timesteps)
        progress = (self.num_timesteps - start) / max(self.total_timesteps - start, 1)
        return scheduled(self.beta, progress, self.beta_fraction)

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        beta = self.current_beta
        self.record("train/beta", beta)
        action, by_expert = self.policy.choose(observation, action_mask, None), self.rng.random(self.n_envs) < beta
        action[by_expert] = self._latest["label"][by_expert]
        return action

    def remember(self, step: Batch) -> None:
        super().remember(Batch(step, label=self._latest["label"]))

    def remember_demonstration(self, step: Batch) -> None:
        super().remember(Batch(step, label=step["action"]))
