"""What a checkpoint holds, which is plain values and tensors with a version, and how one is read."""

import copy
import os
import pickle
import tempfile
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from rl_lightning.core.store import archive
from rl_lightning.errors import CheckpointError, Error
from rl_lightning.files import FilePath, Location, entries, is_url, locate, reason, shown
from rl_lightning.state import Pieces, State
from rl_lightning.trust import Untrusted

KEY = "rl_lightning"
FORMAT_VERSION = 2
# What format 1 implies. Its best scores counted wrapped rewards, and its convolutions did not look for the channels.
_FORMAT_1 = {"best_was_wrapped": True, "finds_channels": False}
_LARGE_BYTES = 50 * 2**20
_checked: deque[tuple[int, ...]] = deque(maxlen=8)  # large files whose checksums held, since a command reads some twice


class Mapped(list[State]):
    """The ranks' states, whose arrays lie in the mapped `file`. They are all that stays mapped of a checkpoint."""

    alive: "WeakValueDictionary[int, Mapped]" = WeakValueDictionary()

    def __init__(self, states: Iterable[State], file: os.stat_result | None) -> None:
        super().__init__(states)
        self.file = file
        Mapped.alive[id(self)] = self

    def __reduce__(self) -> Any:
        return list, (list(self),)


def encode(value: Any) -> Any:
    """The value with NumPy's arrays as tagged tensors, which `weights_only=True` accepts. Nothing big is copied."""
    if isinstance(value, np.ndarray):
        return {"ndarray": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, Pieces):
        return {"ndarray": value}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Untrusted):
        return str(value)
    if isinstance(value, dict):
        return {encode(key): encode(item) for key, item in value.items()}
    return type(value)(map(encode, value)) if type(value) in (list, tuple) else value


def decode(value: Any) -> Any:
    if isinstance(value, Mapped):
        return Mapped(map(decode, value), value.file)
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


def read(path: FilePath | Location) -> State:
    """An agent's checkpoint."""
    checkpoint = read_any(path)
    record_of(checkpoint, _name(path))
    return checkpoint


def _name(path: FilePath | Location) -> str:
    return str(locate(path) if is_url(path) else path)  # without a URL's password


def read_any(path: FilePath | Location, weights_only: bool = True) -> State:
    """Open a checkpoint, once its checksums hold. Its ranks' states stay mapped, and take no RAM until used."""
    found, name = locate(path), _name(path)
    try:
        if not found.is_file():
            found.stat()  # a store's refusal must not pass for a missing file
            near = entries(found, "*.ckpt") + entries(found / "checkpoints", "*.ckpt")
            hint = f" Did you mean {max(map(shown, near))}?" if near else ""
            raise CheckpointError(f"There is no checkpoint file at {name}.{hint}")
        if isinstance(found, Path):
            return _read_file(found, name, weights_only)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file, version = Path(folder, "download.ckpt"), None
            while version != (version := found.fs.ukey(found.path)):  # a run may replace it during the download
                found.fs.get_file(found.path, str(file))
            return _read_file(file, name, weights_only)
    except FileNotFoundError:
        raise CheckpointError(f"There is no checkpoint file at {name}.") from None
    except pickle.UnpicklingError:
        raise CheckpointError(f"{name} holds more than plain values and tensors, so it is not opened.") from None
    except Error:
        raise
    except Exception as error:
        cause = "there is not enough memory" if isinstance(error, MemoryError) else reason(error).partition("\n")[0]
        raise CheckpointError(f"Cannot read {name}: {cause}.") from error


def _read_file(path: Path, name: str, weights_only: bool) -> State:
    while True:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if identity not in _checked and not archive.is_whole(file):
                raise CheckpointError(f"{name} is damaged, cut short, or not a checkpoint.")
            if status.st_size > _LARGE_BYTES:
                _checked.append(identity)
            try:
                checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
            except Exception:
                if os.path.samestat(status, path.stat()):
                    raise
            if os.path.samestat(status, path.stat()):  # or else a run has just replaced it
                break
    ranks = None
    with suppress(AttributeError, LookupError, TypeError):
        ranks = checkpoint[KEY]["training"].pop("ranks")
    checkpoint = copy.deepcopy(checkpoint)
    if ranks is not None:
        checkpoint[KEY]["training"]["ranks"] = Mapped(ranks, status)
    return checkpoint


def unmap(path: Path) -> None:
    """Copy into RAM what this process still has mapped of a file that is about to be replaced or removed."""
    with suppress(OSError):
        status = path.stat()
        for states in list(Mapped.alive.values()):
            if states.file is not None and os.path.samestat(states.file, status):
                states[:], states.file = copy.deepcopy(list(states)), None
