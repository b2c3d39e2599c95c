"""What saving costs: its share of a DQN run's time, and the RAM that two ranks need for it. It reads Linux's /proc."""

import argparse
import functools
import json
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

from benchmarks.common import keep, median_and_range, print_table, python, report

STEPS, MOST_SHARE, MOST_RISE = 300_000, 0.05, 0.10
FRAME = (84, 84)


def _share(way: str) -> None:
    """Times all that training waits for, and adds the processor time of the thread that waits for the disk."""
    import lightning as L
    from lightning.pytorch.strategies import Strategy

    import rl_lightning as rl
    from rl_lightning.cli import main
    from rl_lightning.core.store.saving import AtomicCheckpointIO

    seconds, calls, depth = {}, [], [0]

    def timed(function, name):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            start, outermost = time.perf_counter(), name == "fit" or not depth[0]
            depth[0] += name != "fit"
            try:
                return function(*args, **kwargs)
            finally:
                depth[0] -= name != "fit"
                seconds[name] = seconds.get(name, 0) + (time.perf_counter() - start) * outermost
                calls.append(function.__name__)

        return wrapper

    def teardown(plugin, original=AtomicCheckpointIO.teardown):
        plugin.wait()
        ours = {each.native_id for each in threading.enumerate() if each.name.startswith("checkpoints")}
        seconds["thread"] = sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ours)
        original(plugin)

    for owner, name in ((L.Trainer, "save_checkpoint"), (Strategy, "remove_checkpoint"), (AtomicCheckpointIO, "wait")):
        setattr(owner, name, timed(getattr(owner, name), "saving"))
    L.Trainer.fit, AtomicCheckpointIO.teardown = timed(L.Trainer.fit, "fit"), teardown
    if way == "command":
        main(["fit", "--model=DQN", "--model.env=CartPole-v1", f"--model.total_timesteps={STEPS}"])
    else:
        L.Trainer(accelerator="cpu").fit(rl.DQN("CartPole-v1", total_timesteps=STEPS))
    share = (seconds["saving"] + seconds["thread"]) / seconds["fit"]
    report(way=way, saves=calls.count("save_checkpoint"), share=share, **seconds)


class Frames(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, FRAME, np.uint8), gym.spaces.Discrete(2)

    def __init__(self, length: int) -> None:
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(FRAME, np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.full(FRAME, self.steps % 250 + 2, np.uint8), 0.0, False, self.steps >= self.length, {}


def _resident(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _rise(length: int) -> None:
    """Two ranks whose memories hold 1 GB together. The kernel's own peak is set back just before the save."""
    import lightning as L

    import rl_lightning as rl

    class Save(L.Callback):
        def on_train_end(self, trainer, agent):
            Path("/proc/self/clear_refs").write_text("5")
            before, start = _resident("VmRSS"), time.perf_counter()
            trainer.save_checkpoint("big.ckpt")
            rises = agent.run.ranks.gather((_resident("VmHWM") - before) / 1e6)
            if trainer.is_global_zero:
                size = os.path.getsize("big.ckpt") / 1e6
                report(length=length, file_mb=size, rises_mb=rises, seconds=time.perf_counter() - start)

    steps = int(1e9 / np.prod(FRAME) / (1 + 1 / length)) // 2048 * 2048 + 2048  # an episode's first frame counts too
    idle = {"learning_starts": 10**9, "epoch_timesteps": 10**9, "train_freq": 64, "eval_episodes": 0, "compile": False}
    agent = rl.DQN(
        Frames, env_kwargs={"length": length}, n_envs=16, buffer_size=steps // 2, total_timesteps=steps, **idle
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=[Save()], **quiet).fit(agent)


def _child(*arguments: object) -> dict:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # on the disk that the results go to
        return python("-m", __name__, os.path.abspath(folder), json.dumps(arguments)).result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3)


def run(options: argparse.Namespace) -> bool:
    file = options.out / "saving.jsonl"
    rises = [keep(file, _child("rise", length)) for length in (500, 4)]
    rows = [
        [r["length"], f"{r['file_mb']:,.0f}", *(f"{mb:.0f}" for mb in r["rises_mb"]), f"{r['seconds']:.1f}"]
        for r in rises
    ]
    print_table(["Steps in an episode", "File, MB", "Rank 0 rose by, MB", "Rank 1 rose by, MB", "Seconds"], rows)
    shares = [keep(file, _child("share", way)) for _ in range(options.repeats) for way in ("command", "python")]
    rows = []
    for way in ("command", "python"):
        own = [each for each in shares if each["way"] == way]
        columns = ([each["saves"] for each in own], 0), ([each["fit"] for each in own], 0)
        rows.append(
            [way, *(median_and_range(*each) for each in (*columns, ([100 * each["share"] for each in own], 1)))]
        )
    print_table(["From", "Saves", "Seconds in fit", "Of those, saving, %"], rows)
    return all(r["share"] <= MOST_SHARE for r in shares) and all(max(r["rises_mb"]) <= MOST_RISE * 1000 for r in rises)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    part, argument = json.loads(sys.argv[2])
    {"share": _share, "rise": _rise}[part](argument)
