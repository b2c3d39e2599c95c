"""Who works on a trial, and whether they are still there."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

Owner = dict[str, Any]

BEAT_SECONDS, SILENCE_SECONDS = 30, 600
_SILENCE_OF_A_NAMESAKE = 3 * BEAT_SECONDS  # most likely it is this machine before a restart
_SECONDS_TO_SAVE = 30


def _identity(pid: int) -> list[float] | None:
    """Numbers of processes are used again, so the start time belongs to it."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return [pid, process.create_time(), psutil.boot_time()]
    return None


def _lives(identity: list[float] | None) -> bool:
    if not identity or not (found := _identity(int(identity[0]))):
        return False
    clock_change = found[2] - identity[2] if len(identity) > 2 else 0  # setting the clock may move both times
    return min(abs(found[1] - identity[1]), abs(found[1] - identity[1] - clock_change)) < 2


def _system() -> str | None:
    """Machines and containers may have one name without seeing each other's processes. Linux tells them apart."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def describe(command: str, run_pid: int | None, now: float) -> Owner:
    processes = {"sweep": _identity(os.getpid()), "run": run_pid and _identity(run_pid)}
    return {"host": socket.gethostname(), "system": _system(), "command": command, "beat": now, **processes}


class Watch:
    """Judges the owners of other commands' trials."""

    def __init__(self) -> None:
        self._orphans: set[tuple[float, ...]] = set()

    def is_gone(self, owner: Owner, silent_seconds: float, idle: bool) -> bool:
        """Whether the trial may be taken over. If `idle`, this waits a little for a run that is about to end."""
        if owner["host"] != socket.gethostname():
            return silent_seconds > SILENCE_SECONDS
        if owner.get("system", _system()) != _system():
            return silent_seconds > _SILENCE_OF_A_NAMESAKE
        if _lives(owner["sweep"]):
            return False
        if _lives(run := owner["run"]) and tuple(run) not in self._orphans:
            self._orphans.add(tuple(run))
            if "command" not in owner:  # a run of format 1 does not stop by itself when its sweep dies
                with suppress(psutil.Error):
                    psutil.Process(run[0]).terminate()
            deadline = time.monotonic() + _SECONDS_TO_SAVE * idle
            while _lives(run) and time.monotonic() < deadline:
                time.sleep(0.1)
        elif _lives(run) and "command" in owner and silent_seconds > SILENCE_SECONDS:  # it hangs
            with suppress(psutil.Error):
                psutil.Process(run[0]).kill()
        return not _lives(run)
