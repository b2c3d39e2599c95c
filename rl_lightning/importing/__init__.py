"""Models of Stable-Baselines3, and settings of its RL Zoo, brought into this library. Neither needs to be installed."""

from rl_lightning.importing.models import from_stable_baselines3

__all__ = ["from_stable_baselines3"]
