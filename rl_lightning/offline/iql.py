"""Implicit Q-learning (Kostrikov et al., 2022)."""

import functools
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.fixed_data import FixedDataAgent
from rl_lightning.functional import advantage_weights, expectile_loss, td_target
from rl_lightning.networks.heads import GaussianHead, head_for
from rl_lightning.settings import Count, EnvChoice, Fraction, NonNegative


class IQL(FixedDataAgent):
    """Implicit Q-learning from a log, for Discrete and Box actions. It never values an action that the log lacks.

    Unlike in the paper, the three networks take their steps at once, and the actor's rate is as `learning_rate` says.
    """

    action_spaces = (spaces.Discrete, spaces.Box)
    default_net_arch = [256, 256]
    learns_from_rewards = True

    @settings.with_defaults(FixedDataAgent, batch_size=256, normalize_observations=True)
    @settings.including(FixedDataAgent.configure_offline)
    @settings.including(FixedDataAgent.configure_critic)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        expectile: Fraction = 0.7,
        beta: NonNegative = 3.0,
        tau: Fraction = 0.005,
        n_critics: Count = 2,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            expectile: Of the logged actions' values, which a state's value is: 0.5 is their mean, and 1 their best.
            beta: How much more the actor clones the better actions; 0 is plain cloning.
            tau: How far the target critics move after each update.
            n_critics: Critics, of which the lowest counts.
        """
        super().__init__(env, **kwargs)
        self.expectile, self.beta, self.tau, self.n_critics = expectile, beta, tau, n_critics

    def build(self) -> None:
        # Only the mean is squashed, since a logged action on a bound has no finite atanh.
        squash = self.actions.choices is None and self.actions.continuous.bounded
        self.policy = self.make_policy(head_for(self.actions, functools.partial(GaussianHead, squash=squash)))
        self.critics, self.critic = self.make_q_critics(self.n_critics), self.make_value_critic()
        self.critics_target = self.make_target(self.critics, self.tau)
        critics = [(each, self.critic_optimization) for each in (self.critics, self.critic)]
        self.update = self.make_updater("total", self.loss, self.policy, *critics, targets=[self.critics_target])

    def value_layers(self) -> list[nn.Module]:
        return [self.critic.layers[-1], *self.critics.last_layers()]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        policy = self.policy
        observation = policy.preprocess(batch.observation)
        with torch.no_grad():
            logged = self.critics_target.of_actions(observation, batch.action).amin(0)
            next_value = self.critic(policy.preprocess(batch.next_observation)).squeeze(-1)
            target = td_target(batch.reward, batch.discount, next_value)
        advantage = logged - self.critic(observation).squeeze(-1)
        value_loss = expectile_loss(advantage, self.expectile)  # equation 5
        critic_loss = (self.critics.of_actions(observation, batch.action) - target).square().mean(1).sum()  # equation 6
        log_prob, _ = policy.head.log_prob_and_entropy(
            policy.network(observation), batch.action, batch.get("action_mask")
        )
        actor_loss = -(advantage_weights(advantage, self.beta) * log_prob).mean()  # equation 7
        losses = {"value": value_loss, "critic": critic_loss, "actor": actor_loss}
        return {"loss": value_loss + critic_loss + actor_loss, **losses, "train/q": target.mean()}

    def learn_from(self, batch: Batch) -> None:
        self.update.step(batch)
