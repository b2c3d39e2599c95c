"""Which folder a command-line run gets, on a disk or in a bucket, and how it takes and leaves it."""

import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rl_lightning.cli.locks import FolderLock, Lease, lock_for
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import CheckpointError, SettingError, warn
from rl_lightning.files import (
    FilePath,
    Location,
    address_of,
    create,
    entries,
    explaining,
    is_url,
    locate,
    move,
    remove,
    shown,
)


def stamp_of(file: FilePath) -> Any:
    """What changes when a file is replaced, or `None` if there is no such file."""
    path = locate(file)
    with explaining(f"read {shown(path)}"), suppress(FileNotFoundError, NotADirectoryError):
        if not isinstance(path, Path):
            return path.fs.ukey(path.path)
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class Folder:
    """A run's folder, by its absolute path or its URL. Between `open` and `close`, no other command can open it."""

    def __init__(self, address: FilePath) -> None:
        self.address, self.is_new = address_of(address), True
        self._lock: FolderLock | None = None
        self._found: set[str] | None = None  # in the folder, before the run wrote to it

    @property
    def path(self) -> Location:
        return locate(self.address)

    def checkpoint(self, name: str) -> str:
        return address_of(f"{self.address}/checkpoints/{name}.ckpt")

    @classmethod
    def of(cls, ckpt_path: FilePath) -> Self:
        """Where a checkpoint lies, or above that if it is a run's `checkpoints`."""
        holder = os.path.dirname(address_of(ckpt_path))
        return cls(os.path.dirname(holder) if os.path.basename(holder) == "checkpoints" else holder)

    @classmethod
    def claim(cls, root: FilePath) -> Self:
        """A new `lightning_logs/version_N`. Runs that start together get different ones."""
        logs = f"{address_of(root)}/lightning_logs"
        with explaining(f"write to {locate(logs)}", "Set --trainer.default_root_dir."):
            names = (path.name.removeprefix("version_") for path in entries(locate(logs), "version_*"))
            first = max((int(name) for name in names if name.isdecimal()), default=-1) + 1
            folders = (cls(f"{logs}/version_{number}") for number in itertools.count(first))
            return next(folder for folder in folders if folder._take_if_absent())

    def _take_if_absent(self) -> bool:
        if is_url(self.address):
            self._lock = lease = Lease(self.address)
            return lease.take_if_free()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.mkdir()
            return True
        return False

    @classmethod
    def to_continue(cls, ckpt_path: FilePath, num_timesteps: int) -> Self | None:
        """The folder of a checkpoint's run, unless resuming there would overwrite a later `last.ckpt`."""
        folder = cls.of(ckpt_path)
        last = folder.checkpoint("last")
        if (
            os.path.dirname(last) != os.path.dirname(address_of(ckpt_path))
            or not (folder.path / "config.yaml").is_file()
        ):
            return None
        with suppress(CheckpointError):
            if (
                last != address_of(ckpt_path)
                and checkpoints.read(last)[checkpoints.KEY]["num_timesteps"] >= num_timesteps
            ):
                return None
        return folder

    def open(self, resumes: bool = False) -> None:
        """Start in the folder, or go on with the run that it holds. With `resumes`, that needs no `last.ckpt`."""
        folder, saved = self.path, self.path / "checkpoints"
        with explaining(f"write to {shown(folder)}"):
            if (folder / "config.yaml").exists() and not saved.is_dir():
                raise SettingError(f"{folder} has a config.yaml but is no run's folder. Choose another --run_folder.")
            if isinstance(folder, Path):
                folder.mkdir(parents=True, exist_ok=True)
            if self._lock is None:
                self._lock = lock_for(self.address)
                self._lock.acquire()
            self._found = {path.name for path in folder.iterdir()}
            if isinstance(saved, Path):
                saved.mkdir(exist_ok=True)
            else:
                create(saved / ".keep").close()  # a bucket has no empty folders
            for partial in entries(folder, ".*.partial") + entries(saved, ".*.partial"):  # of a killed command
                remove(partial)
            self.is_new = not resumes and not (saved / "last.ckpt").exists()
            if self.is_new and (best := saved / "best.ckpt").exists():
                move(best, kept := saved / f"best-{best.stat().st_mtime:.0f}.ckpt")
                warn(f"Without a last.ckpt the run starts anew. Its earlier best.ckpt is now {kept}.")

    def require_held(self) -> None:
        if self._lock is not None:
            with explaining(f"write to {shown(self.path)}"):
                self._lock.require_held()

    def close(self) -> None:
        """Free the folder. That of a run that failed before its first round is removed."""
        unused = False
        with suppress(Exception):  # an error that ends the run must not be hidden
            if unused := self._found is not None and not (self.path / "config.yaml").exists():
                for path in entries(self.path, "events.*") + entries(self.path, "hparams.yaml"):
                    if path.name not in (self._found or ()):
                        remove(path)
                if isinstance(saved := self.path / "checkpoints", Path):
                    saved.rmdir()
                else:
                    remove(saved / ".keep")
        if self._lock is not None:
            self._lock.release()
        if unused and isinstance(self.path, Path):
            with suppress(OSError):
                self.path.rmdir()
        self._lock = self._found = None
