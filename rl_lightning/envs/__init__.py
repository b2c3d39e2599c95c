"""Gymnasium environments and wrappers. They import no torch, and work without the rest of the library."""

import gymnasium as gym

from rl_lightning.envs.bit_flip import BitFlipEnv
from rl_lightning.envs.loan import LoanEnv
from rl_lightning.envs.state_machine import StateMachineEnv, Transition
from rl_lightning.envs.termination import TerminateWhen
from rl_lightning.envs.wrappers import SelectEntries, SelectKey, SuccessFromReward

__all__ = [
    "BitFlipEnv",
    "LoanEnv",
    "SelectEntries",
    "SelectKey",
    "StateMachineEnv",
    "SuccessFromReward",
    "TerminateWhen",
    "Transition",
]

gym.register("rl_lightning/BitFlip-v0", "rl_lightning.envs:BitFlipEnv")
gym.register("rl_lightning/Loan-v0", "rl_lightning.envs:LoanEnv", max_episode_steps=20)
gym.register("rl_lightning/Dialogue-v0", "rl_lightning.envs.dialogue:DialogueEnv")
