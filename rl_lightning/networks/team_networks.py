"""A team's networks. Each group of agents has its own, which reads all of its members in one batch.

A preprocessed observation is a flat dictionary: each group's entries with a dimension for its members, those of the
state as if it were a group of one, and the flags of the living.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Array, Observation, Tree, map_leaves, named_leaves
from rl_lightning.networks import sequences
from rl_lightning.networks.encoders import CarriesState, history_of, output_width
from rl_lightning.networks.models import Features, Network
from rl_lightning.networks.observations import Observations, newest
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.networks.roster import ALIVE, STATE, Roster, key_within


def take(array: Array, index: np.ndarray, axis: int = 1) -> Array:
    """The entries at `index` along an axis. For tensors it joins slices, which need no index on the device."""
    if isinstance(array, np.ndarray):
        return array.take(index, axis)
    flat = index.ravel().tolist()
    if flat == list(range(flat[0], flat[0] + len(flat))):
        return array.narrow(axis, flat[0], len(flat)).unflatten(axis, index.shape)
    return torch.stack([array.select(axis, i) for i in flat], axis).unflatten(axis, index.shape)


class Block(NamedTuple):
    """What one encoder reads: a group's views, or the state."""

    name: str
    sources: dict[str, list[str]]  # for each entry, its keys in the team's observation
    members: np.ndarray | None  # the agents whose views they are; `None` for the state
    space: spaces.Space  # of one preprocessed view

    @property
    def size(self) -> int:
        return 1 if self.members is None else len(self.members)

    def read(self, prepared: dict[str, Tensor]) -> Tree[Tensor]:
        """[batch × members, ...], from a preprocessed observation with or without a dimension of time."""
        axis = prepared[ALIVE].ndim - 1
        entries = {leaf: prepared[f"{self.name}/{leaf}"].movedim(axis, 1).flatten(0, 1) for leaf in self.sources}
        return entries.get("", entries)

    def present(self, alive: Tensor) -> Tensor:
        """From the team's flags [..., agents] to the block's [..., members]."""
        return torch.ones_like(alive[..., :1]) if self.members is None else take(alive, self.members, alive.ndim - 1)


class TeamPreprocessor(Preprocessor):
    """Prepares each group's views alike. Running statistics count only the living."""

    def __init__(self, roster: Roster, make: Callable[[Observations], Preprocessor]) -> None:
        nn.Module.__init__(self)
        wanted: list[tuple[str, Observations, dict[str, list[str]], np.ndarray | None]]
        wanted = [(str(g), each.observations, each.sources, each.members) for g, each in enumerate(roster.groups)]
        if STATE in roster.space.spaces:
            state = Observations(roster.space[STATE])
            wanted.append((STATE, state, {leaf: [key_within((STATE,), leaf)] for leaf in state.leaves}, None))
        self.steps = nn.ModuleList(steps := [make(observations) for _, observations, _, _ in wanted])
        self.blocks = [
            Block(name, keys, members, step.space) for (name, _, keys, members), step in zip(wanted, steps, strict=True)
        ]
        self.views = self.blocks[: len(roster.groups)]
        self.whole = self.blocks[len(roster.groups) :] or self.views  # the state, or else all the views
        entries: dict[str, spaces.Space] = {ALIVE: spaces.Box(0, 1, (len(roster),))}
        for block in self.blocks:
            leaves: Any = dict(block.space) if isinstance(block.space, spaces.Dict) else {"": block.space}
            entries |= {f"{block.name}/{leaf}": spaces.Box(0, 1, (block.size, *leaves[leaf].shape)) for leaf in leaves}
        self.space = spaces.Dict(entries)

    def forward(self, observation: Tree[Tensor]) -> Tree[Tensor]:
        assert isinstance(observation, dict)
        if sequences.are_sequences(observation):
            return sequences.with_frames(observation, self.forward(sequences.frames_of(observation)))
        prepared, axis = {ALIVE: observation[ALIVE].float()}, observation[ALIVE].ndim - 1
        for block, step in zip(self.blocks, self.steps, strict=True):
            views = {
                leaf: torch.stack([observation[key] for key in keys], axis) for leaf, keys in block.sources.items()
            }
            prepared |= {
                f"{block.name}/{leaf}": each for leaf, each in named_leaves(step(views.get("", views))).items()
            }
        return prepared

    def update(self, observations: Observation, total: Callable[[np.ndarray], np.ndarray]) -> None:
        assert isinstance(observations, dict)
        for block, step in zip(self.blocks, self.steps, strict=True):
            assert isinstance(step, Preprocessor)
            rows = slice(None) if block.members is None else observations[ALIVE][:, block.members].T.ravel() > 0
            views = {
                leaf: np.concatenate([observations[key] for key in keys])[rows] for leaf, keys in block.sources.items()
            }
            step.update(views.get("", views), total)


def living(observation: Tree[Tensor], history: int | None) -> Tensor:
    """[batch, agents], 1 for each agent that is alive, from a batch's observations: also windows, or sequences."""
    now = sequences.picked_frames(named_leaves(observation)) if sequences.are_sequences(observation) else observation
    return newest(named_leaves(now)[ALIVE], history).float()  # type: ignore[union-attr]


class _Blocks(nn.Module):
    """An encoder for each block. It gives all members' features, zero for the absent, and then who is alive."""

    def __init__(self, blocks: list[Block], encoders: list[nn.Module]) -> None:
        super().__init__()
        self.blocks, self.encoders = blocks, nn.ModuleList(encoders)
        self.widths = [output_width(each, block.space) for each, block in zip(encoders, blocks, strict=True)]

    def _pairs(self) -> Iterator[tuple[Block, Any]]:
        return zip(self.blocks, self.encoders, strict=True)


