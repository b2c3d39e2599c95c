"""CMAE's exploration (Liu, Jain, Yeh and Schwing, 2021) for a team of networks.

Now and then the team picks a rarely visited cell of a restricted space as its goal. An explorer, which sees the whole
state, leads all agents there together, and from there they wander. The task is learned from what they find.

The explorer imitates the quickest stored ways to the goal, as the tabular exploration values do. The paper's is a
second Q-learner with a bonus at the goal.

Nothing lies beyond a goal that ends the episode, and Q-values cannot be learned from one path that is repeated. So on
the way to such a goal the team's own policy takes over at a random step (Salimans and Chen, 2018).
"""

from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.batch import Batch, Mask, Observation
from rl_lightning.core.bases.extensions import Remember, SelectAction
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.bases.teamwork import Teamwork
from rl_lightning.core.collect import Collector
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.errors import SettingError, warn
from rl_lightning.exploration.bins import CELLS, Bins, StateVariables
from rl_lightning.exploration.counters import Counters
from rl_lightning.exploration.random_walk import RandomWalk
from rl_lightning.exploration.selection import Selection, check_spaces
from rl_lightning.exploration.variables import Variables
from rl_lightning.kernels import new_stream
from rl_lightning.memory.observations import to_numpy
from rl_lightning.networks import CategoricalHead, NetworkPolicy
from rl_lightning.networks.models import Network
from rl_lightning.networks.observations import newest
from rl_lightning.networks.policy import outputs_for_acting
from rl_lightning.networks.roster import STATE, VIEWS
from rl_lightning.settings import Count, Fraction, NonNegative, Positive, Whole, Widths
from rl_lightning.state import State

_MOST_VARIABLES = 1000
_NUMBERS_SEARCHED = 2**21  # of the latest states in the memory, for a goal and the ways to it
_BATCH_SIZE = 128
_PATIENCE = 2  # the team gives up a goal after this many times the steps of the longest imitated way
_ONWARD_SHARE = 0.5  # of the goals, which are drawn only among steps that did not end their episode


@checks.Rule
def _bin_width(name: str, value: Any) -> float | list[float]:
    return (checks.list_of(checks.positive) if isinstance(value, list | tuple) else checks.positive)(name, value)


