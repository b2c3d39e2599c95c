"""Encoders, action heads, critics and policies: plain `nn.Module`s that work without a Trainer."""

from rl_lightning.networks.carried import GRU, LSTM, Carrying
from rl_lightning.networks.encoders import CNN, MLP, PerKey, Recurrent
from rl_lightning.networks.gaussians import SDEHead, SquashedSDEHead, StateDependentGaussianHead
from rl_lightning.networks.grids import CenteredView, ValueIteration
from rl_lightning.networks.heads import (
    CategoricalHead,
    DeterministicHead,
    DictHead,
    GaussianHead,
    GreedyHead,
    Head,
    QuantileHead,
    SquashedGaussianHead,
)
from rl_lightning.networks.layers import BatchRenorm, NoisyLinear
from rl_lightning.networks.policy import NetworkPolicy, Policy
from rl_lightning.networks.simba import SimBa

__all__ = ["CNN", "MLP", "CenteredView", "DictHead", "NetworkPolicy", "PerKey", "Policy", "Recurrent"]
__all__ += ["CategoricalHead", "DeterministicHead", "GaussianHead", "GreedyHead", "Head", "SquashedGaussianHead"]
__all__ += ["QuantileHead", "SDEHead", "SquashedSDEHead", "StateDependentGaussianHead"]
__all__ += ["GRU", "LSTM", "BatchRenorm", "Carrying", "NoisyLinear", "SimBa", "ValueIteration"]
