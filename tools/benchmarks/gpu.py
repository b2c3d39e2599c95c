"""The tests that need a GPU, and steps per second on it beside Stable-Baselines3 (SB3), within eight minutes.

The tests get up to half of that time. The contenders then warm up side by side, and take short turns.
"""

import argparse
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks import contenders, speed
from benchmarks.common import keep, print_table, python, report
from benchmarks.turns import Contender, take_turns

_ROOT = Path(__file__).parents[2]
_TESTS = ("tests/conformance", "tests/test_gpu.py")
_TURN_SECONDS, _BYTES_FOR_A_PROCESS = 0.5, 3 * 2**30
_ENDLESS = {"total_timesteps": 10**9}
_PONG = {**speed.WORKLOADS["DQN"][1], "buffer_size": 10_000, "net_arch": [], "exploration_fraction": 1e-5}
_MANY = {"n_envs": 1024, "n_steps": 16, "batch_size": 4096, "n_epochs": 4, "net_arch": [64, 64], **_ENDLESS}
# Algorithm, environment, settings, and the steps of warm-up.
WORKLOADS = {name: (name, *workload) for name, workload in speed.WORKLOADS.items()} | {
    "DQN, Pong's size": ("DQN", "benchmarks.screens:Screens-v0", _PONG, 256),
    "PPO, tensor environment": ("PPO", "CartPole-v1", _MANY, 3 * 1024 * 16),
}
# By column: the settings of ours. SB3 has no tensor environments, and steps as many of Gymnasium's.
_OURS = {"Eager": {"compile": False}, "Compiled": {"compile": True}}
_ONLY_ON_A_GPU = {"CUDA graphs": {"compile": True, "cuda_graphs": True}, "Compiled, one CPU core": {"compile": True}}


def measure(column: str, workload: str, accelerator: str, seconds: float) -> None:
    """Runs in a child process."""
    algorithm, env, settings, warm_up = WORKLOADS[workload]
    watch = contenders.Stopwatch(warm_up, seconds, _TURN_SECONDS)
    if column == "SB3":
        contenders.train("SB3", algorithm, env, settings, 0, accelerator, lambda act: watch)
    else:
        settings = settings | (_OURS | _ONLY_ON_A_GPU)[column]
        if "tensor" in workload:
            env, settings["round_timesteps"] = contenders.TENSOR_ENVS[env], warm_up
        where = "cpu" if "CPU" in column else accelerator
        contenders.train_ours(algorithm, env, settings, 0, lambda act: watch, accelerator=where)
    report(**watch.result)


def describe() -> None:
    """Runs in a child process, so that this one holds nothing on the GPU."""
    import torch

    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    report(gpus=gpus, cpu=torch.cpu.get_capabilities()["cpu_name"], torch=torch.__version__)


def _time_all(options: argparse.Namespace, columns: list[str], room: int, late: threading.Event) -> dict:
    """By workload and column: the result, or the word for why there is none."""

    def warmed_up(key: tuple[str, str]) -> Contender | None:
        call = key[1], key[0], options.accelerator, options.seconds
        command = [sys.executable, "-c", f"from {__name__} import measure; measure{call!r}"]
        return None if late.is_set() else Contender(command, {}).run_until_it_waits()

    results, at_once = {}, max(room // len(columns), 1)
    for first in range(0, len(options.workloads), at_once):
        keys = [(workload, column) for workload in options.workloads[first : first + at_once] for column in columns]
        with ThreadPoolExecutor(_cores()) as pool:
            warm = dict(zip(keys, pool.map(warmed_up, keys), strict=True))
        take_turns(filter(None, warm.values()))
        for (workload, column), each in warm.items():
            if each and each.result:
                row = {"workload": workload, "contender": column, "accelerator": options.accelerator, **each.result}
                results[workload, column] = keep(options.out / "gpu.jsonl", row)
            else:
                results[workload, column] = "out of time" if late.is_set() else "failed"
                print(f"{workload}, {column}:\n{each.output[-3000:] if each else ''}", file=sys.stderr)
    return results


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cell(result: dict | str, peer: dict | str) -> str:
    if isinstance(result, str):
        return result
    steps = result["steps_per_second"]
    if result is peer or isinstance(peer, str):
        return f"{steps:,.0f}"
    equal = math.isclose(result["updates_per_step"], peer["updates_per_step"])
    return f"{steps:,.0f} ({steps / peer['steps_per_second']:.1f}×)" if equal else "unequal updates"


def _test(log: Path, workers: int) -> tuple[bool, str]:
    """Whether all passed or skipped, and the counts in words."""
    options = ["-m", "gpu", "-n", str(workers), "--dist", "loadgroup", "-v", "--tb=short", "-p", "no:cacheprovider"]
    with log.open("w") as output:
        command = [sys.executable, "-m", "pytest", *options, *_TESTS]
        status = subprocess.run(command, cwd=_ROOT, stdout=output, stderr=output, check=False).returncode
    lines = log.read_text().splitlines()
    words = ("PASSED", "FAILED", "ERROR", "SKIPPED")
    counts = [f"{sum(line.startswith('[gw') and word in line for line in lines)} {word.lower()}" for word in words]
    return not status, f"The gpu tests: {', '.join(counts)}{', and the rest out of time' * (status < 0)}. See {log}."


@contextmanager
def _until(deadline: float) -> Iterator[threading.Event]:
    """At the deadline, the event is set and every child process is ended."""

    def end() -> None:
        late.set()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()

    late, timer = threading.Event(), threading.Timer(deadline - time.monotonic(), end)
    timer.start()
    try:
        yield late
    finally:
        timer.cancel()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--accelerator", choices=("gpu", "cpu"), default="gpu", help="cpu tries the command out")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3, help="measured for each contender, after warm-up")
    parser.add_argument("--minutes", type=float, default=7.25, help="after which whatever still runs is ended")


def run(options: argparse.Namespace) -> bool:
    start = time.monotonic()
    machine, on_gpu = python("-c", f"from {__name__} import describe; describe()").result, options.accelerator == "gpu"
    if on_gpu and not machine["gpus"]:
        raise SystemExit(f"torch {machine['torch']} finds no CUDA device. To try the command, give --accelerator cpu.")
    columns = ["SB3", *_OURS, *(_ONLY_ON_A_GPU if on_gpu else ())]
    room = max(psutil.virtual_memory().available // (_BYTES_FOR_A_PROCESS if on_gpu else 2**30), 1)
    with _until(start + 30 * options.minutes):
        passed, tested = _test(options.out / "gpu-tests.log", min(_cores(), room))
    with _until(start + 60 * options.minutes) as late:
        results = _time_all(options, columns, room, late)
    where = f"one {machine['gpus'][0]}, beside an {machine['cpu']}" if on_gpu else f"no GPU, on an {machine['cpu']}"
    print(f"\nSteps per second (× SB3) with {where}, and torch {machine['torch']}:\n")
    rows = [
        [name, *(_cell(results[name, each], results[name, "SB3"]) for each in columns)] for name in options.workloads
    ]
    print_table(["Workload", *columns], rows)
    print(f"\n{tested}\nIt took {time.monotonic() - start:.0f} seconds.")
    return passed and all(cell[0].isdigit() for row in rows for cell in row[1:])
