"""The value of information in a tree, by passing discrete distributions up it.

A distribution is an array of rows (value, probability), in order of value. The root's children head *branches* of one
shape. A click changes one branch, and the others matter only through their best path, so branches are summarised once.
"""

import functools
import math
from typing import Any, TypeAlias

import numba
import numpy as np
from numba.typed import Dict

from rl_lightning.kernels import allocating, copy_entries, kernel

Tree: TypeAlias = Any  # that of tree.py, which imports this module
_SUMMARY = numba.float64[:, ::1]
_MOST_REMEMBERED = 30_000


@allocating
def _point(value: float) -> np.ndarray:
    point = np.ones((1, 2))
    point[0, 0] = value
    return point


@allocating
def _add(first: np.ndarray, second: np.ndarray, floor: float) -> np.ndarray:
    """The distribution of X + max(Y, floor): a merge of the sorted runs, one for each value of X."""
    result, at, n = np.zeros((len(first) * len(second), 2)), np.zeros(len(first), np.int64), 0
    for _ in range(len(result)):
        run, lowest = 0, np.inf
        for i in range(len(first)):
            if at[i] < len(second) and first[i, 0] + max(second[at[i], 0], floor) < lowest:
                run, lowest = i, first[i, 0] + max(second[at[i], 0], floor)
        if not n or lowest - result[n - 1, 0] > 1e-12 * abs(lowest) + 1e-14:  # equal sums merge
            result[n, 0] = lowest
            n += 1
        result[n - 1, 1] += first[run, 1] * second[at[run], 1]
        at[run] += 1
    return result[:n]


@allocating
def _maximum(first: np.ndarray, second: np.ndarray, result: np.ndarray) -> np.ndarray:
    """The distribution of max(X, Y), in the first rows of `result`."""
    i = j = n = 0
    below_first = below_second = 0.0
    while i < len(first) or j < len(second):
        value = min(first[i, 0] if i < len(first) else np.inf, second[j, 0] if j < len(second) else np.inf)
        before = below_first * below_second
        if i < len(first) and first[i, 0] == value:
            below_first += first[i, 1]
            i += 1
        if j < len(second) and second[j, 0] == value:
            below_second += second[j, 1]
            j += 1
        if below_first * below_second > before:
            result[n, 0], result[n, 1] = value, below_first * below_second - before
            n += 1
    return result[:n]


