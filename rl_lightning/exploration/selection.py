"""Which restricted spaces there are, and which one to explore."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from rl_lightning import checks
from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.exploration.counters import Counters, Space
from rl_lightning.exploration.memory import EpisodeRing
from rl_lightning.exploration.variables import Variables
from rl_lightning.kernels import uniform
from rl_lightning.state import Shared, State

_KINDS = ("tree", "levels", "pairs", "full")
_TREE_CANDIDATES = 10


def check_spaces(kind: str | Sequence[Sequence[int]], n: int) -> str | list[Space]:
    """The setting `restricted_spaces` in its plain form, for a state of `n` variables."""
    if isinstance(kind, str) and kind in _KINDS:
        return kind
    lists = isinstance(kind, list | tuple) and kind and all(isinstance(each, list | tuple) and each for each in kind)
    if not lists or not all(i in range(n) for space in kind for i in space):
        wanted = f"one of {', '.join(map(repr, _KINDS))}, or lists of variables from 0 to {n - 1}"
        raise checks.refuse("restricted_spaces", kind, wanted)
    return [tuple(map(int, space)) for space in kind]


def first_spaces(kind: str | list[Space], variables: Variables) -> list[Space]:
    everything = range(len(variables.names))
    spaces: list[Sequence[int]] = [[i] for i in everything]
    if kind == "full":
        spaces = [everything]
    elif kind == "pairs":
        spaces += combinations(everything, 2)
    elif kind == "levels":
        agents, others = variables.of_agents, variables.others
        if not agents:
            raise SettingError(
                "restricted_spaces=\"levels\" needs to know each agent's variables, from the environment's "
                'metadata["agent_variables"]. Or list the spaces yourself, as in [[0], [1], [0, 1]].'
            )
        team = [i for own in agents for i in own]
        spaces += [*agents, others, team, *(own + others for own in agents), everything]
    elif not isinstance(kind, str):
        spaces = list(kind)
    return list(dict.fromkeys(tuple(sorted(set(space))) for space in spaces if space))


def probabilities(
    entropies: ArrayLike, levels: ArrayLike, inverse_temperature: float, level_penalty: float
) -> np.ndarray:
    """In proportion to exp(−β η − λ level)."""
    logits = -inverse_temperature * np.asarray(entropies) - level_penalty * np.asarray(levels)
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


@dataclass
class Selection(Shared):
    """Chooses among the counters' spaces by their entropy, and grows the tree from each winner."""

    counters: Counters
    kind: str | list[Space]
    max_level: int | None = None
    lowest: bool = False
    inverse_temperature: float = 50.0
    level_penalty: float = 0.0
    range_free: bool = False
    chosen: int = 0
    scores: list[float] = field(default_factory=list)  # each space's entropy when it last was a candidate
    wins: list[int] = field(default_factory=list)

    def start(self, variables: Variables) -> None:
        """Add the first spaces, unless there are some."""
        if not self.counters.spaces and not self._add(first_spaces(self.kind, variables)):
            raise SettingError(f"max_level={self.max_level} leaves none of restricted_spaces={self.kind!r}.")

    def _add(self, spaces: list[Space]) -> int:
        known, most = set(self.counters.spaces), self.max_level
        if new := [space for space in spaces if space not in known and (most is None or len(space) - 1 <= most)]:
            self.counters.add_spaces(new)
            self.scores += [0.0] * len(new)  # so that they compete next time
            self.wins += [0] * len(new)
        return len(new)

    def entropy(self, k: int) -> float:
        return self.counters.entropy(k, self.range_free)

    def choose(self, memory: EpisodeRing, stream: np.ndarray) -> None:
        """Set `chosen`. The tree gains each extension of the winner by one variable, counted from the memory."""
        candidates = list(range(len(self.scores)))
        if self.kind == "tree":
            candidates = sorted(candidates, key=self.scores.__getitem__)[:_TREE_CANDIDATES]
        if (first_new := self.choose_among(candidates, stream)) is not None:
            self.counters.count(memory.steps, memory.slots(), first_new)

    def choose_among(self, candidates: list[int], stream: np.ndarray) -> int | None:
        """Set `chosen`. If the tree grows, it returns the first new space, from which on nothing is counted yet."""
        spaces = self.counters.spaces
        for k in candidates:
            self.scores[k] = self.entropy(k)
        entropies, levels = [self.scores[k] for k in candidates], [len(spaces[k]) - 1 for k in candidates]
        chances = probabilities(entropies, levels, self.inverse_temperature, self.level_penalty)
        draw = chances.argmax() if self.lowest else chances.cumsum()[:-1].searchsorted(uniform(stream), "right")
        self.chosen = candidates[draw]
        self.wins[self.chosen] += 1
        first_new, winner = len(spaces), spaces[self.chosen]
        extensions = [tuple(sorted({*winner, i})) for i in range(len(self.counters.ranges))]
        return first_new if self.kind == "tree" and self._add(extensions) else None

    def clear(self) -> None:
        self.counters.clear()
        self.chosen, self.scores, self.wins = 0, [], []

    def _settings(self) -> str:
        return f"restricted_spaces={self.kind!r} and count_actions={self.counters.count_actions}"

    def state_dict(self) -> State:
        """The spaces, and views of their counts."""
        own = {"chosen": self.chosen, "scores": list(self.scores), "wins": list(self.wins)}
        return {"settings": self._settings(), "counters": self.counters.state_dict(), **own}

    def load_state_dict(self, state: State) -> None:
        if state["settings"] != self._settings():
            raise CheckpointError(
                f"The saved counters have {state['settings']}, so they cannot resume with {self._settings()}. "
                "Keep the saved settings, or start a new run from these weights with init_from."
            )
        self.counters.load_state_dict(state["counters"])
        self.chosen, self.scores, self.wins = state["chosen"], list(state["scores"]), list(state["wins"])
