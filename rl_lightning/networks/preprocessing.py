"""From stored observations to the float32 tensors that networks read. Any leading dimensions pass through."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Observation, Tree, named_leaves, only_leaf
from rl_lightning.networks import sequences
from rl_lightning.networks.moments import CLIP, Standardizer
from rl_lightning.networks.nesting import LeafSpace
from rl_lightning.networks.observations import Observations

Normalizer = Callable[[tuple[int, ...]], Standardizer]


class Image(spaces.Box):
    """The space of a preprocessed image, [channels, height, width]."""


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] < shape[-3]


def is_image(space: spaces.Space) -> bool:
    """Whether a space holds uint8 pictures: grey, coloured in either channel order, or a stack of those."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or not 2 <= len(space.shape) <= 4:
        return False
    sides = space.shape[-3:-1] if _channels_last(space.shape) else space.shape[-2:]
    return min(sides) >= 4 and bool((space.high == 255).all())


class Values(nn.Module):
    """Box and MultiBinary observations keep their shape."""

    def __init__(self, shape: tuple[int, ...], normalize: Normalizer | None) -> None:
        super().__init__()
        self.space = spaces.Box(-np.inf, np.inf, shape or (1,))
        self.scalar = not shape
        self.standardizer = normalize(shape) if normalize else None

    def forward(self, observation: Tensor) -> Tensor:
        values = observation.float() if self.standardizer is None else self.standardizer(observation.float())
        return values.unsqueeze(-1) if self.scalar else values

    def samples(self, observations: np.ndarray) -> np.ndarray:
        return observations


class Pixels(nn.Module):
    """Images become [channels, height, width] from 0 to 1. Normalisation is per channel."""

    def __init__(self, shape: tuple[int, ...], normalize: Normalizer | None) -> None:
        super().__init__()
        self.rank, self.channels_last = len(shape), _channels_last(shape)
        height, width = shape[-3:-1] if self.channels_last else shape[-2:]
        channels = int(np.prod(shape)) // (height * width)
        self.space = Image(-np.inf, np.inf, (channels, height, width))
        self.standardizer = normalize((channels, 1, 1)) if normalize else None

    def _planes(self, image: Tensor) -> Tensor:
        leading = image.shape[: -self.rank]
        return (image.movedim(-1, -3) if self.channels_last else image).reshape(*leading, *self.space.shape) / 255

    def forward(self, image: Tensor) -> Tensor:
        return self._planes(image) if self.standardizer is None else self.standardizer(self._planes(image))

    def samples(self, observations: np.ndarray) -> np.ndarray:
        planes = self._planes(torch.from_numpy(observations))
        return planes.movedim(1, -1).reshape(-1, self.space.shape[0], 1, 1).numpy()


class OneHot(nn.Module):
    """Discrete and MultiDiscrete observations become one-hot vectors, joined end to end."""

    offsets: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        self.rank, self.width = len(space.shape or ()), int(sizes.sum())
        self.space = spaces.Box(0, 1, (self.width,))
        offsets = np.cumsum(sizes) - sizes - np.ravel(space.start).astype(np.int64)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, observation: Tensor) -> Tensor:
        leading = observation.shape[: observation.ndim - self.rank]
        index = observation.reshape(*leading, -1).long() + self.offsets
        return torch.zeros(*leading, self.width, device=index.device).scatter(-1, index, 1.0)


def _step_for(space: LeafSpace, normalize: Normalizer | None) -> Values | Pixels | OneHot:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHot(space)
    if is_image(space):
        return Pixels(space.shape, normalize)
    return Values(space.shape, normalize if isinstance(space, spaces.Box) else None)


class Preprocessor(nn.Module):
    """Prepares each entry of an observation. `space` describes the result, which is what encoders are built for."""

    def __init__(
        self, observations: Observations, normalize: bool = False, clip: float = CLIP, min_std: float = 0.0
    ) -> None:
        super().__init__()
        normalizer = functools.partial(Standardizer, clip=clip, min_std=min_std) if normalize else None
        self.keys, self.nested = list(observations.leaves), observations.nested
        steps = [_step_for(leaf, normalizer) for leaf in observations.leaves.values()]
        self.steps = nn.ModuleList(steps)
        entries = [(key, step.space) for key, step in zip(self.keys, steps, strict=True)]
        self.space: spaces.Space = spaces.Dict(entries) if self.nested else steps[0].space
        self._changes_nothing = isinstance(steps[0], Values) and not (self.nested or normalize or steps[0].scalar)

    def forward(self, observation: Tree[Tensor]) -> Tree[Tensor]:
        if isinstance(observation, dict) and sequences.are_sequences(observation):
            return sequences.with_frames(observation, self.forward(sequences.frames_of(observation)))
        if self._changes_nothing:
            return only_leaf(observation).float()
        if self.nested:
            return {key: step(named_leaves(observation)[key]) for key, step in zip(self.keys, self.steps, strict=True)}
        return self.steps[0](observation)

    def update(self, observations: Observation, total: Callable[[np.ndarray], np.ndarray]) -> None:
        """Add a batch of observations to the running statistics."""
        for key, step in zip(self.keys, self.steps, strict=True):
            if isinstance(step, Values | Pixels) and step.standardizer is not None:
                step.standardizer.update(step.samples(named_leaves(observations)[key]), total)
