"""Hindsight experience replay (Andrychowicz et al., 2017): goals are replaced as transitions are drawn."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from rl_lightning.envs.wrappers import wrapper_attr
from rl_lightning.errors import Error, SettingError
from rl_lightning.memory.infos import StoredInfo, UnreadInfo
from rl_lightning.networks.relay import ACHIEVED as ACHIEVED
from rl_lightning.networks.relay import DESIRED as DESIRED

Texts = np.ndarray | None
_ROWS_TO_COMPARE = 256  # and more, until they have had different answers


class _Rule:
    """`compute_reward` or `compute_terminated`, for batches.

    It is called with a whole batch only once that has agreed with single calls. Some rules give one answer for a
    batch, and some give the right number of wrong ones.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self.reads_info = name, function, False
        self._start_comparing()

    def _start_comparing(self) -> None:
        self._batched: bool | None = None
        self._compared, self._answers = 0, set[float]()

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, truncated: np.ndarray, texts: Texts) -> np.ndarray:
        """[batch]. If the rule reads the info, a row without a stored one gets 0."""
        if not self.reads_info:
            unread, failure = UnreadInfo(), None
            try:
                answers = self._answer(achieved, desired, lambda i: _with(unread, truncated[i]))
            except Error as error:
                failure = error
            if not unread.wanted:
                if failure is not None:
                    raise failure
                return answers
            self.reads_info = True
            self._start_comparing()
        answers = np.zeros(len(achieved))
        if texts is not None and len(rows := np.flatnonzero(texts != "")):
            infos = np.array([StoredInfo(texts[i], bool(truncated[i])) for i in rows], object)
            answers[rows] = self._answer(achieved[rows], desired[rows], infos.__getitem__)
        return answers

    def _answer(self, achieved: np.ndarray, desired: np.ndarray, info_at: Callable[[int | slice], Any]) -> np.ndarray:
        n, whole = len(achieved), None
        if self._batched is not False:
            with suppress(Exception):
                whole = np.asarray(
                    self._function(achieved.copy(), desired.copy(), info_at(slice(None))), float
                ).reshape(n)
            if self._batched and whole is not None:
                return whole
        try:
            pairs = zip(
                *(each.tolist() if each.ndim == 1 else each.copy() for each in (achieved, desired)), strict=True
            )
            singles = np.array(
                [np.reshape(self._function(*pair, info_at(i)), ()) for i, pair in enumerate(pairs)], float
            )
        except Error:
            raise
        except Exception as error:
            if whole is not None:  # written for batches alone
                return whole
            raise SettingError(
                f"Hindsight called {self._name} with two goals and the step's info, and could get no number: {error!r}."
            ) from error
        if whole is None or not np.allclose(whole, singles, atol=1e-6):
            self._batched = False
            return singles
        self._compared, self._answers = self._compared + n, {*self._answers, singles.min(), singles.max()}
        self._batched = (self._compared >= _ROWS_TO_COMPARE and len(self._answers) > 1) or None
        return whole


def _with(info: UnreadInfo, truncated: Any) -> UnreadInfo:
    info["truncated"] = truncated
    return info


class Goals:
    """An environment's rules for any pair of goals, by the Gymnasium-Robotics convention, applied to batches.

    `texts` are the steps' stored infos, with "" where there is none.
    """

    def __init__(self, env: Any) -> None:
        reward, terminated = wrapper_attr(env, "compute_reward"), wrapper_attr(env, "compute_terminated")
        if reward is None:
            raise SettingError(f"Hindsight needs compute_reward(achieved_goal, desired_goal, info), which {env} lacks.")
        inner = getattr(env.unwrapped, "single_observation_space", env.unwrapped.observation_space)
        space = inner if ACHIEVED in getattr(inner, "spaces", ()) else env.observation_space
        self.rank = len(space[ACHIEVED].shape)
        self._reward = _Rule("compute_reward", reward)
        self._terminated = None if terminated is None else _Rule("compute_terminated", terminated)
        self._goals_end: bool | None = None

    @property
    def read_info(self) -> bool:
        """Whether a rule has asked for more of the info than "truncated"."""
        return any(rule.reads_info for rule in (self._reward, self._terminated) if rule is not None)

    def newest(self, goals: np.ndarray) -> np.ndarray:
        """A batch of goals, without the earlier ones of a stack or window."""
        while goals.ndim > self.rank + 1:
            goals = goals[:, -1]
        return goals

    def reward(
        self, achieved: np.ndarray, desired: np.ndarray, truncated: np.ndarray, texts: Texts = None
    ) -> np.ndarray:
        """The reward [batch] for arriving at `achieved` when `desired` is wanted."""
        return self._reward(achieved, desired, truncated, texts).astype(np.float32)

    def terminated(
        self,
        achieved: np.ndarray,
        real: np.ndarray,
        desired: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        texts: Texts = None,
        really_achieved: np.ndarray | None = None,
    ) -> np.ndarray:
        """The flags under the goals `desired`. A termination that the `real` goal does not explain stays.

        `really_achieved` is what counted for the real goal, if that is not `achieved`.
        """
        rule = self._terminated
        if rule is not None and self._goals_end is None:
            # If not even an exact match ends the task, as in Fetch, no other goal will.
            self._goals_end = bool(rule(desired, desired, np.ones(len(desired), bool), texts).any()) or rule.reads_info
        if rule is None or not self._goals_end:
            return terminated
        flags = rule(achieved, desired, truncated, texts) != 0
        if len(rows := terminated.nonzero()[0]):
            achieved = achieved if really_achieved is None else really_achieved
            flags[rows] |= (
                rule(achieved[rows], real[rows], truncated[rows], None if texts is None else texts[rows]) == 0
            )
        return flags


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
