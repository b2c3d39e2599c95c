"""The parallelised Q-network (Gallici et al., 2025)."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch, Mask, Observation, Tree
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.bases.rollout_cycle import RolloutCycle
from rl_lightning.core.collect import Collector
from rl_lightning.core.update.optimizers import OptimizerFactory
from rl_lightning.functional import greedy_value, lambda_returns, value_loss
from rl_lightning.memory import Memory
from rl_lightning.networks.heads import GreedyHead, epsilon_random, epsilon_random_tensor
from rl_lightning.settings import Count, EnvChoice, Fraction


class PQN(GradientAgent):
    """Q(λ) on the rollouts of many environments, for Discrete actions. Layer norm replaces replay and a target network.

    Unlike the paper's code, it bootstraps at a time limit.
    """

    action_spaces = (spaces.Discrete,)
    default_net_arch = [128, 128]
    default_optimizer: ClassVar[OptimizerFactory] = torch.optim.RAdam
    memory_lasts = False

    epsilon: tuple[float, float]

    @settings.with_defaults(GradientAgent, learning_rate=5e-4, max_grad_norm=10.0, layer_norm=True)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_steps: Count = 32,
        sequence_length: Count | None = None,
        batch_size: Count = 128,
        n_epochs: Count = 2,
        q_lambda: Fraction = 0.65,
        exploration_fraction: Fraction = 0.1,
        exploration_initial_eps: Fraction = 1.0,
        exploration_final_eps: Fraction = 0.05,
        dueling: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_steps: Steps of the vector environment in each rollout.
            sequence_length: Steps that the gradient of a GRU or LSTM passes through. Default: 16, or n_steps if less.
            batch_size: Transitions in each rank's update.
            n_epochs: Passes over each rollout.
            q_lambda: Trades bias (0) against variance (1) in the returns.
            exploration_fraction: The share of the budget over which epsilon falls.
            exploration_initial_eps: The first probability of a random action.
            exploration_final_eps: The last one.
            dueling: Split the output layer into a state value and advantages.
        """
        super().__init__(env, **kwargs)
        self.cycle_steps, self.memory = n_steps, Memory()
        self._rollouts = RolloutCycle(self, n_steps, sequence_length, self._assess_eagerly)
        self.batch_size, self.n_epochs, self.q_lambda, self.dueling = batch_size, n_epochs, q_lambda, dueling
        self.epsilon, self.exploration_fraction = (exploration_initial_eps, exploration_final_eps), exploration_fraction
        self.cycle_updates = n_epochs * -(-self.cycle_steps * self.n_envs // batch_size)

    def build(self) -> None:
        self.policy = self.make_policy(GreedyHead(self.actions, epsilon=self.epsilon[1]), dueling=self.dueling)
        self.update = self.make_updater("q", self.loss, self.policy)

    def after_build(self) -> None:
        super().after_build()
        self._rollouts.after_build()

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        super().start_run(collector, opened)
        self._rollouts.start_run(opened)

    def experience(self) -> Iterator[Batch]:
        return self._rollouts.collect(self._rollout_targets, self._neutral_targets)

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        best = self.policy.choose(observation, action_mask, None)
        return epsilon_random(best, self.current_epsilon(), self.policy.actions, self.rng, action_mask)

    def exploration_schedule(self) -> dict[str, float]:
        return {"epsilon": self.current_epsilon()}

    def explore_tensors(self, observation: Tree[Tensor], action_mask: Tensor | None, **scheduled: Tensor) -> Tensor:
        best = self.policy.head(self.policy.outputs(observation), action_mask)
        return epsilon_random_tensor(best, scheduled["epsilon"], self.policy.actions, action_mask)

    def _assess_eagerly(self, steps: Batch) -> Batch:
        return Batch(value=greedy_value(self.policy.outputs(steps.next_observation), steps.get("next_action_mask")))

    def _rollout_targets(self, steps: Batch, rows: int) -> Batch:
        # Once for each rollout, with the weights that collected it.
        following = Batch({name: steps[name] for name in ("next_observation", "next_action_mask") if name in steps})
        values = self._rollouts.assess_in_parts(following, rows, self.batch_size).value
        columns = steps.reward, values, steps.terminated, steps.truncated
        reward, next_value, terminated, truncated = (column.view(-1, self.n_envs) for column in columns)
        returns = lambda_returns(reward, next_value, terminated, truncated, self.gamma, self.q_lambda)
        return Batch(value_target=returns.flatten())

    def _taken(self, batch: Batch) -> Tensor:
        return self.policy.outputs(batch.observation).gather(-1, batch.action.unsqueeze(-1)).squeeze(-1)

    def _neutral_targets(self, rollout: Batch) -> Batch:
        return Batch(value_target=self._taken(rollout).detach())

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": value_loss(self._taken(batch), batch.value_target), "train/q": batch.value_target.mean()}

    def learn_from(self, batch: Batch) -> None:
        for _ in range(self.n_epochs):
            self.update.many(self._rollouts.minibatches(batch, self.batch_size))
