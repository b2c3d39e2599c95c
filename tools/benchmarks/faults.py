"""Kills, a full disk, a cut checkpoint, failing environments and ranks. Each run must end as an unbroken one does."""

import argparse
import functools
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import psutil

from benchmarks.cluster_faults import clusters
from benchmarks.common import ONE_THREAD, keep, print_table
from benchmarks.fault_runs import FORKS, SMALL, Run, survivors
from benchmarks.sweep_faults import sweeps


class Fragile(gym.Wrapper):
    """Raises, or kills its own process, once a file of that name lies in the current folder."""

    def step(self, action):
        if os.path.exists("raise"):
            raise RuntimeError("The simulator broke.")
        if os.path.exists("die") and multiprocessing.current_process().name.startswith("Worker"):
            psutil.Process().kill()
        return self.env.step(action)


def _small_files_only() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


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


def _full_disk() -> None:
    from rl_lightning import files

    create = files.create
    files.create = lambda path, *mode: open("/dev/full", "wb") if ".ckpt" in path.name else create(path, *mode)  # noqa: SIM115


def _no_space(run: Run) -> None:
    run.process.terminate()
    run.finish()
    run.start(_full_disk)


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
        row = {"fault": name, "status": status, "left": survivors(children), "seconds": time.monotonic() - start}
        row["reported"] = status != 0 and message in run.log
        for trigger in ("raise", "die"):
            (run.folder / trigger).unlink(missing_ok=True)
        yield row | {"resumed": run.last.exists(), "same": run.weights() == unbroken[more]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--only", nargs="+", choices=["kills", "others", "clusters", "sweeps"])


def run(options: argparse.Namespace) -> bool:
    os.environ.update(ONE_THREAD)
    FORKS.set_forkserver_preload(["rl_lightning.cli.commands", "torch._dynamo", "torch.utils.tensorboard", __name__])
    groups: dict[str, list[dict]] = {}
    with tempfile.TemporaryDirectory() as root:
        parts = {"kills": functools.partial(kills, count=options.kills), "others": others, "clusters": clusters}
        parts["sweeps"] = sweeps
        for part in options.only or parts:
            for row in parts[part](Path(root)):
                groups.setdefault(row["fault"], []).append(keep(options.out / "faults.jsonl", row))
    rows = []
    for name, runs in groups.items():
        ended = f"{runs[0]['seconds']:.1f}" if "seconds" in runs[0] else ""
        rows.append([name, len(runs), ended, *(sum(each[key] for each in runs) for key in ("resumed", "same"))])
    print_table(["Fault", "Runs", "Seconds until all processes ended", "Had a last.ckpt", "Equal weights"], rows)
    everything = [row for runs in groups.values() for row in runs]
    return all(row["same"] and row.get("reported", True) and not row.get("left") for row in everything)
