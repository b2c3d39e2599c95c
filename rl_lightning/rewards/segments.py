"""Cuts training's episodes into the segments that a teacher compares."""

from collections import defaultdict, deque

import numpy as np

from rl_lightning.batch import Batch, map_leaves
from rl_lightning.core.output.video import Film
from rl_lightning.state import State

_FIELDS = ("observation", "action", "reward")
_MOST_CLIPS = 40


class SegmentPool:
    """The latest segments. Each has `observation`, `action` and `reward`, [steps, ...], and the flag `terminated`.

    None spans two episodes. One is shorter than `length` only if a termination ends it, or if it is a whole episode.
    """

    def __init__(self, length: int, capacity: int) -> None:
        self.length, self.segments = length, deque[Batch](maxlen=capacity)
        self.filmed = deque[tuple[Batch, Film]](maxlen=min(capacity, _MOST_CLIPS))  # which a person can be shown
        self.clips_wanted = 0
        self._running: dict[int, list[Batch]] = defaultdict(list)
        self._films: dict[int, Film] = {}
        self._past_start: set[int] = set()  # the environments whose episode has had a segment

    @property
    def filming(self) -> bool:
        """Whether `add` has a use for pictures."""
        return bool(self._films) or self.clips_wanted > 0

    def add(self, step: Batch, pictures: list[tuple] | None = None) -> None:
        """Take a step of the vector environment, and what a screen would be given of each environment after it."""
        fields = Batch({name: step[name] for name in _FIELDS})
        for env in step.get("valid", np.ones(len(step.reward), bool)).nonzero()[0].tolist():
            rows = self._running[env]
            if pictures and not rows and self.clips_wanted > 0:
                self._films[env], self.clips_wanted = Film(), self.clips_wanted - 1
            if pictures and env in self._films:
                self._films[env](*pictures[env])
            rows.append(fields.take(env))
            terminated, over = bool(step.terminated[env]), step.terminated[env] or step.truncated[env]
            if over or len(rows) == self.length:
                self._close(env, terminated)
                (self._past_start.discard if over else self._past_start.add)(env)

    def _close(self, env: int, terminated: bool) -> None:
        rows, film = self._running.pop(env), self._films.pop(env, None)
        if len(rows) < self.length and not terminated and env in self._past_start:
            self.clips_wanted += film is not None
            return
        self.segments.append(segment := Batch(_stacked(rows), terminated=terminated))
        if film is not None:
            self.filmed.append((segment, film))

    def state_dict(self) -> State:
        running = [(env, _stacked(rows)) for env, rows in self._running.items()]
        return {"segments": list(map(dict, self.segments)), "running": running, "past_start": sorted(self._past_start)}

    def load_state_dict(self, state: State) -> None:
        self.segments.clear()
        self.segments.extend(map(Batch, state["segments"]))
        self._running.clear()
        for env, rows in state["running"]:
            self._running[env] = [Batch(rows).take(i) for i in range(len(rows["reward"]))]
        self._past_start, self._films = set(state["past_start"]), {}


def _stacked(rows: list[Batch]) -> State:
    return {name: map_leaves(lambda *each: np.stack(each), *(row[name] for row in rows)) for name in _FIELDS}
