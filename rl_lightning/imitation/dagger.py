"""Dataset aggregation (Ross et al., 2011)."""

from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning.batch import Batch, Tree
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.core.collect.environments import EnvChoice
from rl_lightning.errors import SettingError
from rl_lightning.functional import scheduled
from rl_lightning.imitation import cloning
from rl_lightning.settings import Count, Fraction, FractionSchedule, Rate, Whole


class DAgger(OffPolicyAgent):
    """The expert labels every state that a mixture of expert and learner visits.

    The paper trains to convergence between batches of episodes. Here updates alternate with steps, as in replay.
    """

    default_net_arch = [128, 128]
    learns_from_rewards = False

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        expert: Any = None,
        beta: FractionSchedule = (1.0, 0.0),
        beta_fraction: Fraction = 0.5,
        learning_starts: Whole = 1000,
        batch_size: Count = 128,
        learning_rate: Rate = 1e-3,
        continuous_loss: cloning.ContinuousLoss = "mse",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            expert: A function of the observation, its import path, or a checkpoint.
            beta: The probability of taking the expert's action: a number, or [start, end].
            beta_fraction: The share of the steps after the warm-up over which beta moves.
            learning_starts: Environment steps of warm-up before the first update.
            batch_size: Transitions in each rank's update.
            learning_rate: A number, or [start, end] over the budget.
            continuous_loss: For Box actions, the squared error or a diagonal Gaussian's negative log-likelihood.
                Discrete ones always take the cross-entropy over the legal actions.
        """
        super().__init__(
            env,
            expert=expert,
            learning_starts=learning_starts,
            batch_size=batch_size,
            learning_rate=learning_rate,
            **kwargs,
        )
        if expert is None:
            raise SettingError(
                "DAgger needs an expert: a function of the observation, its import path or a checkpoint."
            )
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
        return self.update(batch)["errors"]

    def select_action(self, observation: Tree[np.ndarray], action_mask: np.ndarray | None) -> np.ndarray:
        self._latest["label"] = super().expert_action(observation, action_mask)  # whoever acts
        return super().select_action(observation, action_mask)

    def expert_action(self, observation: Tree[np.ndarray], action_mask: np.ndarray | None) -> np.ndarray:
        return self._latest["label"]

    @property
    def current_beta(self) -> float:
        """The probability that the expert's action is taken, once the warm-up is over."""
        start = min(self.learning_starts, self.num_timesteps)
        progress = (self.num_timesteps - start) / max(self.total_timesteps - start, 1)
        return scheduled(self.beta, progress, self.beta_fraction)

    def explore(self, observation: Tree[np.ndarray], action_mask: np.ndarray | None) -> np.ndarray:
        beta = self.current_beta
        self.record("train/beta", beta)
        action, by_expert = self.policy.choose(observation, action_mask, None), self.rng.random(self.n_envs) < beta
        action[by_expert] = self._latest["label"][by_expert]
        return action

    def remember(self, step: Batch) -> None:
        super().remember(Batch(step, label=self._latest["label"]))

    def remember_demonstration(self, step: Batch) -> None:
        super().remember(Batch(step, label=step["action"]))
