"""The Q-learning update of a team's tables. A row holds each agent's values in turn, padded to the most actions.

Updates are sequential, each seeing the last one's result, and so they run in kernels.
"""

from typing import NamedTuple

import numpy as np

from rl_lightning.exploration.steps import Steps
from rl_lightning.exploration.table import Rows, find, find_or_add
from rl_lightning.kernels import inlined, kernel


class Rule(NamedTuple):
    actions: np.ndarray  # how many each agent has
    learning_rate: float
    gamma: float
    count_bonus: float = 0.0


@inlined
def legal(masks: np.ndarray, i: int, column: int) -> bool:
    """Whether row `i` of the masks allows an action."""
    return masks.shape[1] == 0 or masks[i, column]


@inlined
def update(q: Rows, counts: Rows, rule: Rule, steps: Steps, i: int, reward: float) -> None:
    """Q(s, a) ← (1 − α) Q(s, a) + α y for each agent, where y = r + γ max Q(s′, ·), or r at a terminal step.

    With a count bonus c, agent k's reward gains c / √Nₖ(s, aₖ), where N includes this visit.
    """
    values, masks = q.values, steps.next_action_mask
    width = values.shape[1] // len(rule.actions)
    row, next_row = find(q, steps.key[i]), -1 if steps.terminated[i] else find(q, steps.next_key[i])
    counted = find_or_add(counts, steps.key[i]) if rule.count_bonus else -1
    for agent in range(len(rule.actions)):
        first = agent * width
        column, target = first + steps.action[i, agent], reward
        if counted >= 0:
            counts.values[counted, column] += 1
            target += rule.count_bonus / np.sqrt(counts.values[counted, column])
        if next_row >= 0:
            best = -np.inf
            for option in range(first, first + rule.actions[agent]):
                if legal(masks, i, option):
                    best = max(best, values[next_row, option])
            target += rule.gamma * best
        if row < 0 and target != 0:  # a row of zeros need not exist
            row = find_or_add(q, steps.key[i])
        if row >= 0:
            values[row, column] = (1 - rule.learning_rate) * values[row, column] + rule.learning_rate * target


@kernel
def learn(q: Rows, counts: Rows, rule: Rule, steps: Steps, order: np.ndarray, rewarded: bool) -> None:
    """Update on the steps whose indices are in `order`, one after another. Unless `rewarded`, rewards count as 0."""
    for i in order:
        update(q, counts, rule, steps, i, np.float64(steps.reward[i]) if rewarded else 0.0)
