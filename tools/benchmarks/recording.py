"""The memory that recording demonstrations of images takes, as a multiple of their size.

A run counts the rise of its peak resident memory over that of a first, tiny recording.
"""

import argparse
import resource
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np

from benchmarks.common import keep, print_table, python, report

# The way in, episodes, steps of each, and the images' type.
CASES = {
    "rl.record, 10 long episodes": ("record", 10, 2000, "uint8"),
    "rl.record, 400 short episodes": ("record", 400, 50, "uint8"),
    "rl.record, 1 episode of floats": ("record", 1, 5000, "float32"),
    "rl.record and save": ("save", 10, 2000, "uint8"),
    "predict": ("predict", 10, 2000, "uint8"),
}
_SHAPE, _MOST = (84, 84, 3), 1.25


class Screens(gym.Env):
    def __init__(self, steps: int, dtype: str) -> None:
        self.observation_space, self.action_space = gym.spaces.Box(0, 255, _SHAPE, dtype), gym.spaces.Discrete(2)
        self.steps, self.time = steps, 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.time = 0
        return self._screen(), {}

    def step(self, action: int) -> tuple:
        self.time += 1
        return self._screen(), 1.0, self.time == self.steps, False, {}

    def _screen(self) -> np.ndarray:
        return np.full(_SHAPE, self.time % 256, self.observation_space.dtype)


def expert(observation: np.ndarray) -> int:
    return 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))


def run(options: argparse.Namespace) -> bool:
    results = {case: python("-P", "-m", __name__, case).result for case in options.cases}
    rows = []
    for case, result in results.items():
        keep(options.out / "recording.jsonl", {"case": case, **result})
        rows.append([case, f"{result['size_mb']:,.0f}", f"{result['ratio']:.2f}", f"{result['cpu_seconds']:.1f}"])
    print_table(["Recording", "Result, MB", "Peak ÷ result", "CPU seconds"], rows)
    return all(result["ratio"] <= _MOST for result in results.values())


def _record(way: str, episodes: int, steps: int, dtype: str) -> None:
    import rl_lightning as rl
    from rl_lightning.cli import main

    with tempfile.TemporaryDirectory() as folder:
        if way == "predict":
            env = ["--model=DQN", "--model.env=Screens-v0", f"--model.env_kwargs={{steps: {steps}, dtype: {dtype}}}"]
            how = ["--expert=benchmarks.recording.expert", f"--episodes={episodes}", f"--output={folder}/d.npz"]
            main(["predict", *env, *how])
        else:
            recorded = rl.record(expert, "Screens-v0", episodes=episodes, env_kwargs={"steps": steps, "dtype": dtype})
            if way == "save":
                recorded.save(f"{folder}/d.npz")


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    way, episodes, steps, dtype = CASES[sys.argv.pop()]
    gym.register("Screens-v0", Screens)
    _record(way, min(episodes, 10), 2, dtype)
    before, start = _peak_bytes(), time.process_time()
    _record(way, episodes, steps, dtype)
    size = episodes * (steps + 1) * np.empty(_SHAPE, dtype).nbytes
    report(size_mb=size / 1e6, ratio=(_peak_bytes() - before) / size, cpu_seconds=time.process_time() - start)
