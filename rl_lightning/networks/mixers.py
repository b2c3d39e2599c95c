"""Mixers: from the agents' values [batch, agents] to the team's [batch], which never falls when one of those rises."""

from torch import Tensor, nn

from rl_lightning.batch import Tree
from rl_lightning.functional import monotonic_mix
from rl_lightning.networks.models import Features, mlp


class SumMixer(nn.Module):
    """The mixer of value-decomposition networks (Sunehag et al., 2018)."""

    def forward(self, q: Tensor, observation: Tree[Tensor]) -> Tensor:
        return q.sum(-1)


class MonotonicMixer(nn.Module):
    """A network of one hidden layer, whose weights other networks compute from the state (Rashid et al., 2018)."""

    def __init__(self, features: Features, agents: int, hidden_size: int, net_arch: list[int]) -> None:
        super().__init__()
        self.features, width = features, features.width
        self.first_weights, self.first_bias = mlp(width, net_arch, agents * hidden_size), nn.Linear(width, hidden_size)
        self.second_weights, self.value = mlp(width, net_arch, hidden_size), mlp(width, [hidden_size], 1)

    def forward(self, q: Tensor, observation: Tree[Tensor]) -> Tensor:
        state = self.features(observation)
        layers = self.first_weights, self.first_bias, self.second_weights, self.value
        first, bias, second, value = (layer(state).float() for layer in layers)
        return monotonic_mix(q, first.unflatten(1, (q.shape[1], -1)), bias, second, value.squeeze(1))