class TeamEncoder(_Blocks):
    """For encoders that read one observation, or a window."""

    def __init__(self, blocks: list[Block], encoders: list[nn.Module]) -> None:
        super().__init__(blocks, encoders)
        self.history = history_of(encoders[0])

    def forward(self, prepared: dict[str, Tensor]) -> Tensor:
        alive, parts = prepared[ALIVE] if self.history is None else prepared[ALIVE][:, -1], []
        for block, encoder in self._pairs():
            views = block.read(prepared)
            if self.history is not None:
                views = _since_joining(views, block.present(prepared[ALIVE]).transpose(1, 2).flatten(0, 1))
            features = encoder(views).float().unflatten(0, (-1, block.size))
            parts.append((features * block.present(alive)[..., None]).flatten(1))
        return torch.cat([*parts, alive], 1)


def _since_joining(windows: Tree[Tensor], present: Tensor) -> Tree[Tensor]:
    """Windows [rows, time, ...] in which an agent's first view stands for the time before it joined."""
    time = torch.arange(present.shape[1], device=present.device)
    first = ((time + 1) * (present == 0)).amax(1, keepdim=True).clamp(max=len(time) - 1)
    rows = torch.maximum(time, first)
    return map_leaves(lambda frames: sequences.pick_rows(frames, rows).view(frames.shape), windows)


class CarryingTeamEncoder(_Blocks, CarriesState):
    """For encoders that carry a state. Each agent has its own, which is zero while the agent is absent."""

    def __init__(self, blocks: list[Block], encoders: list[nn.Module], agents: int) -> None:
        super().__init__(blocks, encoders)
        self._state_sizes = [block.size * encoder.state_size for block, encoder in self._pairs()]
        self.state_size = sum(self._state_sizes)
        self.hidden_size = sum(block.size * width for block, width in zip(blocks, self.widths, strict=True)) + agents

    def unroll(self, frames: Tree[Tensor], state: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert isinstance(frames, dict)
        alive, parts, last = frames[ALIVE], [], []
        for (block, encoder), own in zip(self._pairs(), state.split(self._state_sizes, 1), strict=True):
            present = block.present(alive).transpose(1, 2)  # [batch, members, time]
            begins = F.pad(present[..., :-1], (1, 0), value=1.0) == 0
            begins = begins if start is None else begins | start[:, None]
            features, own = encoder.unroll(
                block.read(frames), own.reshape(-1, encoder.state_size), begins.flatten(0, 1)
            )
            parts.append((features.unflatten(0, (-1, block.size)) * present[..., None]).transpose(1, 2).flatten(2))
            last.append((own.unflatten(0, (-1, block.size)) * present[..., -1:]).flatten(1))
        return torch.cat([*parts, alive], 2), torch.cat(last, 1)


def team_encoder(blocks: list[Block], build: Callable[[spaces.Space], nn.Module], agents: int) -> nn.Module:
    encoders = [build(block.space) for block in blocks]
    if isinstance(encoders[0], CarriesState):
        return CarryingTeamEncoder(blocks, encoders, agents)
    return TeamEncoder(blocks, encoders)


class TeamLayers(nn.ModuleList):
    """Each group's layers, from a team encoder's features to [batch, agents, outputs], padded to the widest group's.

    Where several agents share layers, those also read which one it is, as a one-hot vector.
    """

    def __init__(self, encoder: nn.Module, make: Callable[[int, int], nn.Module], sees_alive: bool = False) -> None:
        """`make` builds a group's layers from its number and their input's width. `sees_alive` adds a flag."""
        assert isinstance(encoder, _Blocks)
        self.blocks, self.widths, self.sees_alive = encoder.blocks, encoder.widths, sees_alive
        extras = [block.size * (block.size > 1) + sees_alive for block in self.blocks]
        super().__init__(
            make(g, width + extra) for g, (width, extra) in enumerate(zip(self.widths, extras, strict=True))
        )
        self._order = np.argsort(np.concatenate([block.members for block in self.blocks]))

    def forward(self, features: Tensor) -> Tensor:
        sizes = [block.size * width for block, width in zip(self.blocks, self.widths, strict=True)]
        (*parts, alive), outputs = features.split([*sizes, len(self._order)], 1), []
        for block, own, layers in zip(self.blocks, parts, self, strict=True):
            inputs = [own.unflatten(1, (block.size, -1))]
            if block.size > 1:
                inputs.append(torch.eye(block.size, device=own.device).expand(own.shape[0], -1, -1))
            if self.sees_alive:
                inputs.append(block.present(alive)[..., None])
            outputs.append(layers(torch.cat(inputs, 2).flatten(0, 1)).float().unflatten(0, (-1, block.size)))
        if len(outputs) == 1:
            return outputs[0]
        widest = max(each.shape[2] for each in outputs)
        return take(torch.cat([F.pad(each, (0, widest - each.shape[2])) for each in outputs], 1), self._order)


class TeamNetwork(Network):
    """From a team's preprocessed observation to [batch, agents, outputs]. An agent's row depends only on its view."""

    def __init__(self, features: Features, layers: TeamLayers) -> None:
        nn.Module.__init__(self)
        self.features, self.layers = features, layers  # type: ignore[assignment]

    def _output_layers(self) -> list[nn.Module]:
        return [layers[-1] for layers in self.layers]  # type: ignore[index]
