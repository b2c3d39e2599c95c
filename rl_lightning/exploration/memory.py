"""A ring of whole episodes."""

from typing import NamedTuple

import numpy as np

from rl_lightning.errors import CheckpointError
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Rows, Table, find, find_or_add
from rl_lightning.kernels import below, copy_entries, kernel
from rl_lightning.state import Shared, State


class Ring(NamedTuple):
    """The memory as kernels take it. Steps are numbered as they come, and step n is in slot n % capacity.

    An episode is identified by the number of its first step, which is any of its steps' number less that step's time.
    """

    steps: Steps
    span: np.ndarray  # the number of the oldest step, and of the next to come
    drawable: np.ndarray  # a second ring: the numbers of the steps that draws may return
    drawable_span: np.ndarray


@kernel
def _add_episode(ring: Ring, new: Steps, first: int, end: int, wanted: np.ndarray) -> None:
    held, span, drawable, drawable_span = ring
    capacity = len(drawable)
    end = min(end, first + capacity)
    while end > first and not wanted[end - 1]:
        end -= 1
    # Whole episodes leave, so every step that stays can be traced back to its episode's start.
    while span[0] < span[1] and (span[1] + end - first - span[0] > capacity or held.time[span[0] % capacity] > 0):
        span[0] += 1
    while drawable_span[0] < drawable_span[1] and drawable[drawable_span[0] % capacity] < span[0]:
        drawable_span[0] += 1
    for i in range(first, end):
        slot = span[1] % capacity
        held.time[slot], held.key[slot], held.next_key[slot] = new.time[i], new.key[i], new.next_key[i]
        held.reward[slot], held.terminated[slot], held.success[slot] = new.reward[i], new.terminated[i], new.success[i]
        copy_entries(new.state, i, held.state, slot)
        copy_entries(new.action, i, held.action, slot)
        copy_entries(new.action_mask, i, held.action_mask, slot)
        copy_entries(new.next_action_mask, i, held.next_action_mask, slot)
        if wanted[i]:
            drawable[drawable_span[1] % capacity] = span[1]
            drawable_span[1] += 1
        span[1] += 1


@kernel
def _add(ring: Ring, new: Steps, wanted: np.ndarray, success_copies: int) -> None:
    first = 0
    for end in range(1, len(wanted) + 1):
        if end == len(wanted) or new.time[end] == 0:
            for _ in range(success_copies if new.success[end - 1] else 1):
                _add_episode(ring, new, first, end, wanted)
            first = end


@kernel
def _draw(size: int, taken: np.ndarray, picks: np.ndarray, stream: np.ndarray) -> None:
    """Fill `picks` with numbers below `size`: distinct ones (by Floyd's algorithm) if `taken` has a bit for each."""
    for i in range(len(picks)):
        if len(taken):
            last = size - len(picks) + i
            pick = below(stream, last + 1)
            picks[i] = pick = last if taken[pick >> 3] >> (pick & 7) & 1 else pick
            taken[pick >> 3] |= 1 << (pick & 7)
        else:
            picks[i] = below(stream, size)


@kernel
def _earliest_visit(index: Rows, previous: np.ndarray, ring: Ring, linked: int, key: int) -> int:
    """The slot of the visit with the lowest time, the latest of several; or -1.

    Steps from `linked` on are indexed first. The index holds, for each state, one more than the numbers of its latest
    and of its best visit. If the best has left the ring, the chain of `previous` visits gives the next best.
    """
    keys, times, oldest, capacity, known = ring.steps.key, ring.steps.time, ring.span[0], len(previous), index.values
    for number in range(linked, ring.span[1]):
        slot = number % capacity
        row = find_or_add(index, keys[slot])
        previous[slot], best = known[row, 0] - 1, known[row, 1] - 1
        known[row, 0] = number + 1
        if previous[slot] < oldest or (best >= oldest and times[slot] <= times[best % capacity]):
            known[row, 1] = number + 1
    row = find(index, key)
    if row < 0 or known[row, 0] - 1 < oldest:
        return -1
    if known[row, 1] - 1 < oldest:
        best = number = known[row, 0] - 1
        while number >= oldest:
            if times[number % capacity] < times[best % capacity]:
                best = number
            number = previous[number % capacity]
        known[row, 1] = best + 1
    return (known[row, 1] - 1) % capacity


