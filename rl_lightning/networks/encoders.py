"""Encoders turn a preprocessed observation into features [batch, width].

An encoder is built as `Encoder(observation_space)`. One with an attribute `history` gets that many of the latest
observations, [batch, history, ...]. Those that carry a state instead are in `carried`.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks, parts
from rl_lightning.batch import Tree, map_leaves
from rl_lightning.errors import SettingError, suggest
from rl_lightning.networks.layers import PLAIN, LayerStyle
from rl_lightning.networks.layouts import Layout
from rl_lightning.networks.preprocessing import Image
from rl_lightning.settings import Count, Whole, Widths, checked

EncoderFactory = Callable[[spaces.Space], nn.Module]
ActivationName = Literal["relu", "tanh", "elu", "gelu", "silu", "leaky_relu"]
_LAYERS = nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU
ACTIVATIONS: dict[str, type[nn.Module]] = dict(zip(get_args(ActivationName), _LAYERS, strict=True))


@checks.Rule
def activation_name(name: str, value: str | type[nn.Module]) -> str:
    """The name of an activation that is given by name or as its class."""
    return checks.one_of(*ACTIVATIONS)(name, next((key for key in ACTIVATIONS if ACTIVATIONS[key] is value), value))


Activation = Annotated[ActivationName, activation_name]


def hidden_layers(
    width: int, net_arch: list[int], activation: str, style: LayerStyle = PLAIN
) -> tuple[list[nn.Module], int]:
    """Linear layers, each followed by the activation, and the width of their output."""
    kind = ACTIVATIONS[activation_name("activation", activation)]
    layers: list[nn.Module] = []
    for next_width in checks.list_of(checks.count)("net_arch", net_arch):
        layers += style.hidden(width, next_width, kind)
        width = next_width
    return layers, width


def build_encoder(choice: Any, space: spaces.Space, name: str = "network", layer_norm: bool = False) -> nn.Module:
    """The user's encoder, or with `None` the one that suits the space, with `layer_norm`. A ready module is copied."""
    if choice is None:
        if isinstance(space, spaces.Dict):
            default = functools.partial(build_encoder, None, layer_norm=layer_norm)
            return PerKey(space, dict.fromkeys(space, default))
        return CNN(space, layer_norm=layer_norm) if isinstance(space, Image) else nn.Flatten()
    if isinstance(choice, nn.Module):
        return copy.deepcopy(choice)
    try:
        encoder = parts.factory(name, choice)(space)
    except TypeError as error:
        raise SettingError(f"{name} is built as {name}(observation_space), which failed: {error}") from error
    if not isinstance(encoder, nn.Module):
        raise SettingError(f"{name} must build an nn.Module, not a {type(encoder).__name__}.")
    return encoder


