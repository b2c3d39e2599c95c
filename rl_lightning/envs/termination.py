"""Termination rules: when an episode counts as having no future, and when it is merely reset."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.core import ActType, ObsType

from rl_lightning import checks, parts
from rl_lightning.envs.interface import Info
from rl_lightning.envs.wrappers import wrapper_attr


class TerminateWhen(gym.Wrapper[ObsType, ActType, ObsType, ActType], gym.utils.RecordConstructorArgs):
    """Adds a cause of termination. The environment's own causes, and its truncation, stay as they are."""

    def __init__(self, env: gym.Env, condition: str | Callable[[Any], bool] = "success") -> None:
        """
        Args:
            env: Any environment.
            condition: "success" ends the episode at the first success. "success_at_limit" turns a truncation into
                a termination if the step is a success. Or a function of the next observation, or its import path.
        """
        gym.utils.RecordConstructorArgs.__init__(self, condition=condition)
        gym.Wrapper.__init__(self, env)
        if isinstance(condition, str) and "." not in condition:
            condition = checks.one_of("success", "success_at_limit")("condition, unless it is a function,", condition)
        else:
            condition = parts.factory("condition", condition)
        self.condition = condition

    def step(self, action: ActType) -> tuple[ObsType, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if callable(self.condition):
            met = self.condition(observation)
        else:
            met = info.get("is_success", info.get("success")) and (truncated or self.condition == "success")
        return observation, reward, bool(terminated or met), truncated, info

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Info) -> np.ndarray | bool:
        """For hindsight: a goal counts as met if its reward is at least that of an exact match."""
        inner = wrapper_attr(self.env, "compute_terminated")
        ended = False if inner is None else inner(achieved_goal, desired_goal, info)
        # One "yes" for a whole batch is passed on, and makes the caller ask row by row.
        if callable(self.condition) or (np.ndim(ended) == 0 and ended):
            return ended
        reward = self.env.get_wrapper_attr("compute_reward")
        met = reward(achieved_goal, desired_goal, info) >= reward(desired_goal, desired_goal, info)
        return ended | met & (self.condition == "success" or info.get("truncated", False))
