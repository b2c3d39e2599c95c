"""Cooperative multi-agent exploration (Liu, Jain, Yeh and Schwing, 2021), with tables.

After each episode the team picks one rarely seen state and joint action as its goal. Exploration tables lead all
agents back there together, and beyond it they wander. Target tables learn the task from what is found.
"""

from typing import Any, Literal

import lightning.pytorch as pl
import numpy as np

from rl_lightning.batch import Batch
from rl_lightning.core.loop.trainer_checks import check_memory
from rl_lightning.errors import warn
from rl_lightning.exploration.acting import Behaviour
from rl_lightning.exploration.counters import Counters
from rl_lightning.exploration.memory import EpisodeRing
from rl_lightning.exploration.navigator import TABLES, Navigator
from rl_lightning.exploration.routes import NO_ROUTE
from rl_lightning.exploration.selection import Selection, check_spaces
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.successes import best_success, keep_solution
from rl_lightning.exploration.table import Table
from rl_lightning.exploration.tabular_agent import SHARED_CYCLE_STEPS, Clearable, TabularAgent
from rl_lightning.exploration.updates import Rule, learn
from rl_lightning.exploration.variables import Variables
from rl_lightning.kernels import new_stream
from rl_lightning.settings import Count, EnvChoice, Fraction, FractionSchedule, NonNegative, Whole
from rl_lightning.state import State


