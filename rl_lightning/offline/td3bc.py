"""TD3 with behavioural cloning (Fujimoto and Gu, 2021)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.fixed_data import FixedDataAgent
from rl_lightning.functional import normalized_value, smoothed_action, td_target
from rl_lightning.networks import DeterministicHead
from rl_lightning.settings import Count, EnvChoice, Fraction, NonNegative


class TD3BC(FixedDataAgent):
    """TD3 on a log, whose actor also stays near the logged actions. For bounded Box actions."""

    action_spaces = (spaces.Box,)
    default_net_arch = [256, 256]
    learns_from_rewards = True

    @settings.with_defaults(FixedDataAgent, batch_size=256, normalize_observations=True)
    @settings.including(FixedDataAgent.configure_offline)
    @settings.including(FixedDataAgent.configure_critic)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        alpha: NonNegative = 2.5,
        tau: Fraction = 0.005,
        n_critics: Count = 2,
        policy_delay: Count = 2,
        target_policy_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            alpha: Weight of the actor's value, against its squared distance from the logged action; 0 is cloning.
            tau: How far the target networks move after each update of the actor.
            n_critics: Critics, of which the lowest counts in the target.
            policy_delay: Critic updates for each update of the actor and the targets.
            target_policy_noise: Deviation of the noise on the next action.
            target_noise_clip: Limit of that noise.
        """
        super().__init__(env, **kwargs)
        self.alpha, self.tau, self.n_critics, self.policy_delay = alpha, tau, n_critics, policy_delay
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip

    def build(self) -> None:
        self.require_bounded_actions()
        self.policy = self.make_policy(DeterministicHead(self.actions))
        self.critics = self.make_q_critics(self.n_critics)
        self.actor_target = self.make_target(self.policy.network, self.tau)
        self.critics_target = self.make_target(self.critics, self.tau)
        self.update_critics = self.make_updater("critic", self.critic_loss, (self.critics, self.critic_optimization))
        actor, targets = self.actor_parameters(), [self.actor_target, self.critics_target]
        self.update_actor = self.make_updater("actor", self.actor_loss, actor, targets=targets, every=self.policy_delay)

    def value_layers(self) -> list[nn.Module]:
        return self.critics.last_layers()

    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            following = self.policy.preprocess(batch.next_observation)
            action = smoothed_action(
                self.actor_target(following).tanh(), self.target_policy_noise, self.target_noise_clip
            )
            target = td_target(batch.reward, batch.discount, self.critics_target(following, action).amin(0))
        errors = self.critics(self.policy.preprocess(batch.observation), batch.action) - target
        return {"loss": errors.square().mean(1).sum(), "train/q": target.mean()}

    def actor_loss(self, batch: Batch) -> dict[str, Tensor]:
        observation = self.policy.preprocess(batch.observation)
        action = self.policy.network(observation).tanh()
        cloning = (action - batch.action).square().mean()
        value = normalized_value(self.critics(observation, action, n=1), self.alpha)
        return {"loss": cloning - value, "cloning": cloning}  # equation 3

    def learn_from(self, batch: Batch) -> None:
        self.update_critics.step(batch)
        if self.update_critics.count % self.policy_delay == 0:
            self.update_actor.step(batch)
