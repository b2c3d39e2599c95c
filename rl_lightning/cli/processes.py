"""Whether a process that a file or a database names is still running."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def identify(pid: int) -> list[float] | None:
    """Numbers of processes are used again, so the start time belongs to it."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return [pid, process.create_time(), psutil.boot_time()]
    return None


def lives(identity: list[float] | None) -> bool:
    if not identity or not (found := identify(int(identity[0]))):
        return False
    clock_change = found[2] - identity[2] if len(identity) > 2 else 0  # setting the clock may move both times
    return min(abs(found[1] - identity[1]), abs(found[1] - identity[1] - clock_change)) < 2


def system() -> str | None:
    """Machines and containers may have one name without seeing each other's processes. Linux tells them apart."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None
