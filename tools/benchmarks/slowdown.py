"""The speed of the present code against a release's, on the workloads of the `speed` suite.

A shared machine's speed drifts by more than a change of code moves it, so both sides take short turns on one core.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.common import ONE_THREAD, keep, median_and_range, print_table
from benchmarks.releases import RELEASE, ROOT, checked_out
from benchmarks.speed import WORKLOADS

# Each side trains on one batch of the Trainer, prints the CPU time that it took, and waits for a line.
_TURNS = """
import os, sys, time
from benchmarks import contenders, speed
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
report, sys.stdout = sys.stdout, sys.stderr
workload, contender, seed, epoch = sys.argv[1:]
env, settings, due = speed.WORKLOADS[workload]
settings = settings | ({"epoch_timesteps": int(epoch)} if int(epoch) else {})
start = 0.0
def watch(steps, updates):
    global due, start
    if steps >= due:
        print(time.process_time() - start, file=report, flush=True)
        if not sys.stdin.readline():
            return True
        due, start = steps + 1, time.process_time()
    return False
contenders.train(contender, workload, env, settings, int(seed), "cpu", lambda act: watch)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--commit", default=RELEASE, help="the release")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", default=["eager", "compiled"], help="as in the speed suite")
    parser.add_argument("--epoch_timesteps", type=int, default=0, help="so that logs and checkpoints are timed too")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of the release's CPU time in each run, after warm-up")


def run(options: argparse.Namespace) -> bool:
    rows = []
    with checked_out(options.commit) as release:
        for workload in options.workloads:
            for contender in options.contenders:
                ratios = []
                for seed in range(options.repeats):
                    arguments = [workload, contender, str(seed), str(options.epoch_timesteps)]
                    ratios.append(_ratio(release, arguments, options.seconds))
                    row = {"workload": workload, "contender": contender, "seed": seed, "ratio": ratios[-1]}
                    keep(options.out / "slowdown.jsonl", row)
                rows.append([workload, contender, median_and_range(ratios, 3)])
    print_table(["Workload", "Updates", "× the release's speed"], rows)
    return True


def _ratio(release: Path, arguments: list[str], seconds: float) -> float:
    with _start(release, arguments) as then, _start(ROOT, arguments) as now:
        sides = then, now
        for side in sides:
            _time_of_turn(side)  # the warm-up
        spent = [0.0, 0.0]
        while spent[0] < seconds:
            for i, side in enumerate(sides):
                print(file=side.stdin, flush=True)
                spent[i] += _time_of_turn(side)
    return spent[0] / spent[1]


def _start(root: Path, arguments: list[str]) -> subprocess.Popen:
    env = os.environ | ONE_THREAD | {"PYTHONPATH": f"{root}:{root / 'tools'}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-P", "-c", _TURNS, *arguments], env=env, text=True, **pipes)


def _time_of_turn(side: subprocess.Popen) -> float:
    line = side.stdout.readline()
    if not line:
        raise SystemExit(f"A side stopped on {side.args[-4:]}. `tools/benchmark speed` in its checkout shows why.")
    return float(line)
