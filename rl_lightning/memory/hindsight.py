"""Hindsight experience replay (Andrychowicz et al., 2017): goals are replaced as transitions are drawn."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.envs.interface import Info
from rl_lightning.envs.wrappers import wrapper_attr
from rl_lightning.errors import SettingError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_GoalRule = Callable[[np.ndarray, np.ndarray, Info], ArrayLike]  # `compute_reward` or `compute_terminated`


class Goals:
    """An environment's rules for any pair of goals, by the Gymnasium-Robotics convention, applied to batches."""

    def __init__(self, env: Any) -> None:
        reward, terminated = wrapper_attr(env, "compute_reward"), wrapper_attr(env, "compute_terminated")
        if reward is None:
            raise SettingError(f"Hindsight needs compute_reward(achieved_goal, desired_goal, info), which {env} lacks.")
        inner = getattr(env.unwrapped, "single_observation_space", env.unwrapped.observation_space)
        space = inner if ACHIEVED in getattr(inner, "spaces", ()) else env.observation_space
        self.rank = len(space[ACHIEVED].shape)
        goals = np.zeros((3, *space[ACHIEVED].shape), space[ACHIEVED].dtype)
        try:
            self._reward = _for_batches(reward, goals)
            reward(goals[0], goals[0], {"truncated": True})
            # If not even an exact match ends the task, as in Fetch, no other goal will.
            goals_end = terminated is not None and np.any(terminated(goals[0], goals[0], {"truncated": True}))
        except (KeyError, TypeError, IndexError) as error:
            raise SettingError(
                f"Hindsight calls compute_reward and compute_terminated with goals alone, which raised {error!r}."
            ) from error
        self._terminated = _for_batches(terminated, goals) if goals_end else None

    def newest(self, goals: np.ndarray) -> np.ndarray:
        """A batch of goals, without the earlier ones of a stack or window."""
        while goals.ndim > self.rank + 1:
            goals = goals[:, -1]
        return goals

    def reward(self, achieved: np.ndarray, desired: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        """The reward [batch] for arriving at `achieved` when `desired` is wanted."""
        return np.array(self._reward(achieved, desired, {"truncated": truncated}), np.float32)

    def terminated(
        self, achieved: np.ndarray, real: np.ndarray, desired: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
    ) -> np.ndarray:
        """The flags under the goals `desired`. A termination that the `real` goal does not explain stays."""
        if self._terminated is None:
            return terminated
        flags = np.array(self._terminated(achieved, desired, {"truncated": truncated}), bool)
        if len(rows := terminated.nonzero()[0]):
            flags[rows] |= ~np.array(self._terminated(achieved[rows], real[rows], {"truncated": truncated[rows]}), bool)
        return flags


def _for_batches(rule: _GoalRule, goals: np.ndarray) -> _GoalRule:
    """The rule itself if it copes with a batch of `goals`, and otherwise a loop around it."""
    with suppress(TypeError, ValueError):
        if np.shape(rule(goals, goals, {"truncated": np.ones(len(goals), bool)})) == (len(goals),):
            return rule
    return functools.partial(_row_by_row, rule)


def _row_by_row(rule: _GoalRule, achieved: np.ndarray, desired: np.ndarray, info: Info) -> np.ndarray:
    rows = zip(achieved, desired, info["truncated"], strict=True)
    return np.array([rule(one, goal, {"truncated": cut}) for one, goal, cut in rows]).reshape(len(achieved))


class EpisodeBounds:
    """For each slot of a ring, the times of its episode's first and last steps. A step's time is its number."""

    def __init__(self, rows: int, n_envs: int, time: int = 0) -> None:
        self.rows, self.n_envs = rows, n_envs
        self._first, self._last = np.zeros((2, rows, n_envs), np.int64)
        self._began = np.full(n_envs, time)

    def add(self, time: int, ended: np.ndarray) -> None:
        self._first[time % self.rows], self._last[time % self.rows] = self._began, np.iinfo(np.int64).max
        self.end(time, ended)

    def end(self, time: int, ended: np.ndarray) -> None:
        """End the running episodes of some environments with the newest step."""
        for env in ended.nonzero()[0]:
            self._last[np.arange(max(self._began[env], time + 1 - self.rows), time + 1) % self.rows, env] = time
            self._began[env] = time + 1

    def goal_slots(self, slots: np.ndarray, count: int, strategy: str, rng: np.random.Generator) -> np.ndarray:
        """The transitions whose outcome becomes the goal. Of a running episode, what has happened so far counts."""
        row, env = np.divmod(slots, self.n_envs)
        time = last = np.minimum(self._last[row, env], count - 1)
        if strategy != "final":
            own = count - 1 - (count - 1 - row) % self.rows
            first = own if strategy == "future" else np.maximum(self._first[row, env], count - self.rows)
            time = first + (rng.random(len(slots)) * (last + 1 - first)).astype(np.int64)
        return time % self.rows * self.n_envs + env