class CMAE(TabularAgent):
    """Cooperative multi-agent exploration, for teams whose reward is sparse. The defaults are the authors'."""

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        learning_rate: FractionSchedule = 0.05,
        batch_size: Count = 512,
        target_replay: Literal["success", "uniform"] = "success",
        keep_solution: bool = True,
        buffer_size: Count = 400_000,
        success_copies: Count = 1,
        visit_threshold: Count | None = 10_000,
        restricted_spaces: Literal["tree", "levels", "pairs", "full"] | list[list[int]] = "tree",
        max_level: Whole | None = None,
        count_actions: bool = True,
        range_free: bool = False,
        space_selection: Literal["softmax", "lowest"] = "softmax",
        space_episodes: Count = 20,
        inverse_temperature: NonNegative = 50.0,
        level_penalty: NonNegative = 0.0,
        goal_candidates: Count | None = 1024,
        exploration_learning_rate: Fraction = 0.1,
        mixing_episodes: Count | None = 15_000,
        repeat_probability: Fraction = 0.0,
        follow_routes: bool = True,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            learning_rate: Of the target tables: a number, or [start, end] over the budget.
            batch_size: Updates of the target tables after each episode.
            target_replay: Begin those updates with the best success, backwards; or draw all of them uniformly.
            keep_solution: The policy keeps the values with which the target tables last succeeded on their own.
            buffer_size: Transitions in the memory, which holds all ranks' episodes.
            success_copies: How many times a successful episode is stored.
            visit_threshold: A state and joint action seen this often is no longer stored. None stores all.
            restricted_spaces: The subsets of the state's variables in which rarity is judged: a tree that grows from
                single variables, fixed levels, all singles and pairs, the full state alone, or lists of indices.
            max_level: Leaves out spaces of a higher level, which is the number of variables less one.
            count_actions: Count states with their joint actions. If false, the goal's action is random.
            range_free: Normalise entropy by the cells seen so far, not by the variables' declared ranges.
            space_selection: Draw a space by the softmax of its negative entropy, or take the lowest.
            space_episodes: Episodes between choices of a space.
            inverse_temperature: Of that softmax.
            level_penalty: Taken off a space's logit for each level.
            goal_candidates: Stored transitions drawn to choose a goal among. None takes all.
            exploration_learning_rate: Of the exploration tables. Paths of over 300 steps need a higher one. At 0 no
                goal is sought, and the team walks at random until it succeeds.
            mixing_episodes: Episodes over which acting shifts from the exploration tables to the target tables.
                None acts on the exploration tables alone.
            repeat_probability: Where actions tie, an agent repeats its last one this often. Not in the paper.
            follow_routes: Where moves turn out to slip, steer back to the stored way to a goal or a success. Not in
                the paper.
        """
        super().__init__(env, learning_rate=learning_rate, **kwargs)
        self.batch_size, self.target_replay, self.keep_solution = batch_size, target_replay, keep_solution
        self.buffer_size, self.success_copies, self.visit_threshold = buffer_size, success_copies, visit_threshold
        self.restricted_spaces, self.max_level, self.count_actions = restricted_spaces, max_level, count_actions
        self.range_free, self.space_selection, self.space_episodes = range_free, space_selection, space_episodes
        self.inverse_temperature, self.level_penalty = inverse_temperature, level_penalty
        self.goal_candidates, self.exploration_learning_rate = goal_candidates, exploration_learning_rate
        self.mixing_episodes, self.repeat_probability = mixing_episodes, repeat_probability
        self.follow_routes = follow_routes

    def build(self) -> None:
        super().build()
        ranges, action_counts = self.policy.ranges, self.policy.action_counts
        self.memory, self.exploration = EpisodeRing(self.buffer_size), Table(self.policy.width)
        self.counters = Counters(ranges, action_counts, self.count_actions)
        kind, lowest = check_spaces(self.restricted_spaces, len(ranges)), self.space_selection == "lowest"
        self.selection = Selection(
            self.counters, kind, self.max_level, lowest, self.inverse_temperature, self.level_penalty, self.range_free
        )
        self.exploration_rule = Rule(action_counts, self.exploration_learning_rate, self.gamma)
        # The best success stays outside the ring, so that a solved task stays solved.
        self.success, self.success_return = Steps.zeros(0, len(ranges), len(action_counts)), -np.inf
        self.goal: State = {}
        self.navigator = Navigator(self.policy, self.n_envs)
        self._rewarded = self._warned = False

    def learn_of(self, variables: Variables) -> None:
        super().learn_of(variables)
        self.selection.start(variables)

    def start_learning(self) -> None:
        route = self.policy.route
        super().start_learning()
        if self.follow_routes and len(route.states):
            self.navigator.start_from(route)

    def check_fit(self, trainer: pl.Trainer) -> None:
        super().check_fit(trainer)
        check_memory(self.memory.nbytes(self.success), trainer.num_devices)

    # Acting.

    @property
    def mixing(self) -> float:
        """The weight of the target tables in acting."""
        share = min(self.num_episodes / self.mixing_episodes, 1.0) if self.mixing_episodes else 0.0
        # Exploration values are tiny. Before a success, any small reward in the target tables would end exploring.
        return share if share == 1 or len(self.success.time) else 0.0

    def behaviour(self, most_steps: int) -> Behaviour:
        # Nothing is random but ties, and those are wherever neither table has a value.
        policy, mixing, route = self.policy, self.mixing, NO_ROUTE
        if self.navigator.active:
            route = self.navigator.route(new_stream(self._cycle_seed() + 2**32))
            mixing = 1.0 if self.navigator.turn == TABLES else mixing
        tables = policy.table.rows, policy.nothing.rows, self.exploration.rows, policy.nothing.rows
        return Behaviour(
            *tables, self.exploration_rule, mixing=mixing, repeat_probability=self.repeat_probability, route=route
        )

    def fewest_steps(self) -> int:
        # Once the target tables act alone, no goal is chosen between episodes, and short ones share a cycle.
        return 1 if self.mixing < 1 else SHARED_CYCLE_STEPS

    def remember_episodes(self, steps: Steps, earlier_visits: np.ndarray) -> None:
        self.counters.count(steps, np.arange(len(steps.time)))
        wanted = None if self.visit_threshold is None else earlier_visits < self.visit_threshold
        self.memory.add(steps, wanted, self.success_copies)
        first, end, total = best_success(steps, self.success_return, len(self.success.time))
        if end:
            self.success, self.success_return = steps.take(np.arange(first, end)), total
        if self.navigator.active:
            self.navigator.take_in(steps)
        elif self.follow_routes:
            self.navigator.look_for_chance(self.memory, self.num_timesteps)
        if self.keep_solution:
            # Independent values drift out of step now and then. Training goes through that, and the policy need not.
            keep_solution(self.policy.kept, self.policy.table, self.policy.action_counts, steps)
        else:
            self.policy.kept.clear()
        if not self._rewarded and steps.reward.any():
            self._rewarded = True

    # Learning.

    def _cycle_seed(self) -> int:
        return (self.run.seed << 33) + self.num_timesteps  # the same on every rank

    def learn_from(self, batch: Batch) -> None:
        stream = new_stream(self._cycle_seed())
        if self._rewarded or len(self.policy.table):  # until then, every update would leave zero at zero
            for _ in range(self.n_envs * self.run.ranks.size):
                self.train_target(stream)
        if self.mixing == 1:
            self.goal.clear()
            self.navigator.to_goal = NO_ROUTE
            return
        if self.goal:
            self.record("train/goal_reached", self._reached_goal(batch))
        if self.num_episodes % self.space_episodes < len(batch.time) - np.count_nonzero(batch.time):
            self.selection.choose(self.memory, stream)
        candidates = self.memory.sample(self.goal_candidates or self.buffer_size, stream, replace=False)
        if len(candidates) and self.exploration_learning_rate:
            slot, action = self.counters.rarest(self.selection.chosen, self.memory.steps, candidates, stream)
            self.train_exploration(self.memory.steps.key[slot], action)

    def _reached_goal(self, batch: Batch) -> bool:
        if not len(goal := self.navigator.to_goal.goal):
            return self.goal["key"] in batch.key
        return bool((batch.state[:, goal] == self.navigator.to_goal.states[-1, goal]).all(1).any())

    def train_target(self, stream: np.ndarray) -> None:
        """Replay the best success from its last step to its first, and make up `batch_size` with uniform draws."""
        policy, rule = self.policy, Rule(self.policy.action_counts, self.scheduled(self.learning_rate), self.gamma)
        replayed = len(self.success.time) if self.target_replay == "success" else 0
        table, nothing = policy.table.reserve(replayed + self.batch_size), policy.nothing.rows
        learn(table, nothing, rule, self.success, np.arange(replayed - 1, -1, -1), True)
        drawn = self.memory.sample(max(self.batch_size - replayed, 0), stream)
        learn(table, nothing, rule, self.memory.steps, drawn, True)

    def train_exploration(self, key: int, action: np.ndarray) -> None:
        """Clear the exploration tables, reward the goal with 1, and pass its value back along the way to it."""
        steps, path, policy = self.memory.steps, self.memory.backwards_from(key), self.policy
        self.exploration.clear()
        rewarded = np.arange(policy.actions.width) == action[:, None]
        self.exploration[key] = self.exploration_learning_rate * rewarded.ravel()  # a terminal update from 0
        learn(self.exploration.reserve(len(path)), policy.nothing.rows, self.exploration_rule, steps, path[1:], False)
        if self.navigator.active:
            self.navigator.aim(steps.take(path[::-1]), action, self.counters.spaces[self.selection.chosen])
        state = steps.state[path[0]] + policy.lowest
        self.goal.update(key=int(key), state=state.tolist(), action=action.tolist())
        self.record("train/steps_to_goal", len(path) - 1)
        if len(path) > 100 and not self._warned and not self.exploration[steps.key[path[-1]]].any():
            self._warned = True
            warn(
                f"A goal lies {len(path) - 1} steps from the start, and its value vanishes on the way back. "
                "Raise exploration_learning_rate or gamma."
            )

    # Logs and checkpoints.

    def gauges(self) -> dict[str, float]:
        k, entropy = self.selection.chosen, self.selection.entropy(self.selection.chosen)
        space = {"train/space": k, "train/space_level": len(self.counters.spaces[k]) - 1}
        space |= {"train/route_length": len(self.policy.route.states)} if self.navigator.active else {}
        return super().gauges() | space | {"train/space_entropy": entropy, "train/mixing": self.mixing}

    def notes(self) -> dict[str, str]:
        selection, lines = self.selection, ["| Space | Variables | Entropy | Times chosen |", "|---|---|---|---|"]
        label = self.variables.label
        for k, space in enumerate(self.counters.spaces):
            number = f"**{k} (chosen)**" if k == selection.chosen else k
            lines.append(f"| {number} | {label(space)} | {selection.entropy(k):.3f} | {selection.wins[k]} |")
        notes = {"train/spaces": "\n".join(lines)}
        if self.goal:
            state = ", ".join(map("{}={}".format, self.variables.names, self.goal["state"]))
            notes["train/goal"] = f"{state}; action {self.goal['action']}"
        return notes

    def memories(self) -> dict[str, Clearable]:
        return super().memories() | {"memory": self.memory, "selection": self.selection}

    def shared_state(self) -> State:
        exploring = {"exploration": self.exploration.state_dict(), "goal": dict(self.goal)}
        found = {"success": self.success._asdict(), "success_return": self.success_return, "rewarded": self._rewarded}
        return super().shared_state() | exploring | found | {"navigator": self.navigator.state_dict()}

    def load_shared_state(self, state: State) -> None:
        super().load_shared_state(state)
        if "variables" in vars(self):
            self.selection.start(self.variables)
        if "navigator" in state:
            self.navigator.load_state_dict(state["navigator"])
        self.exploration.load_state_dict(state["exploration"])
        self.success = Steps(**{name: array.copy() for name, array in state["success"].items()})
        self.goal, self.success_return, self._rewarded = dict(state["goal"]), state["success_return"], state["rewarded"]
