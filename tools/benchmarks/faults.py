"""Kills, a full disk, a cut checkpoint, failing environments and ranks. Each run must end as an unbroken one does."""

import argparse
import hashlib
import multiprocessing
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import psutil

from benchmarks.common import ONE_THREAD, keep, print_table

HANG_SECONDS = 120
SMALL = {
    "dqn/cartpole": "total_timesteps=3072 epoch_timesteps=512 gradient_steps=32 net_arch=[64] memory.prioritized=true",
    "ppo/cartpole": "total_timesteps=4096 epoch_timesteps=512 n_epochs=4 normalize_observations=true",
    "sac/pendulum": "total_timesteps=400 epoch_timesteps=70 batch_size=32",
    "cmae/pass": "total_timesteps=120_000 epoch_timesteps=20_000",
    "teleporter/diamonds4": "total_timesteps=4096 epoch_timesteps=1024 n_envs=32 learning_starts=1024",
}
_FORKS = multiprocessing.get_context("forkserver")  # a command then starts without its imports


class Fragile(gym.Wrapper):
    """Raises, or kills its own process, once a file of that name lies in the current folder."""

    def step(self, action):
        if os.path.exists("raise"):
            raise RuntimeError("The simulator broke.")
        if os.path.exists("die") and multiprocessing.current_process().name.startswith("Worker"):
            psutil.Process().kill()
        return self.env.step(action)


def _fit(folder: Path, options: list[str], prepare: Callable[[], None] | None) -> None:
    from rl_lightning.cli import main

    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # as in a command's own process
    with open("log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if prepare:
        prepare()
    main(options)


def _small_files_only() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


class Run:
    """One command, which can be given again in its folder."""

    def __init__(self, root: Path, preset: str, *more: str) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=root))
        settings = [f"--model.{each}" for each in [*SMALL[preset].split(), "eval_episodes=2"]]
        self.options = ["fit", f"--config={preset}", "--seed_everything=1", "--run_folder=run", *settings, *more]
        self.checkpoints = self.folder / "run/checkpoints"
        self.last = self.checkpoints / "last.ckpt"

    def start(self, prepare: Callable[[], None] | None = None) -> psutil.Process:
        if any("devices" in each for each in self.options):  # Lightning starts the other ranks by this command line
            with (self.folder / "log").open("w") as log:
                command = [sys.executable, "-m", "rl_lightning", *self.options]
                process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
            self.status = process.poll
        else:
            process = _FORKS.Process(target=_fit, args=(self.folder, self.options, prepare))
            process.start()
            self.status = lambda: process.exitcode
        self.process = psutil.Process(process.pid)
        return self.process

    def wait_for(self, condition: Callable[[], bool]) -> None:
        """Or for the command's end."""
        deadline = time.monotonic() + HANG_SECONDS
        while self.status() is None and not condition():
            if time.monotonic() > deadline:
                for process in (*self.process.children(recursive=True), self.process):
                    process.kill()
                raise SystemExit(f"{' '.join(self.options)} hangs:\n{self.log[-2000:]}")
            time.sleep(0.0005)

    def finish(self) -> int:
        self.wait_for(lambda: False)
        return self.status()

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def saving(self) -> bool:
        return any(self.checkpoints.glob(".*.partial"))

    def weights(self) -> str:
        """Runs to the end, and digests the weights. Every checkpoint that it finds must open."""
        from rl_lightning import load
        from rl_lightning.batch import map_leaves

        for path in self.checkpoints.glob("*.ckpt"):
            load(path, trust=True)
        self.start()
        if self.finish():
            raise SystemExit(f"{' '.join(self.options)} failed:\n{self.log[-2000:]}")
        digest = hashlib.sha256()
        map_leaves(lambda leaf: digest.update(leaf.numpy().tobytes()), load(self.last, trust=True).state_dict())
        return digest.hexdigest()


