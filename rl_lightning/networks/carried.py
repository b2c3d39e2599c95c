"""Recurrent encoders that carry their state from step to step, through a whole episode."""

from typing import ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Tree, map_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks.encoders import CarriesState, EncoderFactory, build_encoder, is_recurrent, output_width
from rl_lightning.settings import Count, checked


class Carrying(CarriesState):
    """Stacked cells. They are written out, since torch's layers cannot reset a state inside a sequence.

    A subclass sets `gates` and `vectors`, and writes `cell`.
    """

    gates: ClassVar[int]  # vectors of `hidden_size` that a layer's two linear maps each give
    vectors: ClassVar[int]  # in the state of one layer

    @checked
    def __init__(
        self,
        observation_space: spaces.Space,
        hidden_size: Count = 64,
        num_layers: Count = 1,
        encoder: EncoderFactory | None = None,
    ) -> None:
        """
        Args:
            observation_space: The space of one preprocessed observation.
            hidden_size: Width of each layer, and so of the features.
            num_layers: Stacked recurrent layers.
            encoder: Applied to each observation first. Default: chosen from the space.
        """
        super().__init__()
        self.encoder = build_encoder(encoder, observation_space, "encoder")
        if is_recurrent(self.encoder):
            raise SettingError(f"The encoder of a {type(self).__name__} cannot be recurrent itself. Use num_layers.")
        self.hidden_size, self.state_size = hidden_size, self.vectors * hidden_size * num_layers
        widths = [output_width(self.encoder, observation_space), *[hidden_size] * (num_layers - 1)]
        self.from_input = nn.ModuleList(nn.Linear(width, self.gates * hidden_size) for width in widths)
        self.from_state = nn.ModuleList(nn.Linear(hidden_size, self.gates * hidden_size) for _ in widths)

    def cell(self, from_input: Tensor, from_state: nn.Module, state: Tensor) -> Tensor:
        """One layer's next state. Its first `hidden_size` entries are the layer's output."""
        raise NotImplementedError

    def unroll(self, frames: Tree[Tensor], state: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        features = self.encoder(map_leaves(lambda tensor: tensor.flatten(0, 1), frames))
        features, last = features.unflatten(0, (state.shape[0], -1)).float(), []
        layers = zip(self.from_input, self.from_state, state.chunk(len(self.from_input), 1), strict=True)
        # Half precision loses small changes of state.
        with torch.autocast(features.device.type, enabled=False):
            for from_input, from_state, own in layers:
                outputs = []
                for time, inputs in enumerate(from_input(features).unbind(1)):
                    own = self.cell(inputs, from_state, own if start is None else own * ~start[:, time, None])
                    outputs.append(own[:, : self.hidden_size])
                features = torch.stack(outputs, 1)
                last.append(own)
        return features, torch.cat(last, 1)


class GRU(Carrying):
    """A gated recurrent unit (Cho et al., 2014) whose state lasts for the whole episode."""

    gates, vectors = 3, 1

    def cell(self, from_input: Tensor, from_state: nn.Module, state: Tensor) -> Tensor:
        (reset, keep, new), (own_reset, own_keep, own_new) = from_input.chunk(3, 1), from_state(state).chunk(3, 1)
        new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
        return new + (keep + own_keep).sigmoid() * (state - new)


class LSTM(Carrying):
    """A long short-term memory (Hochreiter and Schmidhuber, 1997) whose state lasts for the whole episode."""

    gates, vectors = 4, 2

    def cell(self, from_input: Tensor, from_state: nn.Module, state: Tensor) -> Tensor:
        output, memory = state.chunk(2, 1)
        write, keep, new, show = (from_input + from_state(output)).chunk(4, 1)
        memory = keep.sigmoid() * memory + write.sigmoid() * new.tanh()
        return torch.cat([show.sigmoid() * memory.tanh(), memory], 1)