@allocating
def _summarize(belief: np.ndarray, parent: np.ndarray, priors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Distributions of a branch's best path: as it stands; all revealed; and for each node, that node alone revealed
    and then also its ancestors and descendants. Row k holds where the k-th of them starts and ends."""
    n = len(belief)
    own = [_point(priors[i, belief[i] - 1, 0]) if belief[i] else priors[i, : sizes[i] - 1] for i in range(n)]
    mean, best, below, rival = np.zeros(n), np.zeros(n), np.full(n, -np.inf), np.full(n, -np.inf)
    full = [_point(0.0) for _ in range(n)]  # first of a node's best child, and then of the node
    for i in range(n - 1, -1, -1):
        for k in range(len(own[i])):
            mean[i] += own[i][k, 0] * own[i][k, 1]
        below[i] = 0.0 if below[i] == -np.inf else below[i]
        best[i], full[i] = mean[i] + below[i], _add(own[i], full[i], -np.inf)
        if i:
            up = parent[i]
            room = np.empty((len(full[up]) + len(full[i]), 2))
            full[up] = full[i] if below[up] == -np.inf else _maximum(full[up], full[i], room)
            below[up] = max(below[up], best[i])
    for i in range(1, n):
        for j in range(1, n):
            if j != i and parent[j] == parent[i]:
                rival[i] = max(rival[i], best[j])
    found = [_point(best[0]), full[0]]
    for i in range(n):
        myopic, action, node = _add(own[i], _point(below[i]), -np.inf), full[i], i
        while node and not belief[i]:
            myopic = _add(_point(mean[parent[node]]), myopic, rival[node])
            action = _add(own[parent[node]], action, rival[node])
            node = parent[node]
        found.append(myopic)
        found.append(action)
    end = len(found)
    summary = np.empty((end + sum([len(distribution) for distribution in found]), 2))
    for k in range(len(found)):
        summary[k, 0], summary[k, 1] = end, end + len(found[k])
        for row in range(len(found[k])):
            copy_entries(found[k], row, summary, end)
            end += 1
    return summary


@kernel
def _gain(summary: np.ndarray, k: int, rival: float, stop_value: float) -> float:
    """E[max(X, rival)] − U, for the k-th distribution."""
    total = 0.0
    for row in range(int(summary[k, 0]), int(summary[k, 1])):
        total += max(summary[row, 0], rival) * summary[row, 1]
    return max(total - stop_value, 0.0)


@allocating
def _new_memo() -> Dict:
    return Dict.empty(numba.int64, _SUMMARY)


@allocating
def _information(
    beliefs: np.ndarray, parent: np.ndarray, priors: np.ndarray, sizes: np.ndarray, memo: Dict, remember: bool
) -> np.ndarray:
    n, branches = len(parent), (beliefs.shape[1] - 1) // len(parent)
    result, room = np.zeros((len(beliefs), beliefs.shape[1], 3)), np.empty((2, 64, 2))
    summaries = [_point(0.0) for _ in range(branches)]
    for row in range(len(beliefs)):
        first, second, leader, points = -np.inf, -np.inf, 0, 0
        for b in range(branches):
            code = 0  # a whole belief, never a hash of one
            for i in range(n if remember else 0):
                code = code * sizes[i] + beliefs[row, 1 + b * n + i]
            if not remember or code not in memo:
                if len(memo) >= _MOST_REMEMBERED:
                    memo.clear()
                memo[code] = _summarize(beliefs[row, 1 + b * n : 1 + (b + 1) * n], parent, priors, sizes)
            summary = summaries[b] = memo[code]
            best = summary[int(summary[0, 0]), 0]
            first, second, leader = (best, first, b) if best > first else (first, max(second, best), leader)
            points += int(summary[1, 1] - summary[1, 0])
        if points >= room.shape[1]:
            room = np.empty((2, 2 * points, 2))
        full = room[1, :1]
        full[0, 0], full[0, 1] = -1e300, 1.0
        for b in range(branches):
            full = _maximum(full, summaries[b][int(summaries[b][1, 0]) : int(summaries[b][1, 1])], room[b % 2])
        vpi_full = -first
        for k in range(len(full)):
            vpi_full += full[k, 0] * full[k, 1]
        for b in range(branches):
            summary, rival = summaries[b], second if b == leader else first
            for i in range(n):
                node = 1 + b * n + i
                if not beliefs[row, node]:
                    result[row, node, 0] = _gain(summary, 2 + 2 * i, rival, first)
                    result[row, node, 1] = _gain(summary, 3 + 2 * i, rival, first)
                    result[row, node, 2] = max(vpi_full, 0.0)
    return result


@functools.lru_cache(4)
def _branch(tree: Tree) -> tuple[np.ndarray, np.ndarray, np.ndarray, Dict, bool]:
    nodes = slice(1, 1 + tree.horizon // tree.branching[0])
    priors, sizes = np.ascontiguousarray(np.moveaxis(tree.outcomes[:, nodes], 0, -1)), tree.sizes[nodes]
    return tree.parent[nodes] - 1, priors, sizes, _new_memo(), math.prod(sizes.tolist()) < 2**63


def tree_information(tree: Tree, beliefs: np.ndarray) -> np.ndarray:
    """[batch, nodes, 3]: `voi_myopic`, `vpi_action` and `vpi_full` of each click, and 0 where it is illegal."""
    return _information(np.require(beliefs, np.int64, ["C", "W"]), *_branch(tree))


def best_paths(tree: Tree, beliefs: np.ndarray) -> np.ndarray:
    """[batch, nodes, 3]: each node's depth, and the mean and deviation of the best path through it."""
    values, chances = tree.outcomes
    variance = (chances * (values - (values * chances).sum(1, keepdims=True)) ** 2).sum(1)
    mean, deviation = tree.means(beliefs) @ tree.paths.T, np.sqrt(((beliefs == 0) * variance) @ tree.paths.T)
    best = np.stack([np.flatnonzero(through)[mean[:, through > 0].argmax(1)] for through in tree.paths.T], 1)
    of_best = [np.take_along_axis(each, best, 1) for each in (mean, deviation)]
    return np.stack([np.broadcast_to(tree.depth, best.shape), *of_best], -1)
