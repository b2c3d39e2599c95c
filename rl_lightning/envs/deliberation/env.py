"""The problems over beliefs, as Gymnasium environments."""

from collections.abc import Sequence
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning import checks, settings
from rl_lightning.envs.deliberation.arms import Bandit, Stopping
from rl_lightning.envs.deliberation.decision import Decision
from rl_lightning.envs.deliberation.descriptions import read_problem
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief
from rl_lightning.envs.deliberation.tree import Tree, make_tree
from rl_lightning.envs.interface import Choice, Options, ResetResult, StepResult
from rl_lightning.envs.text import TextEnv, TextMode
from rl_lightning.errors import SettingError

# A masked action costs as much as a computation, and changes nothing. This many of them truncate an episode.
MOST_MASKED_ACTIONS = 100


class BeliefEnv(TextEnv):
    """Observes the belief. A computation gives a reward of −cost, and the last action stops.

    `reset(options={"belief": ...})` starts from any belief, and draws only what is still hidden.
    """

    def __init__(
        self,
        problem: Problem,
        start_beliefs: Sequence[WrittenBelief] | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        super().__init__(render_mode)
        self.problem = problem
        pool = checks.list_of(lambda _, given: problem.belief(given))("start_beliefs", start_beliefs or [{}])
        self.start_beliefs = np.array(pool)
        self.observation_space = spaces.MultiDiscrete(problem.sizes)
        self.action_space = spaces.Discrete(problem.stop + 1)
        self._belief, self._instance = self.start_beliefs[:1], np.zeros((1, problem.n_draws + 1))
        self._wasted = 0

    def instances(self, episodes: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The start beliefs and the instances that `reset` draws from `seed`, `seed + 1`, and so on."""
        draws = np.empty((episodes, self._instance.size))
        for i, row in enumerate(draws):
            np.random.default_rng(seed + i).random(out=row)
        return self._starts(draws), draws

    def _starts(self, draws: np.ndarray) -> np.ndarray:
        return self.start_beliefs[(draws[:, -1] * len(self.start_beliefs)).astype(np.int64)]

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[np.ndarray]:
        super().reset(seed=seed)
        self._instance, self._wasted = self.np_random.random(self._instance.shape), 0
        given = (options or {}).get("belief")
        self._belief = self._starts(self._instance) if given is None else self.problem.belief(given)[None]
        return self._seen()

    def step(self, action: Choice) -> StepResult[np.ndarray]:
        problem = self.problem
        if np.ndim(action) or action not in range(problem.stop + 1):
            raise checks.refuse("The action", action, f"a whole number from 0 to {problem.stop}")
        stops = bool(action == problem.stop)
        reward = problem.payoff(self._belief, self._instance)[0] if stops else -problem.costs[int(action)]
        if not problem.legal(self._belief)[0, int(action)]:
            self._wasted += 1
        elif not stops:
            self._belief = problem.compute(self._belief, np.array([int(action)]), self._instance)
        observation, info = self._seen()
        return observation, float(reward), stops, self._wasted >= MOST_MASKED_ACTIONS, info

    def _seen(self) -> ResetResult[np.ndarray]:
        self.show()
        return self._belief[0].copy(), {"action_mask": self.problem.legal(self._belief)[0].astype(np.int8)}

    def encode(self, belief: WrittenBelief | None = None) -> str:
        """The text of a belief, or of an observation; by default of the present one."""
        belief = self._belief[0] if belief is None else belief
        return self.problem.encode(belief if isinstance(belief, np.ndarray) else self.problem.belief(belief))

    def describe(self) -> str:
        value = self.problem.stop_value(self._belief)[0]
        return f"{self.problem.describe(self._belief[0])}\nStopping is worth {round(value, 9) + 0:g}."


class MouselabEnv(BeliefEnv):
    """Action i clicks node i and shows its reward. The last action walks the best path, as far as it is known."""

    problem: Tree

    @settings.checked
    def __init__(
        self,
        preset: str | None = None,
        cost: settings.NonNegative = 1.0,
        branching: Annotated[Sequence[int], checks.list_of(checks.count)] | None = None,
        priors: Sequence[Sequence[tuple[float, float]]] | None = None,
        true_payoff: bool = False,
        start_beliefs: Sequence[Any] | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        """
        Args:
            preset: A named tree. Default: constant_high.
            cost: Of one click.
            branching: For a tree of your own, the children of each node at each depth.
            priors: For each depth, its (value, probability) pairs.
            true_payoff: Stopping's reward is the path's true sum, averaged over tied paths, not its expectation.
            start_beliefs: Each episode starts from one of these: mappings from node to reward, or their texts.
            render_mode: "ansi" or "human".
        """
        super().__init__(make_tree(cost, preset, branching, priors, true_payoff), start_beliefs, render_mode)

    @property
    def revealed(self) -> dict[int, float]:
        """The reward of each clicked node."""
        return self.problem.revealed(self._belief[0])

    def decode(self, text: str) -> dict[int, float]:
        return self.problem.revealed(self.problem.belief(text))


class BanditEnv(BeliefEnv):
    """Action i samples arm i. The last action takes the arm with the best posterior mean, which is its reward."""

    @settings.checked
    def __init__(
        self,
        n_arms: Annotated[int, checks.whole(2)] = 3,
        cost: settings.NonNegative = 0.01,
        max_samples: settings.Count = 25,
        start_beliefs: Sequence[Any] | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        super().__init__(Bandit(cost, n_arms, max_samples), start_beliefs, render_mode)


class StoppingEnv(BeliefEnv):
    """Action 0 tosses a coin of unknown bias, and action 1 bets on its likelier side."""

    @settings.checked
    def __init__(
        self,
        cost: settings.NonNegative = 0.01,
        max_samples: settings.Count = 29,
        start_beliefs: Sequence[Any] | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        super().__init__(Stopping(cost, 1, max_samples), start_beliefs, render_mode)


class DecisionEnv(BeliefEnv):
    """Action i makes the problem's i-th test. The last action takes the decision with the best expected payoff."""

    problem: Decision

    @settings.checked
    def __init__(
        self,
        problem: Any = "wildcatter",
        start_beliefs: Sequence[Any] | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        """
        Args:
            problem: A mapping with `unknowns`, `tests` and `decisions`, the path of a YAML file, or an example's name.
            start_beliefs: Each episode starts from one of these: mappings from a test to its outcome or outcomes.
            render_mode: "ansi" or "human".
        """
        super().__init__(read_problem(problem), start_beliefs, render_mode)
        self.layout = {"observation": [f"{test.name}={each}" for test in self.problem.tests for each in test.outcomes]}

    def step(self, action: Choice) -> StepResult[np.ndarray]:
        observation, reward, stops, truncated, info = super().step(action)
        named = {"decision": self.problem.decision_name(observation)} if stops else {}
        return observation, reward, stops, truncated, info | named


def belief_env(env: gym.Env | gym.vector.VectorEnv) -> BeliefEnv:
    """The environment inside any wrappers. Refuses other kinds."""
    if not isinstance(found := getattr(env, "unwrapped", env), BeliefEnv):
        raise SettingError(f"This needs a Decision, Mouselab, Bandit or Stopping environment, not {env!r:.100}.")
    return found