def kills(root: Path, count: int) -> Iterator[dict]:
    rng, unbroken, seconds = random.Random(1), {}, {}
    for preset in SMALL:
        unbroken[preset], run = Run(root, preset).weights(), Run(root, preset)  # the second, with full caches, is timed
        moments = [time.time()]
        run.start()
        run.wait_for(run.last.exists)
        moments.append(time.time())
        run.finish()
        seconds[preset] = moments[1] - moments[0], run.last.stat().st_mtime - moments[1]
    done = 0
    while done < count:
        preset, in_save = list(SMALL)[done % len(SMALL)], done % 2 == 1
        run = Run(root, preset)
        run.start()
        if late := done >= len(SMALL):  # each preset's first kill comes before its first checkpoint
            run.wait_for(run.last.exists)
        moment = time.time() + rng.uniform(0, seconds[preset][late])
        run.wait_for(lambda: time.time() > moment and (not in_save or run.saving()))  # noqa: B023
        with suppress(psutil.NoSuchProcess):
            run.process.kill()
        if run.finish() and (run.saving() or not in_save):  # otherwise the kill came too late, and is drawn again
            done += 1
            fault = "SIGKILL during a save" if run.saving() else "SIGKILL at a random moment"
            yield {"fault": fault, "preset": preset, "resumed": run.last.exists()} | {
                "same": run.weights() == unbroken[preset]
            }


def _no_space(run: Run) -> None:
    while True:
        with suppress(FileExistsError):
            return (run.checkpoints / ".last.ckpt.partial").symlink_to("/dev/full")


def _cut(run: Run) -> None:
    """The command refuses the cut file. With a whole copy in its place, it resumes."""
    run.process.terminate()
    run.finish()
    whole = run.last.read_bytes()
    run.last.write_bytes(whole[: len(whole) // 2])
    run.start()
    run.finish()
    run.last.write_bytes(whole)


def _quota(run: Run) -> None:
    run.process.terminate()
    run.finish()
    run.start(_small_files_only)


def others(root: Path) -> Iterator[dict]:
    fragile = (f"--model.wrappers=[{__name__}.Fragile]", "--model.n_envs=2")
    workers, ranks = (*fragile, "--model.vectorization_mode=async"), ("--trainer.devices=2", "--model.n_envs=2")
    faults = {  # further options, the fault, and what the output must say
        "A full disk during a save": ((), _no_space, "No space left on device. The earlier file is intact."),
        "A quota that a save passes halfway": ((), _quota, "File too large. The earlier file is intact."),
        "A truncated checkpoint": ((), _cut, "is damaged, cut short"),
        "An environment raises": (fragile, lambda run: (run.folder / "raise").touch(), "The simulator broke."),
        "It raises in a worker process": (workers, lambda run: (run.folder / "raise").touch(), "The simulator broke."),
        "A worker process dies": (workers, lambda run: (run.folder / "die").touch(), "died with status -9"),
        "The workers' parent is killed": (workers, lambda run: run.process.kill(), ""),
        "Rank 1 of 2 is killed": (ranks, lambda run: run.process.children()[0].kill(), ""),
        "Rank 0 of 2 is killed": (ranks, lambda run: run.process.kill(), ""),
    }
    unbroken = {more: Run(root, "ppo/cartpole", *more).weights() for more in {each[0] for each in faults.values()}}
    for name, (more, cause, message) in faults.items():
        run = Run(root, "ppo/cartpole", *more)
        run.start()
        run.wait_for(run.last.exists)
        children = run.process.children(recursive=True)
        cause(run)
        start, status = time.monotonic(), run.finish()
        while (left := [each for each in children if _runs(each)]) and time.monotonic() < start + HANG_SECONDS:
            time.sleep(0.05)
        for process in left:
            process.kill()
        row = {"fault": name, "status": status, "seconds": time.monotonic() - start, "left": len(left)}
        row["reported"] = status != 0 and message in run.log
        for trigger in ("raise", "die"):
            (run.folder / trigger).unlink(missing_ok=True)
        yield row | {"resumed": run.last.exists(), "same": run.weights() == unbroken[more]}


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=50)


def run(options: argparse.Namespace) -> bool:
    os.environ.update(ONE_THREAD)
    _FORKS.set_forkserver_preload(["rl_lightning.cli.commands", "torch._dynamo", "torch.utils.tensorboard", __name__])
    groups: dict[str, list[dict]] = {}
    with tempfile.TemporaryDirectory() as root:
        for part in (kills(Path(root), options.kills), others(Path(root))):
            for row in part:
                groups.setdefault(row["fault"], []).append(keep(options.out / "faults.jsonl", row))
    rows = []
    for name, runs in groups.items():
        ended = f"{runs[0]['seconds']:.1f}" if "seconds" in runs[0] else ""
        rows.append([name, len(runs), ended, *(sum(each[key] for each in runs) for key in ("resumed", "same"))])
    print_table(["Fault", "Runs", "Seconds until all processes ended", "Had a last.ckpt", "Equal weights"], rows)
    everything = [row for runs in groups.values() for row in runs]
    return all(row["same"] and row.get("reported", True) and not row.get("left") for row in everything)
