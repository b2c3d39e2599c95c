"""Gymnasium environments and wrappers. They import no torch, and work without the rest of the library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rl_lightning.envs.bit_flip import BitFlipEnv
from rl_lightning.envs.compiled import CompiledEnv
from rl_lightning.envs.loan import LoanEnv
from rl_lightning.envs.state_machine import StateMachineEnv, Transition
from rl_lightning.envs.teams import TeamEnv, parallel_env
from rl_lightning.envs.termination import TerminateWhen
from rl_lightning.envs.wrappers import SelectEntries, SelectKey, SuccessFromReward

if TYPE_CHECKING:
    from rl_lightning.envs.push_box import PushBoxEnv
    from rl_lightning.envs.rooms import PassEnv, SecretRoomEnv

__all__ = [
    "BitFlipEnv",
    "CompiledEnv",
    "LoanEnv",
    "PassEnv",
    "PushBoxEnv",
    "SecretRoomEnv",
    "SelectEntries",
    "SelectKey",
    "StateMachineEnv",
    "SuccessFromReward",
    "TeamEnv",
    "TerminateWhen",
    "Transition",
    "parallel_env",
]

gym.register("rl_lightning/BitFlip-v0", "rl_lightning.envs:BitFlipEnv")
gym.register("rl_lightning/Loan-v0", "rl_lightning.envs:LoanEnv", max_episode_steps=20)
gym.register("rl_lightning/Dialogue-v0", "rl_lightning.envs.dialogue:DialogueEnv")
gym.register("rl_lightning/Pass-v0", "rl_lightning.envs:PassEnv", max_episode_steps=300)
gym.register("rl_lightning/SecretRoom-v0", "rl_lightning.envs:SecretRoomEnv", max_episode_steps=300)
gym.register("rl_lightning/PushBox-v0", "rl_lightning.envs:PushBoxEnv", max_episode_steps=300)

# These need numba, so they are imported on first use.
_HOMES = {"PassEnv": "rooms", "SecretRoomEnv": "rooms", "PushBoxEnv": "push_box"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
