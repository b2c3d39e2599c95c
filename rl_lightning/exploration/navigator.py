"""CMAE's use of routes, once it has seen that the task has chance."""

from dataclasses import astuple, dataclass

import numpy as np

from rl_lightning.exploration.counters import Space
from rl_lightning.exploration.memory import EpisodeRing
from rl_lightning.exploration.policy import TablePolicy
from rl_lightning.exploration.routes import NO_ROUTE, Route, measure_effects, shows_chance
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.successes import best_success
from rl_lightning.kernels import below
from rl_lightning.state import Shared, State

_FIRST_LOOK, _STEPS_LOOKED_AT = 5000, 20_000  # it looks for chance whenever the steps have doubled
_SHORTCUTS = (0.0, 1.0, 2.0, 4.0, 8.0, 16.0)  # one is drawn for each episode. Those that work leave shorter paths.
_TRIAL_EPISODES = 50
# After a success, cycles take turns: to explore, to shorten a new route, and to try three ways of acting.
EXPLORE, SHORTEN, TABLES, NEW_ROUTE, BEST_ROUTE = _TURNS = range(5)


@dataclass
class Trial:
    """How one way of acting has fared."""

    episodes: int = 0
    total_reward: float = 0.0
    steps: int = 0

    def add(self, steps: Steps) -> None:
        """Leaves out what the cycle's end cut off: episodes that neither terminated nor are among the longest."""
        firsts = np.flatnonzero(steps.time == 0)
        lengths = np.diff(firsts, append=len(steps.time))
        whole = steps.terminated[firsts + lengths - 1] | (lengths == lengths.max())
        self.episodes += int(whole.sum())
        self.total_reward += float(np.add.reduceat(steps.reward.astype(np.float64), firsts)[whole].sum())
        self.steps += int(lengths[whole].sum())

    @property
    def score(self) -> tuple[float, float]:
        """The mean return decides, and then the mean length."""
        return round(self.total_reward / self.episodes, 6), -self.steps / self.episodes


class Navigator(Shared):
    """Leads the team to its goals by routes, and gives the policy the best route while that beats the tables."""

    def __init__(self, policy: TablePolicy, n_envs: int) -> None:
        self._policy, self._n_envs = policy, n_envs
        self.next_look, self.cycles = _FIRST_LOOK, 0
        self.blank = NO_ROUTE  # with the effects of actions, once there is a use for them
        self.to_goal = self.on_trial = self.next_up = self.best = NO_ROUTE
        self.next_up_return = -np.inf
        self.trials = {turn: Trial() for turn in (TABLES, NEW_ROUTE, BEST_ROUTE)}

    @property
    def active(self) -> bool:
        return len(self.blank.effects.weights) > 0

    @property
    def turn(self) -> int:
        return self.cycles % len(_TURNS) if len(self.on_trial.states) else EXPLORE

    def look_for_chance(self, memory: EpisodeRing, timesteps: int) -> None:
        if timesteps >= self.next_look and not self.active:
            self.next_look, steps = 2 * timesteps, memory.steps.take(memory.slots()[-_STEPS_LOOKED_AT:])
            if shows_chance(steps) and (effects := measure_effects(steps, self._policy.actions.width)) is not None:
                self.blank = NO_ROUTE._replace(effects=effects)

    def start_from(self, route: Route) -> None:
        """Keep another run's route as the policy until its trial has ended."""
        self.blank = NO_ROUTE._replace(effects=route.effects)
        self.on_trial = self.best = self._policy.route = route

    def route(self, stream: np.ndarray) -> Route:
        """For the coming cycle."""
        if self.turn in self.trials:
            return {TABLES: NO_ROUTE, NEW_ROUTE: self.on_trial, BEST_ROUTE: self.best}[self.turn]
        route = self.to_goal if self.turn == EXPLORE else self.on_trial
        shortcut = _SHORTCUTS[below(stream, len(_SHORTCUTS))]
        return route._replace(shortcut=shortcut, arrived=np.zeros(self._n_envs, bool))

    def aim(self, path: Steps, action: np.ndarray, space: Space) -> None:
        """Make the end of a path, in a restricted space, the goal. There the team takes the action."""
        self.to_goal = Route.along(path, self.blank.effects)._replace(goal=np.array(space, np.int64))
        self.to_goal.actions[-1] = action

    def take_in(self, steps: Steps) -> None:
        """Learn from the cycle that `route` was asked for."""
        if self.turn in self.trials:
            self.trials[self.turn].add(steps)
        self.cycles += 1
        first, end, total = best_success(steps, self.next_up_return, len(self.next_up.states))
        if end:
            self.next_up = Route.along(steps.take(slice(first, end)), self.blank.effects)
            self.next_up_return = total
        if not len(self.on_trial.states):
            self.on_trial = self.best = self.next_up
        elif min(trial.episodes for trial in self.trials.values()) >= _TRIAL_EPISODES:
            self._end_trials()

    def _end_trials(self) -> None:
        """A route that wins its trial may have been lucky, so it takes a second one to become the policy."""
        tables, new, best = (trial.score for trial in self.trials.values())
        self._policy.route = self.best if best > tables else NO_ROUTE
        self.best = self.on_trial if new > best else self.best
        self.on_trial = self.next_up if len(self.next_up.states) else self.on_trial  # the best success of these trials
        self.next_up, self.next_up_return = NO_ROUTE, -np.inf
        self.trials = {turn: Trial() for turn in self.trials}

    def state_dict(self) -> State:
        routes = {name: getattr(self, name).arrays() for name in ("blank", "to_goal", "on_trial", "next_up", "best")}
        names = "next_look", "cycles", "next_up_return"
        trials = [astuple(trial) for trial in self.trials.values()]
        return {
            "routes": routes,
            "goal": self.to_goal.goal,
            "trials": trials,
            "numbers": {name: getattr(self, name) for name in names},
        }

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state["numbers"], **{name: Route.of(arrays) for name, arrays in state["routes"].items()})
        self.to_goal = self.to_goal._replace(goal=np.array(state["goal"]))
        self.trials = {turn: Trial(*counts) for turn, counts in zip(self.trials, state["trials"], strict=True)}
