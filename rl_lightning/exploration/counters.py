"""Visit counts in restricted spaces, their normalised entropies, and the rarest state and action in one."""

import math
from collections.abc import Sequence

import numpy as np

from rl_lightning.errors import SettingError
from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Rows, Table, find, find_or_add, key_weights
from rl_lightning.kernels import below, inlined, kernel
from rl_lightning.state import Shared, State

Space = tuple[int, ...]

_MOST_SPACES = 2**24
_MOST_JOINT_ACTIONS = 4096
_CHUNK = 2**14
_ILLEGAL = 2**62  # the count of a pair that cannot be a goal
_C_LOG_C = np.arange(4097) * np.log(np.maximum(np.arange(4097), 1))
_GAINS = np.diff(_C_LOG_C)  # of c ln c, when c grows by one


@inlined
def _project(weights: np.ndarray, states: np.ndarray, keys: np.ndarray) -> None:
    """Fill `keys` with those of the states, in the space that has these weights."""
    for j in range(len(states)):
        key = weights[-1]
        for variable in range(states.shape[1]):
            key += weights[variable] * states[j, variable]
        keys[j] = key


@kernel
def _count(
    rows: Rows, weights: np.ndarray, sums: np.ndarray, states: np.ndarray, joint: np.ndarray, found: np.ndarray
) -> None:
    counts = rows.values
    for k in range(len(weights)):
        _project(weights[k], states, found)
        for j in range(len(states)):
            found[j] = find_or_add(rows, found[j])
        for j in range(len(states)):
            c = np.int64(counts[found[j], joint[j]])
            counts[found[j], joint[j]] = c + 1
            sums[k, 1] += _GAINS[c] if c < len(_GAINS) else math.log(c + 0.5) + 1  # within 3e-9
            sums[k, 2] += c == 0
        sums[k, 0] += len(states)


@kernel
def _visits(rows: Rows, weights: np.ndarray, states: np.ndarray, found: np.ndarray) -> None:
    _project(weights, states, found)
    for j in range(len(states)):
        row, found[j] = find(rows, found[j]), 0
        for joint in range(rows.values.shape[1] if row >= 0 else 0):
            found[j] += np.int64(rows.values[row, joint])


@inlined
def _count_if_legal(counts: np.ndarray, row: int, joint: int, masks: np.ndarray, i: int, columns: np.ndarray) -> int:
    for agent in range(columns.shape[1] if masks.shape[1] else 0):
        if not masks[i, columns[joint, agent]]:
            return _ILLEGAL
    return int(np.int64(counts[row, joint])) if row >= 0 else 0


@inlined
def _least_count(counts: np.ndarray, row: int) -> int:
    """Legal or not. It runs on vector instructions, and rules most rows out."""
    if row < 0:
        return 0
    least = counts[row, 0]
    for joint in range(counts.shape[1]):
        least = min(least, counts[row, np.uint64(joint)])
    return int(np.int64(least))


@kernel
def _rarest(
    rows: Rows, columns: np.ndarray, masks: np.ndarray, slots: np.ndarray, found: np.ndarray, stream: np.ndarray
) -> tuple[int, int]:
    """`found` comes with the slots' keys, and is overwritten with their rows."""
    counts = rows.values
    for j in range(len(slots)):  # in a separate pass, the cache misses of many look-ups overlap
        found[j] = find(rows, found[j])
    least, ties = _ILLEGAL, 0
    for j, i in enumerate(slots):
        if _least_count(counts, found[j]) <= least:
            for joint in range(counts.shape[1]):
                count = _count_if_legal(counts, found[j], joint, masks, i, columns)
                ties = (0 if count < least else ties) + (count <= least)
                least = min(least, count)
    ties = below(stream, ties)
    for j, i in enumerate(slots):
        if _least_count(counts, found[j]) <= least:
            for joint in range(counts.shape[1]):
                ties -= _count_if_legal(counts, found[j], joint, masks, i, columns) == least
                if ties < 0:
                    return i, joint
    return -1, -1


