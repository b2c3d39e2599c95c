"""Requeueing under SLURM. A job that comes back finds its own run through a note, and no other job's."""

import hashlib
import json
import os
import subprocess
from typing import Any

from rl_lightning.errors import warn
from rl_lightning.files import FilePath, locate, reason, remove, replacing


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    try:
        command = ["scontrol", "requeue", str(job_id())]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        failure = (done.stderr.strip() or f"status {done.returncode}") if done.returncode else None
    except OSError as error:
        failure = reason(error)
    warn(f"The run is saved, but scontrol could not requeue job {job_id()}: {failure}" if failure else "Job requeued.")


class JobNote:
    """Where this job keeps the run that `what` describes, since a job may have several. Outside a job it is empty."""

    def __init__(self, root: FilePath, what: Any, turn: int = 0) -> None:
        """`turn` tells runs apart whose descriptions are equal."""
        self._path, self._turn = None, turn
        if job_id():
            digest = hashlib.sha256(ascii(what).encode()).hexdigest()[:12]
            self._path = locate(root) / f"lightning_logs/.jobs/{job_id()}-{digest}.json"

    def write(self, place: str, requeued: bool) -> None:
        if self._path is not None:
            with replacing(self._path) as file:
                file.write(json.dumps({"place": place, "requeued": requeued, "turn": self._turn}).encode())

    def _own(self) -> dict[str, Any]:
        note = json.loads(self._path.read_bytes()) if self._path is not None and self._path.is_file() else {}
        return note if note.get("turn") == self._turn else {}

    def read(self) -> str | None:
        """The place, if the job has come back. In one allocation, the same command twice is two runs."""
        note = self._own()
        return note.get("place") if note.get("requeued") or os.environ.get("SLURM_RESTART_COUNT", "0") != "0" else None

    def remove(self) -> None:
        if self._path is not None and self._own():
            remove(self._path)
