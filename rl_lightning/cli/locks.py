"""One command at a time writes to a run folder. A second one is told who does, and a dead one frees the folder."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from typing import Any

import filelock
from fsspec import url_to_fs

from rl_lightning.cli.processes import identify, lives, system
from rl_lightning.core.loop import slurm
from rl_lightning.errors import Error, warn
from rl_lightning.files import create, is_url, locate, remove, shown

GRACE_SECONDS = 2.0  # for a holder that is just ending
BEAT_SECONDS, SILENCE_SECONDS = 10.0, 60.0


class FolderInUse(Error):
    """Another command holds the folder."""


class FolderLock:
    """The system's own lock, which ends with its process. `.holder` only says whose it is."""

    def __init__(self, address: str) -> None:
        self.address, self._held = address, ExitStack()
        self._own: dict[str, Any] = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "job": slurm.job_id(),
        }
        self._own |= {"process": identify(os.getpid()), "system": system(), "since": time.strftime("%Y-%m-%d %H:%M:%S")}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": ExitStack()}  # a spawned rank may ask `require_held`, but holds nothing

    def acquire(self) -> None:
        folder = locate(self.address)
        lock = filelock.FileLock(str(folder / ".lock"), timeout=GRACE_SECONDS)
        try:
            self._held.enter_context(lock)
        except filelock.Timeout:
            raise self._in_use(self._holder()) from None
        for name in (".lock", ".holder"):
            self._held.callback(self._remove, name)
        self._sign()

    def require_held(self) -> None:
        """Called before each save."""

    def release(self) -> None:
        self._held.close()

    def _sign(self, new: bool = False) -> None:
        with create(locate(self.address) / ".holder", "xb" if new else "wb") as file:
            file.write(json.dumps(self._own | {"beat": time.time()}).encode())

    def _holder(self) -> dict[str, Any]:
        store, path = url_to_fs(f"{self.address}/.holder", use_listings_cache=False)
        with suppress(FileNotFoundError, ValueError):
            return json.loads(store.cat_file(path))  # in one request, since the file keeps changing
        return {}

    def _remove(self, name: str) -> None:
        with suppress(Exception):
            remove(locate(self.address) / name)

    def _in_use(self, holder: dict[str, Any]) -> FolderInUse:
        who = "another command"
        if holder:
            job = f" (SLURM job {holder['job']})" if holder["job"] else ""
            who = f"process {holder['pid']} on {holder['host']}{job}, since {holder['since']}"
        return FolderInUse(
            f"{shown(locate(self.address))} is in use by {who}. Wait for it to end, or choose another --run_folder."
        )


class Lease(FolderLock):
    """A bucket has no locks. There the holder keeps rewriting `.holder`, and one that has stopped counts as dead."""

    def take_if_free(self) -> bool:
        if (locate(self.address) / ".holder").exists():
            return False
        try:
            self._sign(new=True)
        except FileExistsError:
            return False
        over = threading.Event()
        thread = threading.Thread(target=self._beat, args=[over], name="lease", daemon=True)
        thread.start()
        self._held.callback(self._give_up)
        self._held.callback(thread.join)
        self._held.callback(over.set)
        return True

    def acquire(self) -> None:
        while not self.take_if_free():
            holder = self._holder()
            if self._is_alive(holder):
                raise self._in_use(self._holder() or holder)
            if self._holder() == holder:
                remove(locate(self.address) / ".holder")

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        """By the process on this machine, or else by a beat. No two clocks are compared."""
        if (holder.get("host"), holder.get("system")) == (self._own["host"], self._own["system"]):
            return lives(holder["process"])
        name = shown(locate(self.address))
        warn(f"{name} was in use on {holder.get('host')}. Waiting up to {SILENCE_SECONDS:.0f} s for a sign of life.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while (now := self._holder()) == holder and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 10)
        return bool(now) and now != holder

    def _beat(self, over: threading.Event) -> None:
        while not over.wait(BEAT_SECONDS):
            with suppress(Exception):  # the next save reports what is wrong
                self.require_held()
                self._sign()

    def _give_up(self) -> None:
        with suppress(Exception):
            self.require_held()
            self._remove(".holder")

    def require_held(self) -> None:
        """A holder that was cut off or paused may have lost the folder, and must not replace its successor's files."""
        if self._holder().get("token") != self._own["token"]:  # a successor that has ended leaves none
            raise FolderInUse(f"Another command has taken over {shown(locate(self.address))}, so this one stops.")


def lock_for(address: str) -> FolderLock:
    return Lease(address) if is_url(address) else FolderLock(address)
