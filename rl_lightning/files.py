"""Paths and URLs, text as people save it, and writing files so that a crash or a full disk loses nothing."""

import fnmatch
import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, TypeAlias, TypeGuard, Union, cast

from rl_lightning.errors import Error, SettingError

if TYPE_CHECKING:
    from bs4 import UnicodeDammit
    from upath import UPath

FilePath = str | os.PathLike[str]
Location: TypeAlias = Union[Path, "UPath"]  # both have the methods of a path

_ABANDONED_SECONDS = 3600


def is_url(path: FilePath | Location) -> bool:
    """Whether a path is an fsspec URL that does not name this machine's files."""
    return "://" in str(path) and not str(path).startswith("file://")


def locate(path: FilePath | Location) -> Location:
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


def address_of(path: FilePath) -> str:
    """An absolute path, or a whole URL."""
    return str(path).rstrip("/") if is_url(path) else str(locate(path))


def is_file_error(error: BaseException | None) -> TypeGuard[Exception]:
    """Whether the system or a store has failed. S3's client has errors of its own for credentials and connections."""
    return isinstance(error, OSError) or type(error).__module__.startswith(("botocore.", "aiobotocore."))


def reason(error: BaseException) -> str:
    """Why a file could not be used, in the words of the system or the store."""
    if isinstance(error, FileNotFoundError) and not error.strerror and " " not in str(error):  # a store gives the key
        return "No such file"
    return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__


def decode(data: bytes) -> str:
    """Text in UTF-8, UTF-16 or Windows' Western encoding, without a byte-order mark or non-breaking spaces."""
    return str(_detected(data).unicode_markup).replace("\xa0", " ")


def encoding_of(data: bytes) -> str:
    """That which `decode` takes, for a file that is too large to be decoded at once."""
    return str(_detected(data).original_encoding or "utf-8")


def _detected(data: bytes) -> "UnicodeDammit":
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"])


def read_text(path: Location) -> str:
    with explaining(f"read {path}"):
        return decode(path.read_bytes())


def shown(path: Location) -> str:
    """A path as messages give it: from the current folder, if it lies under that."""
    return str(path.relative_to(Path.cwd()) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else path)


def check_output(output: FilePath | Location, endings: tuple[str, ...], overwrite: bool) -> Location:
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


# fsspec's `rm`, `mv` and `glob` take the brackets in a name such as net_arch=[64] for a pattern. These three do not.


def remove(path: Location) -> None:
    """Remove a file, if it exists."""
    with suppress(FileNotFoundError):
        if isinstance(path, Path):
            path.unlink()
        else:
            path.fs.rm_file(path.path)


def move(source: Location, target: Location) -> None:
    if isinstance(source, Path) or isinstance(target, Path):
        Path(str(source)).replace(str(target))
    elif glob.has_magic(source.path):
        source.fs.cp_file(source.path, target.path)
        remove(source)
    else:
        source.fs.mv(source.path, target.path)


def entries(folder: Location, pattern: str) -> list[Location]:
    """What a folder holds under names that match, or nothing if it does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return [path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]
    return []


def create(path: Location, mode: Literal["wb", "xb"] = "wb") -> BinaryIO:
    """Open a file for writing, and make its folders if it needs any. Making them beforehand would make a bucket too."""
    try:
        return cast(BinaryIO, path.open(mode))
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return cast(BinaryIO, path.open(mode))


@contextmanager
def explaining(attempt: str, advice: str = "") -> Iterator[None]:
    """Turn a failure of the system or a store into a `SettingError`."""
    try:
        yield
    except Exception as error:
        if not is_file_error(error):
            raise
        raise SettingError(f"Cannot {attempt}: {reason(error)}. {advice}".strip()) from None


class Draft:
    """A sibling file, which takes the target's place once it is complete. If it cannot, `failure` is raised."""

    def __init__(self, target: Location, failure: type[Error]) -> None:
        self.target, self._failure = target, failure
        self._path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")  # two writers never share one
        self._file: BinaryIO | None = None

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        with self._guarded():
            if isinstance(self.target, Path):
                _remove_abandoned(self.target)
            self._file = create(self._path)
            yield self._file
            self._file.flush()

    def sync(self) -> None:
        """Wait until the disk or the store has the data, which can take far longer than writing them."""
        assert self._file is not None
        with self._guarded(), self._file:
            if isinstance(self._path, Path):
                os.fsync(self._file.fileno())

    def rename(self) -> None:
        with self._guarded():
            move(self._path, self.target)
        self._path = self.target  # which a later `sync` that fails removes

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for clean_up in (getattr(self._file, "close", bool), lambda: remove(self._path)):
                with suppress(Exception):
                    clean_up()
            cause = error.__context__ if isinstance(error, RuntimeError) else error  # torch hides it
            if not is_file_error(cause):
                raise
            intact = ""
            with suppress(Exception):
                intact = " The earlier file is intact." if self.target.is_file() else ""
            raise self._failure(f"Cannot write {self.target}: {reason(cause)}.{intact}") from error


@contextmanager
def replacing(target: Location, failure: type[Error] = SettingError) -> Iterator[BinaryIO]:
    """A file that is written as a `Draft`."""
    draft = Draft(target, failure)
    with draft.writing() as file:
        yield file
    draft.sync()
    draft.rename()


def _remove_abandoned(target: Path) -> None:
    """Remove what a killed writer left beside a file."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()
