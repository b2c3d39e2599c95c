"""Whole networks: an encoder, hidden layers and an output layer. Outputs are float32 under any precision."""

import math
from collections.abc import Callable

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Tree, map_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks import sequences
from rl_lightning.networks.encoders import CarriesState, hidden_layers, history_of, output_width
from rl_lightning.networks.layers import PLAIN, Dueling, LayerStyle

LayerFactory = Callable[[int, int], nn.Linear]  # from the widths of inputs and outputs


class Features(nn.Module):
    """An encoder, which takes what it needs from the policy's `window` of observations, or from sequences."""

    def __init__(self, encoder: nn.Module, space: spaces.Space, window: int | None) -> None:
        super().__init__()
        self.encoder, self.width = encoder, output_width(encoder, space)
        self.state_size = encoder.state_size if isinstance(encoder, CarriesState) else 0
        self.state_offset = 0  # where its own begins, in the state of all the agent's networks
        history = history_of(encoder)
        self.part: int | slice | None = None
        if history != window:
            self.part = -1 if history is None else slice(-history, None)

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        if isinstance(observation, dict) and sequences.are_sequences(observation):
            return self._unroll(observation) if self.state_size else self.encoder(sequences.picked_frames(observation))
        if self.state_size:
            raise SettingError(
                f"A {type(self.encoder).__name__} carries a state, and got observations without one. To act, call "
                "policy.choose once for each step. An algorithm that reads single steps can use Recurrent's window."
            )
        if self.part is not None:
            observation = map_leaves(lambda window: window[:, self.part], observation)
        return self.encoder(observation)

    def _unroll(self, given: dict[str, Tensor]) -> Tensor:
        assert isinstance(self.encoder, CarriesState)
        frames, burn_in = sequences.frames_of(given), sequences.burn_in_of(given)
        state = given[sequences.STATE][:, self.state_offset : self.state_offset + self.state_size]
        if burn_in:
            with torch.no_grad():
                earlier = map_leaves(lambda tensor: tensor[:, :burn_in], frames)
                _, state = self.encoder.unroll(earlier, state, given[sequences.BURN_IN])
        later = map_leaves(lambda tensor: tensor[:, burn_in:], frames)
        return sequences.pick_rows(self.encoder.unroll(later, state, given[sequences.START])[0], given[sequences.ROWS])


def mlp(
    width: int,
    net_arch: list[int],
    outputs: int,
    activation: str = "relu",
    last: LayerFactory | None = None,
    style: LayerStyle = PLAIN,
) -> nn.Sequential:
    layers, width = hidden_layers(width, net_arch, activation, style)
    return nn.Sequential(*layers, *style.before(width), (last or style.linear)(width, outputs))


class Network(nn.Module):
    """From a preprocessed observation to [batch, outputs]: logits, Q-values, action means or a state value."""

    def __init__(
        self,
        features: Features,
        net_arch: list[int],
        activation: str,
        outputs: int,
        dueling: bool = False,
        style: LayerStyle = PLAIN,
        last: LayerFactory | None = None,
    ) -> None:
        super().__init__()
        self.features = features
        self.layers = mlp(features.width, net_arch, outputs, activation, last or (Dueling if dueling else None), style)

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        return self.layers(self.features(observation)).float()

    def _output_layers(self) -> list[nn.Module]:
        return [self.layers[-1]]

    def init_orthogonal(self, output_gain: float, encoder: bool) -> None:
        """Orthogonal weights and zero biases (Engstrom et al., 2020), also in the `encoder` if asked."""
        last = self._output_layers()
        for layer in (self if encoder else self.layers).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, output_gain if layer in last else math.sqrt(2))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class QCritics(nn.Module):
    """Several estimates of Q(s, a) over one encoder. With an `action_size` of 0, they read only the observation."""

    def __init__(
        self,
        features: Features,
        net_arch: list[int],
        activation: str,
        action_size: int,
        n: int,
        outputs: int | None = None,
        style: LayerStyle = PLAIN,
        blocks: Callable[[int], nn.Sequential] | None = None,
    ) -> None:
        """Each critic has that many `outputs`, and begins with `blocks(width)` of its own, if those are given."""
        super().__init__()
        self.features, self.outputs, width = features, outputs, features.width + action_size

        def critic() -> nn.Sequential:
            first = [] if blocks is None else [blocks(width)]
            inputs = output_width(first[0], spaces.Box(0, 1, (width,))) if first else width
            return nn.Sequential(*first, *mlp(inputs, net_arch, outputs or 1, activation, style=style))

        self.critics = nn.ModuleList(critic() for _ in range(n))

    def forward(self, observation: Tree[Tensor], action: Tensor | None = None, n: int | None = None) -> Tensor:
        """[critics, batch], or with `outputs` [critics, batch, outputs], of the first `n` critics or of all."""
        return self.of_features(self.features(observation), action, n)

    def of_features(self, features: Tensor, action: Tensor | None = None, n: int | None = None) -> Tensor:
        inputs = features.float() if action is None else torch.cat([features.float(), action], -1)
        values = (critic(inputs) for critic in list(self.critics)[:n])
        return torch.stack([each if self.outputs else each.squeeze(-1) for each in values]).float()

    def of_actions(self, observation: Tree[Tensor], action: Tensor) -> Tensor:
        """[critics, batch], for Box or Discrete actions."""
        if action.is_floating_point():
            return self(observation, action)
        return self(observation).gather(-1, action.expand(len(self.critics), -1).unsqueeze(-1)).squeeze(-1)

    def last_layers(self) -> list[nn.Module]:
        return [list(critic.children())[-1] for critic in self.critics]