class CarriesState(nn.Module):
    """An encoder that carries a state from step to step, as those of `carried` do. A subclass writes `unroll`."""

    hidden_size: int
    state_size: int

    def unroll(self, frames: Tree[Tensor], state: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The features [batch, time, hidden_size] of frames [batch, time, ...], and the state after the last.

        Where `start` [batch, time] is true, the state is set to zero before that frame.
        """
        raise NotImplementedError

    def forward(self, observation: Tree[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the features [batch, hidden_size], and the next state."""
        features, state = self.unroll(map_leaves(lambda tensor: tensor.unsqueeze(1), observation), state)
        return features.squeeze(1), state


def history_of(encoder: nn.Module) -> int | None:
    """How many observations the encoder reads at once; `None` for one, without a time dimension."""
    history = getattr(encoder, "history", None)
    return None if history is None else checks.count("An encoder's history", history)


def is_recurrent(encoder: nn.Module) -> bool:
    """Whether the encoder reads a window, or carries a state."""
    return history_of(encoder) is not None or isinstance(encoder, CarriesState)


def output_width(encoder: nn.Module, space: spaces.Space) -> int:
    """The number of features, found by running the encoder once."""
    if isinstance(encoder, CarriesState):
        return encoder.hidden_size
    history = history_of(encoder)
    leading = (2,) if history is None else (2, history)
    leaves = dict(space) if isinstance(space, spaces.Dict) else space
    example = map_leaves(lambda leaf: torch.zeros(*leading, *leaf.shape), leaves)
    shapes, name = map_leaves(lambda tensor: list(tensor.shape), example), type(encoder).__name__
    modes = {module: module.training for module in encoder.modules()}
    try:
        with torch.no_grad():
            features = encoder.eval()(example)
    except Exception as error:
        raise SettingError(f"The network {name} fails on a batch of observations of shape {shapes}: {error}") from error
    for module, training in modes.items():
        module.training = training
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise SettingError(f"The network {name} must return [batch, features]; for {shapes} it returned {found}.")
    return features.shape[1]


class MLP(nn.Sequential):
    """Fully connected layers over the flattened observation."""

    @checked
    def __init__(
        self,
        observation_space: spaces.Space,
        net_arch: Widths | None = None,
        activation: Activation = "relu",
        layer_norm: bool = False,
    ) -> None:
        """
        Args:
            observation_space: The space of the preprocessed observation.
            net_arch: Widths of the layers. Default: [64, 64].
            activation: Follows each layer.
            layer_norm: Put a layer norm before each activation.
        """
        flatten: nn.Module = nn.Flatten()
        if isinstance(observation_space, spaces.Dict):
            flatten = PerKey(observation_space, {key: nn.Flatten() for key in observation_space})
        width = output_width(flatten, observation_space)
        layers, _ = hidden_layers(width, [64, 64] if net_arch is None else net_arch, activation, LayerStyle(layer_norm))
        super().__init__(flatten, *layers)


class CNN(nn.Sequential):
    """Convolutions, then one linear layer. From 36 pixels a side, the default is that of Mnih et al. (2015)."""

    @checked
    def __init__(
        self,
        observation_space: spaces.Space,
        channels: Widths | None = None,
        kernel_sizes: Widths | None = None,
        strides: Widths | None = None,
        features_dim: Whole | None = None,
        activation: Activation = "relu",
        channels_last: bool | None = None,
        layer_norm: bool = False,
    ) -> None:
        """
        Args:
            observation_space: The space of the preprocessed observation: an image, or a grid of any dtype.
            channels: Of each convolution. Default: [32, 64, 64], or [16, 32, 32] for small images.
            kernel_sizes: Default: [8, 4, 3], or for small images 2, as long as that fits.
            strides: Default: [4, 2, 1], or 1 throughout for small images.
            features_dim: Width of the linear layer, or 0 for none. Default: 512, or 128 for small images.
            activation: Follows each layer.
            channels_last: Whether a grid is [height, width, channels]. Default: found from its shape.
            layer_norm: Put a layer norm, over all of a layer's outputs, before each activation.
        """
        layout = Layout.of(observation_space, channels_last)
        depth, *sides = layout.planes
        large = min(sides) >= 36
        channels = channels or ([32, 64, 64] if large else [16, 32, 32])
        extra = len(channels)
        small = [2 if i + 1 < min(sides) else 1 for i in range(extra)]
        kernel_sizes = kernel_sizes or ([8, 4, *[3] * extra] if large else small)[:extra]
        strides = strides or ([4, 2, *[1] * extra] if large else [1] * extra)[:extra]
        if not len(channels) == len(kernel_sizes) == len(strides):
            raise SettingError(f"CNN needs lists of one length, not {channels}, {kernel_sizes} and {strides}.")
        kind = ACTIVATIONS[activation]
        layers: list[nn.Module] = []
        for next_depth, kernel, stride in zip(channels, kernel_sizes, strides, strict=True):
            if kernel > min(sides):
                raise SettingError(f"CNN's kernels {kernel_sizes} are too large for {observation_space.shape}.")
            layers.append(nn.Conv2d(depth, next_depth, kernel, stride))
            depth, sides = next_depth, [(side - kernel) // stride + 1 for side in sides]
            layers += [*[nn.LayerNorm([depth, *sides])] * layer_norm, kind()]
        widths = [512 if large else 128] if features_dim is None else [features_dim] if features_dim else []
        dense, _ = hidden_layers(depth * math.prod(sides), widths, activation, LayerStyle(layer_norm))
        super().__init__(*layers, nn.Flatten(), *dense)
        self.layout = layout

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.layout.arrange(input))


class PerKey(nn.Module):
    """One encoder for each key of a Dict or Tuple observation, with their features joined."""

    @checked
    def __init__(
        self,
        observation_space: spaces.Space,
        encoders: dict[str, EncoderFactory] | None = None,
        keys: list[Annotated[str, checks.Rule(lambda _, key: str(key))]] | None = None,
    ) -> None:
        """
        Args:
            observation_space: The space of the preprocessed observation.
            encoders: Encoders by key. Other keys get a CNN if they hold an image, and are flattened if not.
            keys: The entries to read. Default: all.
        """
        super().__init__()
        if not isinstance(observation_space, spaces.Dict):
            raise SettingError(f"PerKey needs a Dict or Tuple observation, not {observation_space}.")
        known = list(observation_space)
        self.keys = keys or known
        chosen = {str(key): choice for key, choice in (encoders or {}).items()}
        for key in {*chosen, *self.keys} - set(known):
            raise SettingError(f"PerKey has no key {key!r} among {known}.{suggest(key, known)}")
        self.encoders = nn.ModuleList(build_encoder(chosen.get(key), observation_space[key]) for key in self.keys)
        if any(map(is_recurrent, self.encoders)):
            raise SettingError("Put PerKey inside the recurrent network, as Recurrent(encoder=PerKey), not around it.")

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return torch.cat([encode(observation[key]) for key, encode in zip(self.keys, self.encoders, strict=True)], -1)


class Recurrent(nn.Module):
    """A GRU or LSTM that reads the last `history` observations, from a zero state each time."""

    @checked
    def __init__(
        self,
        observation_space: spaces.Space,
        history: Count = 8,
        cell: Literal["gru", "lstm"] = "gru",
        hidden_size: Count = 64,
        num_layers: Count = 1,
        encoder: EncoderFactory | None = None,
    ) -> None:
        """
        Args:
            observation_space: The space of one preprocessed observation.
            history: How many of the latest observations it reads.
            cell: The kind of recurrence.
            hidden_size: Width of the state, and so of the features.
            num_layers: Stacked recurrent layers.
            encoder: Applied to each observation first. Default: chosen from the space.
        """
        super().__init__()
        self.history, self.encoder = history, build_encoder(encoder, observation_space, "encoder")
        if isinstance(self.encoder, CarriesState):
            raise SettingError("Recurrent reads a window, so its encoder cannot carry a state. Use one of the two.")
        kind = nn.GRU if cell == "gru" else nn.LSTM
        self.cell = kind(output_width(self.encoder, observation_space), hidden_size, num_layers, batch_first=True)

    def forward(self, window: Any) -> Tensor:
        features = self.encoder(map_leaves(lambda tensor: tensor.flatten(0, 1), window))
        # Half-precision recurrence is missing on many CPUs, and loses small changes of state.
        with torch.autocast(features.device.type, enabled=False):
            return self.cell(features.float().unflatten(0, (-1, self.history)))[0][:, -1]
