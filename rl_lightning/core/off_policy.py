"""The cycle of agents that learn from replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rl_lightning import parts
from rl_lightning.batch import Batch
from rl_lightning.core.agent import EnvChoice
from rl_lightning.core.gradient_agent import GradientAgent
from rl_lightning.errors import SettingError
from rl_lightning.memory import ReplayMemory


class OffPolicyAgent(GradientAgent):
    """Collects `train_freq` steps, then learns from `gradient_steps` sampled batches.

    A batch has `observation`, `action`, `reward`, `next_observation` and `discount`; with masks, `action_mask` and
    `next_action_mask`; with priorities, `weight`. `learn_from` returns the TD errors, from which priorities are set.
    """

    memory: ReplayMemory

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        train_freq: int = 1,
        gradient_steps: int = 1,
        memory: ReplayMemory | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            buffer_size: Transitions in each rank's memory.
            learning_starts: Environment steps of random actions before the first update.
            batch_size: Transitions in each rank's update.
            train_freq: Steps of the vector environment between bursts of updates.
            gradient_steps: Updates in each burst; -1 for one per transition that a rank collected.
            memory: How to replay: priorities, n-step returns. Default: uniform, one step.
        """
        super().__init__(env, **kwargs)
        if buffer_size < 2 * self.n_envs:
            raise SettingError(f"buffer_size must be at least twice n_envs, so {2 * self.n_envs}, not {buffer_size}.")
        self.buffer_size, self.learning_starts, self.batch_size = buffer_size, learning_starts, batch_size
        self.cycle_steps = train_freq
        self.cycle_updates = train_freq * self.n_envs if gradient_steps == -1 else gradient_steps
        self.memory = ReplayMemory() if memory is None else parts.instance("memory", memory, ReplayMemory)

    def after_build(self) -> None:
        super().after_build()
        self.reserve_memory(self.buffer_size)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.memory.device = self.device if self.memory.on_device else None

    def behave(self, observation: Any, action_mask: np.ndarray | None) -> np.ndarray:
        # A run that starts from trained weights has better to do than act at random.
        if self.num_timesteps < self.learning_starts and self.init_from is None:
            return self.policy.actions.random(self.n_envs, self.rng, action_mask)
        return self.explore(observation, action_mask)

    def experience(self) -> Iterator[Batch]:
        self.collect(self.cycle_steps)
        if self.num_timesteps > self.run.memory_since + self.learning_starts:
            for _ in range(self.cycle_updates):
                yield self.for_learning(self.memory.sample(self.batch_size, self.rng, self.gamma, self.progress))

    def train_on(self, batch: Batch) -> None:
        td_error = self.learn_from(batch)
        if self.memory.prioritized:
            if not isinstance(td_error, torch.Tensor):
                raise SettingError(f"Priorities need {type(self).__name__}.learn_from to return the batch's TD errors.")
            self.memory.update_priorities(batch["slot"].numpy(force=True), td_error.numpy(force=True))