class Counters(Shared):
    """For each restricted space, a subset of the variables: how often each projected state met each joint action."""

    def __init__(self, ranges: np.ndarray, action_counts: np.ndarray, count_actions: bool = True) -> None:
        self.ranges, self.action_counts, self.count_actions = ranges, action_counts, count_actions
        counted = action_counts.tolist() if count_actions else []
        if (joint_actions := math.prod(counted)) > _MOST_JOINT_ACTIONS:
            raise SettingError(
                f"The team has {joint_actions:,} joint actions, and counters hold at most {_MOST_JOINT_ACTIONS:,}. "
                "Set count_actions=False."
            )
        self._places = key_weights(counted)
        self._actions = np.array(list(np.ndindex(*counted)), np.int64)  # each joint action, agent by agent
        self._columns = self._actions + np.arange(len(counted)) * action_counts.max()  # the same, within a mask
        self._key_weights = key_weights([*ranges, _MOST_SPACES])
        self.clear()

    def clear(self) -> None:
        self.spaces: list[Space] = []
        self.table = Table(len(self._actions), np.uint32)  # of all spaces: a key includes the space's number
        self._weights = np.zeros((0, len(self.ranges) + 1), np.int64)
        self._sums = np.zeros((0, 3))  # Σ c, Σ c ln c, and the cells where c > 0

    def add_spaces(self, spaces: Sequence[Space]) -> None:
        weights = np.zeros((len(spaces), len(self.ranges) + 1), np.int64)
        for row, space in zip(weights, spaces, strict=True):
            row[list(space)] = self._key_weights[list(space)]
        weights[:, -1] = (len(self.spaces) + np.arange(len(spaces))) * self._key_weights[-1]
        self.spaces += spaces
        self._weights = np.concatenate([self._weights, weights])
        self._sums = np.concatenate([self._sums, np.zeros((len(spaces), 3))])

    def count(self, steps: Steps, slots: np.ndarray, first_space: int = 0) -> None:
        """Count the steps in `slots`, in every space from the given one on."""
        for start in range(0, len(slots), _CHUNK):
            chunk = slots[start : start + _CHUNK]
            joint = steps.action.take(chunk, 0)[:, : len(self._places)] @ self._places
            self._count(steps.state.take(chunk, 0), joint, first_space)

    def count_states(self, states: np.ndarray, first_space: int = 0) -> None:
        """`count` for int32 states [rows, variables] alone, without `count_actions`."""
        for chunk in np.split(states, range(_CHUNK, len(states), _CHUNK)):
            self._count(chunk, np.zeros(len(chunk), np.int64), first_space)

    def _count(self, states: np.ndarray, joint: np.ndarray, first_space: int) -> None:
        weights, sums = self._weights[first_space:], self._sums[first_space:]
        _count(self.table.reserve(len(states) * len(weights)), weights, sums, states, joint, np.empty_like(joint))

    def visits(self, k: int, states: np.ndarray) -> np.ndarray:
        """How often each state's cell of space k was counted."""
        _visits(self.table.rows, self._weights[k], states, found := np.empty(len(states), np.int64))
        return found

    def cells_seen(self, k: int) -> int:
        return int(self._sums[k, 2])

    def entropy(self, k: int, range_free: bool = False) -> float:
        """η = H / ln R of space k, where R counts the possible cells, or if `range_free` the occupied ones."""
        total, c_log_c, occupied = self._sums[k].tolist()
        if occupied <= 1:
            return 0.0 if occupied else 1.0
        sizes = [occupied] if range_free else [len(self._actions), *(self.ranges[i] for i in self.spaces[k])]
        return min(max((math.log(total) - c_log_c / total) / sum(map(math.log, sizes)), 0.0), 1.0)

    def rarest(self, k: int, steps: Steps, slots: np.ndarray, stream: np.ndarray) -> tuple[int, np.ndarray]:
        """A uniform draw among the least counted pairs of a state in `slots` and a legal joint action, tried or not."""
        _project(self._weights[k], steps.state.take(slots, 0), keys := np.empty_like(slots))
        slot, joint = _rarest(self.table.rows, self._columns, steps.action_mask, slots, keys, stream)
        if self.count_actions:
            return slot, self._actions[joint]
        masks = steps.action_mask[slot].reshape(len(self.action_counts), -1)
        legal = [row.nonzero()[0] if len(row) else range(n) for row, n in zip(masks, self.action_counts, strict=True)]
        return slot, np.array([options[below(stream, len(options))] for options in legal])

    def state_dict(self) -> State:
        """Views of the counts."""
        return {"spaces": list(self.spaces), "sums": self._sums, "table": self.table.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.clear()
        self.add_spaces([tuple(space) for space in state["spaces"]])
        self._sums[:] = state["sums"]
        self.table.load_state_dict(state["table"])
