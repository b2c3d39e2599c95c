"""A sum tree, which draws slots in proportion to their priority in logarithmic time."""

import numpy as np

from rl_lightning.kernels import allocating


@allocating
def _assign(tree: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(slots)):
        node = slots[i] + len(tree) // 2
        tree[node] = values[i]
        while node > 1:
            node //= 2
            # Adding the children again, not a difference, leaves no rounding drift, so a rebuilt tree is identical.
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@allocating
def _find(tree: np.ndarray, masses: np.ndarray) -> np.ndarray:
    nodes = np.ones(len(masses), np.int64)
    # All draws descend together, so that their cache misses overlap.
    while nodes[0] < len(tree) // 2:
        for i in range(len(masses)):
            left = 2 * nodes[i]
            right = (masses[i] >= tree[left]) & (tree[left + 1] > 0)
            masses[i] -= tree[left] * right
            nodes[i] = left + right
    return nodes - len(tree) // 2


class SumTree:
    """Non-negative priorities of `size` slots, at first all zero."""

    def __init__(self, size: int) -> None:
        leaves = 1 << (size - 1).bit_length()
        self._tree = np.zeros(2 * leaves)
        self.priorities = self._tree[leaves : leaves + size]

    def assign(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        _assign(self._tree, slots, priorities.astype(np.float64, copy=False))

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """One slot from each of `n` equal shares of the total priority. A slot of priority 0 is never drawn."""
        return _find(self._tree, (np.arange(n) + rng.random(n)) * (self._tree[1] / n))
