"""Encoders, action heads, critics and policies: plain `nn.Module`s that work without a Trainer."""

from rl_lightning.networks.encoders import CNN, MLP, PerKey, Recurrent
from rl_lightning.networks.grids import CenteredView
from rl_lightning.networks.heads import (
    CategoricalHead,
    DeterministicHead,
    DictHead,
    GaussianHead,
    GreedyHead,
    Head,
    SquashedGaussianHead,
)
from rl_lightning.networks.policy import NetworkPolicy, Policy

__all__ = ["CNN", "MLP", "CenteredView", "DictHead", "NetworkPolicy", "PerKey", "Policy", "Recurrent"]
__all__ += ["CategoricalHead", "DeterministicHead", "GaussianHead", "GreedyHead", "Head", "SquashedGaussianHead"]
