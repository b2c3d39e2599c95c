"""Gymnasium environments and wrappers. They import no torch, and work without the rest of the library."""

from rl_lightning.envs.wrappers import SelectEntries, SelectKey, SuccessFromReward

__all__ = ["SelectEntries", "SelectKey", "SuccessFromReward"]