class Goal(NamedTuple):
    """A cell of a restricted space, and how long the team may take to reach it."""

    variables: np.ndarray
    origin: np.ndarray  # and `width`, of those variables' bins
    width: np.ndarray
    cell: np.ndarray
    patience: int
    ends_after: int | None  # the steps of the quickest way, if arriving ends the episode

    def holds(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((Bins(self.origin, self.width).cells(values[:, self.variables]) == self.cell).all(1))


def quickest_ways(arrives: np.ndarray, ends: np.ndarray, most: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The steps of the `most` episodes that arrive soonest, each up to its first arrival.

    Both flags are [time, environments], and a step is numbered by its place in them. An episode whose start is no
    longer among them comes last.
    """
    times, n = arrives.shape
    begins = np.concatenate([np.zeros((1, n), bool), ends[:-1]])
    first = np.maximum.accumulate(np.where(begins, np.arange(times)[:, None], 0))
    time, env = arrives.nonzero()
    _, earliest = np.unique(first[time, env] * n + env, return_index=True)
    time, env = time[earliest], env[earliest]
    start = first[time, env]
    chosen = np.lexsort([rng.random(len(time)), time - start, start == 0])[:most]
    return [np.arange(start[i], time[i] + 1) * n + env[i] for i in chosen]


class CooperativeExploration(RandomWalk):
    """Leads a team back to a rarely seen situation, and lets it wander on from there."""

    def __init__(
        self,
        *,
        bins: Count = 16,
        bin_width: Annotated[float | list[float], _bin_width] | None = None,
        restricted_spaces: Literal["tree", "pairs", "full"] | list[list[int]] = "tree",
        max_level: Whole | None = 2,
        inverse_temperature: NonNegative = 50.0,
        goal_timesteps: Count = 2500,
        ways: Count = 4,
        explorer_updates: Count = 100,
        explorer_net_arch: Widths | None = None,
        explorer_learning_rate: Positive = 3e-3,
        repeat_probability: Fraction = 0.0,
        mixing_fraction: Fraction = 0.8,
    ) -> None:
        """
        Args:
            bins: For each continuous variable: between its bounds, or else over the range of the first steps.
            bin_width: In place of bins: the width of every variable's bins, or of each one's.
            restricted_spaces: The subsets of the state's variables in which rarity is judged: a tree that grows from
                single variables, all singles and pairs, the full state alone, or lists of indices.
            max_level: Leaves out spaces of a higher level, which is the number of variables less one.
            inverse_temperature: Of the softmax by which a space of low entropy is drawn.
            goal_timesteps: Environment steps between goals.
            ways: How many of the quickest stored ways to a goal the explorer imitates.
            explorer_updates: Its updates for each goal.
            explorer_net_arch: Its hidden layers. Default: [128, 128].
            explorer_learning_rate: Of its optimiser, which is Adam.
            repeat_probability: How often a wandering agent repeats its last action. Not in the paper.
            mixing_fraction: The share of the budget over which the share of exploring episodes falls from 1 to 0.
        """
        super().__init__(repeat_probability=repeat_probability, mixing_fraction=mixing_fraction)
        self.bins, self.bin_width, self.restricted_spaces = bins, bin_width, restricted_spaces
        self.max_level, self.inverse_temperature = max_level, inverse_temperature
        self.goal_timesteps, self.ways, self.explorer_updates = goal_timesteps, ways, explorer_updates
        self.explorer_net_arch = [128, 128] if explorer_net_arch is None else explorer_net_arch
        self.explorer_learning_rate = explorer_learning_rate
        self.goal: Goal | None = None
        self._bins: Bins | None = None
        self._warned = False
        self._counted = 0  # rows of the memory
        self._on_the_way = np.zeros(0, bool)
        self._hand_over = np.zeros(0)  # the step of each episode at which the policy takes over

    def attach(self, agent: GradientAgent, team: Teamwork) -> nn.Module:
        super().attach(agent, team)
        policy = agent.policy
        self.variables = StateVariables(policy.observations, STATE if STATE in team.roster.space.spaces else VIEWS)
        if (n := len(self.variables.names)) > _MOST_VARIABLES:
            raise SettingError(
                f"Cooperative exploration counts at most {_MOST_VARIABLES:,} variables, and this state has {n:,}. "
                "Give the environment a state() and a state_space with those that matter, such as positions."
            )
        if isinstance(self.bin_width, list) and len(self.bin_width) != n:
            raise checks.refuse("bin_width", self.bin_width, f"one number, or one for each of the {n} variables")
        kind = check_spaces(self.restricted_spaces, n)
        self.counters = Counters(np.full(n, CELLS), np.ones(1, np.int64), count_actions=False)
        level = self.max_level if kind in ("tree", "pairs") else None
        self.selection = Selection(self.counters, kind, level, False, self.inverse_temperature, range_free=True)
        self.selection.start(Variables(self.variables.names, []))
        self.head = CategoricalHead(policy.actions.maskable)
        features = team.make_features(None, whole=True, window=None)
        self.explorer = Network(features, self.explorer_net_arch, "relu", self.head.size)
        trained = self.explorer, Optimization(torch.optim.Adam, self.explorer_learning_rate, None, "explorer_")
        every = self.goal_timesteps / self.explorer_updates * max(agent.cycle_updates, 1) / agent.timesteps_per_cycle
        self.update = agent.make_updater("explorer", self.loss, trained, every=every)
        return nn.ModuleDict({"explorer": self.explorer, "head": self.head})

    # Acting.

    def _start_over(self, n_envs: int) -> None:
        super()._start_over(n_envs)
        self._on_the_way, self._hand_over = np.zeros(n_envs, bool), np.full(n_envs, np.inf)

    def _begin_episodes(self, envs: np.ndarray) -> None:
        super()._begin_episodes(envs)
        self._on_the_way[envs] = self._exploring[envs] & (self.goal is not None)
        length = self.goal and self.goal.ends_after
        self._hand_over[envs] = self.agent.rng.integers(1, length + 1, len(envs)) if length else np.inf

    def around(
        self, select_action: SelectAction, remember: Remember, collector: Collector, policy: NetworkPolicy
    ) -> tuple[SelectAction, Remember]:
        def note(step: Batch) -> None:
            if self.goal is not None and self._on_the_way.any():
                arrived = self.goal.holds(self.variables.values(newest(step.next_observation, policy.history)))
                stops = self._on_the_way & (
                    arrived | (collector.lengths == 0) | (collector.lengths >= self.goal.patience)
                )
                self.agent.record("train/goal_reached", int((stops & arrived).sum()), int(stops.sum()))
                self._exploring &= ~self._on_the_way | (collector.lengths < self._hand_over)
                self._on_the_way &= ~stops & self._exploring
            remember(step)

        return super().around(select_action, note, collector, policy)

    def _explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        action = super()._explore(observation, action_mask)
        if not self._on_the_way.any():
            return action
        agent, now = self.agent, newest(observation, self.agent.policy.history)
        outputs = outputs_for_acting(lambda given: self.explorer(agent.policy.preprocess(given)), self.explorer, now)
        led = self.head.choose(outputs, action_mask, agent.rng).reshape(action.shape)
        return np.where(self._on_the_way[:, None], led, action)

    # Goals.

    def start_run(self) -> None:
        self._counted = min(self._counted, self.agent.memory.count)  # which may have been emptied

    def end_cycle(self) -> None:
        agent, ranks = self.agent, self.agent.run.ranks
        number = agent.num_timesteps // self.goal_timesteps
        if number == (agent.num_timesteps - agent.timesteps_per_cycle) // self.goal_timesteps or self.mixing == 1:
            return
        # Each rank counts its own steps. They take turns to choose the goal that all then learn to reach.
        offers = ranks.gather(self._choose_goal(offer=number % ranks.size == ranks.rank))
        if (offer := offers[number % ranks.size]) is not None:
            self.goal, way = offer
            rows = agent.rng.integers(len(way.action), size=(self.explorer_updates, _BATCH_SIZE))
            self.update.many(way.take(each).to(agent.device) for each in rows)
            agent.record("train/space_level", len(self.goal.variables) - 1)
            agent.record("train/steps_to_goal", self.goal.patience / _PATIENCE)

    def _choose_goal(self, offer: bool) -> tuple[Goal, Batch] | None:
        """Count the new steps. With `offer`, also return the rarest cell of a space, and the ways there."""
        agent, memory = self.agent, self.agent.memory
        new, self._counted = memory.count - self._counted, memory.count
        searched = _NUMBERS_SEARCHED // (len(self.variables.names) * agent.n_envs) if offer else 0
        if not memory.count or not (new or offer):
            return None
        steps = memory.latest(max(new, searched, 1)).map(to_numpy)
        values = self.variables.values(newest(steps.next_observation, agent.policy.history))
        bins = self._bins = self._bins or self.variables.fit(values, self.bins, self.bin_width)
        cells, selection = bins.cells(values), self.selection
        self.counters.count_states(cells[max(len(cells) - new * agent.n_envs, 0) :])
        # A space with one cell has no entropy, and nowhere to go.
        varied = [k for k in range(len(self.counters.spaces)) if self.counters.cells_seen(k) > 1]
        if offer and not varied and not self._warned:
            self._warned = True
            warn("Cooperative exploration has no goal yet, since every state fell into one bin. Try a bin_width.")
        if not offer or not varied:
            return None
        if (first_new := selection.choose_among(varied, new_stream(agent.rng.bit_generator.random_raw()))) is not None:
            self.counters.count_states(cells, first_new)
        agent.record("train/space_entropy", selection.entropy(selection.chosen))
        visits, space = self.counters.visits(selection.chosen, cells), np.array(self.counters.spaces[selection.chosen])
        if agent.rng.random() < _ONWARD_SHARE:  # a cell that ends episodes stays rare, and would be the goal for good
            visits = np.where(steps.terminated, np.inf, visits)
        cell = cells[agent.rng.choice(np.flatnonzero(visits == visits.min()))][space]
        arrives, ends = (cells[:, space] == cell).all(1), steps.terminated | steps.truncated
        ways = quickest_ways(arrives.reshape(-1, agent.n_envs), ends.reshape(-1, agent.n_envs), self.ways, agent.rng)
        steps["observation"] = newest(steps.observation, agent.policy.history)
        way = Batch({name: steps[name] for name in ("observation", "action", "action_mask") if name in steps})
        ends_after = len(ways[0]) if steps.terminated[ways[0][-1]] else None
        goal = Goal(space, bins.origin[space], bins.width[space], cell, _PATIENCE * max(map(len, ways)), ends_after)
        return goal, way.take(np.concatenate(ways))

    def loss(self, batch: Batch) -> Tensor:
        outputs = self.explorer(self.agent.policy.preprocess(batch.observation))
        return -self.head.log_prob_and_entropy(outputs, batch.action.long(), batch.get("action_mask"))[0].mean()

    def state_dict(self) -> State:
        found = {"goal": self.goal and tuple(self.goal), "bins": self._bins and tuple(self._bins)}
        own = {
            "counted": self._counted,
            "on_the_way": self._on_the_way.copy(),
            "hand_over": self._hand_over.copy(),
            "selection": self.selection.state_dict(),
        }
        return super().state_dict() | found | own

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.goal, self._bins = state["goal"] and Goal(*state["goal"]), state["bins"] and Bins(*state["bins"])
        self._counted, self._on_the_way = state["counted"], np.array(state["on_the_way"])
        self._hand_over = np.array(state["hand_over"])
        self.selection.load_state_dict(state["selection"])
