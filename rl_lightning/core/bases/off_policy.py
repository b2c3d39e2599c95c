"""The cycle of agents that learn from replay."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any, Literal

import numpy as np
import torch
from lightning.pytorch import Trainer

from rl_lightning import checks, parts
from rl_lightning.batch import Batch, Mask, Observation
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect import Collector
from rl_lightning.core.data.demonstrations import Transitions, open_demonstrations
from rl_lightning.core.data.experts import Expert
from rl_lightning.devices import download, read_together
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory import ReplayMemory
from rl_lightning.memory.hindsight import ACHIEVED, DESIRED, Goals
from rl_lightning.networks.observations import newest
from rl_lightning.settings import Count, EnvChoice, Whole
from rl_lightning.state import State


class OffPolicyAgent(GradientAgent):
    """Warms up, and then by turns collects `train_freq` steps and learns from `gradient_steps` sampled batches.

    A batch has `observation`, `action`, `reward`, `next_observation` and `discount`; with masks, `action_mask` and
    `next_action_mask`; with priorities, `weight`. `learn_from` returns the TD errors, from which priorities are set.
    """

    memory: ReplayMemory

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        buffer_size: Count = 1_000_000,
        learning_starts: Whole = 100,
        batch_size: Count = 256,
        train_freq: Count = 1,
        gradient_steps: Annotated[int, checks.whole(-1)] = 1,
        memory: ReplayMemory | None = None,
        demonstrations: Any = None,
        expert: Any = None,
        warmup_policy: Literal["random", "expert", "agent"] | None = None,
        warmup_episodes: Count | None = None,
        warmup_max_steps: Count | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            buffer_size: Transitions in each rank's memory.
            learning_starts: Environment steps of warm-up before the first update.
            batch_size: Transitions in each rank's update.
            train_freq: Steps of the vector environment between bursts of updates.
            gradient_steps: Updates in each burst; -1 for one per transition that a rank collected.
            memory: How to replay: priorities, n-step returns, hindsight. Default: uniform, one step.
            demonstrations: A file, "minari:ID" or "env", whose steps the memory holds from the start.
            expert: Plays the warm-up: a function of the observation, its import path, or a checkpoint.
            warmup_policy: Who plays the warm-up. Default: the expert if there is one, the agent after init_from,
                and otherwise chance.
            warmup_episodes: Count the warm-up in episodes, in place of learning_starts.
            warmup_max_steps: Cuts the episodes of the warm-up, and no others.
        """
        super().__init__(env, **kwargs)
        if buffer_size < 2 * self.n_envs:
            raise SettingError(f"buffer_size must be at least twice n_envs, so {2 * self.n_envs}, not {buffer_size}.")
        self.buffer_size, self.batch_size = buffer_size, batch_size
        self.cycle_steps = train_freq
        self.cycle_updates = train_freq * self.n_envs if gradient_steps == -1 else gradient_steps
        self.memory = ReplayMemory() if memory is None else parts.instance("memory", memory, ReplayMemory)
        self._demonstrations, self.expert = demonstrations, None if expert is None else Expert(expert)
        self._transitions: Transitions | None = None
        self.warmup_policy = warmup_policy or ("expert" if self.expert else "agent" if self.init_from else "random")
        self.warmup_episodes, self.warmup_max_steps = warmup_episodes, warmup_max_steps
        self.learning_starts: float = learning_starts if warmup_episodes is None else math.inf  # until they are played
        self._capped = False
        if self.warmup_policy == "expert" and expert is None:
            raise SettingError('warmup_policy="expert" needs an expert.')
        if warmup_max_steps is not None and not self.source.recorded:
            raise SettingError("warmup_max_steps cannot cut the episodes of a ready or native vector environment.")

    def after_build(self) -> None:
        super().after_build()
        self.reserve_memory(self.buffer_size)
        if self.memory.hindsight and not {ACHIEVED, DESIRED} <= self.policy.observations.leaves.keys():
            space = self.observation_space
            raise SettingError(f"Hindsight needs a Dict observation with {ACHIEVED} and {DESIRED}, not {space}.")

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        if self.memory.hindsight:
            with self.source.sample() as env:
                Goals(env)
        if self.expert is not None:
            self.expert.open(self.facts, self.run.trusted)
        if not self.num_timesteps:
            shown = len(self._read_demonstrations() or ())
            if shown or self.expert is not None:  # random steps may be overwritten before they are learned from
                self._require_room(shown + (0 if self.warmup_episodes else self.learning_starts / trainer.world_size))

    def _require_room(self, transitions: float) -> None:
        if transitions > self.memory.rows * self.n_envs:
            raise SettingError(
                f"The warm-up{' and demonstrations' * (self._demonstrations is not None)} would overflow the memory, "
                f"with {math.ceil(transitions):,} transitions for a buffer_size of {self.buffer_size:,}."
            )

    def _read_demonstrations(self) -> Transitions | None:
        if self._transitions is None and self._demonstrations is not None:
            demonstrations = open_demonstrations(self._demonstrations, self.source)
            needed = self.learns_from_rewards and (self.reward is None or self.reward.env_weight)
            if demonstrations.reward is None and needed:
                raise SettingError(f"{type(self).__name__} learns from rewards, and the demonstrations have none.")
            self._transitions = Transitions(demonstrations, self.policy)
        return self._transitions

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        if self.memory.hindsight:
            self.memory.use_goals_of(env := opened.enter_context(self.source.sample(reset=True)))
            collector.keep_info()
            if not self.source.samples_live:
                self.run.curriculum.follow(env)
        if self.expert is not None:
            opened.enter_context(self.expert.open(self.facts, self.run.trusted).acting())
        if not self.memory.count and (transitions := self._read_demonstrations()) is not None:
            self._store(transitions, collector)
        self._transitions = None
        self._cap_episodes(self.warmup_max_steps if self.num_timesteps < self.learning_starts else None)
        super().start_run(collector, opened)

    def _store(self, transitions: Transitions, collector: Collector) -> None:
        """Each environment's place in the memory takes an equal stretch; the last one wraps round to fill up."""
        n, masked = self.n_envs, collector.action_mask is not None
        rows = np.resize(np.arange(len(transitions)), (n, -(-len(transitions) // n))).T
        if masked and transitions.demonstrations.action_mask is None:
            warn("The demonstrations have no action_mask, so every action counts as legal in them.")
        for time, row in enumerate(rows, 1):
            step = transitions.read(row)
            if time == len(rows):
                step["truncated"] = ~step["terminated"]
            for name in ("action_mask", "next_action_mask"):
                mask = step.pop(name, None)
                if masked:
                    step[name] = np.stack([self.policy.actions.maskable.exists] * n) if mask is None else mask
            if collector.resets_next_step:
                step["valid"] = np.ones(n, bool)
            self.remember_demonstration(step)
        self.store_scored_steps()

    def _keep(self, step: Batch) -> None:
        # The infos join only here, since an override of `remember` expects arrays alone. Demonstrations have none.
        infos = self.run.collector.infos if self.memory.hindsight and self.run.collector else None
        super()._keep(step if infos is None else Batch(step, info=infos))

    def remember_demonstration(self, step: Batch) -> None:
        """Store demonstrated steps, one for each environment."""
        self.remember(step)

    def _cap_episodes(self, steps: int | None) -> None:
        if self._capped or steps is not None:
            self.run.open().cap_episodes(steps)
        self._capped = steps is not None

    def expert_action(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        assert self.expert is not None
        return self.expert.label(newest(observation, self.policy.history), action_mask, self.run.open().lengths == 0)

    def warming_up(self) -> bool:
        return self.run.num_timesteps < self.learning_starts or self._capped

    def select_action(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        if self.run.num_timesteps >= self.learning_starts:
            if self._capped:
                self._cap_episodes(None)
        elif self.warmup_policy == "random":
            return self.policy.actions.random(self.n_envs, self.rng, action_mask)
        elif self.warmup_policy == "expert":
            return self.expert_action(observation, action_mask)
        return self.explore(observation, action_mask)

    def experience(self) -> Iterator[Batch]:
        self.collect(self.cycle_steps)
        if self.learning_starts == math.inf:
            if self.run.count_episodes() >= (self.warmup_episodes or 0):
                self.learning_starts = self.num_timesteps
            else:
                self._require_room(self.memory.count * self.n_envs)
        if self.run.num_timesteps > self.run.memory_since + self.learning_starts:
            yield from self.burst_batches()

    def burst_batches(self) -> Iterator[Batch]:
        """The batches of one cycle. Each is drawn once the one before it has been learned from."""
        for _ in range(self.cycle_updates):
            yield self.for_learning(self.memory.sample(self.batch_size, self.run.rng, self.gamma, self.progress))

    def train_on(self, batch: Batch) -> None:
        td_error = self.learn_from(batch)
        if self.memory.prioritized:
            if not isinstance(td_error, torch.Tensor):
                raise SettingError(f"Priorities need {type(self).__name__}.learn_from to return the batch's TD errors.")
            slots, errors = (each.numpy(force=True) for each in download([batch["slot"], td_error]))
            if not np.isfinite(errors).all():  # the loss tells what went wrong
                read_together(*self.updaters)
            self.memory.update_priorities(slots, errors)

    def shared_state(self) -> State:
        return {**super().shared_state(), "learning_starts": self.learning_starts}

    def load_shared_state(self, state: State) -> None:
        super().load_shared_state(state)
        if self.warmup_episodes is not None:
            self.learning_starts = state["learning_starts"]
