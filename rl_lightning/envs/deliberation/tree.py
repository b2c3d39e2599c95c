"""The Mouselab tree: each node hides a reward, a click shows it, and stopping walks the best path."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np

from rl_lightning import checks
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief, outcome_of
from rl_lightning.errors import SettingError, suggest

Prior = tuple[tuple[float, float], ...]  # pairs of a value and its probability
WrittenPrior = Sequence[tuple[float, float]] | Mapping[float, float]
_MOST_NODES = 5000


def _normal(sigma: float) -> Prior:
    """Six values, with the normal distribution's masses between cuts at 0, ±0.8 and ±1.6 deviations."""
    masses = np.diff([(1 + math.erf(cut / 2**0.5)) / 2 for cut in (-math.inf, -1.6, -0.8, 0, 0.8, 1.6, math.inf)])
    return tuple(zip((sigma * step / 5 for step in (-10, -6, -2, 2, 6, 10)), masses.tolist(), strict=True))


def _uniform(k: float) -> Prior:
    return tuple((k * step, 0.25) for step in (-2, -1, 1, 2))


PRESETS: dict[str, tuple[list[int], list[Prior]]] = {
    "constant_high": ([4, 1, 2], [_normal(20)] * 3),
    "constant_low": ([4, 1, 2], [_normal(1)] * 3),
    "increasing": ([4, 1, 2], [_normal(2), _normal(4), _normal(20)]),
    "decreasing": ([4, 1, 2], [_normal(20), _normal(10), _normal(5)]),
    "tutor": ([4, 1, 2], [_normal(10)] * 3),
    "312-const": ([3, 1, 2], [_uniform(5)] * 3),
    "312-inc": ([3, 1, 2], [_uniform(2), _uniform(4), _uniform(24)]),
    "312-dec": ([3, 1, 2], [_uniform(24), _uniform(4), _uniform(2)]),
    **{f"binary-{height}": ([2] * height, [((-1, 0.5), (1, 0.5))] * height) for height in range(2, 7)},
    "small": ([2, 2], [_uniform(1)] * 2),
    "skew": ([3, 2], [((-3, 0.2), (0, 0.5), (7, 0.3)), ((-10, 0.25), (2, 0.5), (12, 0.25))]),
}


def _prior(depth: int, given: WrittenPrior) -> Prior:
    name, pairs = f"The prior of depth {depth}", list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, list | tuple) or not all(np.shape(pair) == (2,) for pair in pairs):
        raise checks.refuse(name, given, "a list of (value, probability) pairs")
    masses: dict[float, float] = {}
    for value, chance in pairs:
        value = checks.number(f"A value at depth {depth}", value)
        masses[value] = masses.get(value, 0) + checks.fraction(f"A probability at depth {depth}", chance)
    if abs((total := math.fsum(masses.values())) - 1) > 1e-6:
        raise SettingError(f"{name} has probabilities that sum to {total:g}, not 1.")
    return tuple((value, chance / total) for value, chance in sorted(masses.items()) if chance)


def make_tree(
    cost: float,
    preset: str | None,
    branching: Sequence[int] | None,
    priors: Sequence[WrittenPrior] | None,
    true_payoff: bool = False,
) -> "Tree":
    if (branching is None) != (priors is None) or (preset is not None and branching is not None):
        raise SettingError("Give either preset, or both branching and priors.")
    if branching is None:
        names = {name.replace("-", "_"): name for name in PRESETS}
        if (key := str(preset or "constant_high").lower().replace("-", "_")) not in names:
            raise SettingError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}.{suggest(key, PRESETS)}")
        branching, priors = PRESETS[names[key]]
    if not branching or not isinstance(priors, list | tuple) or len(priors) != len(branching):
        raise SettingError(f"priors needs one list of pairs for each depth of branching {branching}, not {priors!r}.")
    if (nodes := sum(math.prod(branching[:depth]) for depth in range(len(branching) + 1))) > _MOST_NODES:
        raise SettingError(f"branching {branching} gives {nodes:,} nodes, and a tree may have {_MOST_NODES:,}.")
    checked = tuple(_prior(depth, prior) for depth, prior in enumerate(priors, 1))
    return Tree(cost, tuple(branching), checked, true_payoff)


def _number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


