"""Gymnasium environments and wrappers. They import no torch, and work without the rest of the library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rl_lightning.envs.compiled import CompiledEnv
from rl_lightning.envs.teams import TeamEnv, parallel_env
from rl_lightning.envs.wrappers import SelectEntries, SelectKey, SuccessFromReward

if TYPE_CHECKING:
    from rl_lightning.envs.push_box import PushBox
    from rl_lightning.envs.rooms import Pass, SecretRoom

__all__ = [
    "CompiledEnv",
    "Pass",
    "PushBox",
    "SecretRoom",
    "SelectEntries",
    "SelectKey",
    "SuccessFromReward",
    "TeamEnv",
    "parallel_env",
]

gym.register("rl_lightning/Pass-v0", entry_point="rl_lightning.envs.rooms:Pass", max_episode_steps=300)
gym.register("rl_lightning/SecretRoom-v0", entry_point="rl_lightning.envs.rooms:SecretRoom", max_episode_steps=300)
gym.register("rl_lightning/PushBox-v0", entry_point="rl_lightning.envs.push_box:PushBox", max_episode_steps=300)

_NEED_NUMBA = {"Pass": "rooms", "SecretRoom": "rooms", "PushBox": "push_box"}  # so they are imported on first use


def __getattr__(name: str) -> Any:
    if name in _NEED_NUMBA:
        return getattr(import_module(f"{__name__}.{_NEED_NUMBA[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
