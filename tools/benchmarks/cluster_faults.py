"""The faults of long jobs: a second command, damage, a hang, SLURM's notice, a bucket, and Lightning's own parts."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import psutil

from benchmarks.fault_runs import Run, survivors

SLURM = {"NTASKS": "1", "NTASKS_PER_NODE": "1", "JOB_NAME": "job", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0"}


class Pausing(gym.Wrapper):
    """Stands still at its 600th step, after the first checkpoint, for as long as a file called `pause` exists."""

    steps = 0

    def step(self, action):
        self.steps += 1
        while self.steps == 600 and os.path.exists("pause"):
            Path("paused").touch()
            time.sleep(0.01)
        if self.steps == 601 and os.path.exists("crash") and os.environ.get("LOCAL_RANK", "0") == "0":
            _die_at_the_second_ranks_part()
        return self.env.step(action)


def _die_at_the_second_ranks_part() -> None:
    from rl_lightning.core.store import streaming

    def fetch(*args):
        psutil.Process().kill()
        yield

    streaming._fetch = fetch


def _go_on(run: Run) -> None:
    (run.folder / "pause").unlink()


def _terminate(run: Run) -> None:
    run.process.terminate()
    time.sleep(0.2)
    _go_on(run)


def _second_command(run: Run) -> None:
    command = [sys.executable, "-m", "rl_lightning", *run.options]
    said = subprocess.run(command, cwd=run.folder, capture_output=True, text=True).stderr
    _terminate(run)
    run.finish()
    (run.folder / "log").write_text(said)


def _zeros(run: Run) -> None:
    """The command refuses the damaged file. With a whole copy in its place, it resumes."""
    _terminate(run)
    run.finish()
    whole = run.last.read_bytes()
    run.last.write_bytes(whole[: len(whole) // 2] + bytes(4096) + whole[len(whole) // 2 + 4096 :])
    run.start()
    run.finish()
    run.last.write_bytes(whole)


def _two_signals(run: Run) -> None:
    run.process.terminate()
    time.sleep(1)
    run.process.terminate()


def _notice(run: Run) -> None:
    shutil.copy(run.last, run.folder / "hpc_ckpt_1.ckpt")
    run.process.send_signal(signal.SIGUSR1)
    time.sleep(0.2)
    _go_on(run)


def _crash(run: Run) -> None:
    (run.folder / "crash").touch()
    _go_on(run)


def _empty_numba_cache(run: Run) -> None:
    _terminate(run)
    run.finish()
    files = list(Path(run.environment["NUMBA_CACHE_DIR"]).rglob("*.nb?"))
    assert files
    for file in files:
        os.truncate(file, 0)


@contextmanager
def _s3() -> Iterator[None]:
    import fsspec
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    variables |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    try:
        with patch.dict(os.environ, variables):
            fsspec.filesystem("s3").mkdir("runs")
            yield
    finally:
        server.stop()


def clusters(root: Path) -> Iterator[dict]:
    (scontrol := root / "scontrol").write_text("#!/bin/sh\n")
    scontrol.chmod(0o755)
    job = {f"SLURM_{name}": value for name, value in SLURM.items()} | {"PATH": f"{root}:{os.environ['PATH']}"}
    ranks, average = ["--trainer.devices=2"], ["--trainer.callbacks+=EMAWeightAveraging"]
    forked, workers = [*ranks, "--trainer.strategy=ddp_fork"], ["--model.vectorization_mode=async"]
    prioritized, cache = ["--model.memory.prioritized=true"], {"NUMBA_CACHE_DIR": str(root / "numba")}
    faults: dict[str, tuple[list[str], dict[str, str], Callable[[Run], None], str]] = {
        "A second command on the same folder": ([], {}, _second_command, "is in use by process"),
        "4 KB of zeros in a checkpoint": ([], {}, _zeros, "is damaged"),
        "Rank 0 is killed between two ranks' parts": (ranks, {}, _crash, ""),
        "A worker hangs, and SIGTERM comes twice": (workers, {}, _two_signals, "environment 0 of CartPole-v1"),
        "SLURM's notice, beside a stray hpc_ckpt": ([], job, _notice, "Job requeued"),
        "SIGTERM to the parent under ddp_fork": (forked, {}, _terminate, "Stopped at step"),
        "SIGTERM with a moving average": (average, {}, _terminate, "Stopped at step"),
        "An emptied numba cache": (prioritized, cache, _empty_numba_cache, "Stopped at step"),
        "SIGKILL with the folder on S3": ([], {}, lambda run: run.process.kill(), ""),
    }
    unbroken: dict[str, str] = {}
    with _s3():
        for name, (more, environment, cause, message) in faults.items():
            options = ["dqn/cartpole", f"--model.wrappers+={__name__}.Pausing", *more]  # which must not double
            unbroken[str(more)] = unbroken.get(str(more)) or Run(root, *options).weights()
            run = Run(root, *options, address="s3://runs/run" if "S3" in name else "run", environment=environment)
            (run.folder / "pause").touch()
            run.start()
            run.wait_for(lambda: (run.folder / "paused").exists() and run.last.exists())  # noqa: B023
            children = run.process.children(recursive=True)
            cause(run)
            start, status = time.monotonic(), run.finish()
            row = {"fault": name, "status": status, "left": survivors(children), "seconds": time.monotonic() - start}
            row["reported"] = status != 0 and message in run.log
            for trigger in ("pause", "crash"):
                (run.folder / trigger).unlink(missing_ok=True)
            yield row | {"resumed": run.last.exists(), "same": run.weights() == unbroken[str(more)]}
