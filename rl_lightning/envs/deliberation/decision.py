"""A user's own problem: discrete unknowns, tests that cost something, and decisions whose payoffs depend on them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rl_lightning.envs.deliberation.inference import (
    MOST_STATES,
    Block,
    Cluster,
    Table,
    expected_maximum,
    linked,
    shares,
)
from rl_lightning.envs.deliberation.problem import Problem, distinct
from rl_lightning.errors import SettingError

_PROBES = 4096


class Unknown(NamedTuple):
    name: str
    values: tuple[str, ...]
    chances: Table


class Test(NamedTuple):
    name: str
    outcomes: tuple[str, ...]
    chances: Table
    cost: float
    repeats: int
    after: tuple[int, ...]


class Option(NamedTuple):
    """One of the decisions. Its payoff is the sum of the tables."""

    name: str
    payoff: tuple[Table, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class Decision(Problem):
    """A belief counts how often each test has shown each of its outcomes. Stopping takes the best open decision.

    `read_problem` makes one from its description. The fields are plain tuples, so that a checkpoint can hold them.
    """

    unknowns: tuple[Unknown, ...]
    tests: tuple[Test, ...]
    decisions: tuple[Option, ...]

    def __post_init__(self) -> None:
        own = vars(self)
        own["unknowns"] = tuple(Unknown(name, values, Table(*table)) for name, values, table in self.unknowns)
        own["tests"] = tuple(Test(*test)._replace(chances=Table(*test[2])) for test in self.tests)
        own["decisions"] = tuple(Option(n, tuple(Table(*t) for t in ts), after) for n, ts, after in self.decisions)
        horizon, costs = int(self._repeats.sum()), np.array([test.cost for test in self.tests])
        own.update(
            sizes=self._repeats[self._test_of] + 1, costs=costs, stop=len(costs), horizon=horizon, n_draws=horizon
        )
        self._clusters  # noqa: B018  # which refuses one that is too large

    @cached_property
    def _test_of(self) -> np.ndarray:
        """The test that each entry of a belief belongs to."""
        return np.repeat(np.arange(len(self.tests)), [len(test.outcomes) for test in self.tests])

    @cached_property
    def _first(self) -> np.ndarray:
        return np.searchsorted(self._test_of, np.arange(len(self.tests)))

    @cached_property
    def _repeats(self) -> np.ndarray:
        return np.array([test.repeats for test in self.tests])

    @cached_property
    def _needs(self) -> np.ndarray:
        """[tests, tests + decisions]: 1 where the former must have been made before the latter, directly or not."""
        afters = [test.after for test in self.tests] + [decision.after for decision in self.decisions]
        needs = np.array([np.isin(np.arange(self.stop), after) for after in afters]).T
        for test in range(self.stop):
            needs |= needs[:, test, None] & needs[test]
        return needs.astype(np.float32)

    @cached_property
    def _constants(self) -> np.ndarray:
        return np.array([sum(t.numbers[0] for t in each.payoff if not t.unknowns) for each in self.decisions], float)

    @cached_property
    def _clusters(self) -> list[Cluster]:
        priors, tests = ([each.chances for each in some] for some in (self.unknowns, self.tests))
        payoffs, clusters = [each.payoff for each in self.decisions], []
        sets = [(i, *table.unknowns) for i, table in enumerate(priors)]
        for members in linked(len(priors), sets + [table.unknowns for some in (tests, *payoffs) for table in some]):
            sizes = {i: len(self.unknowns[i].values) for i in members}
            if (states := math.prod(sizes.values())) > MOST_STATES:
                raise SettingError(
                    f"{', '.join(self.unknowns[i].name for i in members):.200} depend on each other, or share a test "
                    f"or a function. Together they can take {states:,} values, and the limit is {MOST_STATES:,}."
                )
            clusters.append(Cluster(sizes, priors, tests, payoffs, self._test_of))
        return clusters

    @cached_property
    def _blocks(self) -> list[tuple[Block, np.ndarray]]:
        """Each block, and the tests that bear on it: those of its unknowns, and all that must come first."""
        n, blocks = len(self._clusters), []
        bears = np.array([cluster.payoffs.any(0) for cluster in self._clusters]).T
        for group in linked(n + len(bears), [(n + d, *np.flatnonzero(row)) for d, row in enumerate(bears)]):
            if len(decisions := np.array([i - n for i in group if i >= n], int)):
                block = Block([self._clusters[i] for i in group if i < n], decisions, self._constants)
                own = [test for cluster in block.clusters for test in cluster.likelihoods]
                first = self._needs[:, [*own, *(self.stop + decisions)]].any(1)
                blocks.append((block, first | np.isin(np.arange(self.stop), own)))
        return blocks

    @property
    def exact_information(self) -> bool:
        """Whether the values of perfect information are exact, and not sampled."""
        return all(block.exact for block, _ in self._blocks)

    def made(self, beliefs: np.ndarray) -> np.ndarray:
        return np.add.reduceat(beliefs, self._first, axis=1, dtype=np.int64)

    def _unmet(self, made: np.ndarray) -> np.ndarray:
        """[batch, tests + decisions]: how many of the tests that must come first are missing."""
        return (made == 0).astype(np.float32) @ self._needs

    def computable(self, beliefs: np.ndarray) -> np.ndarray:
        made = self.made(beliefs)
        return (made < self._repeats) & (self._unmet(made)[:, : self.stop] == 0)

    def _expected(self, beliefs: np.ndarray) -> np.ndarray:
        return self._constants + sum(cluster.mean(beliefs, cluster.payoffs) for cluster in self._clusters)

    def payoffs(self, beliefs: np.ndarray) -> np.ndarray:
        """Each decision's expected payoff, or −∞ while it is not open."""
        return np.where(self._unmet(self.made(beliefs))[:, self.stop :] == 0, self._expected(beliefs), -np.inf)

    def stop_value(self, beliefs: np.ndarray) -> np.ndarray:
        return self.payoffs(beliefs).max(1)

    def chances(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        chances = np.zeros((len(beliefs), np.bincount(self._test_of).max()))
        for cluster in self._clusters:
            for test, likelihood in cluster.likelihoods.items():
                if (rows := actions == test).any():
                    chances[rows, : likelihood.shape[1]] = cluster.mean(beliefs[rows], likelihood)
        return chances

    def draw_of(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (self._repeats.cumsum() - self._repeats)[actions] + self.made(beliefs)[np.arange(len(beliefs)), actions]

    def after(self, beliefs: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        beliefs = beliefs.copy()
        beliefs[np.arange(len(beliefs)), self._first[actions] + outcomes] += 1
        return beliefs

    def _by_shares(self, informed: Callable[[np.ndarray], np.ndarray], beliefs: np.ndarray, cells: int) -> np.ndarray:
        """The rise of U, [batch, tests, n], from a function that gives U itself."""
        beliefs, where = distinct(beliefs)
        cells += self._needs.size + sum(len(cluster.payoffs) for cluster in self._clusters)
        values = np.vstack([informed(share) for share in shares(beliefs, cells)])
        return np.maximum(values - self.stop_value(beliefs)[:, None, None], 0)[where]

    def myopic_gains(self, beliefs: np.ndarray) -> np.ndarray:
        return self._by_shares(self._after_each_test, beliefs, 0)[..., 0]

    def information(self, beliefs: np.ndarray) -> np.ndarray:
        return self._by_shares(self._informed, beliefs, sum(block.cells for block, _ in self._blocks))

    def _after_each_test(self, beliefs: np.ndarray) -> np.ndarray:
        values, made, expected = np.zeros((len(beliefs), self.stop, 1)), self.made(beliefs), self._expected(beliefs)
        opened = (made == 0)[..., None] * self._needs[:, self.stop :] == self._unmet(made)[:, None, self.stop :]
        for cluster in self._clusters:
            posterior = cluster.posterior(beliefs)
            rest = expected - posterior @ cluster.payoffs
            for test, likelihood in cluster.likelihoods.items():
                for chance in likelihood.T[..., None]:
                    weighted = posterior @ (chance * cluster.payoffs) + posterior @ chance * rest
                    values[:, test, 0] += np.where(opened[:, test], weighted, -np.inf).max(1)
        return values

    def _informed(self, beliefs: np.ndarray) -> np.ndarray:
        """U after each test; once a block that it bears on is known, and its decisions are open; and once all are."""
        values, payoffs = self._after_each_test(beliefs).repeat(3, -1), self.payoffs(beliefs)
        posteriors = {cluster: cluster.posterior(beliefs) for cluster in self._clusters}
        outlooks = [block.outlook(posteriors, len(beliefs)) for block, _ in self._blocks]
        for (block, tests), (best, chances) in zip(self._blocks, outlooks, strict=True):
            rival = np.delete(payoffs, block.decisions, 1).max(1, keepdims=True, initial=-np.inf)
            known = (np.maximum(best, rival) * chances).sum(1, keepdims=True)
            values[:, tests, 1] = np.maximum(values[:, tests, 1], known)
        values[..., 2] = expected_maximum(outlooks)[:, None]
        return values

    def follow_ups(self, action: int) -> list[int]:
        """Its repeats, and the tests that must come after it."""
        return [action, *np.flatnonzero(self._needs[action, : self.stop]).tolist()]

    def estimate_beliefs(self) -> float:
        """All ways to count outcomes, times the share of random ones that `after` and the probabilities allow."""
        rng, columns, ways = np.random.default_rng(0), [], 1.0
        for test in self.tests:  # a flat Dirichlet makes all counts equally likely; the last is of unmade repeats
            flat = rng.dirichlet(np.ones(len(test.outcomes) + 1), _PROBES)
            columns.append(rng.multinomial(test.repeats, flat)[:, :-1])
            ways = min(ways * min(math.comb(test.repeats + len(test.outcomes), test.repeats), 10**100), 1e100)
        made = self.made(beliefs := np.hstack(columns))
        ordered = ((made == 0) | (self._unmet(made)[:, : self.stop] == 0)).all(1)
        hits = np.all([ordered, *(cluster.possible(beliefs) for cluster in self._clusters)], 0).sum()
        return ways * hits / _PROBES if hits >= 10 else 0.0

    def computation_name(self, action: int) -> str:
        return self.tests[action].name

    def outcome_names(self, action: int) -> list[str]:
        return list(self.tests[action].outcomes)

    def decision_name(self, belief: np.ndarray) -> str:
        return self.decisions[self.payoffs(belief[None])[0].round(9).argmax()].name

    def seen(self, belief: np.ndarray) -> dict[str, list[str]]:
        """A belief as the outcomes of each test that was made."""
        pairs = zip(self.tests, np.split(belief, self._first[1:]), strict=True)
        return {test.name: np.repeat(test.outcomes, counts).tolist() for test, counts in pairs if counts.any()}

    def encode(self, belief: np.ndarray) -> str:
        return json.dumps(self.seen(belief), ensure_ascii=False)

    def describe(self, belief: np.ndarray) -> str:
        seen = self.seen(belief)
        return "\n".join(f"{test.name}: {', '.join(seen.get(test.name, '?'))}" for test in self.tests)
