"""The base of policy-gradient agents, which learn from the advantages of fresh rollouts."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch, Tree, map_leaves, named_leaves, to_tensor
from rl_lightning.core.bases.gradient_agent import GradientAgent, Trained
from rl_lightning.core.bases.rollout_cycle import ROWS_AT_ONCE, RolloutCycle, valid_steps
from rl_lightning.core.collect import Collector
from rl_lightning.core.update.optimizers import Optimization, OptimizerFactory
from rl_lightning.errors import SettingError
from rl_lightning.functional import generalized_advantage, value_loss
from rl_lightning.memory import Memory
from rl_lightning.networks import SDEHead, StateDependentGaussianHead
from rl_lightning.networks.actions import Actions
from rl_lightning.networks.heads import GaussianHead, Head, head_for
from rl_lightning.networks.models import Network
from rl_lightning.settings import Count, EnvChoice, Number, Whole

# Of a rollout's observations. Up to this, one kernel that values every next observation is quicker than picking some.
_NUMBERS_IN_ONE_KERNEL = 2**14


class OnPolicyAgent(GradientAgent):
    """Collects `n_steps`, then learns from them once.

    The batch has `observation`, `action`, `log_prob`, `value`, `advantage` and `value_target`, and with masks
    `action_mask`. It always has `n_steps * n_envs` rows, so that all ranks make equally many updates.
    """

    action_spaces = (*GradientAgent.action_spaces, spaces.Dict, spaces.Tuple)
    default_activation = "tanh"
    default_optimizer: ClassVar[OptimizerFactory] = staticmethod(functools.partial(torch.optim.Adam, eps=1e-5))

    memory_lasts = False
    gae_lambda = 1.0
    n_epochs = 1
    batch_size = 0  # the whole rollout
    critic: Network | None

    @settings.including(GradientAgent.configure_sde)
    @settings.including(GradientAgent.configure_critic)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_steps: Count = 128,
        sequence_length: Count | None = None,
        ortho_init: bool = True,
        log_std_init: Number = 0.0,
        squash_output: bool = False,
        state_dependent_std: bool = False,
        critic_warmup_timesteps: Whole = 0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_steps: Steps of the vector environment in each rollout.
            sequence_length: Steps that the gradient of a GRU or LSTM passes through. Default: 16, or n_steps if less.
            ortho_init: Initialise the library's own layers orthogonally.
            log_std_init: The first log-deviation of continuous actions, which span [-1, 1].
            squash_output: Pass their mean through tanh, as a cloned policy does.
            state_dependent_std: The network gives their deviation, which otherwise is the same in every state.
            critic_warmup_timesteps: Environment steps in which only the critic learns, as a cloned start needs.
        """
        super().__init__(env, **kwargs)
        self.cycle_steps, self.memory = n_steps, Memory()
        self._rollouts = RolloutCycle(self, n_steps, sequence_length, self._assess_eagerly)
        self.ortho_init, self.log_std_init, self.__state_dependent_std = ortho_init, log_std_init, state_dependent_std
        self.squash_output, self.critic_warmup_timesteps = squash_output, critic_warmup_timesteps

    def _make_policy_head(self) -> Head:
        head = self._head_for(self.actions)
        if self.__state_dependent_std and not any(isinstance(x, StateDependentGaussianHead) for x in head.modules()):
            raise SettingError(f"state_dependent_std needs continuous actions, not {self.action_space}.")
        return head

    def _head_for(self, actions: Actions) -> Head:
        kind: Any = StateDependentGaussianHead if self.__state_dependent_std else GaussianHead
        if self.held_noise is not None:
            if self.__state_dependent_std or not isinstance(self.action_space, spaces.Box):
                raise SettingError("use_sde needs Box actions, and cannot be combined with state_dependent_std.")
            kind = SDEHead
        return head_for(actions, functools.partial(kind, log_std_init=self.log_std_init, squash=self.squash_output))

    def build_networks(self, critic: bool = True) -> list[Trained | tuple[Trained, Optimization]]:
        """Create `policy` and `critic`, and return them as `make_updater` takes them."""
        self.policy = self.make_policy(self._make_policy_head())
        self.critic = self.make_value_critic() if critic else None
        if self.ortho_init:
            self.policy.network.init_orthogonal(0.01, encoder=self.encoder_choices["network"] is None)
            if self.critic is not None:
                self.critic.init_orthogonal(1.0, encoder=self.encoder_choices["critic_network"] is None)
        return [self.policy] if self.critic is None else [self.policy, (self.critic, self.critic_optimization)]

    def after_build(self) -> None:
        super().after_build()
        self._rollouts.after_build()
        if self.critic_warmup_timesteps:
            if self.critic is None:
                raise SettingError("critic_warmup_timesteps needs a critic. Leave it out, or set baseline.")
            alone = self.critic.layers if self.share_features_extractor else self.critic
            trained, every = (alone, self.critic_optimization), self.total_timesteps / self.critic_warmup_timesteps
            self.warm_critic = self.make_updater("value", self._critic_loss, trained, every=every)

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        super().start_run(collector, opened)
        self._rollouts.start_run(opened)

    def experience(self) -> Iterator[Batch]:
        choose = None if type(self).usable is OnPolicyAgent.usable else self.usable
        return self._rollouts.collect(self._rollout_targets, self._neutral_targets, choose)

    def usable(self, steps: Batch) -> np.ndarray:
        """Which of the memory's steps, oldest first, to learn from."""
        return valid_steps(steps)

    def minibatches(self, rollout: Batch, batch_size: int) -> Iterator[Batch]:
        """One pass over a rollout, in random order. Sequences stay whole."""
        return self._rollouts.minibatches(rollout, batch_size)

    def _critic_loss(self, batch: Batch) -> Tensor:
        return value_loss(self.evaluate_actions(batch)[2], batch.value_target)

    def train_on(self, batch: Batch) -> None:
        if self.num_timesteps - self.timesteps_per_cycle >= self.critic_warmup_timesteps:
            self.learn_from(batch)
            return
        for _ in range(self.n_epochs):
            self.warm_critic.many(self.minibatches(batch, self.batch_size or len(batch.action)))

    def evaluate_actions(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """log π(a|s), the policy's entropy and V(s) for a batch, each [batch]. Without a critic, V is 0."""
        policy, critic = self.policy, self.critic
        observation = policy.preprocess(batch["observation"])
        features = policy.network.features(observation)
        outputs = policy.network.layers(features).float()
        log_prob, entropy = policy.head.log_prob_and_entropy(outputs, batch["action"], batch.get("action_mask"))
        if critic is None:
            return log_prob, entropy, torch.zeros_like(log_prob)
        features = features if self.share_features_extractor else critic.features(observation)
        return log_prob, entropy, critic.layers(features).float().squeeze(-1)

    def _value(self, observation: Tree[Tensor]) -> Tensor:
        assert self.critic is not None
        return self.critic(self.policy.preprocess(observation)).squeeze(-1).float()

    def _advantages(self, steps: Batch, value: Tensor, next_value: Tensor, *decays: Any) -> Batch:
        outcome = steps["reward"], steps["terminated"], steps["truncated"]
        if value.ndim > 1:  # each agent of a team has a value of its own
            outcome = tuple(each[:, None].expand_as(value) for each in outcome)
        reward, ended, cut, now, then = (each.unflatten(0, (-1, self.n_envs)) for each in (*outcome, value, next_value))
        advantage = generalized_advantage(reward, now, then, ended, cut, *decays).flatten(0, 1)
        return Batch(advantage=advantage, value_target=advantage + value)

    def _assess_eagerly(self, steps: Batch) -> Batch:
        """The log-probabilities and values of fresh steps, and for a whole rollout with `decays` its advantages."""
        log_prob, _, value = self.evaluate_actions(steps)
        if "decays" not in steps:
            return Batch(log_prob=log_prob, value=value)
        next_value = value if self.critic is None else self._value(steps["next_observation"])
        return Batch(log_prob=log_prob, value=value, **self._advantages(steps, value, next_value, *steps["decays"]))

    def _rollout_targets(self, steps: Batch, rows: int) -> Batch:
        numbers = sum(leaf.numel() for leaf in named_leaves(steps["observation"]).values())
        if self._rollouts.compiles and numbers <= _NUMBERS_IN_ONE_KERNEL:
            decays = to_tensor(np.array([self.gamma, self.gae_lambda], np.float32), self.device)
            return self._rollouts.assess(Batch(steps, decays=decays))
        log_prob, value = itemgetter("log_prob", "value")(self._rollouts.assess_in_parts(steps, rows))
        # Within an episode, the next value is that of the next row. The others take a pass of their own.
        next_value = value.roll(-self.n_envs, 0)
        if self.critic is not None:
            apart = steps["truncated"].clone()
            apart[-self.n_envs :] = True
            # To find those rows, the host would wait for a device, which values them all in less time.
            rest = apart.nonzero().squeeze(1) if apart.is_cpu else torch.arange(rows, device=apart.device)
            for index in rest.split(ROWS_AT_ONCE):
                next_value[index] = self._value(map_leaves(itemgetter(index), steps["next_observation"]))
        advantages = self._advantages(steps, value, next_value, self.gamma, self.gae_lambda)
        return Batch(log_prob=log_prob, value=value, **advantages)

    def _neutral_targets(self, rollout: Batch) -> Batch:
        return Batch(advantage=torch.zeros_like(rollout["advantage"]), value_target=rollout["value"])
