"""The task's own return, beneath whatever wrappers do to its rewards and episodes."""

import itertools
from typing import Any

import gymnasium as gym

from rl_lightning.core.collect.reading import number
from rl_lightning.envs.wrappers import layers

_WRAPPERS, _VECTOR = gym.wrappers, gym.vector
# The `step` methods that are known to pass rewards on as they are.
_FAITHFUL = {
    kind.step
    for kind in (
        *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper),
        *(_VECTOR.VectorWrapper, _VECTOR.VectorObservationWrapper, _VECTOR.VectorActionWrapper),
        *(_WRAPPERS.TimeLimit, _WRAPPERS.OrderEnforcing, _WRAPPERS.PassiveEnvChecker, _WRAPPERS.FrameStackObservation),
        *(_WRAPPERS.RecordEpisodeStatistics, _WRAPPERS.vector.RecordEpisodeStatistics),
    )
}


def task_in(env: gym.Env) -> gym.Env:
    """The task inside a function's wrappers: what `gymnasium.make` made, or else the innermost environment."""
    return next((layer for layer in layers(env) if isinstance(layer, _WRAPPERS.OrderEnforcing)), env.unwrapped)


def with_goals(env: gym.Env, task: gym.Env) -> gym.Env:
    """The task; or the wrapper that first gives it goals, since the reward beneath that one is for something else."""
    above = [*itertools.takewhile(lambda layer: layer is not task, layers(env))]
    if task.has_wrapper_attr("compute_reward"):
        return task
    return next((layer for layer in reversed(above) if hasattr(layer, "compute_reward")), task)


def may_change_rewards(env: gym.Env | gym.vector.VectorEnv, task: gym.Env | gym.vector.VectorEnv) -> bool:
    for layer in layers(env):
        if layer is task:
            return False
        if type(layer).step not in _FAITHFUL:
            break
    return True


class TaskMeter:
    """Adds up a task's rewards, as Stable-Baselines3's `Monitor` does.

    It replaces the task's `step` and `reset`. As a wrapper of its own, it would hide the task's attributes from the
    wrapper above, and miss the steps of one that calls `unwrapped`.
    """

    def __init__(self, task: gym.Env) -> None:
        self._step, self._reset = task.step, task.reset
        vars(task).update(step=self.step, reset=self.reset)
        self._rewards: float | None = 0.0  # `None` once one was no number, so that a wrapper must make it one
        self._stepped = False
        self.over = True  # whether the task's own episode has ended
        self.awaits_reset = False  # only the library's reset starts a new count, and none in the middle of a step

    @classmethod
    def on(cls, task: gym.Env) -> "TaskMeter":
        present = getattr(task.step, "__self__", None)
        return present if isinstance(present, cls) else cls(task)

    @property
    def total(self) -> float | None:
        """The return so far, if it is known."""
        return self._rewards if self._stepped else None

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        if self.awaits_reset:
            self._rewards, self.awaits_reset = 0.0, False
        self.over = False
        return self._reset(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        reward, self._stepped = number(result[1]), True
        self._rewards = None if reward is None or self._rewards is None else self._rewards + reward
        self.over = any(map(number, result[2:-1]))
        return result
