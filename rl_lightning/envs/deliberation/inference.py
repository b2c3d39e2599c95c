"""Exact inference over discrete unknowns, by listing the joint states of those that are linked."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

MOST_STATES = 2**16  # of a cluster
EXACT_STATES, SAMPLES = 4096, 512  # of a block
_MOST_CELLS = 2**21  # of an array that is computed at once
_NEVER = -1e30  # log 0, which a count of 0 must still cancel


class Table(NamedTuple):
    """Numbers for each combination of some unknowns' values, in C order. Probabilities have one more axis, the last."""

    unknowns: tuple[int, ...]
    numbers: tuple[float, ...]


def linked(n: int, sets: Iterable[Sequence[int]]) -> list[list[int]]:
    """The numbers below n in groups, so that each set lies within one."""
    group = np.arange(n)
    for members in filter(len, sets):
        group[np.isin(group, group[list(members)])] = group[list(members)].min()
    return [np.flatnonzero(group == each).tolist() for each in np.unique(group)]


def shares(rows: np.ndarray, cells_each: int) -> list[np.ndarray]:
    """The rows in portions whose working arrays stay small."""
    return np.array_split(rows, max(min(len(rows) * cells_each // _MOST_CELLS + 1, len(rows)), 1))


class Cluster:
    """Unknowns that depend on each other, or share a test or a table. Clusters stay independent whatever is seen."""

    def __init__(
        self,
        sizes: dict[int, int],
        priors: Sequence[Table],
        tests: Sequence[Table],
        payoffs: Sequence[Sequence[Table]],
        test_of: np.ndarray,
    ) -> None:
        """`sizes` has the members' numbers of values. The rest is the whole problem's."""
        states = math.prod(sizes.values())
        value_of = dict(zip(sizes, np.unravel_index(np.arange(states), list(sizes.values())), strict=True))

        def spread(table: Table) -> np.ndarray:
            """[states, the table's last axis]"""
            numbers = np.reshape(table.numbers, [*(sizes[i] for i in table.unknowns), -1])
            return np.broadcast_to(numbers[tuple(value_of[i] for i in table.unknowns)], (states, numbers.shape[-1]))

        self.likelihoods = {t: spread(test) for t, test in enumerate(tests) if test.unknowns[0] in sizes}
        self._columns = np.flatnonzero(np.isin(test_of, list(self.likelihoods)))
        self._log_prior = sum(_log(spread(priors[i])[np.arange(states), value_of[i]]) for i in sizes)
        self._log_likelihood = _log(np.hstack([np.zeros((states, 0)), *self.likelihoods.values()])).T
        self.payoffs = np.zeros((states, len(payoffs)))
        for decision, tables in enumerate(payoffs):
            for table in (table for table in tables if sizes.keys() & table.unknowns):
                self.payoffs[:, decision] += spread(table)[:, 0]

    def _logs(self, beliefs: np.ndarray) -> np.ndarray:
        return self._log_prior + beliefs[:, self._columns].astype(float) @ self._log_likelihood

    def possible(self, beliefs: np.ndarray) -> np.ndarray:
        return np.hstack([self._logs(share).max(1) > _NEVER / 2 for share in shares(beliefs, len(self.payoffs))])

    def posterior(self, beliefs: np.ndarray) -> np.ndarray:
        """[batch, states]"""
        logs = self._logs(beliefs)
        weights = np.exp(logs - logs.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def mean(self, beliefs: np.ndarray, by_state: np.ndarray) -> np.ndarray:
        """The posterior mean of [states, n], as [batch, n]."""
        return np.vstack([self.posterior(share) @ by_state for share in shares(beliefs, len(by_state))])


def _log(chances: np.ndarray) -> np.ndarray:
    return np.log(chances, out=np.full(chances.shape, _NEVER), where=chances > 0)


class Block:
    """Clusters that share decisions, and those decisions. Blocks' best payoffs are independent of each other.

    Several clusters with over `EXACT_STATES` joint states are sampled, from one fixed Latin hypercube.
    """

    def __init__(self, clusters: list[Cluster], decisions: np.ndarray, constants: np.ndarray) -> None:
        self.clusters, self.decisions, self._constants = clusters, decisions, constants[None, decisions]
        sizes = [len(cluster.payoffs) for cluster in clusters]
        self.exact = len(sizes) < 2 or math.prod(sizes) <= EXACT_STATES
        if self.exact:
            payoffs = self._constants
            for cluster in clusters:
                payoffs = (payoffs[:, None] + cluster.payoffs[:, decisions]).reshape(-1, len(decisions))
            self._best, self.cells = payoffs.max(1)[None], len(payoffs)
        else:
            strata = (np.arange(SAMPLES) + 0.5) / SAMPLES
            self._draws = np.random.default_rng(0).permuted(np.tile(strata, (len(sizes), 1)), axis=1)
            self.cells = SAMPLES * max(len(decisions), *sizes)

    def outlook(self, posteriors: dict[Cluster, np.ndarray], n: int) -> tuple[np.ndarray, np.ndarray]:
        """The best payoff once the unknowns are known: its values [1 or n, k], and their probabilities [n, k]."""
        if self.exact:
            chances = np.ones((n, 1))
            for cluster in self.clusters:
                chances = (chances[..., None] * posteriors[cluster][:, None]).reshape(n, -1)
            return self._best, chances
        payoffs = self._constants
        for cluster, draws in zip(self.clusters, self._draws, strict=True):
            states = (draws[:, None] >= posteriors[cluster].cumsum(1)[:, None]).sum(-1)
            payoffs = payoffs + cluster.payoffs[:, self.decisions][states]
        return payoffs.max(-1), np.full((n, SAMPLES), 1 / SAMPLES)


def expected_maximum(outlooks: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """E[max] of independent variables, each given as by `Block.outlook`. The maximum's CDF is the product of theirs."""
    rows = max(len(values) for values, _ in outlooks)
    values = np.hstack([np.broadcast_to(each, (rows, each.shape[1])) for each, _ in outlooks])
    owners = np.repeat(np.arange(len(outlooks)), [each.shape[1] for each, _ in outlooks])
    order, cdf = values.argsort(1), np.ones((1, 1))
    chances = np.take_along_axis(np.hstack([each for _, each in outlooks]), order, 1)
    for owner in range(len(outlooks)):
        cdf = cdf * (chances * (owners[order] == owner)).cumsum(1)
    return (np.diff(cdf, prepend=0) * np.take_along_axis(values, order, 1)).sum(1)
