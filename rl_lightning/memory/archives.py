"""Reads NumPy's `.npz` archives, and tells a damaged one from a lack of memory or permission."""

import errno
import zipfile
import zlib
from typing import IO

import numpy as np

from rl_lightning.errors import SettingError
from rl_lightning.files import Location, reason
from rl_lightning.memory.logs.steps import IMITATION

# The last is what zipfile raises where damage makes a member seem encrypted, or packed by an unknown method.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)


def read_arrays(path: Location, name: str) -> dict[str, np.ndarray]:
    """Each array, checked against its CRC. Errors call the file `name`; a missing one raises FileNotFoundError."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            if any(b"PK\x01\x02" in member.comment for member in archive.infolist()):
                raise zipfile.BadZipFile  # a wrong length has swallowed the entries that follow
            names = {each.removesuffix(".npy"): each for each in archive.namelist()}
            if names.keys() >= IMITATION:
                names.pop("infos", None)  # which is pickled
            return {key: _read(archive.open(each), name) for key, each in names.items()}
    except (FileNotFoundError, SettingError):
        raise
    except Exception as error:  # a store's client has errors of its own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # zipfile hides some
        if isinstance(cause, _DAMAGE) or getattr(cause, "errno", None) == errno.EINVAL:  # a seek before the start
            raise SettingError(f"{name} is damaged, or is no .npz archive.") from None
        why = f"not enough memory ({reason(cause)})" if isinstance(cause, MemoryError) else reason(cause)
        raise SettingError(f"Cannot read {name}: {why}.") from None


def _read(member: IO[bytes], name: str) -> np.ndarray:
    try:
        return np.lib.format.read_array(member, allow_pickle=False)
    except ValueError as error:
        problem = "holds Python objects, not" if "allow_pickle" in str(error) else "is no .npz archive of"
        raise SettingError(f"{name} {problem} plain arrays.") from None
    finally:
        # The CRC is compared at the end, which NumPy does not reach if damage has changed the array's shape.
        while member.read(2**20):
            pass
