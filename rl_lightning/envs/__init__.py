"""Gymnasium environments and wrappers. Only the tensor ones import torch, and none needs an agent."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rl_lightning.envs.bit_flip import BitFlipEnv
from rl_lightning.envs.compiled import CompiledEnv
from rl_lightning.envs.deliberation import (
    BanditEnv,
    BeliefEnv,
    CostGridEnv,
    DecisionEnv,
    MouselabEnv,
    Problem,
    SearchEnv,
    StoppingEnv,
)
from rl_lightning.envs.loan import LoanEnv
from rl_lightning.envs.minigrid import MiniGridPlanes
from rl_lightning.envs.state_machine import StateMachineEnv, Transition
from rl_lightning.envs.teams import TeamEnv, parallel_env
from rl_lightning.envs.termination import TerminateWhen
from rl_lightning.envs.wrappers import SelectEntries, SelectKey, SuccessFromReward

if TYPE_CHECKING:
    from rl_lightning.envs.push_box import PushBoxEnv
    from rl_lightning.envs.puzzle import PuzzleEnv, PuzzleVectorEnv
    from rl_lightning.envs.rooms import PassEnv, SecretRoomEnv
    from rl_lightning.envs.tensor import TensorEnv
    from rl_lightning.envs.tensor_tasks import TensorCartPoleEnv, TensorPendulumEnv
    from rl_lightning.kernels import draw

__all__ = ["BitFlipEnv", "LoanEnv", "PassEnv", "PushBoxEnv", "PuzzleEnv", "PuzzleVectorEnv", "SecretRoomEnv"]
__all__ += [
    "BanditEnv",
    "BeliefEnv",
    "CostGridEnv",
    "DecisionEnv",
    "MouselabEnv",
    "Problem",
    "SearchEnv",
    "StoppingEnv",
]
__all__ += ["CompiledEnv", "StateMachineEnv", "TeamEnv", "Transition", "draw", "parallel_env"]
__all__ += ["MiniGridPlanes", "SelectEntries", "SelectKey", "SuccessFromReward", "TerminateWhen"]
__all__ += ["TensorCartPoleEnv", "TensorEnv", "TensorPendulumEnv"]

gym.register("rl_lightning/BitFlip-v0", "rl_lightning.envs:BitFlipEnv")
gym.register("rl_lightning/Loan-v0", "rl_lightning.envs:LoanEnv", max_episode_steps=20)
gym.register("rl_lightning/Dialogue-v0", "rl_lightning.envs.dialogue:DialogueEnv")
gym.register("rl_lightning/Pass-v0", "rl_lightning.envs:PassEnv", max_episode_steps=300)
gym.register("rl_lightning/SecretRoom-v0", "rl_lightning.envs:SecretRoomEnv", max_episode_steps=300)
gym.register("rl_lightning/PushBox-v0", "rl_lightning.envs:PushBoxEnv", max_episode_steps=300)
gym.register(
    "rl_lightning/Puzzle-v0", "rl_lightning.envs:PuzzleEnv", vector_entry_point="rl_lightning.envs:PuzzleVectorEnv"
)
gym.register("rl_lightning/Decision-v0", "rl_lightning.envs:DecisionEnv")
gym.register("rl_lightning/Mouselab-v0", "rl_lightning.envs:MouselabEnv")
gym.register("rl_lightning/Bandit-v0", "rl_lightning.envs:BanditEnv")
gym.register("rl_lightning/Stopping-v0", "rl_lightning.envs:StoppingEnv")
gym.register("rl_lightning/CostGrid-v0", "rl_lightning.envs:CostGridEnv", max_episode_steps=500)
gym.register("rl_lightning/Search-v0", "rl_lightning.envs:SearchEnv")
gym.register("rl_lightning/TensorCartPole-v0", "rl_lightning.envs:TensorCartPoleEnv", 475.0, max_episode_steps=500)
gym.register("rl_lightning/TensorPendulum-v0", "rl_lightning.envs:TensorPendulumEnv", max_episode_steps=200)

# These need numba or torch, so they are imported on first use.
_LAZY: dict[str, tuple[str, ...]] = {"rooms": ("PassEnv", "SecretRoomEnv"), "push_box": ("PushBoxEnv",)}
_LAZY |= {"puzzle": ("PuzzleEnv", "PuzzleVectorEnv"), "grid": ("draw",)}
_LAZY |= {"tensor": ("TensorEnv",), "tensor_tasks": ("TensorCartPoleEnv", "TensorPendulumEnv")}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
