"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import functools
import math
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks, settings
from rl_lightning.agents import discrete_sac
from rl_lightning.batch import Batch, Tree
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.errors import SettingError
from rl_lightning.functional import td_target, weighted_mean
from rl_lightning.networks import CategoricalHead, Head, SquashedGaussianHead, SquashedSDEHead
from rl_lightning.networks.models import QCritics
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
    """Soft actor-critic, for bounded Box actions, and for Discrete ones (Christodoulou, 2019)."""

    action_spaces: ClassVar[tuple[type, ...]] = (spaces.Box, spaces.Discrete)
    default_net_arch = [256, 256]
    _has_target_critics = True

    @settings.including(OffPolicyAgent.configure_cloning)
    @settings.including(OffPolicyAgent.configure_sde)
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
        policy_delay: Count = 1,
        log_std_init: Number | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            tau: How far the target critics move at each of their updates.
            target_update_interval: Gradient steps between those updates.
            ent_coef: The temperature: a fixed number, "auto" to learn it from 1, or "auto_0.1" to learn it from 0.1.
            target_entropy: What a learned temperature aims at; "auto" is minus the number of action dimensions, or
                for Discrete actions 0.89 times the logarithm of the number of legal ones.
            n_critics: Critics, of which the lowest counts.
            policy_delay: Critic updates for each update of the actor and the temperature.
            log_std_init: With use_sde, the first log-deviation of the noise's matrix. Default: -3.
        """
        super().__init__(env, **kwargs)
        self.tau, self.target_update_interval, self.n_critics = tau, target_update_interval, n_critics
        self.learns_temperature = isinstance(ent_coef, str)
        self.first_temperature = float(ent_coef.partition("_")[2] or 1) if isinstance(ent_coef, str) else ent_coef
        self.target_entropy = None if target_entropy == "auto" else target_entropy
        self.__policy_delay, self.__log_std_init = policy_delay, log_std_init

    @property
    def _sums_over_actions(self) -> bool:
        return isinstance(self.action_space, spaces.Discrete)

    def _make_policy_head(self) -> Head:
        if self.__log_std_init is not None and self.held_noise is None:
            raise SettingError("log_std_init needs use_sde. Otherwise the network gives the deviation.", "log_std_init")
        if self._sums_over_actions:
            if self.held_noise is not None or self.cloning_term.weight:
                raise SettingError(f"use_sde and cloning_weight need Box actions, not {self.action_space}.")
            return CategoricalHead(self.actions)
        self.require_bounded_actions()
        if self.held_noise is None:
            return SquashedGaussianHead(self.actions)
        return SquashedSDEHead(self.actions, -3.0 if self.__log_std_init is None else self.__log_std_init)

    def _make_soft_critics(self) -> QCritics:
        return self.make_q_critics(self.n_critics)

    def build(self) -> None:
        self.policy, targets = self.make_policy(self._make_policy_head()), []
        self.critics = self._make_soft_critics()
        if self._has_target_critics:
            self.critics_target = self.make_target(self.critics, self.tau)
            targets.append(self.critics_target)
        # A fixed temperature is not read from here. One of 0 has no finite logarithm, which a checkpoint needs.
        self.log_temperature = nn.Parameter(torch.tensor(self.first_temperature or 1.0).log(), self.learns_temperature)
        own_goal = None if self._sums_over_actions else -self.actions.continuous.size  # or else it follows each mask
        self.entropy_goal = own_goal if self.target_entropy is None else self.target_entropy
        critics, actor = (self.critics, self.critic_optimization), (self.actor_parameters(), [self.log_temperature])
        self.update_critics = self.make_updater("critic", self.critic_loss, critics, targets=targets)
        self.update_critics.target_interval = self.target_update_interval
        self.update_actor = self.make_updater("actor", self.actor_loss, *actor, every=self.__policy_delay)

    def _temperature(self) -> Tensor | float:
        return self.log_temperature.detach().exp() if self.learns_temperature else self.first_temperature

    def _sample(self, observation: Tree[Tensor]) -> tuple[Tensor, Tensor]:
        return self.policy.head.rsample(self.policy.network(observation))  # type: ignore[operator]

    def _value_for_actor(self, observation: Tree[Tensor], action: Tensor) -> Tensor:
        return self.critics(observation, action).min(0).values

    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        if self._sums_over_actions:
            q, target = discrete_sac.critic_terms(
                self.policy, self.critics, self.critics_target, self._temperature(), batch
            )
            return self._squared_critic_loss(q, target, batch)
        with torch.no_grad():
            # V(s′) = min Q′(s′, a′) − α log π(a′|s′), equation 3
            next_observation = self.policy.preprocess(batch.next_observation)
            next_action, log_prob = self._sample(next_observation)
            next_value = self.critics_target(next_observation, next_action).amin(0) - self._temperature() * log_prob
            target = td_target(batch.reward, batch.discount, next_value)
        return self._squared_critic_loss(
            self.critics(self.policy.preprocess(batch.observation), batch.action), target, batch
        )

    def _squared_critic_loss(self, q: Tensor, target: Tensor, batch: Batch) -> dict[str, Tensor]:
        errors = q - target
        loss = 0.5 * self.n_critics * weighted_mean(errors.square(), batch.get("weight"))  # equation 5, for each critic
        return {"loss": loss, "td_error": errors.detach().abs().mean(0), "train/q": target.mean()}

    def actor_loss(self, batch: Batch) -> dict[str, Tensor]:
        if self._sums_over_actions:
            loss, entropy, goal = discrete_sac.actor_terms(self.policy, self.critics, self._temperature(), batch)
            return self._with_temperature(loss, entropy, goal if self.entropy_goal is None else self.entropy_goal)
        observation = self.policy.preprocess(batch.observation)
        action, log_prob = self._sample(observation)
        entropy, q = -log_prob.mean(), functools.partial(self._value_for_actor, observation)
        loss = -self._temperature() * entropy - (value := q(action)).mean()  # equation 9
        outputs = self._with_temperature(loss, entropy, self.entropy_goal or 0)
        return self.cloning_term.add_to(outputs, batch, action, value, q) if self.cloning_term.weight else outputs

    def _with_temperature(self, loss: Tensor, entropy: Tensor, goal: Tensor | float) -> dict[str, Tensor]:
        if self.learns_temperature:
            # Equation 18, in log α. It shares no parameter with the actor's loss, so one step serves both.
            temperature_loss = self.log_temperature * (entropy.detach() - goal)
            loss = loss + (temperature_loss - temperature_loss.detach())
        temperature = self._temperature() * torch.ones_like(entropy)
        return {"loss": loss, "train/entropy": entropy, "train/ent_coef": temperature}

    def learn_from(self, batch: Batch) -> Tensor:
        td_error = self.update_critics.step(batch)["td_error"]
        if self.update_critics.count % self.__policy_delay == 0:
            self.update_actor.step(batch)
        return td_error
