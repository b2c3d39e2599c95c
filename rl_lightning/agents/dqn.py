"""Deep Q-learning (Mnih et al., 2015), optionally double (van Hasselt et al., 2016) and dueling (Wang et al., 2016)."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch, Mask, Observation, Tree
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.functional import clip_return, greedy_value, q_learning_loss, td_target
from rl_lightning.networks.heads import GreedyHead, Head, epsilon_random, epsilon_random_tensor
from rl_lightning.networks.layers import with_noise
from rl_lightning.settings import Count, EnvChoice, Fraction, Interval

_QUIET = nullcontext()


class DQN(OffPolicyAgent):
    """Deep Q-learning, for Discrete actions. It uses Adam where the paper has RMSprop."""

    action_spaces = (spaces.Discrete,)

    epsilon: tuple[float, float]

    @settings.with_defaults(OffPolicyAgent, learning_rate=1e-4, batch_size=32, train_freq=4, max_grad_norm=10.0)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        target_update_interval: Count = 10_000,
        tau: Fraction = 1.0,
        exploration_fraction: Fraction = 0.1,
        exploration_initial_eps: Fraction = 1.0,
        exploration_final_eps: Fraction = 0.05,
        double: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        reward_range: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            target_update_interval: Environment steps between updates of the target network.
            tau: How far the target moves at each update; 1 copies.
            exploration_fraction: The share of the budget over which epsilon falls.
            exploration_initial_eps: The first probability of a random action.
            exploration_final_eps: The last one.
            double: The online network picks the next action, and the target network scores it.
            dueling: Split the output layer into a state value and advantages.
            noisy: Explore by learned noise on the weights after the encoder (Fortunato et al., 2018), beside epsilon.
            reward_range: [lowest, highest] reward, such as [-1, 0]. Clips targets to the returns that are possible.
        """
        super().__init__(env, **kwargs)
        self.target_update_interval, self.tau = target_update_interval, tau
        self.epsilon, self.exploration_fraction = (exploration_initial_eps, exploration_final_eps), exploration_fraction
        self.double_q, self.dueling, self.reward_range = double, dueling, reward_range
        self.layer_style = dataclasses.replace(self.layer_style, noisy=noisy)

    def _make_policy_head(self) -> Head:
        return GreedyHead(self.actions, epsilon=self.epsilon[1])

    def _with_weight_noise(self) -> AbstractContextManager[None]:
        """Around collecting and learning, so that a subclass's own exploration and loss have the noise too."""
        return with_noise(self) if self.layer_style.noisy else _QUIET

    def build(self) -> None:
        self.policy = self.make_policy(self._make_policy_head(), dueling=self.dueling)
        self.q_target = self.make_target(self.policy.network, self.tau)
        self.update = self.make_updater("q", self.loss, self.policy)

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        best = self.policy.choose(observation, action_mask, None)
        return epsilon_random(best, self.current_epsilon(), self.policy.actions, self.run.rng, action_mask)

    def exploration_schedule(self) -> dict[str, float]:
        return {"epsilon": self.current_epsilon()}

    def explore_tensors(self, observation: Tree[Tensor], action_mask: Tensor | None, **scheduled: Tensor) -> Tensor:
        best = self.policy.head(self.policy.outputs(observation), action_mask)
        return epsilon_random_tensor(best, scheduled["epsilon"], self.policy.actions, action_mask)

    def collect(self, steps: int) -> None:
        # The target follows environment steps, so it stands still through each burst of updates.
        before = self.run.num_timesteps // self.target_update_interval
        with self._with_weight_noise():
            super().collect(steps)
        if due := self.run.num_timesteps // self.target_update_interval - before:
            self._update_targets(due)

    def _update_targets(self, times: int) -> None:
        self.update_target(self.q_target, times=times)

    def train_on(self, batch: Batch) -> None:
        with self._with_weight_noise():
            super().train_on(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        q, preprocess = self.policy.network, self.policy.preprocess
        with torch.no_grad():
            # y = r + γ max Q′(s′, a′), over the legal a′
            next_observation = preprocess(batch.next_observation)
            chooser = q(next_observation) if self.double_q else None
            next_value = greedy_value(self.q_target(next_observation), batch.get("next_action_mask"), chooser)
            target = clip_return(td_target(batch.reward, batch.discount, next_value), self.reward_range, self.gamma)
        loss, td_error = q_learning_loss(q(preprocess(batch.observation)), batch.action, target, batch.get("weight"))
        return {"loss": loss, "td_error": td_error, "train/q": target.mean()}

    def learn_from(self, batch: Batch) -> Tensor:
        return self.update.step(batch)["td_error"]
