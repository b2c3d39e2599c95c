"""The zip archive of `torch.save`: writing one whose arrays arrive in pieces, and checking one before it is read."""

import errno
import io
import math
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch

from rl_lightning.errors import quietly
from rl_lightning.state import Pieces, State

_PIECE_BYTES = 4 * 2**20
_ALIGNMENT = 64  # of each record, so that a mapped array is aligned
_HEADER_BYTES = 30 + 20 + 4  # a record's header, its zip64 field, and the start of the field that pads it


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def bytes_of(array: torch.Tensor | Pieces) -> Iterator[np.ndarray]:
    """An array's bytes, in pieces of a few megabytes at most."""
    if isinstance(array, Pieces):
        waiting = bytearray()  # small pieces travel together
        for flat in (piece.reshape(-1).view(np.uint8) for piece in array.read()):
            for start in range(0, len(flat), _PIECE_BYTES):
                if len(waiting) + len(part := flat[start : start + _PIECE_BYTES]) > _PIECE_BYTES:
                    yield np.frombuffer(waiting, np.uint8)
                    waiting = bytearray()
                waiting += np.ascontiguousarray(part).data
        yield from [np.frombuffer(waiting, np.uint8)] if waiting else ()
    elif array.numel():
        plain = array.detach().resolve_conj().resolve_neg().contiguous()
        raw = plain.as_strided([plain.numel()], [1]).view(torch.uint8)
        yield from (piece.numpy(force=True) for piece in raw.split(_PIECE_BYTES))


@dataclass
class _Record:
    """The storage of one array, which the pickle refers to by `key`."""

    key: str
    nbytes: int
    array: torch.Tensor | Pieces


class _Pickler(pickle.Pickler):
    """Pickles as torch's notes on serialization describe, and leaves the arrays' bytes to `records`."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.records: list[_Record] = []

    def _record(self, array: torch.Tensor | Pieces) -> _Record:
        self.records.append(_Record(str(len(self.records)), math.prod(array.shape) * array.dtype.itemsize, array))
        return self.records[-1]

    def reducer_override(self, value: Any) -> Any:
        dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized
        if not dense and not isinstance(value, Pieces):
            return NotImplemented
        dtype = value.dtype if dense else torch.from_numpy(np.empty(0, value.dtype)).dtype
        shape, strides = tuple(value.shape), torch.empty(value.shape, device="meta").stride()
        rebuild = torch._utils._rebuild_tensor_v3
        return rebuild, (self._record(value), 0, shape, strides, dense and value.requires_grad, OrderedDict(), dtype)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Record):
            return "storage", torch.UntypedStorage, value.key, "cpu", value.nbytes
        if isinstance(value, torch.TypedStorage):  # of a quantised tensor, or of a subclass
            with quietly():  # torch still pickles through this class, and warns whoever touches it
                record = self._record(torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped()))
                return "storage", getattr(torch, value.pickle_storage_type()), record.key, "cpu", value.size()
        return None


def write(checkpoint: State, file: BinaryIO) -> None:
    """`torch.save`, which needs each array whole, or else the same format piece by piece."""
    if not any(isinstance(leaf, Pieces) for leaf in leaves(checkpoint)):
        torch.save(checkpoint, file)
        return
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(checkpoint)
    records: dict[str, Iterable[Any]] = {"data.pkl": [pickled.getvalue()], "byteorder": [sys.byteorder.encode()]}
    records |= {f"data/{record.key}": bytes_of(record.array) for record in pickler.records} | {"version": [b"3\n"]}
    with zipfile.ZipFile(file, "w") as archive:
        for name, pieces in records.items():
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
            entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                for piece in pieces:
                    record.write(piece)


def is_whole(file: BinaryIO) -> bool:
    """Whether a file is such an archive, and each of its records matches its checksum. Torch checks none of them."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            summed = any(entry.CRC for entry in entries)  # torch can be told to leave the checksums out
            return any(entry.filename.endswith("/data.pkl") for entry in entries) and not (summed and archive.testzip())
    except MemoryError:
        raise
    except OSError as error:
        if error.errno != errno.EINVAL:  # which a damaged offset gives
            raise
        return False
    except Exception:
        return False
