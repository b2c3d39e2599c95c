"""Finds and reads the MultiWOZ files, zipped or unpacked."""

import io
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from rl_lightning.errors import SettingError
from rl_lightning.files import reason

JsonObject = dict[str, Any]
_COMMAND = "rl-lightning data multiwoz"

# What reading raises for a file that is no archive or no JSON, and what converting raises for JSON of another shape.
_READING_FAULTS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, ValueError)
FAULTS = (*_READING_FAULTS, LookupError, TypeError, AttributeError)


def data_folder() -> Path:
    """Where data sets live: `$RL_LIGHTNING_DATA`, or `rl_lightning` in the user's cache folder."""
    if chosen := os.environ.get("RL_LIGHTNING_DATA"):
        return Path(chosen).expanduser().absolute()
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "rl_lightning"


def find(path: Path) -> Path | None:
    """The JSON file's archive, or else the file. The archive wins, so that a download mends a damaged copy."""
    for place in (path.with_name(f"{path.name}.zip"), path):
        with _naming_the_cause(place), suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG(place.stat().st_mode):
                return place
    return None


@contextmanager
def _naming_the_cause(path: Path) -> Iterator[None]:
    """What the system refuses is no fault of the file, and another download would not help."""
    try:
        yield
    except (OSError, MemoryError) as error:
        why = "not enough memory" if isinstance(error, MemoryError) else reason(error)
        raise SettingError(f"Cannot read {path}: {why}.") from None


def require(path: Path) -> Path:
    """As `find`, but a missing file is an error."""
    if found := find(path):
        return found
    raise SettingError(
        f"The dialogue task needs {path}, zipped or unpacked. Download it with `{_COMMAND}`, "
        "or set RL_LIGHTNING_DATA to the folder that holds multiwoz."
    )


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The file's JSON. A fault in reading it, or in converting it inside the block, becomes one error that names it."""
    with _naming_the_cause(path):
        content = path.read_bytes()
        try:
            yield decode(path.name, content)
        except FAULTS as error:
            raise SettingError(
                f"Cannot read {path} as MultiWOZ data ({type(error).__name__}: {error}). Replace it with `{_COMMAND}`."
            ) from None


def decode(name: str, content: bytes) -> Any:
    """The JSON in a file of this name, without the text and the belief states of its turns."""
    if name.endswith(".zip"):
        name = name.removesuffix(".zip")
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            members = [member for member in members if PurePosixPath(member.filename).name == name]
            if not members:
                raise ValueError(f"the archive holds no {name}")
            content = archive.read(members[0])
    return json.loads(content, object_hook=_acts_only)


def _acts_only(entry: JsonObject) -> JsonObject:
    # Belief states are most of a file. Letting them go at once saves their memory and the collector's passes over them.
    return {"dialog_act": entry.get("dialog_act")} if "metadata" in entry else entry
