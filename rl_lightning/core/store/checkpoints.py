"""Checkpoint files: plain values and tensors only, versioned, written atomically."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_lightning.errors import CheckpointError
from rl_lightning.files import FilePath, replacing
from rl_lightning.state import State
from rl_lightning.trust import Untrusted

KEY = "rl_lightning"
FORMAT_VERSION = 2
# What format 1 implies. Its best scores counted wrapped rewards, and its convolutions did not look for the channels.
_FORMAT_1 = {"best_was_wrapped": True, "finds_channels": False}


def encode(value: Any) -> Any:
    """The value with NumPy's arrays as tagged tensors, which `weights_only=True` accepts. Nothing big is copied."""
    if isinstance(value, np.ndarray):
        return {"ndarray": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Untrusted):
        return str(value)
    if isinstance(value, dict):
        return {encode(key): encode(item) for key, item in value.items()}
    return type(value)(map(encode, value)) if type(value) in (list, tuple) else value


def decode(value: Any) -> Any:
    if isinstance(value, dict):
        if len(value) == 1 and isinstance(value.get("ndarray"), torch.Tensor):
            return value["ndarray"].numpy(force=True)
        return {key: decode(item) for key, item in value.items()}
    return type(value)(map(decode, value)) if type(value) in (list, tuple) else value


def record_of(checkpoint: State, name: str = "The file") -> State:
    """The library's part of a checkpoint, in the current format."""
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(KEY), dict):
        raise CheckpointError(f"{name} is not a checkpoint of an rl_lightning agent.")
    version = checkpoint[KEY].get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{name} has checkpoint format {version!r}, and this release reads 1 to {FORMAT_VERSION}. "
            "Upgrade rl_lightning."
        )
    return (_FORMAT_1 if version == 1 else {}) | decode(checkpoint[KEY])


def read(path: FilePath) -> State:
    """Open a checkpoint. Its tensors are mapped, so a large memory costs nothing until it is used."""
    file = Path(path).expanduser()
    if not file.is_file():
        near = [*file.glob("*.ckpt"), *file.glob("checkpoints/*.ckpt")]
        hint = f" Did you mean {max(near)}?" if near else ""
        raise CheckpointError(f"There is no checkpoint file at {path}.{hint}")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise CheckpointError(f"{path} holds more than plain values and tensors, so it is not opened.") from None
    except Exception:
        raise CheckpointError(f"{path} is damaged, cut short, or not a checkpoint.") from None
    record_of(checkpoint, str(path))
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams to a sibling file and renames it, so that a crash or a full disk leaves the old checkpoint whole."""

    def save_checkpoint(self, checkpoint: State, path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path), CheckpointError) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> State:
        if "://" in str(path) or weights_only is False:
            return super().load_checkpoint(path, "cpu", weights_only is not False)  # type: ignore[arg-type]
        return read(path)
