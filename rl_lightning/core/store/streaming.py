"""One checkpoint from several ranks. Each streams its arrays to rank 0, which writes a piece at a time.

So no rank holds more than a piece of another's state, on its device or in RAM, and only rank 0 needs to see the folder.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch.strategies import Strategy

from rl_lightning.core.store import archive, checkpoints
from rl_lightning.core.store.saving import AtomicCheckpointIO
from rl_lightning.files import FilePath
from rl_lightning.ranks import Ranks
from rl_lightning.state import Pieces, State

_DONE = -1


@dataclass
class _Lent:
    """Stands for the array with this number in the outline of a rank's state."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype


def _replace(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _replace(item, change) for key, item in value.items()}
    return type(value)(_replace(item, change) for item in value) if type(value) in (list, tuple) else change(value)


def _serve(states: list[State], ranks: Ranks) -> None:
    """Send rank 0 the outline of these states, and then each piece that it asks for."""
    arrays: list[Iterator[np.ndarray]] = []

    def lend(value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and value.dtype != torch.bfloat16:
            dtype = torch.empty(0, dtype=value.dtype).numpy().dtype
        elif isinstance(value, Pieces):
            dtype = value.dtype
        else:
            return value.cpu() if isinstance(value, torch.Tensor) else value
        arrays.append(archive.bytes_of(value))
        return _Lent(len(arrays) - 1, tuple(value.shape), dtype)

    ranks.gather(_replace(states, lend), everywhere=False)
    while (number := int(ranks.receive(1, torch.int64, 0)[0])) != _DONE:
        piece = next(arrays[number])
        ranks.send(np.array([len(piece)], np.int64), 0)
        ranks.send(piece, 0)


def _fetch(lent: _Lent, rank: int, ranks: Ranks) -> Iterator[np.ndarray]:
    left = math.prod(lent.shape) * lent.dtype.itemsize
    while left:
        ranks.send(np.array([lent.number], np.int64), rank)
        size = int(ranks.receive(1, torch.int64, rank)[0])
        yield ranks.receive(size, torch.uint8, rank).view(lent.dtype)
        left -= size


def _borrow(rank: int, ranks: Ranks, value: Any) -> Any:
    return Pieces(value.shape, value.dtype, lambda: _fetch(value, rank, ranks)) if isinstance(value, _Lent) else value


def _joined(value: Any) -> Any:
    return torch.from_numpy(np.asarray(value)) if isinstance(value, Pieces) else value


def save_together(strategy: Strategy, checkpoint: State, filepath: FilePath, storage_options: Any = None) -> None:
    """A strategy's `save_checkpoint`. Every rank calls it, with its own state alone in the record's `ranks`."""
    ranks = Ranks(getattr(strategy, "global_rank", 0), getattr(strategy, "world_size", 1), strategy.root_device)
    training = checkpoint.get(checkpoints.KEY, {}).get("training")
    others = range(1, ranks.size if training is not None else 1)
    if ranks.rank in others:
        _serve(training["ranks"], ranks)
    elif others:
        outlines: list[list[State]] = ranks.gather([], everywhere=False)
        for rank in others:
            training["ranks"] += _replace(outlines[rank], functools.partial(_borrow, rank, ranks))
    try:
        if training is not None and ranks.rank == 0 and not isinstance(strategy.checkpoint_io, AtomicCheckpointIO):
            training.update(_replace(training, _joined))  # another plugin takes only whole tensors
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, storage_options)  # type: ignore[arg-type]
    finally:
        for rank in others if ranks.rank == 0 else ():
            ranks.send(np.array([_DONE], np.int64), rank)
