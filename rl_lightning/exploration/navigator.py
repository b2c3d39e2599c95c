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
# After a success, cycles take turns: to explore, to try the tables, to shorten the route, and to try it.
EXPLORE, TABLES, SHORTEN, ROUTE = range(4)


@dataclass
class Trial:
    """How one way of acting has fared."""

    episodes: int = 0
    successes: int = 0
    steps: int = 0

    def add(self, steps: Steps) -> None:
        self.episodes += int(np.count_nonzero(steps.time == 0))
        self.successes += int(steps.success.sum())
        self.steps += len(steps.time)

    @property
    def score(self) -> float:
        """Successes for each step, which a failure lowers most, and a detour a little."""
        return self.successes / max(self.steps, 1)


class Navigator(Shared):
    """Leads the team to its goals by routes, and gives the policy the best route while that beats the tables."""

    def __init__(self, policy: TablePolicy, n_envs: int) -> None:
        self._policy, self._n_envs = policy, n_envs
        self.next_look, self.cycles = _FIRST_LOOK, 0
        self.blank = NO_ROUTE  # with the effects of actions, once there is a use for them
        self.to_goal = self.on_trial = self.next_up = self.best = NO_ROUTE
        self.next_up_return, self.best_score, self.tables_score = -np.inf, 0.0, 0.0
        self.trials = {TABLES: Trial(), ROUTE: Trial()}

    @property
    def active(self) -> bool:
        return len(self.blank.effects.weights) > 0

    @property
    def turn(self) -> int:
        return self.cycles % 4 if len(self.on_trial.states) else EXPLORE

    def look_for_chance(self, memory: EpisodeRing, timesteps: int) -> None:
        if timesteps >= self.next_look and not self.active:
            self.next_look, steps = 2 * timesteps, memory.steps.take(memory.slots()[-_STEPS_LOOKED_AT:])
            if shows_chance(steps) and (effects := measure_effects(steps, self._policy.actions.width)) is not None:
                self.blank = NO_ROUTE._replace(effects=effects)

    def start_from(self, route: Route) -> None:
        """Keep another run's route as the policy until its trial has ended."""
        self.blank = NO_ROUTE._replace(effects=route.effects)
        self.on_trial = self._policy.route = route

    def route(self, stream: np.ndarray) -> Route:
        """For the coming cycle."""
        if self.turn in (TABLES, ROUTE):
            return self.on_trial if self.turn == ROUTE else NO_ROUTE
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
        if (trial := self.trials[TABLES]).episodes >= _TRIAL_EPISODES:
            self.tables_score, self.trials[TABLES] = trial.score, Trial()
        if (trial := self.trials[ROUTE]).episodes >= _TRIAL_EPISODES or not len(self.on_trial.states):
            if trial.score > self.best_score:
                self.best, self.best_score = self.on_trial, trial.score
            # The best success since the last trial began is tried next.
            self.on_trial = self.next_up if len(self.next_up.states) else self.on_trial
            self.next_up, self.next_up_return, self.trials[ROUTE] = NO_ROUTE, -np.inf, Trial()
            if trial.episodes:
                self._policy.route = self.best if self.best_score > self.tables_score else NO_ROUTE

    def state_dict(self) -> State:
        routes = {name: getattr(self, name).arrays() for name in ("blank", "to_goal", "on_trial", "next_up", "best")}
        names = "next_look", "cycles", "next_up_return", "best_score", "tables_score"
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
