"""Whole networks: an encoder, hidden layers and an output layer. Outputs are float32 under any precision."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Tree, map_leaves
from rl_lightning.networks.encoders import hidden_layers, history_of, output_width


class Features(nn.Module):
    """An encoder, which takes what it needs from the policy's `window` of observations."""

    def __init__(self, encoder: nn.Module, space: spaces.Space, window: int | None) -> None:
        super().__init__()
        self.encoder, self.width = encoder, output_width(encoder, space)
        history = history_of(encoder)
        self.part: int | slice | None = None
        if history != window:
            self.part = -1 if history is None else slice(-history, None)

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        if self.part is not None:
            observation = map_leaves(lambda window: window[:, self.part], observation)
        return self.encoder(observation)


class Dueling(nn.Linear):
    """An output layer with Q = V + A − mean(A) (Wang et al., 2016, equation 9)."""

    def __init__(self, width: int, n_actions: int) -> None:
        super().__init__(width, n_actions + 1)

    def forward(self, input: Tensor) -> Tensor:
        outputs = super().forward(input).float()
        value, advantage = outputs[:, :1], outputs[:, 1:]
        return value + advantage - advantage.mean(-1, keepdim=True)


def mlp(
    width: int, net_arch: list[int], outputs: int, activation: str = "relu", last: type[nn.Linear] = nn.Linear
) -> nn.Sequential:
    layers, width = hidden_layers(width, net_arch, activation)
    return nn.Sequential(*layers, last(width, outputs))


class Network(nn.Module):
    """From a preprocessed observation to [batch, outputs]: logits, Q-values, action means or a state value."""

    def __init__(
        self, features: Features, net_arch: list[int], activation: str, outputs: int, dueling: bool = False
    ) -> None:
        super().__init__()
        self.features = features
        self.layers = mlp(features.width, net_arch, outputs, activation, Dueling if dueling else nn.Linear)

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        return self.layers(self.features(observation)).float()

    def init_orthogonal(self, output_gain: float, encoder: bool) -> None:
        """Orthogonal weights and zero biases (Engstrom et al., 2020), also in the `encoder` if asked."""
        for layer in (self if encoder else self.layers).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, output_gain if layer is self.layers[-1] else math.sqrt(2))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class QCritics(nn.Module):
    """Several estimates of Q(s, a) over one encoder."""

    def __init__(self, features: Features, net_arch: list[int], activation: str, action_size: int, n: int) -> None:
        super().__init__()
        self.features = features
        self.critics = nn.ModuleList(mlp(features.width + action_size, net_arch, 1, activation) for _ in range(n))

    def forward(self, observation: Tree[Tensor], action: Tensor, n: int | None = None) -> Tensor:
        """[critics, batch], of the first `n` critics or of all."""
        inputs = torch.cat([self.features(observation).float(), action], -1)
        return torch.stack([critic(inputs).squeeze(-1) for critic in list(self.critics)[:n]]).float()
