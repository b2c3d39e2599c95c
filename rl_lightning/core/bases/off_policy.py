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
from rl_lightning.core.bases.cloning_term import CloningTerm
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect import Collector
from rl_lightning.core.data.demonstrations import arrays_as_demonstrations, open_demonstrations
from rl_lightning.core.data.experts import Expert
from rl_lightning.core.data.sources import record_expert
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.devices import download, read_together
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory import Demonstrations, ReplayMemory
from rl_lightning.memory.hindsight import ACHIEVED, DESIRED, Goals
from rl_lightning.memory.sequences import DEFAULT_LENGTH, Unrolling
from rl_lightning.networks.observations import Observations, newest
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.networks.relay import RelayPreprocessor
from rl_lightning.networks.sequences import CARRIED, EPISODE_STEP
from rl_lightning.settings import Count, EnvChoice, Fraction, NonNegative, Whole
from rl_lightning.state import State


class OffPolicyAgent(GradientAgent):
    """Warms up, and then by turns collects `train_freq` steps and learns from `gradient_steps` sampled batches.

    A batch has `observation`, `action`, `reward`, `next_observation` and `discount`; with masks, `action_mask` and
    `next_action_mask`; with priorities, `weight`; with a `demonstration_share`, the flag `demonstrated`.
    `learn_from` returns the TD errors, from which priorities are set.
    """

    memory: ReplayMemory
    lasting_demonstrations: ReplayMemory | None = None  # of those that stay for good
    cloning_term = CloningTerm()
    _storing_demonstrations = False
    __shown = 0  # rows of a batch that come from there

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
        sequence_length: Count | None = None,
        burn_in: Whole | None = None,
        demonstrations: Annotated[Any, arrays_as_demonstrations] = None,
        demonstration_share: Fraction = 0.0,
        expert: Any = None,
        expert_episodes: Count | None = None,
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
            memory: How to replay: priorities, n-step returns, hindsight. None is uniform, with one step.
            sequence_length: Consecutive transitions of a batch that a GRU or LSTM learns from. Default: 16.
            burn_in: Steps before those, which only renew its stored state. Default: half as many.
            demonstrations: A file, "minari:ID" or "env", whose steps the memory holds from the start.
            demonstration_share: If above 0, the demonstrations stay for good, and make up this share of each batch.
            expert: Plays the warm-up: a function of the observation, its import path, or a checkpoint.
            expert_episodes: The expert plays no warm-up, and that many of its episodes become the demonstrations.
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
        self.__sequence_length, self.__burn_in, self.__expert_episodes = sequence_length, burn_in, expert_episodes
        if expert_episodes is not None and (expert is None or demonstrations is not None):
            raise SettingError("expert_episodes records the demonstrations. Give an expert, and no demonstrations.")
        if demonstration_share:
            if demonstrations is None and expert_episodes is None:
                raise SettingError("demonstration_share needs demonstrations, or an expert and expert_episodes.")
            self.lasting_demonstrations, self.__demonstration_share = self.memory.fresh(), demonstration_share
        plays = self.expert and expert_episodes is None
        self.warmup_policy = warmup_policy or ("expert" if plays else "agent" if self.init_from else "random")
        self.warmup_episodes, self.warmup_max_steps = warmup_episodes, warmup_max_steps
        self.learning_starts: float = learning_starts if warmup_episodes is None else math.inf  # until they are played
        self._capped = False
        if self.warmup_policy == "expert" and expert is None:
            raise SettingError('warmup_policy="expert" needs an expert.')
        if warmup_max_steps is not None and not self.source.recorded:
            raise SettingError("warmup_max_steps cannot cut the episodes of a ready or native vector environment.")

    def configure_cloning(self, *, cloning_weight: NonNegative = 0.0, q_filter: bool = True) -> None:
        """The settings of an actor that also clones the demonstrations.

        Args:
            cloning_weight: Weight of the actor's squared distance from the demonstrated actions in a batch.
            q_filter: Clone only the actions that the critic rates above the actor's own.
        """
        if cloning_weight and self.lasting_demonstrations is None:
            raise SettingError("cloning_weight needs a demonstration_share above 0.", "cloning_weight")
        self.cloning_term = CloningTerm(cloning_weight, q_filter)

    def _make_preprocessor(self, observations: Observations) -> Preprocessor:
        if not self.memory.relay:
            return super()._make_preprocessor(observations)
        standardizing = self.normalize_observations, self.clip_obs, self.min_obs_std
        return RelayPreprocessor(observations, self.memory.relay, *standardizing)

    def _plan_batches(self) -> None:
        """Whole sequences, of which any demonstrations get at least one, and never all."""
        self._require_carried_state(sequence_length=self.__sequence_length, burn_in=self.__burn_in)
        length = 1
        if self.carried_states is not None:
            length = self.__sequence_length or DEFAULT_LENGTH
            for memory in filter(None, (self.memory, self.lasting_demonstrations)):
                memory.unrolling = Unrolling(length, length // 2 if self.__burn_in is None else self.__burn_in)
        if self.lasting_demonstrations is not None:
            units = -(-self.batch_size // length)
            shown = max(round(self.__demonstration_share * units), 1)
            if shown == units:
                raise SettingError(
                    f"demonstration_share, {self.__demonstration_share}, leaves no room for other steps in a batch "
                    f"of {self.batch_size}. Lower it, or raise batch_size."
                )
            self.__shown = shown * length

    def after_build(self) -> None:
        super().after_build()
        if self.memory.hindsight and self.carried_states is not None:
            raise SettingError("A stored state holds only for the real goal. With hindsight, use Recurrent's window.")
        if self.memory.relay and self.policy.history is not None:
            raise SettingError("relay needs a network that reads one observation, not a window.")
        self._plan_batches()
        for memory in filter(None, (self.memory, self.lasting_demonstrations)):
            memory.gives_steps = any(each.scores_batches for each in self._extensions.values())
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
            shown = len(self._read_demonstrations() or ()) * (self.lasting_demonstrations is None)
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
            self._accept_demonstrations(open_demonstrations(self._demonstrations, self.source, self.facts))
        return self._transitions

    def _accept_demonstrations(self, demonstrations: Demonstrations) -> None:
        needed = self.learns_from_rewards and (self.reward is None or self.reward.env_weight)
        if demonstrations.reward is None and needed:
            raise SettingError(f"{type(self).__name__} learns from rewards, and the demonstrations have none.")
        self._transitions = Transitions(demonstrations, self.policy)

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        if self.memory.hindsight:
            env = opened.enter_context(self.source.sample(reset=True))
            for memory in filter(None, (self.memory, self.lasting_demonstrations)):
                memory.use_goals_of(env)
            collector.keep_info()
            if not self.source.samples_live:
                self.run.curriculum.follow(env)
        if self.expert is not None:
            opened.enter_context(self.expert.open(self.facts, self.run.trusted).acting())
        if not (self.lasting_demonstrations or self.memory).count:
            self._store_demonstrations(collector)
        self._transitions = None
        self._cap_episodes(self.warmup_max_steps if self.num_timesteps < self.learning_starts else None)
        super().start_run(collector, opened)

    def _store_demonstrations(self, collector: Collector) -> None:
        if self.expert is not None and self.__expert_episodes is not None:
            self._accept_demonstrations(record_expert(self.expert, self.__expert_episodes, self.data_context))
        if (transitions := self._read_demonstrations()) is None:
            return
        rows = transitions.in_columns(self.n_envs, from_starts=self.carried_states is not None)
        if self.lasting_demonstrations is None:
            self._require_room(rows.size)
        else:
            self.lasting_demonstrations.reserve(rows.size, self.n_envs, self.memory.frame_stack)
        self._storing_demonstrations = True
        try:
            self._store(transitions, rows, collector)
        finally:
            self._storing_demonstrations = False
        if self.carried_states is not None:
            self.carried_states.renew(self.lasting_demonstrations or self.memory, self.policy)

    def _store(self, transitions: Transitions, rows: np.ndarray, collector: Collector) -> None:
        n, masked = self.n_envs, collector.action_mask is not None
        if masked and transitions.demonstrations.action_mask is None:
            warn("The demonstrations have no action_mask, so every action counts as legal in them.")
        lengths = np.zeros(n, np.int64)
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
            if self.carried_states is not None:
                step.update({CARRIED: np.zeros((n, self.carried_states.size), np.float32), EPISODE_STEP: lengths})
                lengths = (lengths + 1) * ~(step["terminated"] | step["truncated"])
            self.remember_demonstration(step)
        self.store_scored_steps()

    def _keep(self, step: Batch) -> None:
        # The infos join only here, since an override of `remember` expects arrays alone. Demonstrations have none.
        infos = self.run.collector.infos if self.memory.hindsight and self.run.collector else None
        memory = (self._storing_demonstrations and self.lasting_demonstrations) or self.memory
        memory.add(step if infos is None else Batch(step, info=infos))
        self._report_stored(step)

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
        if self.memory.relay:
            observation = self.memory.towards_object(observation, self.rng)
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

    def end_cycle(self) -> None:
        super().end_cycle()
        if (memory := self.lasting_demonstrations) is not None and self.carried_states is not None:
            # Their states are then as fresh as those in a replay of their size, for no more than the cost of acting.
            interval = max(memory.rows // self.cycle_steps, 1)
            if self.num_timesteps // self.timesteps_per_cycle % interval == 0:
                self.carried_states.renew(memory, self.policy)

    def burst_batches(self) -> Iterator[Batch]:
        """The batches of one cycle. Each is drawn once the one before it has been learned from."""
        for _ in range(self.cycle_updates):
            batch = self.memory.sample(self.batch_size - self.__shown, self.run.rng, self.gamma, self.progress)
            if self.lasting_demonstrations is not None:
                shown = self.lasting_demonstrations.sample(self.__shown, self.run.rng, self.gamma, self.progress)
                own, batch = len(batch["reward"]), Batch.join([batch.to(self.device), shown.to(self.device)])
                batch["demonstrated"] = np.arange(own + self.__shown) >= own
            yield self.for_learning(batch)

    def train_on(self, batch: Batch) -> None:
        td_error = self.learn_from(batch)
        if self.memory.prioritized:
            if not isinstance(td_error, torch.Tensor):
                raise SettingError(f"Priorities need {type(self).__name__}.learn_from to return the batch's TD errors.")
            slots, errors = (each.numpy(force=True) for each in download([batch["slot"], td_error]))
            if not np.isfinite(errors).all():  # the loss tells what went wrong
                read_together(*self.updaters)
            own = len(slots) - self.__shown
            self.memory.update_priorities(slots[:own], errors[:own])
            if self.lasting_demonstrations is not None:
                self.lasting_demonstrations.update_priorities(slots[own:], errors[own:])

    def shared_state(self) -> State:
        return {**super().shared_state(), "learning_starts": self.learning_starts}

    def load_shared_state(self, state: State) -> None:
        super().load_shared_state(state)
        if self.warmup_episodes is not None:
            self.learning_starts = state["learning_starts"]
