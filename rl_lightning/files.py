"""Reading text as people save it, and writing files so that a crash or a full disk loses nothing."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rl_lightning.errors import SettingError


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


def check_output(output: str | os.PathLike[str], endings: tuple[str, ...], overwrite: bool) -> Path:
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
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A sibling file, which takes the target's place once it is complete."""
    partial = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
