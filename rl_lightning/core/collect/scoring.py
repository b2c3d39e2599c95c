"""The task's own return, beneath whatever wrappers do to its rewards and episodes."""

import itertools
from typing import Any

import gymnasium as gym

from rl_lightning.core.collect.reading import number
from rl_lightning.core.collect.teams import Team
from rl_lightning.envs.wrappers import StandIn, layers

_WRAPPERS, _VECTOR = gym.wrappers, gym.vector
# The `step` methods that are known to pass rewards on as they are.
_FAITHFUL = {
    kind.step
    for kind in (
        *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper),
        *(_VECTOR.VectorWrapper, _VECTOR.VectorObservationWrapper, _VECTOR.VectorActionWrapper),
        *(_WRAPPERS.TimeLimit, _WRAPPERS.OrderEnforcing, _WRAPPERS.PassiveEnvChecker, _WRAPPERS.FrameStackObservation),
        *(_WRAPPERS.RecordEpisodeStatistics, _WRAPPERS.vector.RecordEpisodeStatistics),
        Team,  # which only combines the agents' rewards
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
    """Adds up a task's rewards, as Stable-Baselines3's `Monitor` does."""

    def __init__(self) -> None:
        self._rewards: float | None = 0.0  # `None` once one was no number, so that a wrapper must make it one
        self._stepped = False
        self.over = True  # whether the task's own episode has ended
        self.awaits_reset = False  # only the library's reset starts a new count, and none in the middle of a step

    @classmethod
    def between(cls, env: gym.Env, task: gym.Env) -> "TaskMeter | None":
        """A meter directly above the task, if wrappers may change its rewards."""
        wrappers = (layer for layer in layers(env) if isinstance(layer, gym.Wrapper))
        above: Any = next((each for each in wrappers if next(layers(each.env)) is task), None)
        if above is None or not may_change_rewards(env, task):
            return None
        if type(above.env) is not _Metered:
            above.env = _Metered(task, cls())
        return above.env._meter_of_task

    @property
    def total(self) -> float | None:
        """The return so far, if it is known."""
        return self._rewards if self._stepped else None

    def note_reset(self) -> None:
        if self.awaits_reset:
            self._rewards, self.awaits_reset = 0.0, False
        self.over = False

    def note_step(self, result: Any) -> None:
        reward, self._stepped = number(result[1]), True
        self._rewards = None if reward is None or self._rewards is None else self._rewards + reward
        self.over = any(map(number, result[2:-1]))


class _Metered(StandIn):
    def __init__(self, task: gym.Env, meter: TaskMeter) -> None:
        super().__init__(task)
        vars(self)["_meter_of_task"] = meter

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._meter_of_task.note_reset()
        return self._stands_for.reset(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._meter_of_task.note_step(result := self._stands_for.step(*args, **kwargs))
        return result
