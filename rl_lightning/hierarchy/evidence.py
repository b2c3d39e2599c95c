"""What boards and actions alone show about a grid world: how the player moves, and when an object gives way.

A set of kinds of object is a whole number with a bit for each plane. The *context* of a step is the set that is on the
board. A *pose* is the set of planes, such as a heading, that have only ever been seen on the player's cell.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rl_lightning.state import State

MOST_PLANES = 62
Way = Literal["taken", "passed"]
WAYS: tuple[Way, Way] = ("taken", "passed")


def kinds_in(bits: int) -> Iterator[int]:
    """The planes of a set."""
    return (plane for plane in range(bits.bit_length()) if bits >> plane & 1)


def read(boards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's set [boards, cells], without the player; and the player's cell."""
    planes = boards.reshape(*boards.shape[:2], -1) != 0
    return np.einsum("npc,p->nc", planes[:, 1:], 2 << np.arange(planes.shape[1] - 1)), planes[:, 0].argmax(1)


class Move(NamedTuple):
    """What an action does where nothing is in the way."""

    dy: int
    dx: int
    pose: int


@dataclass
class Attempts:
    """The tries at taking or at passing one kind of object, by context."""

    tries: Counter[int] = field(default_factory=Counter)
    successes: Counter[int] = field(default_factory=Counter)

    @functools.cached_property
    def harmless(self) -> int:
        """The kinds that have been on the board at a success. Any other may be what stands in the way."""
        return functools.reduce(int.__or__, +self.successes, 0)

    def among(self, allowed: int, present: int = 0) -> tuple[int, int]:
        """Successes and tries in the contexts that have all of `present`, and otherwise only what is allowed."""
        contexts = [each for each in self.tries if each & present == present and not each & ~(allowed | present)]
        return sum(self.successes[each] for each in contexts), sum(self.tries[each] for each in contexts)

    def expected(self, context: int) -> bool:
        return bool(self.harmless) and not context & ~self.harmless


