"""A short run's command, which `faults` starts, breaks and gives again."""

import hashlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from rl_lightning.files import is_url, locate

HANG_SECONDS = 120
SMALL = {
    "dqn/cartpole": "total_timesteps=3072 epoch_timesteps=512 gradient_steps=32 net_arch=[64] memory.prioritized=true",
    "ppo/cartpole": "total_timesteps=4096 epoch_timesteps=512 n_epochs=4 normalize_observations=true",
    "sac/pendulum": "total_timesteps=400 epoch_timesteps=70 batch_size=32",
    "cmae/pass": "total_timesteps=120_000 epoch_timesteps=20_000",
    "teleporter/diamonds4": "total_timesteps=4096 epoch_timesteps=1024 n_envs=32 learning_starts=1024",
}
FORKS = multiprocessing.get_context("forkserver")  # a command then starts without its imports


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


class Run:
    """One command, which can be given again in its folder."""

    def __init__(
        self, root: Path, preset: str, *more: str, address: str = "run", environment: dict | None = None
    ) -> None:
        self.environment, self.remote = environment or {}, is_url(address)
        self.folder = Path(tempfile.mkdtemp(dir=root))
        settings = [f"--model.{each}" for each in [*SMALL[preset].split(), "eval_episodes=2"]]
        self.options = ["fit", f"--config={preset}", "--seed_everything=1", f"--run_folder={address}", *settings, *more]
        self.checkpoints = (locate(address) if self.remote else self.folder / address) / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"

    def start(self, prepare: Callable[[], None] | None = None) -> psutil.Process:
        # Lightning starts the other ranks by the command line, and a fork would not see new variables.
        if self.environment or self.remote or any("devices" in each for each in self.options):
            with (self.folder / "log").open("w") as log:
                command = [sys.executable, "-m", "rl_lightning", *self.options]
                process = subprocess.Popen(
                    command, cwd=self.folder, stdout=log, stderr=log, env=os.environ | self.environment
                )
            self.status = process.poll
        else:
            process = FORKS.Process(target=_fit, args=(self.folder, self.options, prepare))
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


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def survivors(processes: list[psutil.Process]) -> int:
    """Waits for the processes to end. Those that do not are killed and counted."""
    deadline = time.monotonic() + HANG_SECONDS
    while (left := [each for each in processes if _runs(each)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    return len(left)
