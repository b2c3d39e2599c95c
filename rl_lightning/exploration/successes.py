"""Finds, among a cycle's episodes, the successes that are worth holding on to."""

import numpy as np

from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Rows, Table, copy_row, find
from rl_lightning.exploration.updates import legal
from rl_lightning.kernels import inlined, kernel


@kernel
def best_success(steps: Steps, best_return: float, best_length: int) -> tuple[int, int, float]:
    """The span and return of the success with the highest return, then the fewest steps, if it beats the given one."""
    first, end, total = 0, 0, 0.0
    for i in range(len(steps.time)):
        length = steps.time[i] + 1
        total = np.float64(steps.reward[i]) + (total if length > 1 else 0.0)
        same = abs(total - best_return) <= 1e-6 * abs(total)  # rewards are rounded to float32
        if steps.success[i] and (length < best_length if same else total > best_return):
            first, end, best_return, best_length = i + 1 - length, i + 1, total, length
    return first, end, best_return


@inlined
def _dictated(q: Rows, action_counts: np.ndarray, steps: Steps, i: int) -> bool:
    """Whether every agent's action at step `i` has a higher value than each of its other legal ones."""
    row, width = find(q, steps.key[i]), q.values.shape[1] // len(action_counts)
    for agent in range(len(action_counts)):
        taken = agent * width + steps.action[i, agent]
        for column in range(agent * width, agent * width + action_counts[agent]):
            rival = column != taken and legal(steps.action_mask, i, column)
            if rival and (row < 0 or q.values[row, column] >= q.values[row, taken]):
                return False
    return True


@kernel
def _latest_dictated_success(q: Rows, action_counts: np.ndarray, steps: Steps) -> tuple[int, int]:
    end = len(steps.time)
    while end:
        i = first = end - 1 - steps.time[end - 1]
        while steps.success[end - 1] and i < end and _dictated(q, action_counts, steps, i):
            i += 1
        if i == end:
            return first, end
        end = first
    return 0, 0


@kernel
def _copy_rows(target: Rows, source: Rows, keys: np.ndarray) -> None:
    for key in keys:
        copy_row(target, source, key)


def keep_solution(kept: Table, q: Table, action_counts: np.ndarray, steps: Steps) -> None:
    """If `q` alone, without a tie, would have played one of these successes, make `kept` its rows along the way."""
    first, end = _latest_dictated_success(q.rows, action_counts, steps)
    if end:
        kept.clear()
        _copy_rows(kept.reserve(end - first), q.rows, steps.key[first:end])
