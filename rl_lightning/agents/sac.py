"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks, settings
from rl_lightning.batch import Batch, Tree
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.functional import td_target, weighted_mean
from rl_lightning.networks import SquashedGaussianHead
from rl_lightning.settings import Count, EnvChoice, Fraction, Number


@checks.Rule
def _ent_coef(name: str, value: float | str) -> float | str:
    if not isinstance(value, str):
        return checks.non_negative(name, value)
    word, _, start = value.partition("_")
    with suppress(ValueError):
        if word == "auto" and 0 < float(start or 1) < math.inf:
            return value
    raise checks.refuse(name, value, 'a number, "auto", or such as "auto_0.1"')


class SAC(OffPolicyAgent):
    """Soft actor-critic, for bounded Box actions."""

    action_spaces = (spaces.Box,)
    default_net_arch = [256, 256]

    @settings.including(OffPolicyAgent.configure_critic)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        tau: Fraction = 0.005,
        target_update_interval: Count = 1,
        ent_coef: Annotated[float | str, _ent_coef] = "auto",
        target_entropy: Number | Literal["auto"] = "auto",
        n_critics: Count = 2,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            tau: How far the target critics move at each of their updates.
            target_update_interval: Gradient steps between those updates.
            ent_coef: The temperature: a fixed number, "auto" to learn it from 1, or "auto_0.1" to learn it from 0.1.
            target_entropy: What a learned temperature aims at; "auto" is minus the number of action dimensions.
            n_critics: Critics, of which the lowest counts.
        """
        super().__init__(env, **kwargs)
        self.tau, self.target_update_interval, self.n_critics = tau, target_update_interval, n_critics
        self.learns_temperature = isinstance(ent_coef, str)
        self.first_temperature = float(ent_coef.partition("_")[2] or 1) if isinstance(ent_coef, str) else ent_coef
        self.target_entropy = None if target_entropy == "auto" else target_entropy

    def build(self) -> None:
        self.require_bounded_actions()
        self.policy = self.make_policy(SquashedGaussianHead(self.actions))
        self.critics = self.make_q_critics(self.n_critics)
        self.critics_target = self.make_target(self.critics, self.tau)
        # A fixed temperature is not read from here. One of 0 has no finite logarithm, which a checkpoint needs.
        self.log_temperature = nn.Parameter(torch.tensor(self.first_temperature or 1.0).log(), self.learns_temperature)
        self.entropy_goal = -self.actions.continuous.size if self.target_entropy is None else self.target_entropy
        critics = (self.critics, self.critic_optimization)
        self.update_critics = self.make_updater("critic", self.critic_loss, critics, targets=[self.critics_target])
        self.update_critics.target_interval = self.target_update_interval
        self.update_actor = self.make_updater("actor", self.actor_loss, self.actor_parameters(), [self.log_temperature])

    def _temperature(self) -> Tensor | float:
        return self.log_temperature.detach().exp() if self.learns_temperature else self.first_temperature

    def _sample(self, observation: Tree[Tensor]) -> tuple[Tensor, Tensor]:
        return self.policy.head.rsample(self.policy.network(observation))  # type: ignore[operator]

    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            # V(s′) = min Q′(s′, a′) − α log π(a′|s′), equation 3
            next_observation = self.policy.preprocess(batch.next_observation)
            next_action, log_prob = self._sample(next_observation)
            next_value = self.critics_target(next_observation, next_action).amin(0) - self._temperature() * log_prob
            target = td_target(batch.reward, batch.discount, next_value)
        errors = self.critics(self.policy.preprocess(batch.observation), batch.action) - target
        loss = 0.5 * self.n_critics * weighted_mean(errors.square(), batch.get("weight"))  # equation 5, for each critic
        return {"loss": loss, "td_error": errors.detach().abs().mean(0), "train/q": target.mean()}

    def actor_loss(self, batch: Batch) -> dict[str, Tensor]:
        observation = self.policy.preprocess(batch.observation)
        action, log_prob = self._sample(observation)
        entropy = -log_prob.mean()
        loss = -self._temperature() * entropy - self.critics(observation, action).min(0).values.mean()  # equation 9
        if self.learns_temperature:
            # Equation 18, in log α. It shares no parameter with the actor's loss, so one step serves both.
            temperature_loss = self.log_temperature * (entropy.detach() - self.entropy_goal)
            loss = loss + (temperature_loss - temperature_loss.detach())
        temperature = self._temperature() * torch.ones_like(entropy)
        return {"loss": loss, "train/entropy": entropy, "train/ent_coef": temperature}

    def learn_from(self, batch: Batch) -> Tensor:
        td_error = self.update_critics.step(batch)["td_error"]
        self.update_actor.step(batch)
        return td_error
