"""Who works on a trial, and whether they are still there."""

import os
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

from rl_lightning.cli.processes import identify, lives, system

Owner = dict[str, Any]

BEAT_SECONDS, SILENCE_SECONDS = 30, 600
_SILENCE_OF_A_NAMESAKE = 3 * BEAT_SECONDS  # most likely it is this machine before a restart
_SECONDS_TO_SAVE = 30


def describe(command: str, run_pid: int | None, now: float) -> Owner:
    processes = {"sweep": identify(os.getpid()), "run": run_pid and identify(run_pid)}
    return {"host": socket.gethostname(), "system": system(), "command": command, "beat": now, **processes}


class Watch:
    """Judges the owners of other commands' trials."""

    def __init__(self) -> None:
        self._orphans: set[tuple[float, ...]] = set()

    def is_gone(self, owner: Owner, silent_seconds: float, idle: bool) -> bool:
        """Whether the trial may be taken over. If `idle`, this waits a little for a run that is about to end."""
        if owner["host"] != socket.gethostname():
            return silent_seconds > SILENCE_SECONDS
        if owner.get("system", system()) != system():
            return silent_seconds > _SILENCE_OF_A_NAMESAKE
        if lives(owner["sweep"]):
            return False
        if lives(run := owner["run"]) and tuple(run) not in self._orphans:
            self._orphans.add(tuple(run))
            if "command" not in owner:  # a run of format 1 does not stop by itself when its sweep dies
                with suppress(psutil.Error):
                    psutil.Process(run[0]).terminate()
            deadline = time.monotonic() + _SECONDS_TO_SAVE * idle
            while lives(run) and time.monotonic() < deadline:
                time.sleep(0.1)
        elif lives(run) and "command" in owner and silent_seconds > SILENCE_SECONDS:  # it hangs
            with suppress(psutil.Error):
                psutil.Process(run[0]).kill()
        return not lives(run)
