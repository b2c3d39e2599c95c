"""Memories of transitions and of episodes, and demonstrations."""

from rl_lightning.batch import Batch
from rl_lightning.memory.demonstrations import Demonstrations
from rl_lightning.memory.episodes import EpisodeMemory
from rl_lightning.memory.replay import ReplayMemory
from rl_lightning.memory.ring import Memory

__all__ = ["Batch", "Demonstrations", "EpisodeMemory", "Memory", "ReplayMemory"]
