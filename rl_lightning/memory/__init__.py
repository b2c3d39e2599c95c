"""Preallocated memories of transitions."""

from rl_lightning.batch import Batch
from rl_lightning.memory.replay import ReplayMemory
from rl_lightning.memory.ring import Memory

__all__ = ["Batch", "Memory", "ReplayMemory"]
