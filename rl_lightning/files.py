"""Reading text as people save it, and writing files so that a crash or a full disk loses nothing."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rl_lightning.errors import Error, SettingError

FilePath = str | os.PathLike[str]


def read_text(path: Path) -> str:
    """A file in UTF-8, UTF-16 or Windows' Western encoding, without a byte-order mark or non-breaking spaces."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\xa0", " ")


def shown(path: Path) -> str:
    """A path as messages give it: from the current folder, if it lies under that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def check_output(output: FilePath, endings: tuple[str, ...], overwrite: bool) -> Path:
    """The path of a file that is yet to be computed, once it is clear that it may and can be written."""
    path = Path(output).expanduser().absolute()
    if not path.name.lower().endswith(endings) or path.is_dir():
        raise SettingError(f"The output must be a file that ends in {' or '.join(endings)}, not {str(output)!r}.")
    if path.exists() and not overwrite:
        raise SettingError(f"{output} exists. Choose another output, or pass --overwrite (overwrite=True).")
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SettingError(f"Cannot write {output}: {folder} is no writable folder.")
    return path


@contextmanager
def replacing(target: Path, failure: type[Error] = SettingError) -> Iterator[BinaryIO]:
    """A sibling file, which takes the target's place once it is complete. If it cannot, `failure` is raised."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, RuntimeError) as error:  # torch.save hides the former behind the latter
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        intact = " The earlier file is intact." if os.path.isfile(target) else ""
        raise failure(f"Cannot write {target}: {cause.strerror or cause}.{intact}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