class EpisodeRing(Shared):
    """The latest episodes of a team, in one ring. Its methods return slots, which index `steps`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._ring = Ring(Steps.zeros(0, 0, 0), np.zeros(2, np.int64), np.zeros(0, np.int64), np.zeros(2, np.int64))
        self._index, self._previous, self._linked = Table(2, np.int64), np.zeros(0, np.int64), 0

    @property
    def steps(self) -> Steps:
        """Every slot, in use or not."""
        return self._ring.steps

    def __len__(self) -> int:
        return int(self._ring.span[1] - self._ring.span[0])

    def nbytes(self, example: Steps) -> int:
        """The size of the full memory, for steps like these."""
        return self.capacity * (sum(array.nbytes for array in example.like(1)) + 16)

    def _allocate(self, example: Steps) -> None:
        self._ring = self._ring._replace(steps=example.like(self.capacity), drawable=np.zeros(self.capacity, np.int64))
        self._previous = np.zeros(self.capacity, np.int64)

    def add(self, steps: Steps, wanted: np.ndarray | None = None, success_copies: int = 1) -> None:
        """Store whole episodes, and successful ones `success_copies` times.

        A step that is not `wanted` is never drawn. It is kept only if it leads to one that is, to keep the path whole.
        """
        if not len(self._ring.drawable):
            self._allocate(steps)
        _add(self._ring, steps, np.ones(len(steps.time), bool) if wanted is None else wanted, success_copies)

    def slots(self) -> np.ndarray:
        """All steps, oldest first."""
        return np.arange(*self._ring.span) % self.capacity

    def sample(self, n: int, stream: np.ndarray, replace: bool = True) -> np.ndarray:
        """Uniform draws. Without replacement there are `n`, or all if there are fewer."""
        first, end = self._ring.drawable_span.tolist()
        picks = np.arange(n if replace and end > first else min(n, end - first))
        if replace or n < end - first:
            _draw(end - first, np.zeros(0 if replace else (end - first) // 8 + 1, np.uint8), picks, stream)
        return self._ring.drawable[(first + picks) % self.capacity] % self.capacity

    def backwards_from(self, key: int) -> np.ndarray:
        """The visit to a state that came earliest in its episode, and then the steps that led to it, last first."""
        oldest, end = self._ring.span.tolist()
        first, self._linked = max(self._linked, oldest), end
        slot = _earliest_visit(self._index.reserve(end - first), self._previous, self._ring, first, key)
        return np.arange(slot, slot - self.steps.time[slot] - 1, -1) % self.capacity if slot >= 0 else np.arange(0)

    def state_dict(self) -> State:
        """Views of the slots that have been written."""
        steps, span, drawable, drawable_span = self._ring
        used = {"steps": steps.take(slice(span[1]))._asdict(), "drawable": drawable[: drawable_span[1]]}
        return {"capacity": self.capacity, "span": span, "drawable_span": drawable_span, **used}

    def load_state_dict(self, state: State) -> None:
        if state["capacity"] != self.capacity:
            raise CheckpointError(
                f"The saved memory has capacity {state['capacity']}, so it cannot resume with {self.capacity}. "
                "Keep the saved buffer_size, or start a new run from these weights with init_from."
            )
        self.clear()
        if state["span"][1]:
            steps = Steps(**state["steps"])
            self._allocate(steps)
            saved = [*steps, state["span"], state["drawable"], state["drawable_span"]]
            for ours, theirs in zip([*self.steps, *self._ring[1:]], saved, strict=True):
                ours[: len(theirs)] = theirs
