"""The cycle of agents that learn from fresh rollouts."""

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
from rl_lightning.core.collect import Collector
from rl_lightning.core.collect.evaluation import STEPS_WITHOUT_LIMIT
from rl_lightning.core.compiling.batch_function import BatchFunction
from rl_lightning.core.compiling.kernel import Obstacle
from rl_lightning.core.update.optimizers import Optimization, OptimizerFactory
from rl_lightning.errors import SettingError
from rl_lightning.functional import generalized_advantage, value_loss
from rl_lightning.memory import Memory
from rl_lightning.networks.heads import GaussianHead, head_for
from rl_lightning.networks.models import Network
from rl_lightning.settings import Count, EnvChoice, Number, Whole

# Rows in one pass over a rollout, which bounds the memory that activations take.
_ROWS_AT_ONCE = 2048
# Of a rollout's observations. Up to this, one kernel that values every next observation is quicker than picking some.
_NUMBERS_IN_ONE_KERNEL = 2**14


class OnPolicyAgent(GradientAgent):
    """Collects `n_steps`, then learns from them once.

    The batch has `observation`, `action`, `log_prob`, `value`, `advantage` and `value_target`, and with masks
    `action_mask`. It always has `n_steps * n_envs` rows, so that all ranks make equally many updates.
    """

    action_spaces = (*GradientAgent.action_spaces, spaces.Dict, spaces.Tuple)
    memory_lasts = False
    default_activation = "tanh"
    default_optimizer: ClassVar[OptimizerFactory] = staticmethod(functools.partial(torch.optim.Adam, eps=1e-5))

    gae_lambda = 1.0
    n_epochs = 1
    batch_size = 0  # the whole rollout
    critic: Network | None
    _compiles_assessment = False
    _assessment: BatchFunction | None = None

    @settings.including(GradientAgent.configure_critic)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_steps: Count = 128,
        ortho_init: bool = True,
        log_std_init: Number = 0.0,
        squash_output: bool = False,
        critic_warmup_timesteps: Whole = 0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_steps: Steps of the vector environment in each rollout.
            ortho_init: Initialise the library's own layers orthogonally.
            log_std_init: The first log-deviation of continuous actions, which span [-1, 1].
            squash_output: Pass their mean through tanh, as a cloned policy does.
            critic_warmup_timesteps: Environment steps in which only the critic learns, as a cloned start needs.
        """
        super().__init__(env, **kwargs)
        self.cycle_steps, self.ortho_init, self.log_std_init = n_steps, ortho_init, log_std_init
        self.squash_output, self.critic_warmup_timesteps = squash_output, critic_warmup_timesteps
        self.memory = Memory()

    def build_networks(self, critic: bool = True) -> list[Trained | tuple[Trained, Optimization]]:
        """Create `policy` and `critic`, and return them as `make_updater` takes them."""
        gaussian = functools.partial(GaussianHead, log_std_init=self.log_std_init, squash=self.squash_output)
        self.policy = self.make_policy(head_for(self.actions, gaussian))
        self.critic = self.make_value_critic() if critic else None
        if self.ortho_init:
            self.policy.network.init_orthogonal(0.01, encoder=self.encoder_choices["network"] is None)
            if self.critic is not None:
                self.critic.init_orthogonal(1.0, encoder=self.encoder_choices["critic_network"] is None)
        return [self.policy] if self.critic is None else [self.policy, (self.critic, self.critic_optimization)]

    def after_build(self) -> None:
        super().after_build()
        # Learning from whole episodes also needs the earlier steps of those that end in this rollout.
        earlier = (self.facts.time_limit or STEPS_WITHOUT_LIMIT) if self.memory_lasts else 0
        self.reserve_memory((self.cycle_steps + earlier) * self.n_envs)
        if self.critic_warmup_timesteps:
            if self.critic is None:
                raise SettingError("critic_warmup_timesteps needs a critic. Leave it out, or set baseline.")
            alone = self.critic.layers if self.share_features_extractor else self.critic
            trained, every = (alone, self.critic_optimization), self.total_timesteps / self.critic_warmup_timesteps
            self.warm_critic = self.make_updater("value", self._critic_loss, trained, every=every)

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

    def minibatches(self, rollout: Batch, batch_size: int) -> Iterator[Batch]:
        """One pass over a rollout, in random order."""
        order = self.rng.permutation(len(rollout["action"]))
        index, starts = to_tensor(order, self.device), range(0, len(order), batch_size)

        def pieces(tensor: Tensor) -> Iterator[Tensor]:
            if tensor.is_cpu and not tensor.requires_grad and tensor.dtype != torch.bfloat16:  # in half the time
                shuffled = tensor.numpy().take(order, 0)
                return iter([torch.from_numpy(shuffled[start : start + batch_size]) for start in starts])
            return iter(tensor.index_select(0, index).split(batch_size))

        fields = rollout.map(pieces)
        for _ in starts:
            yield fields.map(next)

    def experience(self) -> Iterator[Batch]:
        self.collect(self.cycle_steps)
        if self.reward is not None and self.num_timesteps // self.timesteps_per_cycle % self.reward.policy_delay:
            return  # only the reward learns from this rollout
        steps = self.memory.latest(self.memory.rows)
        usable = self.usable(steps)
        if first := usable.argmax() // self.n_envs * self.n_envs:  # earlier steps enter no usable return
            steps, usable = steps.take(slice(first, None)), usable[first:]
        all_usable = "valid" not in steps and type(self).usable is OnPolicyAgent.usable
        if all_usable or self.run.ranks.any(bool(usable.any())):
            yield self._fill(self._with_advantages(self.for_learning(steps), len(usable)), usable.nonzero()[0])

    def usable(self, steps: Batch) -> np.ndarray:
        """Which of the memory's steps, oldest first, to learn from."""
        return steps["valid"] if "valid" in steps else np.ones(len(steps["action"]), bool)

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        super().start_run(collector, opened)
        # Whole episodes make rollouts of ever new sizes, and a run that began in format 1 keeps its arithmetic.
        self._compiles_assessment = not self.memory_lasts and self.updaters[0].products != "format 1"
        opened.callback(setattr, self, "_assessment", None)

    def _value(self, observation: Tree[Tensor]) -> Tensor:
        assert self.critic is not None
        return self.critic(self.policy.preprocess(observation)).squeeze(-1).float()

    def _advantages(self, steps: Batch, value: Tensor, next_value: Tensor, *decays: Any) -> Batch:
        columns = steps["reward"], value, next_value, steps["terminated"], steps["truncated"]
        reward, now, then, ended, cut = (column.view(-1, self.n_envs) for column in columns)
        advantage = generalized_advantage(reward, now, then, ended, cut, *decays).flatten()
        return Batch(advantage=advantage, value_target=advantage + value)

    def _assess_eagerly(self, steps: Batch) -> Batch:
        """The log-probabilities and values of fresh steps, and for a whole rollout with `decays` its advantages."""
        log_prob, _, value = self.evaluate_actions(steps)
        if "decays" not in steps:
            return Batch(log_prob=log_prob, value=value)
        next_value = value if self.critic is None else self._value(steps["next_observation"])
        return Batch(log_prob=log_prob, value=value, **self._advantages(steps, value, next_value, *steps["decays"]))

    def _assess(self, steps: Batch) -> Batch:
        """Compiled where the update is."""
        updater = self.updaters[0]
        if self._compiles_assessment and updater.compiles():
            if self._assessment is None:
                self._assessment = BatchFunction(self._assess_eagerly, self, updater.products, "the network")
            try:
                return self._assessment(steps)
            except Obstacle:  # which the update is about to meet too, and to report
                self._compiles_assessment = False
        return self._assess_eagerly(steps)

    def _assess_in_parts(self, steps: Batch, rows: int) -> Batch:
        parts = [self._assess(steps.take(slice(i, i + _ROWS_AT_ONCE))) for i in range(0, rows, _ROWS_AT_ONCE)]
        log_prob, value = (torch.cat([part[name] for part in parts]) for name in ("log_prob", "value"))
        # Within an episode, the next value is that of the next row. The others take a pass of their own.
        next_value = value.roll(-self.n_envs)
        if self.critic is not None:
            apart = steps["truncated"].clone()
            apart[-self.n_envs :] = True
            # To find those rows, the host would wait for a device, which values them all in less time.
            rest = apart.nonzero().squeeze(1) if apart.is_cpu else torch.arange(rows, device=apart.device)
            for index in rest.split(_ROWS_AT_ONCE):
                next_value[index] = self._value(map_leaves(itemgetter(index), steps["next_observation"]))
        advantages = self._advantages(steps, value, next_value, self.gamma, self.gae_lambda)
        return Batch(log_prob=log_prob, value=value, **advantages)

    @torch.no_grad()
    def _with_advantages(self, steps: Batch, rows: int) -> Batch:
        numbers = sum(leaf.numel() for leaf in named_leaves(steps["observation"]).values())
        if self._compiles_assessment and self.updaters[0].compiles() and numbers <= _NUMBERS_IN_ONE_KERNEL:
            decays = to_tensor(np.array([self.gamma, self.gae_lambda], np.float32), self.device)
            found = self._assess(Batch(steps, decays=decays))
        else:
            found = self._assess_in_parts(steps, rows)
        ignored = ("reward", "terminated", "truncated", "valid", "next_observation", "next_action_mask")
        return Batch({name: field for name, field in steps.items() if name not in ignored}, **found)

    def _fill(self, rollout: Batch, usable: np.ndarray) -> Batch:
        """`n_steps * n_envs` rows, among which each usable one is equally likely and as evenly present as can be."""
        size = self.cycle_steps * self.n_envs
        if len(usable) == size == len(rollout["action"]):
            return rollout
        if not len(usable):  # this rank only keeps the others company, with a policy gradient of zero
            rollout.update(advantage=torch.zeros_like(rollout["advantage"]), value_target=rollout["value"])
            usable = np.arange(len(rollout["action"]))
        return rollout.take(to_tensor(np.resize(self.rng.permutation(usable), size), self.device))
