"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

import functools
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning import parts, settings
from rl_lightning.agents.noise import ActionNoise, GaussianNoise
from rl_lightning.batch import Batch, Mask, Observation, Tree
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.functional import clip_return, td_target, weighted_mean
from rl_lightning.networks.heads import DeterministicHead, epsilon_random, epsilon_random_tensor
from rl_lightning.settings import Count, EnvChoice, Fraction, Interval, NonNegative


class DDPG(OffPolicyAgent):
    """Deep deterministic policy gradient, for bounded Box actions. It has no batch norm, unlike the paper."""

    action_spaces = (spaces.Box,)
    default_net_arch = [400, 300]
    n_critics = 1
    policy_delay = 1

    epsilon: tuple[float, float]

    @settings.with_defaults(OffPolicyAgent, learning_rate=1e-3)
    @settings.including(OffPolicyAgent.configure_cloning)
    @settings.including(OffPolicyAgent.configure_critic)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        tau: Fraction = 0.005,
        target_update_interval: Count = 1,
        action_l2: NonNegative = 0.0,
        reward_range: Interval | None = None,
        action_noise: ActionNoise | None = None,
        exploration_fraction: Fraction = 0.1,
        exploration_initial_eps: Fraction = 0.0,
        exploration_final_eps: Fraction = 0.0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            tau: How far the target networks move at each of their updates.
            target_update_interval: Updates of the actor between those.
            action_l2: Weight of a penalty on the actor's mean squared action.
            reward_range: [lowest, highest] reward, such as [-1, 0]. Clips targets to the returns that are possible.
            action_noise: Added to actions during training. Default: GaussianNoise(0.1).
            exploration_fraction: The share of the budget over which epsilon falls.
            exploration_initial_eps: The first probability of a uniformly random action.
            exploration_final_eps: The last one.
        """
        super().__init__(env, **kwargs)
        self.tau, self.target_update_interval = tau, target_update_interval
        self.action_l2, self.reward_range = action_l2, reward_range
        self.action_noise = parts.instance("action_noise", action_noise or GaussianNoise, ActionNoise)
        self.epsilon, self.exploration_fraction = (exploration_initial_eps, exploration_final_eps), exploration_fraction

    def build(self) -> None:
        self.require_bounded_actions()
        self.policy = self.make_policy(DeterministicHead(self.actions))
        self.critics = self.make_q_critics(self.n_critics)
        self.actor_target = self.make_target(self.policy.network, self.tau)
        self.critics_target = self.make_target(self.critics, self.tau)
        self.update_critics = self.make_updater("critic", self.critic_loss, (self.critics, self.critic_optimization))
        actor, targets = self.actor_parameters(), [self.actor_target, self.critics_target]
        self.update_actor = self.make_updater("actor", self.actor_loss, actor, targets=targets, every=self.policy_delay)
        self.update_actor.target_interval = self.target_update_interval

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        action = self.policy.choose(observation, None, None)
        action = (action + self.action_noise.sample(action.shape, self.rng, self.progress)).clip(-1, 1)
        if any(self.epsilon):
            action = epsilon_random(action, self.current_epsilon(), self.policy.actions, self.rng)
        return action.astype(np.float32)

    def remember(self, step: Batch) -> None:
        super().remember(step)
        self.action_noise.reset(step["terminated"] | step["truncated"])

    def can_act_in_torch(self) -> bool:
        return type(self.action_noise) is GaussianNoise and super().can_act_in_torch()

    def exploration_schedule(self) -> dict[str, float]:
        sigma = self.scheduled(cast(GaussianNoise, self.action_noise).sigma)
        return {"sigma": sigma, "epsilon": self.current_epsilon()} if any(self.epsilon) else {"sigma": sigma}

    def explore_tensors(self, observation: Tree[Tensor], action_mask: Tensor | None, **scheduled: Tensor) -> Tensor:
        action = self.policy.head(self.policy.outputs(observation))
        action = (action + scheduled["sigma"] * torch.randn(action.shape, device=action.device)).clamp(-1, 1)
        return epsilon_random_tensor(action, scheduled["epsilon"], self.policy.actions) if any(self.epsilon) else action

    def remember_tensors(self, steps: Batch) -> None:
        super().remember_tensors(steps)  # Gaussian noise has nothing to reset

    def next_action(self, next_observation: Tree[Tensor]) -> Tensor:
        """μ′(s′)."""
        return self.actor_target(next_observation).tanh()

    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            # y = r + γ Q′(s′, μ′(s′)), equation 5
            next_observation = self.policy.preprocess(batch.next_observation)
            next_value = self.critics_target(next_observation, self.next_action(next_observation)).amin(0)
            target = clip_return(td_target(batch.reward, batch.discount, next_value), self.reward_range, self.gamma)
        errors = self.critics(self.policy.preprocess(batch.observation), batch.action) - target
        loss = self.n_critics * weighted_mean(errors.square(), batch.get("weight"))  # equation 4, for each critic
        return {"loss": loss, "td_error": errors.detach().abs().mean(0), "train/q": target.mean()}

    def actor_loss(self, batch: Batch) -> dict[str, Tensor]:
        observation = self.policy.preprocess(batch.observation)
        action = self.policy.network(observation).tanh()
        q = functools.partial(self.critics, observation, n=1)
        loss = -(value := q(action)).mean()  # equation 6
        if self.action_l2:  # keeps tanh from saturating (Andrychowicz et al., 2017)
            loss = loss + self.action_l2 * action.square().mean()
        outputs = {"loss": loss, "train/action": action.mean()}
        return self.cloning_term.add_to(outputs, batch, action, value, q) if self.cloning_term.weight else outputs

    def learn_from(self, batch: Batch) -> Tensor:
        td_error = self.update_critics.step(batch)["td_error"]
        if self.update_critics.count % self.policy_delay == 0:
            self.update_actor.step(batch)
        return td_error
