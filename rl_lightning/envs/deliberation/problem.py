"""The rules of a decision problem over beliefs, for batches. The environments and the simulator both follow them."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.errors import SettingError, suggest

WrittenBelief = str | Mapping[Any, Any] | ArrayLike  # its text; rewards by node; outcomes by test; or each arm's (α, β)


class Problem:
    """What the solver, the features, the baselines and BMPS ask of a task. `BeliefEnv(problem)` is its environment.

    A belief is a row of whole numbers, all 0 at the start. Actions below `stop` are computations. A subclass sets the
    five attributes, and writes the five methods that have no default.

    An *instance* is a row of uniform draws, one for each computation that could be made. It fixes their outcomes
    without changing their distribution, whatever belief an episode starts from.
    """

    sizes: np.ndarray  # how many values each entry of a belief can take
    costs: np.ndarray  # of each computation
    stop: int  # the last action, which ends the episode
    horizon: int  # the most computations in an episode
    n_draws: int  # the length of an instance

    def computable(self, beliefs: np.ndarray) -> np.ndarray:
        """Which computations are legal, [batch, stop]."""
        raise NotImplementedError

    def stop_value(self, beliefs: np.ndarray) -> np.ndarray:
        """U: the expected reward of acting now."""
        raise NotImplementedError

    def chances(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The probabilities of each computation's outcomes, [batch, outcomes]."""
        raise NotImplementedError

    def after(self, beliefs: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """The beliefs once the outcomes are seen."""
        raise NotImplementedError

    def made(self, beliefs: np.ndarray) -> np.ndarray:
        """How often each computation has been made, [batch, stop]."""
        raise NotImplementedError

    def myopic_gains(self, beliefs: np.ndarray) -> np.ndarray:
        """[batch, stop]: the expected rise of U from each legal computation."""
        return self.expected_rise(beliefs, self.stop_value)

    def information(self, beliefs: np.ndarray) -> np.ndarray:
        """[batch, stop, 3]: the expected rise of U from a computation, from knowing all that it bears on, and all.

        By default the first stands for the other two.
        """
        return self.myopic_gains(beliefs)[..., None].repeat(3, -1)

    def follow_ups(self, action: int) -> list[int]:
        """The computations that pursue the same matter further, as the blinkered policy sees it."""
        return [action]

    def draw_of(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Which of an instance's draws decides each computation. By default each has an equal share of them."""
        return actions * (self.n_draws // self.stop) + self.made(beliefs)[np.arange(len(beliefs)), actions]

    def payoff(self, beliefs: np.ndarray, instances: np.ndarray) -> np.ndarray:
        """The reward for stopping."""
        return self.stop_value(beliefs)

    def estimate_beliefs(self) -> float:
        """About how many beliefs can be reached, or 0 if that is not known. It lets the solver refuse at once."""
        return 0.0

    def computation_name(self, action: int) -> str:
        return str(action)

    def outcome_names(self, action: int) -> list[str]:
        return [str(i) for i in range(self.chances(self.belief({})[None], np.array([action])).shape[1])]

    def decision_name(self, belief: np.ndarray) -> str:
        """What stopping at this belief does."""
        return "stop"

    def belief(self, given: WrittenBelief) -> np.ndarray:
        """A belief from the form in which users write it, or from its text. By default: outcomes by computation."""
        if isinstance(given, str):
            with suppress(ValueError):
                given = json.loads(given)
        if not isinstance(given, Mapping):
            raise SettingError(f"A belief is a mapping from each test to its outcome or outcomes, not {given!r:.80}.")
        lists = {name: each if isinstance(each, list | tuple) else [each] for name, each in given.items()}
        return self.belief_after((name, outcome) for name, outcomes in lists.items() for outcome in outcomes)

    def encode(self, belief: np.ndarray) -> str:
        """A belief as one line of text."""
        return " ".join(map(str, belief.tolist()))

    def describe(self, belief: np.ndarray) -> str:
        """A belief for people to read."""
        return self.encode(belief)

    def legal(self, beliefs: np.ndarray) -> np.ndarray:
        """The action mask."""
        return np.hstack([self.computable(beliefs), np.ones((len(beliefs), 1), bool)])

    def compute(self, beliefs: np.ndarray, actions: np.ndarray, instances: np.ndarray) -> np.ndarray:
        """The beliefs after a computation on each instance."""
        draws = instances[np.arange(len(beliefs)), self.draw_of(beliefs, actions)]
        return self.after(beliefs, actions, outcome_of(self.chances(beliefs, actions), draws))

    def successors(self, beliefs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each outcome that a computation can have: the row that it comes from, its probability, and the belief."""
        chances = self.chances(beliefs, actions)
        rows, outcomes = chances.nonzero()
        return rows, chances[rows, outcomes], self.after(beliefs[rows], actions[rows], outcomes)

    def expected(self, beliefs: np.ndarray, value: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """[batch, stop]: the expected `value` of the belief after each computation, or −∞ where that is illegal."""
        means = np.full((len(beliefs), self.stop), -np.inf)
        rows, actions = self.computable(beliefs).nonzero()
        if len(rows):
            pairs, chances, later = self.successors(beliefs[rows], actions)
            means[rows, actions] = np.bincount(pairs, chances * value(later))
        return means

    def expected_rise(self, beliefs: np.ndarray, value: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The same, less the present U; and 0 where the computation is illegal."""
        means = self.expected(beliefs, value)
        return np.where(means == -np.inf, 0, means - self.stop_value(beliefs)[:, None])

    def action_named(self, name: object) -> int:
        return _index("test", name, [self.computation_name(action) for action in range(self.stop)])

    def belief_after(self, seen: Iterable[tuple[object, object]]) -> np.ndarray:
        """The belief after computations and their outcomes, both by name and in any order."""
        belief, waiting = np.zeros((1, len(self.sizes)), np.int64), []
        for name, outcome in seen:
            action = self.action_named(name)
            waiting.append((action, _index(f"outcome of {name}", outcome, self.outcome_names(action))))
        while waiting:
            legal = self.computable(belief)[0]
            action, outcome = waiting.pop(legal[[action for action, _ in waiting]].argmax())
            name, actions = self.computation_name(action), np.array([action])
            if not legal[action]:
                made = self.made(belief)[0]
                missing = (i for i in range(self.stop) if not made[i] and action in self.follow_ups(i)[1:])
                first = [self.computation_name(i) for i in missing]
                cause = "that often" if made[action] else f"before {', '.join(first) or 'the tests that it needs'}"
                raise SettingError(f"The test {name} cannot be made {cause}.")
            if not self.chances(belief, actions)[0, outcome]:
                shown = self.outcome_names(action)[outcome]
                raise SettingError(f"The test {name} cannot show {shown}: given the others, its probability is 0.")
            belief = self.after(belief, actions, np.array([outcome]))
        return belief[0]


def _index(kind: str, given: object, names: list[str]) -> int:
    if (name := str(given)) not in names:
        raise SettingError(f"There is no {kind} {name!r:.80} among {', '.join(names):.300}.{suggest(name, names)}")
    return names.index(name)


def outcome_of(chances: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The outcomes that uniform draws pick among `chances` [..., outcomes]."""
    bounds = chances.cumsum(-1)
    return (draws[..., None] * bounds[..., -1:] >= bounds).sum(-1)


def distinct(beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different rows, and where each row is among them."""
    small = np.ascontiguousarray(beliefs, np.min_scalar_type(beliefs.max(initial=0)))
    keys = small.view(f"V{small.itemsize * small.shape[1]}").ravel() if small.shape[1] else np.zeros(len(small))
    _, first, where = np.unique(keys, return_index=True, return_inverse=True)
    return beliefs[first], where
