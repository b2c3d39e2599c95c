"""Optimal values of any problem: list the beliefs that it can reach, computation by computation, and work back."""

from collections.abc import Iterator

import numpy as np

from rl_lightning.envs.deliberation.problem import Problem
from rl_lightning.metareasoning.simulation import AT_ONCE, TooManyBeliefs


def require_room(beliefs: float, limit: int, estimated: bool = False) -> None:
    if beliefs > limit:
        need = (
            f"about {beliefs:.1e} beliefs, and the limit is {limit:,}" if estimated else f"more than {limit:,} beliefs"
        )
        raise TooManyBeliefs(
            f"Solving this exactly needs room for {need}. BMPS learns a policy for larger problems. "
            "Raise max_beliefs to solve it anyway, at about 60 bytes each."
        )


class Values:
    """V of a batch of beliefs, if the computation `without` is never made. `n_beliefs` were needed so far.

    A belief is looked up by a linear hash of 64 bits. Among five million, two share one less than once in a million.
    """

    def __init__(self, problem: Problem, max_beliefs: int, without: int | None = None) -> None:
        require_room(problem.estimate_beliefs(), max_beliefs, estimated=True)
        self._problem, self._limit, self._allowed = problem, max_beliefs, np.arange(problem.stop) != without
        self._factors = np.random.default_rng(0).integers(0, 2**63, len(problem.sizes), np.int64) * 2 + 1
        self._small = np.min_scalar_type(problem.sizes.max())
        self._keys, self._values = np.zeros(0, np.int64), np.zeros(0)

    @property
    def n_beliefs(self) -> int:
        return len(self._keys)

    def __call__(self, beliefs: np.ndarray) -> np.ndarray:
        keys = beliefs.astype(np.int64) @ self._factors
        if not self.n_beliefs or (self._keys.take(self._keys.searchsorted(keys), mode="clip") != keys).any():
            self._solve(beliefs)
        return self._values[self._keys.searchsorted(keys)]

    def _moves(self, layer: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """In portions: beliefs, the rows and actions of their computations, and `Problem.successors` of those."""
        at_once = max(AT_ONCE * 64 // (self._problem.stop * layer.shape[1]), 16)
        for start in range(0, len(layer), at_once):
            beliefs = layer[start : start + at_once].astype(np.int64)
            rows, actions = (self._problem.computable(beliefs) & self._allowed).nonzero()
            yield beliefs, rows, actions, *self._problem.successors(beliefs[rows], actions)

    def _next(self, layer: np.ndarray, known: int) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of the beliefs that one more computation leads to, and those beliefs."""
        parts = [(np.zeros(0, np.int64), layer[:0])]
        for *_, later in self._moves(layer):
            parts.append(_merged([(later @ self._factors, later.astype(self._small))]))
            if sum(len(keys) for keys, _ in parts) > 2 * len(parts[0][0]):
                parts = [_merged(parts)]
                require_room(known + len(parts[0][0]), self._limit)
        return _merged(parts)

    def _solve(self, starts: np.ndarray) -> None:
        layers = [_merged([(starts.astype(np.int64) @ self._factors, starts.astype(self._small))])]
        while len(layers[-1][0]):
            require_room(known := sum(len(keys) for keys, _ in layers), self._limit)
            layers.append(self._next(layers[-1][1], known))
        solved = [(layers.pop()[0], np.zeros(0))]
        for keys, layer in reversed(layers):
            (later_keys, later_values), values = solved[-1], []
            for beliefs, rows, actions, moves, chances, later in self._moves(layer):
                expected = np.bincount(moves, chances * later_values[later_keys.searchsorted(later @ self._factors)])
                values.append(self._problem.stop_value(beliefs).astype(float))
                np.maximum.at(values[-1], rows, expected - self._problem.costs[actions])
            solved.append((keys, np.concatenate(values)))
        self._keys, self._values = _merged([(self._keys, self._values), *solved])


def _merged(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    keys, first = np.unique(np.concatenate([keys for keys, _ in parts]), return_index=True)
    return keys, np.concatenate([rows for _, rows in parts])[first]
