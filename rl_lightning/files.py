"""Paths and URLs, text as people save it, and writing files so that a crash or a full disk loses nothing."""

import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, cast

from rl_lightning.errors import Error, SettingError

if TYPE_CHECKING:
    from upath import UPath

FilePath = str | os.PathLike[str]
Location: TypeAlias = "Path | UPath"  # both have the methods of a path

_ABANDONED_SECONDS = 3600


def is_url(path: "FilePath | Location") -> bool:
    """Whether a path is an fsspec URL that does not name this machine's files."""
    return "://" in str(path) and not str(path).startswith("file://")


def locate(path: "FilePath | Location") -> Location:
    """An absolute path, or what an fsspec URL names. The text of the latter may lack the URL's host."""
    if not is_url(path):
        return Path(str(path).removeprefix("file://")).expanduser().absolute()
    from upath import UPath

    if isinstance(path, UPath):
        return path
    try:
        found = UPath(str(path), use_listings_cache=False)  # other machines write there too
        found.fs  # noqa: B018
    except (ImportError, OSError, ValueError) as error:
        raise SettingError(f"Cannot open {str(path).partition('://')[0]}:// URLs: {error}") from None
    return found


def reason(error: BaseException) -> str:
    """Why a file could not be used, in the words of the system or the store."""
    return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__


def read_text(path: Location) -> str:
    """A file in UTF-8, UTF-16 or Windows' Western encoding, without a byte-order mark or non-breaking spaces."""
    from bs4 import UnicodeDammit

    try:
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {reason(error)}.") from None
    return str(text).replace("\xa0", " ")


def shown(path: Location) -> str:
    """A path as messages give it: from the current folder, if it lies under that."""
    return str(path.relative_to(Path.cwd()) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else path)


def check_output(output: "FilePath | Location", endings: tuple[str, ...], overwrite: bool) -> Location:
    """The path of a file that is yet to be computed, once it is clear that it may and can be written."""
    path = locate(output)
    if not path.name.lower().endswith(endings) or path.is_dir():
        raise SettingError(f"The output must be a file that ends in {' or '.join(endings)}, not {str(output)!r}.")
    if path.exists() and not overwrite:
        raise SettingError(f"{output} exists. Choose another output, or pass --overwrite (overwrite=True).")
    if isinstance(path, Path):
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise SettingError(f"Cannot write {output}: {folder} is no writable folder.")
    return path


@contextmanager
def replacing(target: Location, failure: type[Error] = SettingError) -> Iterator[BinaryIO]:
    """A sibling file, which takes the target's place once it is complete. If it cannot, `failure` is raised."""
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")  # two writers never share one
    try:
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(target)
        else:
            target.fs.makedirs(target.parent.path, exist_ok=True)
        with partial.open("wb") as file:
            yield cast(BinaryIO, file)
            if isinstance(partial, Path):
                file.flush()
                os.fsync(file.fileno())
        if isinstance(partial, Path):
            partial.replace(str(target))
        else:
            partial.fs.mv(partial.path, cast("UPath", target).path)
    except (OSError, RuntimeError) as error:  # torch hides the former behind the latter
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        intact = ""
        with suppress(OSError):
            intact = " The earlier file is intact." if target.is_file() else ""
        raise failure(f"Cannot write {target}: {reason(cause)}.{intact}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned(target: Path) -> None:
    """Remove what a killed writer left beside a file."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
