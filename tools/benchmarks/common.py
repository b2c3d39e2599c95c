"""What the suites share: timed child processes on one thread, and tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


@dataclass
class Finished:
    output: str
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float

    @property
    def result(self) -> dict:
        """What the child passed to `report`."""
        return json.loads(next(line[7:] for line in self.output.splitlines() if line.startswith("RESULT ")))


def python(*args: object, env: dict[str, str] | None = None) -> Finished:
    """Run Python on one thread, and measure the whole process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, args)]
        child = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | ONE_THREAD | (env or {}))
        _, status, usage = os.wait4(child.pid, 0)
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{output[-3000:]}")
    return Finished(output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def report(**result: object) -> None:
    """Pass a child's result to its parent."""
    print(f"\nRESULT {json.dumps(result)}", flush=True)


def keep(file: Path, row: dict) -> dict:
    """Append a run to a file, and show it."""
    with file.open("a") as lines:
        print(json.dumps(row), file=lines)
    print(json.dumps(row), file=sys.stderr, flush=True)
    return row


def median_and_range(values: list[float], digits: int = 1) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def print_table(header: list[str], rows: list[list[object]]) -> None:
    from rl_lightning.cli.report.tables import markdown  # here, so that the peers' processes do not pay for it

    print(markdown(header, rows), flush=True)
