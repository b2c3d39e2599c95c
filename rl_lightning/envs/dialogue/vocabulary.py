"""The system's actions: every single act that a dialogue can need, then the sets that people used most."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from rl_lightning.envs.dialogue.ontology import NONE, SINGLE_ACTS, Action, SystemAct

SIZE = 300


class Vocabulary:
    """Numbers the actions, given the system's turns in the training dialogues."""

    def __init__(self, turns: Iterable[Action]) -> None:
        singles: list[Action] = [(act,) for act in SINGLE_ACTS]
        counts = Counter(turns)
        others = sorted(counts.keys() - {(), *singles}, key=lambda action: (-counts[action], action))
        self.actions = tuple(singles + others)[:SIZE]
        self._nearest: dict[Action, int | None] = {action: index for index, action in enumerate(self.actions)}
        self._holders: dict[SystemAct, list[int]] = {}
        for index, action in enumerate(self.actions):
            for act in action:
                self._holders.setdefault(act, []).append(index)

    def nearest(self, action: Action) -> int | None:
        """The first entry with the highest Jaccard overlap; None if no entry shares an act with the action."""
        if action not in self._nearest:
            shared = Counter(index for act in action for index in self._holders.get(act, ()))
            overlap = {index: n / (len(action) + len(self.actions[index]) - n) for index, n in sorted(shared.items())}
            self._nearest[action] = max(overlap, key=overlap.__getitem__, default=None)
        return self._nearest[action]

    def names(self) -> list[str]:
        """Each action in words, such as `hotel-book + hotel-inform-name`."""
        return [" + ".join("-".join(act).removesuffix(f"-{NONE}") for act in action) for action in self.actions]

    def labels(self) -> np.ndarray:
        """Each action's class for its set of domains, of intents and of slots: [actions, 3]."""
        columns = [list(map(sorted(set(sets)).index, sets)) for sets in self._levels()]
        return np.stack(columns, axis=1).astype(np.int64)

    def features(self) -> np.ndarray:
        """Each action's domains, intents and slots as three multi-hot segments: [actions, width]."""
        segments = []
        for sets in self._levels():
            known = sorted({member for members in sets for member in members})
            segments.append([[member in members for member in known] for members in sets])
        return np.concatenate(segments, axis=1).astype(np.float32)

    def _levels(self) -> list[list[tuple[str, ...]]]:
        return [[tuple(sorted({act[level] for act in action})) for action in self.actions] for level in range(3)]