class Evidence:
    """Counts steps with `observe`. They take effect at `digest`, so that little is derived anew each step."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        _, self.height, self.width = shape
        self.load_state_dict({"objects": (0, 0), "counts": [[], [], [], []]})

    def state_dict(self) -> State:
        counters = self._moves, self._tries, self._new_moves, self._new_tries
        rows = [np.array([(*key, n) for key, n in each.items()], np.int64).reshape(-1, 6) for each in counters]
        return {"objects": (self.objects, self._new_objects), "counts": rows}

    def load_state_dict(self, state: State) -> None:
        self.objects, self._new_objects = state["objects"]  # the kinds that have been seen away from the player
        counters = (Counter({tuple(key): n for *key, n in np.array(rows).tolist()}) for rows in state["counts"])
        self._moves, self._tries, self._new_moves, self._new_tries = counters
        self._derive()

    def observe(self, boards: np.ndarray, actions: np.ndarray, next_boards: np.ndarray) -> None:
        """Steps, each with the board that it led to. Actions are numbered from 0."""
        (cells, player), (later, moved_to), rows = read(boards), read(next_boards), np.arange(len(boards))
        (y, x), (next_y, next_x) = np.divmod(player, self.width), np.divmod(moved_to, self.width)
        here, context = cells[rows, player], np.bitwise_or.reduce(cells, 1)
        moves = here, actions, next_y - y, next_x - x, later[rows, moved_to]
        self._new_moves.update(zip(*(each.tolist() for each in moves), strict=True))
        cells[rows, player] = 0
        self._new_objects |= int(np.bitwise_or.reduce(cells, None))
        aims = zip((here & ~self.objects).tolist(), actions.tolist(), strict=True)
        dy, dx = np.array([self.facing.get(aim, (0, 0)) for aim in aims], np.int64).reshape(-1, 2).T
        inside = (y + dy >= 0) & (y + dy < self.height) & (x + dx >= 0) & (x + dx < self.width)
        ahead = np.where(inside, player + dy * self.width + dx, player)
        fewer = np.count_nonzero(next_boards[:, 1:], (2, 3)) < np.count_nonzero(boards[:, 1:], (2, 3))
        kinds = cells[rows, ahead]
        taken = kinds & ~later[rows, ahead] & fewer @ (2 << np.arange(fewer.shape[1]))  # and not merely pushed
        tries = kinds, actions, context, taken, kinds * (moved_to == ahead)
        self._new_tries.update(zip(*(each[kinds > 0].tolist() for each in tries), strict=True))

    def digest(self) -> None:
        self.objects = self._new_objects
        self._moves, self._new_moves = self._moves + self._new_moves, Counter()
        self._tries, self._new_tries = self._tries + self._new_tries, Counter()
        self._derive()

    def _derive(self) -> None:
        outcomes: dict[tuple[int, int], Counter[Move]] = defaultdict(Counter)
        for (here, action, dy, dx, there), n in self._moves.items():
            outcomes[here & ~self.objects, action][Move(dy, dx, there & ~self.objects)] += n
        self.moves: dict[tuple[int, int], Move] = {}  # by pose and action
        for aim, seen in outcomes.items():
            self.moves[aim] = max(seen, key=lambda move: (bool(move.dy or move.dx), seen[move], move))
        self.facing = {aim: (dy, dx) for aim, (dy, dx, _) in self.moves.items() if dy or dx}  # what an action aims at
        for (pose, action), move in self.moves.items():
            directions = {each for (own, _), each in self.facing.items() if own == pose}
            if pose and move == (0, 0, pose) and len(directions) == 1:  # such as picking up what lies ahead
                self.facing[pose, action] = directions.pop()
        vars(self).pop("attempts", None)
        self._interest: dict[int, np.ndarray] = {}

    @functools.cached_property
    def attempts(self) -> dict[tuple[int, Way], Attempts]:
        """By kind and way. Once some actions have succeeded, only those count: walking may not pick a key up."""
        rows, useful = [], defaultdict(set)
        for (kinds, action, context, *done), n in self._tries.items():
            for kind in kinds_in(kinds):
                for way, bits in zip(WAYS, done, strict=True):
                    rows.append(((kind, way), action, context & self.objects, n, success := bits >> kind & 1))
                    useful[kind, way].update([action] * success)
        found: dict[tuple[int, Way], Attempts] = defaultdict(Attempts)
        for key, action, context, n, success in rows:
            if action in useful[key] or not useful[key]:
                found[key].tries[context] += n
                found[key].successes[context] += n * success
        return found

    def blocking(self, context: int) -> int:
        """The kinds that the player is not expected to get past."""
        passes = {kind: self.attempts[kind, "passed"] for kind in kinds_in(context)}
        return sum(1 << kind for kind, each in passes.items() if each.tries and not each.expected(context))

    def interest(self, context: int) -> np.ndarray:
        """How much a visit to each kind is worth: most if it was seldom tried in this context, or can now be taken."""
        if context not in self._interest:
            self._interest[context] = weights = np.zeros(MOST_PLANES + 1)
            for kind in kinds_in(context):
                taken, passed = (self.attempts[kind, way] for way in WAYS)
                landmark = passed.expected(context) and not taken.harmless  # a goal, perhaps
                weights[kind] = 1 / (1 + taken.tries[context] / 10) ** 2 + taken.expected(context) + 0.02 * landmark
        return self._interest[context]

    def propose(self, boards: np.ndarray, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each board a kind, drawn by its `interest`, and one of its allowed cells; or −1 if there is none."""
        cells, player = read(boards)
        contexts = np.bitwise_or.reduce(cells, 1) & self.objects
        planes = (
            (boards.reshape(*boards.shape[:2], -1) != 0)
            & allowed
            & (np.arange(cells.shape[1]) != player[:, None, None])
        )
        interest = np.array([self.interest(context)[: planes.shape[1]] for context in contexts.tolist()])
        weights = np.einsum("npc,np->nc", planes, interest / planes.sum(2).clip(1))
        return np.where(weights.any(1), (weights / rng.exponential(size=weights.shape)).argmax(1), -1)