@dataclass(frozen=True)
class Tree(Problem):
    """Nodes are numbered in depth-first pre-order. A belief has 0 for a hidden node, and k for its k-th lowest value.

    The root has no reward and cannot be clicked.
    """

    cost: float
    branching: tuple[int, ...]
    priors: tuple[Prior, ...]
    true_payoff: bool = False

    def __post_init__(self) -> None:
        nodes, sizes_by_depth = len(self.depth), np.array([1, *(len(prior) + 1 for prior in self.priors)])
        vars(self).update(sizes=sizes_by_depth[self.depth], stop=nodes, horizon=nodes - 1, n_draws=nodes)
        vars(self).update(costs=np.full(nodes, self.cost))

    @cached_property
    def depth(self) -> np.ndarray:
        depths: list[int] = []
        for depth, children in reversed(list(enumerate(self.branching, 1))):
            depths = [depth, *depths] * children
        return np.array([0, *depths])

    @cached_property
    def parent(self) -> np.ndarray:
        parents, latest = [], {-1: -1}
        for node, depth in enumerate(self.depth.tolist()):
            parents.append(latest[depth - 1])
            latest[depth] = node
        return np.array(parents)

    @cached_property
    def paths(self) -> np.ndarray:
        """[leaves, nodes]: 1 where a node lies on the way to a leaf."""
        above = np.eye(self.stop, dtype=bool)
        for node in range(1, self.stop):
            above[node] |= above[self.parent[node]]
        return above[self.depth == len(self.branching)].astype(np.float64)

    @cached_property
    def outcomes(self) -> np.ndarray:
        """[2, nodes, outcomes]: the values, and their probabilities, padded with zeros."""
        table = np.zeros((2, len(self.priors) + 1, max(map(len, self.priors))))
        for depth, prior in enumerate((((0.0, 1.0),), *self.priors)):
            table[:, depth, : len(prior)] = np.transpose(prior)
        return table[:, self.depth]

    @cached_property
    def _expected(self) -> np.ndarray:
        values, chances = self.outcomes
        return np.hstack([(values * chances).sum(1, keepdims=True), values])

    def means(self, beliefs: np.ndarray) -> np.ndarray:
        """Each node's expected reward."""
        return self._expected.take(beliefs + np.arange(self.stop) * self._expected.shape[1])

    def computable(self, beliefs: np.ndarray) -> np.ndarray:
        return (beliefs == 0) & (self.depth > 0)

    def stop_value(self, beliefs: np.ndarray) -> np.ndarray:
        return (self.paths @ self.means(beliefs).T).max(0)

    def payoff(self, beliefs: np.ndarray, instances: np.ndarray) -> np.ndarray:
        if not self.true_payoff:
            return self.stop_value(beliefs)
        truth = np.where(beliefs == 0, outcome_of(self.outcomes[1], instances[:, : self.stop]) + 1, beliefs)
        expected, real = (self.means(each) @ self.paths.T for each in (beliefs, truth))
        best = expected >= expected.max(1, keepdims=True) - 1e-9
        return (real * best).sum(1) / best.sum(1)

    def chances(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.outcomes[1, actions]

    def made(self, beliefs: np.ndarray) -> np.ndarray:
        return np.minimum(beliefs, 1)

    def after(self, beliefs: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        beliefs = beliefs.copy()
        beliefs[np.arange(len(beliefs)), actions] = outcomes + 1
        return beliefs

    def information(self, beliefs: np.ndarray) -> np.ndarray:
        from rl_lightning.envs.deliberation.tree_information import tree_information  # it needs numba

        return tree_information(self, beliefs)

    def follow_ups(self, action: int) -> list[int]:
        """The node's descendants."""
        return list(itertools.takewhile(lambda n: self.depth[n] > self.depth[action], range(action + 1, self.stop)))

    def computation_name(self, action: int) -> str:
        return f"node{action}"

    def outcome_names(self, action: int) -> list[str]:
        return [_number(value) for value in self.outcomes[0, action, : self.sizes[action] - 1]]

    def decision_name(self, belief: np.ndarray) -> str:
        path = self.paths[(self.paths @ self.means(belief[None])[0]).argmax()]
        return f"walk to node{np.flatnonzero(path)[-1]}"

    def revealed(self, belief: np.ndarray) -> dict[int, float]:
        """A belief as a mapping from node to reward."""
        return {node: float(self._expected[node, belief[node]]) for node in np.flatnonzero(belief).tolist()}

    def belief(self, given: WrittenBelief) -> np.ndarray:
        revealed, belief = self._decode(given) if isinstance(given, str) else given, np.zeros(self.stop, np.int64)
        if not isinstance(revealed, Mapping):
            raise checks.refuse("A belief", given, "a mapping from node to reward, or its text")
        for node, reward in revealed.items():
            if not isinstance(node, Integral) or not 0 <= int(node) < self.stop:
                raise checks.refuse("A node", node, f"a whole number from 1 to {self.stop - 1}")
            values = self.outcomes[0, int(node), : max(self.sizes[int(node)] - 1, 1)]
            distance = abs(values - checks.number(f"The reward of node {node}", reward))
            if distance.min() > 1e-6 * max(abs(reward), 1):
                raise checks.refuse(f"The reward of node {node}", reward, f"one of {', '.join(map(_number, values))}")
            belief[int(node)] = distance.argmin() + 1 if node else 0
        return belief

    def _decode(self, text: str) -> dict[int, float]:
        with suppress(ValueError):
            if len(words := text.split()) == self.stop:
                return {node: float(word) for node, word in enumerate(words) if word != "_"}
        raise checks.refuse("A belief's text", text, f"{self.stop} rewards, with _ for each hidden one")

    def encode(self, belief: np.ndarray) -> str:
        revealed = {0: 0.0} | self.revealed(belief)
        return " ".join(_number(revealed[node]) if node in revealed else "_" for node in range(self.stop))

    def describe(self, belief: np.ndarray) -> str:
        lines, indents, revealed = ["0: start"], {0: ""}, self.revealed(belief)
        for node, parent in enumerate(self.parent.tolist()[1:], 1):
            last = parent not in self.parent[node + 1 :]
            indents[node] = indents[parent] + ("   " if last else "│  ")
            shown = _number(revealed[node]) if node in revealed else "?"
            lines.append(f"{indents[parent]}{'└─' if last else '├─'} {node}: {shown}")
        return "\n".join(lines)
