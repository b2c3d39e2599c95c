"""A memory of whole episodes."""

from collections import defaultdict, deque

import numpy as np

from rl_lightning.batch import Batch
from rl_lightning.errors import SettingError
from rl_lightning.settings import Count, checked


class EpisodeMemory:
    """The latest finished episodes of a vector environment, first in, first out.

    It takes the steps that `Memory` takes. Each of `episodes` is a `Batch` of the same fields, [length, ...].
    """

    @checked
    def __init__(self, capacity: Count) -> None:
        """`capacity` counts episodes."""
        self.episodes: deque[Batch] = deque(maxlen=capacity)
        self._running: dict[int, list[Batch]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.episodes)

    def add(self, step: Batch) -> None:
        for env in step.get("valid", np.ones(len(step["reward"]), bool)).nonzero()[0].tolist():
            self._running[env].append(step.take([env]))
            if step["terminated"][env] or step["truncated"][env]:
                self.episodes.append(Batch.join(self._running.pop(env)))

    def sample(self, rng: np.random.Generator) -> Batch:
        """One episode, drawn uniformly."""
        if not self.episodes:
            raise SettingError("Cannot sample before an episode has ended.")
        return self.episodes[rng.integers(len(self.episodes))]
