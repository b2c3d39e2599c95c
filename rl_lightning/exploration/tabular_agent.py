"""The cycle of agents that keep tables: play whole episodes, exchange them among the ranks, and learn from all."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import lightning.pytorch as pl
import numpy as np
from gymnasium import spaces

from rl_lightning.batch import Batch
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import Episode
from rl_lightning.errors import TrainingError, warn
from rl_lightning.exploration.acting import Behaviour
from rl_lightning.exploration.episodes import Player
from rl_lightning.exploration.policy import TablePolicy
from rl_lightning.exploration.routes import NO_ROUTE
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.variables import Variables
from rl_lightning.exploration.visits import Visits
from rl_lightning.settings import EnvChoice, Fraction, FractionSchedule
from rl_lightning.state import State, Stateful

SHARED_CYCLE_STEPS = 256  # over this many steps, what a cycle itself costs no longer shows
_MOST_STEPS_PER_ROUND = 10_000
_FEWEST_ROUNDS = 250


class Clearable(Stateful, Protocol):
    """A memory that is emptied if a checkpoint does not hold it."""

    def clear(self) -> None: ...


@dataclass
class Tally:
    """Counts that change in every cycle, and so stay clear of nn.Module's slow `setattr`."""

    episodes: int = 0
    remembered_at: int = 0  # the step up to which the memories are filled


class TabularAgent(Agent):
    """Each entry of the action is an agent with values of its own. All see the whole state and the team's reward.

    Every rank learns from every rank's episodes, in the same order, so all that is learned is equal on all ranks and
    is saved once. A subclass writes `behaviour` and `learn_from`, whose batch has the fields of `Steps`.
    """

    action_spaces = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

    policy: TablePolicy

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        learning_rate: FractionSchedule = 0.1,
        gamma: Fraction = 0.95,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            learning_rate: How far an update moves a value to its target: a number, or [start, end] over the budget.
            gamma: The discount.
        """
        super().__init__(env, **kwargs)
        self.learning_rate, self.gamma = learning_rate, gamma

    def build(self) -> None:
        self.policy = TablePolicy(self.observation_space, self.action_space)
        self.visits = Visits(self.policy.ranges, self.policy.action_counts)
        self.tally = Tally()

    @property
    def num_episodes(self) -> int:
        """The training episodes of all ranks so far."""
        return self.tally.episodes

    @num_episodes.setter
    def num_episodes(self, episodes: int) -> None:
        self.tally.episodes = episodes

    # What a subclass writes.

    def behaviour(self, most_steps: int) -> Behaviour:
        """How to act in the coming cycle, with room in the tables for this many steps."""
        raise NotImplementedError

    def fewest_steps(self) -> int:
        """The coming cycle plays further episodes until each environment has taken this many steps."""
        return 1

    def remember_episodes(self, steps: Steps, earlier_visits: np.ndarray) -> None:
        """Store all ranks' steps. `earlier_visits` says how often each one's state and action had been seen."""

    def memories(self) -> dict[str, Clearable]:
        """The parts that a checkpoint holds if `save_memory` is set."""
        return {"visits": self.visits}

    def gauges(self) -> dict[str, float]:
        """Scalars that are logged as they stand, not as means."""
        return {"train/coverage": len(self.visits.states), "train/episodes": self.num_episodes}

    def notes(self) -> dict[str, str]:
        """Markdown for TensorBoard's text tab."""
        return {}

    # The cycle.

    @functools.cached_property
    def player(self) -> Player:
        """Made when training needs it, since a loaded agent acts without an environment."""
        player = Player(self.source, self.policy, self.n_envs, self.source.inspect().time_limit, self.compile_mode)
        self.learn_of(Variables.of(player.metadata, len(self.policy.ranges)))
        return player

    def learn_of(self, variables: Variables) -> None:
        """Take in what the environment says of its variables, before the first step."""
        self.variables = variables
        self.visits.map_cells(variables.cells)

    def start_learning(self) -> None:
        """What `init_from` brought is where learning starts. A route would hide what the tables go on to learn."""
        self.policy.merge_kept()
        self.policy.route = NO_ROUTE

    def check_fit(self, trainer: pl.Trainer) -> None:
        super().check_fit(trainer)
        _ = self.player

    def experience(self) -> Iterator[Batch]:
        collector, player, ranks, fewest = self.run.open(), self.player, self.run.ranks, self.fewest_steps()
        if not self.num_timesteps:
            self.start_learning()
        # The ranks share out the rest of the budget, so that a run never passes it by more than one step.
        left = -((self.num_timesteps - self.total_timesteps) // self.n_envs)
        most = min(player.most_steps(fewest), (left + ranks.size - 1 - ranks.rank) // ranks.size)
        team, seed = self.behaviour(most * self.n_envs), self.rng.bit_generator.random_raw()
        try:
            own = player.play(collector, team, fewest, most, seed, bool(self.run.curriculum.done))
        except TrainingError as error:
            raise TrainingError(f"In the episode from step {self.num_timesteps}: {error}") from None
        shares, taken = zip(*ranks.gather(own), strict=True)
        steps = Steps.join(shares)
        self.run.num_timesteps = self.tally.remembered_at = self.num_timesteps + sum(taken) * self.n_envs
        if episodes := len(steps.time) - int(np.count_nonzero(steps.time)):
            self.tally.episodes += episodes
            known = len(self.visits.pairs)
            self.remember_episodes(steps, self.visits.add(steps))
            self.record("train/new_pairs", (len(self.visits.pairs) - known) / episodes)
            yield Batch(steps._asdict())

    @property
    def timesteps_per_round(self) -> int:
        """A round ends with the episode that passes this many steps."""
        return self.round_timesteps or max(min(self.total_timesteps // _FEWEST_ROUNDS, _MOST_STEPS_PER_ROUND), 1)

    def play(self, episodes: int, seed: int, deterministic: bool, *args: Any, **kwargs: Any) -> list[Episode]:
        # Evaluation breaks ties at random, from its seed. Always taking the first action would flatter some tables.
        return super().play(episodes, seed, False, *args, **kwargs)

    # Logs and checkpoints.

    def write_statistics(self) -> None:
        if self.num_timesteps > self.run.statistics.flushed_at:
            for name, value in self.gauges().items():
                self.record(name, value)
        super().write_statistics()

    def on_train_epoch_end(self) -> None:
        for board in self.boards:
            for k, pair in enumerate(self.variables.cells):
                name = f"train/visits/{self.variables.label(pair, '-')}"
                picture = self.visits.heat_map(k, self.variables.names)
                board.experiment.add_image(name, picture, self.num_timesteps, dataformats="HWC")
            for name, text in self.notes().items():
                board.experiment.add_text(name, text, self.num_timesteps)

    def shared_state(self) -> State:
        memories = {name: part.state_dict() for name, part in self.memories().items()} if self.save_memory else None
        return {"num_episodes": self.num_episodes, "memories": memories}

    def load_shared_state(self, state: State) -> None:
        self.num_episodes = state["num_episodes"]
        if state["memories"] is not None:
            for name, part in self.memories().items():
                part.load_state_dict(state["memories"][name])
        elif self.tally.remembered_at != self.num_timesteps:  # otherwise this very agent resumes, and still has them
            for part in self.memories().values():
                part.clear()
            if self.run.ranks.rank == 0:
                warn("The run resumes, but not exactly as an unbroken one would: the checkpoint holds no memory.")
        self.tally.remembered_at = self.num_timesteps
