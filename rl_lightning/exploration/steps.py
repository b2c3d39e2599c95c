"""Transitions of whole episodes, in the form that kernels take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Steps(NamedTuple):
    """Arrays with a row for each step. Episodes stand one after another, and each begins where `time` is 0."""

    time: np.ndarray
    state: np.ndarray  # [steps, variables], each counted from 0
    key: np.ndarray  # of the state
    action: np.ndarray  # [steps, agents]
    reward: np.ndarray
    next_key: np.ndarray
    terminated: np.ndarray
    success: np.ndarray  # set on the last step of an episode that reported it
    action_mask: np.ndarray  # [steps, agents × most actions], or [steps, 0] where all are legal
    next_action_mask: np.ndarray

    @classmethod
    def zeros(cls, n: int, variables: int, agents: int, mask_width: int = 0) -> "Steps":
        time, state, action = (np.zeros((n, *shape), np.int32) for shape in ((), (variables,), (agents,)))
        key, next_key, reward = np.zeros(n, np.int64), np.zeros(n, np.int64), np.zeros(n, np.float32)
        terminated, success, mask, next_mask = (np.zeros(shape, bool) for shape in (n, n, *[(n, mask_width)] * 2))
        return cls(time, state, key, action, reward, next_key, terminated, success, mask, next_mask)

    @classmethod
    def join(cls, parts: Sequence["Steps"]) -> "Steps":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def like(self, n: int) -> "Steps":
        """Room for `n` steps of the same task."""
        return Steps.zeros(n, self.state.shape[1], self.action.shape[1], self.action_mask.shape[1])

    def take(self, index: slice | np.ndarray) -> "Steps":
        """The rows at a slice, as views, or at an array of indices."""
        return Steps(*[array[index] for array in self])
