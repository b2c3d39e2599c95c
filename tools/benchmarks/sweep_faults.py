"""Faults during a sweep. Its runs must end as those of an undisturbed one do."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import postgresql
from benchmarks.common import ONE_THREAD

HANG_SECONDS = 900
SETTINGS = {"env": "CartPole-v1", "total_timesteps": 8192, "epoch_timesteps": 512, "n_steps": 256, "eval_episodes": 2}


class Sweep:
    """A grid of three runs in a folder of its own, on which any number of commands can work."""

    def __init__(self, root: Path, *more: str) -> None:
        self.root = Path(tempfile.mkdtemp(dir=root))
        self.folder = self.root / "lightning_logs/sweeps/s"
        self.options = ["sweep", "--config=c.yaml", "--grid=gamma=0.9,0.95,0.99", "--jobs=1", "--name=s", *more]
        self.commands: list[psutil.Popen] = []
        self.write_config()

    def write_config(self, **changes: object) -> None:
        model = {"class_path": "rl_lightning.PPO", "init_args": SETTINGS | changes}
        (self.root / "c.yaml").write_text(json.dumps({"trainer": {"accelerator": "cpu"}, "model": model}))

    def start(self) -> psutil.Popen:
        with (self.root / "log").open("a") as log:
            command, env = [sys.executable, "-m", "rl_lightning", *self.options], os.environ | ONE_THREAD
            self.commands.append(psutil.Popen(command, cwd=self.root, env=env, stdout=log, stderr=subprocess.STDOUT))
        return self.commands[-1]

    @property
    def log(self) -> str:
        return (self.root / "log").read_text()

    def wait_for(self, command: psutil.Popen, condition: Callable[[], bool] = lambda: False) -> int | None:
        """Or for the command's end, whose status it then returns."""
        deadline = time.monotonic() + HANG_SECONDS
        while command.poll() is None and not condition():
            if time.monotonic() > deadline:
                for each in self.commands:
                    _kill([each, *_children(each)])
                raise SystemExit(f"{' '.join(self.options)} hangs:\n{self.log[-2000:]}")
            time.sleep(0.02)
        return command.poll()

    def weights(self) -> dict[str, str]:
        from rl_lightning import load
        from rl_lightning.batch import map_leaves

        digests = {}
        for path in self.folder.glob("*/checkpoints/last.ckpt"):
            digest, state = hashlib.sha256(), load(path, trust=True).state_dict()
            map_leaves(lambda leaf, digest=digest: digest.update(leaf.numpy().tobytes()), state)
            digests[path.parts[-3]] = digest.hexdigest()
        return digests


def _children(command: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return command.children(recursive=True)
    return []


def _kill(processes: list[psutil.Process]) -> int:
    """Returns how many were still running."""
    count = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            count += process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            process.kill()
    return count


def _saved_run(command: psutil.Popen) -> Path | None:
    """The folder of the command's present run, once that has a checkpoint."""
    for child in _children(command):
        with suppress(psutil.Error):
            for folder in (Path(word.partition("=")[2]) for word in child.cmdline() if word.startswith("--run_folder")):
                if (folder / "checkpoints/last.ckpt").exists():
                    return folder
    return None


def _edited(root: Path, undisturbed: dict[str, str]) -> dict:
    """The sweep ends as it began, and the same command with the edited file is refused."""
    sweep = Sweep(root)
    command = sweep.start()
    sweep.wait_for(command, lambda: bool(_saved_run(command)))
    children, saved = _children(command), bool(_saved_run(command))
    sweep.write_config(n_epochs=1)
    status = sweep.wait_for(command)
    refused = sweep.wait_for(sweep.start()) == 2 and "config files has changed" in sweep.log
    row = {"fault": "A config is edited during a sweep", "status": status, "left": _kill(children)}
    return row | {"reported": status == 0 and refused, "resumed": saved, "same": sweep.weights() == undisturbed}


def _killed(root: Path, undisturbed: dict[str, str], url: str, with_run: bool) -> dict:
    """The other command finishes the sweep by itself, with each trial complete once."""
    import optuna

    sweep = Sweep(root, f"--storage={url}")
    victim, survivor = sweep.start(), sweep.start()
    sweep.wait_for(victim, lambda: bool(_saved_run(victim)))
    children, folder = _children(victim), _saved_run(victim)
    _kill([victim, *(children if with_run else [])])
    victim.wait()
    status = sweep.wait_for(survivor)
    trials = optuna.load_study(study_name="s", storage=url.replace("://", "+psycopg://")).trials
    complete = Counter(trial.user_attrs["key"] for trial in trials if trial.state.name == "COMPLETE")
    fault = f"One of two sweep commands on PostgreSQL is killed, {'with' if with_run else 'without'} its run"
    row = {"fault": fault, "status": status, "left": _kill(children)}
    row["reported"] = status == 0 and "Trials: 3 finished." in sweep.log and complete == dict.fromkeys(undisturbed, 1)
    row["resumed"] = bool(folder and "Going on from step" in (folder / "output.log").read_text())
    return row | {"same": sweep.weights() == undisturbed}


def sweeps(root: Path) -> Iterator[dict]:
    sweep = Sweep(root)
    if sweep.wait_for(sweep.start()) or len(set((undisturbed := sweep.weights()).values())) != 3:
        raise SystemExit(f"{' '.join(sweep.options)} failed:\n{sweep.log[-2000:]}")
    yield _edited(root, undisturbed)
    if reason := postgresql.why_absent():
        print(f"The faults on PostgreSQL are left out: {reason}.", file=sys.stderr)
        return
    with postgresql.serving() as server:
        for with_run in (False, True):
            yield _killed(root, undisturbed, server.database(), with_run)
