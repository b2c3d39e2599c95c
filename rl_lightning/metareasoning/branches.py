"""A problem as interchangeable branches, the root's subtrees or the arms, of which stopping takes the best.

Beliefs about a branch fall into *classes* that have the same worth and the same futures.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rl_lightning.envs.deliberation.arms import Bandit
from rl_lightning.envs.deliberation.tree import Tree

Move = tuple[tuple[int, float], ...]  # a computation: the classes that it leads to, with their probabilities
_Subtree = tuple[int, tuple["_Subtree", ...]]  # a node's belief, and its children in order


class Classes(NamedTuple):
    """Arrays over the classes. Class 0 stands for a branch that can no longer matter."""

    worth: np.ndarray
    lowest: np.ndarray  # in any future
    highest: np.ndarray
    spent: np.ndarray  # computations that count towards the horizon
    first_move: np.ndarray  # class c has the moves from first_move[c] to first_move[c + 1]
    successors: np.ndarray  # [moves, outcomes]
    chances: np.ndarray


def _classes(rows: list[tuple[float, float, float, int]], moves: list[list[Move]]) -> Classes:
    flat = [move for some in moves for move in some]
    table = np.zeros((2, len(flat), max(map(len, flat))))
    for i, move in enumerate(flat):
        table[:, i, : len(move)] = np.transpose(move)
    worth, lowest, highest, spent = np.array([(-np.inf, -np.inf, -np.inf, 0), *rows]).T.copy()
    first = np.cumsum([0, 0, *map(len, moves)])
    return Classes(worth, lowest, highest, spent.astype(np.int64), first, table[0].astype(np.int64), table[1])


class Arms:
    """Each (α, β) is a class."""

    def __init__(self, bandit: Bandit) -> None:
        pairs = [(a, spent + 2 - a) for spent in range(bandit.max_samples + 1) for a in range(1, spent + 2)]
        number = self._number = {pair: i for i, pair in enumerate(pairs, 1)}
        rows = [(bandit.worth(a, b), -np.inf, np.inf, a + b - 2) for a, b in pairs]
        moves: list[list[Move]] = [
            [((number[a + 1, b], a / (a + b)), (number[a, b + 1], b / (a + b)))] if (a + 1, b) in number else []
            for a, b in pairs
        ]
        self.classes = _classes(rows, moves)

    @staticmethod
    def count(bandit: Bandit) -> int:
        """The beliefs about one arm."""
        return math.comb(bandit.max_samples + 2, 2)

    def classify(self, beliefs: np.ndarray) -> np.ndarray:
        """[batch, arms]"""
        return np.array([[self._number[a, b] for a, b in row] for row in (beliefs.reshape(len(beliefs), -1, 2) + 1)])


class Subtrees:
    """Sibling subtrees are sorted, and beliefs whose clicks lead to the same classes are merged."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._size = tree, tree.horizon // tree.branching[0]
        self._expected = [[sum(v * p for v, p in prior), *(v for v, _ in prior)] for prior in tree.priors]
        self._of_subtree: dict[_Subtree, int] = {}
        self._of_belief: dict[bytes, int] = {}
        self._of_signature: dict[tuple[float, frozenset[Move]], int] = {}
        self._rows: list[tuple[float, float, float, int]] = []
        self._moves: list[list[Move]] = []
        self._class_of(self._nest(iter([0] * self._size), 0))
        self.classes = _classes(self._rows, self._moves)

    @staticmethod
    def count(tree: Tree) -> int:
        """The beliefs about one branch, once siblings are sorted; or any number from 10¹⁸ up, if they are more."""
        count = len(tree.priors[-1]) + 1
        for prior, children in zip(tree.priors[-2::-1], tree.branching[:0:-1], strict=True):
            count = min((len(prior) + 1) * math.comb(count + children - 1, children), 10**18)
        return count

    def _nest(self, entries: Iterator[int], depth: int) -> _Subtree:
        own, children = next(entries), (*self._tree.branching, 0)[depth + 1]
        return own, tuple(sorted(self._nest(entries, depth + 1) for _ in range(children)))

    def _worth(self, subtree: _Subtree, depth: int) -> float:
        own, children = subtree
        return self._expected[depth][own] + max((self._worth(child, depth + 1) for child in children), default=0)

    def _clicks(self, subtree: _Subtree, depth: int) -> Iterator[list[tuple[_Subtree, float]]]:
        own, children = subtree
        if not own:
            yield [((k, children), chance) for k, (_, chance) in enumerate(self._tree.priors[depth], 1)]
        for i, child in enumerate(children):
            others = children[:i] + children[i + 1 :]
            for click in self._clicks(child, depth + 1) if child not in children[:i] else ():
                yield [((own, tuple(sorted((*others, after)))), chance) for after, chance in click]

    def _class_of(self, subtree: _Subtree) -> int:
        if subtree not in self._of_subtree:
            moves: dict[Move, Move] = {}
            for click in self._clicks(subtree, 0):
                chances: dict[int, float] = defaultdict(float)
                for after, chance in click:
                    chances[self._class_of(after)] += chance
                move = tuple(sorted(chances.items()))
                moves[tuple((successor, round(chance, 14)) for successor, chance in move)] = move
            worth = self._worth(subtree, 0)
            if (signature := (round(worth, 12), frozenset(moves))) not in self._of_signature:
                futures = [self._rows[successor - 1] for move in moves for successor, _ in move]
                lowest, highest = min([worth, *(f[1] for f in futures)]), max([worth, *(f[2] for f in futures)])
                self._rows.append((worth, lowest, highest, 0))
                self._moves.append(list(moves.values()))
                self._of_signature[signature] = len(self._rows)
            self._of_subtree[subtree] = self._of_signature[signature]
        return self._of_subtree[subtree]

    def classify(self, beliefs: np.ndarray) -> np.ndarray:
        """[batch, branches]"""
        found = []
        for branch in beliefs[:, 1:].reshape(-1, self._size):
            if (key := branch.tobytes()) not in self._of_belief:
                self._of_belief[key] = self._of_subtree[self._nest(iter(branch.tolist()), 0)]
            found.append(self._of_belief[key])
        return np.array(found).reshape(len(beliefs), -1)
