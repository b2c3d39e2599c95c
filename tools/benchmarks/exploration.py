"""Trains CMAE and its baselines on the three tasks, by their commands, and scores each last.ckpt."""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import keep, median_and_range, print_table, python, report

TASKS = {"pass": "Pass", "secret-room": "Secret-Room", "push-box": "Push-Box"}
# From the authors' poster: the millions of steps at which the mean success reaches 1, and the dense tasks' budgets.
PUBLISHED = {"pass": 2.8, "secret-room": 2.5, "push-box": 2.45}
DENSE_STEPS = {"pass": 15_000_000, "secret-room": 10_000_000, "push-box": 10_000_000}
EPISODES, FIRST_EPISODE_SEED = 10, 10_000
LEAST_SPEED, MOST_MB = 25_000, 900


@dataclass
class Method:
    label: str
    algorithm: str
    settings: tuple[str, ...] = ()
    seeds: range = range(1, 11)
    timed: bool = False  # each run has a process of its own, whose time and memory are reported
    tasks: tuple[str, ...] = tuple(TASKS)


REPEATING = ("repeat_probability=0.8", "total_timesteps=1_000_000", "epoch_timesteps=50_000")
DENSE = ("env_kwargs.dense=true", "epoch_timesteps=1_000_000")
GENERAL = ("compile=false", "total_timesteps=500_000")
METHODS = {
    "cmae": Method("CMAE", "cmae", timed=True),
    "repeat": Method("CMAE, repeating", "cmae", REPEATING),
    "walk": Method("Random walk, repeating", "cmae", (*REPEATING, "exploration_learning_rate=0")),
    "strict": Method("CMAE, strict", "cmae", ("env_kwargs.strict=true",), tasks=("secret-room",)),
    "dense": Method("CMAE", "cmae", DENSE, range(1, 4)),
    "dense-bonus": Method("Q-learning, count bonus", "q-learning", (*DENSE, "count_bonus=0.05"), range(1, 4)),
    "plain": Method("Q-learning", "q-learning", seeds=range(1, 4)),
    "bonus": Method("Q-learning, count bonus", "q-learning", ("count_bonus=0.05",), range(1, 4)),
    "general": Method("CMAE, `compile=false`", "cmae", GENERAL, range(1, 2), timed=True),
    "general-4": Method("CMAE, `compile=false`, `n_envs=4`", "cmae", (*GENERAL, "n_envs=4"), range(1, 2), timed=True),
}
COMPARED = ("cmae", "repeat", "walk", "plain", "bonus")


def train_and_score(preset: str, seed: int, options: list[str]) -> dict:
    from rl_lightning import load
    from rl_lightning.cli import main
    from rl_lightning.cli.report.logs import curve_of

    with tempfile.TemporaryDirectory() as root:
        start, folder = time.process_time(), Path(root, "lightning_logs/version_0")
        main(["fit", "--config", preset, f"--seed_everything={seed}", f"--trainer.default_root_dir={root}", *options])
        seconds, finished_at = time.process_time() - start, time.time()
        curve = curve_of(folder, "eval/success")
        agent = load(folder / "checkpoints/last.ckpt")
        score = agent.evaluate(EPISODES, FIRST_EPISODE_SEED)
    return {
        "seed": seed,
        "steps": agent.num_timesteps,
        "solved_at": next((step for step, success in curve if success == 1), None),
        **{f"last_{name}": score[name] for name in ("success", "return", "length")},
        "cpu_seconds": seconds,
        "finished_at": finished_at,
        "curve": curve,
    }


def train_each(preset: str, seeds: list[int], options: list[str]) -> None:
    """Runs in a child process. The imports stand before the clock starts; all else that a command does is timed."""
    import rl_lightning.cli.commands  # noqa: F401

    report(runs=[train_and_score(preset, seed, options) for seed in seeds])


def measure(name: str, task: str, seeds: list[int], settings: list[str]) -> Iterator[dict]:
    method = METHODS[name]
    budget = [f"total_timesteps={DENSE_STEPS[task]}"] if name.startswith("dense") else []
    options = [f"--model.{setting}" for setting in (*method.settings, *budget, *settings)]
    for together in [[seed] for seed in seeds] if method.timed else [seeds]:
        start, arguments = time.time(), (f"{method.algorithm}/{task}", together, options)
        child = python("-c", f"from {__name__} import *; train_each{arguments}")
        for result in child.result["runs"]:
            cost = {"wall_seconds": result.pop("finished_at") - start, "peak_mb": child.peak_mb}
            yield {"method": name, "task": task, "set": settings, **(cost if method.timed else {}), **result}


def solved(runs: list[dict]) -> int:
    return sum(each["last_success"] == 1 for each in runs)


def speed(run: dict) -> float:
    return run["steps"] / run["cpu_seconds"]


def mean_reaches_one(runs: list[dict]) -> float | None:
    """The first evaluation at which every run succeeds in every episode, which is the poster's measure."""
    evaluations = zip(*(each["curve"] for each in runs), strict=True)
    return next((max(step for step, _ in each) for each in evaluations if all(won == 1 for _, won in each)), None)


def print_results(groups: dict[tuple[str, str], list[dict]]) -> None:
    def millions(steps: float | None) -> str:
        return "–" if steps in (None, math.inf) else f"{steps / 1e6:.2f}"

    learning, dense, cost = [], [], []
    for (method, task), runs in groups.items():
        names, firsts = [METHODS[method].label, TASKS[task]], [each["solved_at"] for each in runs]
        median = millions(statistics.median(first or math.inf for first in firsts))
        counts = [f"{count} of {len(runs)}" for count in (sum(map(bool, firsts)), solved(runs))]
        if method in (*COMPARED, "strict"):
            learning.append(
                [*names, *counts, millions(mean_reaches_one(runs)), median, " ".join(map(millions, firsts))]
            )
        if method.startswith("dense"):
            dense.append([*names, millions(runs[0]["steps"]), ", ".join(f"{each['last_return']:.2f}" for each in runs)])
        if METHODS[method].timed:
            speeds, seconds = [speed(each) / 1000 for each in runs], [each["wall_seconds"] for each in runs]
            peak = f"{max(each['peak_mb'] for each in runs):.0f}"
            cost.append([*names, median_and_range(speeds, 0), median_and_range(seconds, 0), peak])
    steps = ["Mean reaches 1, M steps", "First solved: median", "By seed"]
    print_table(["Method", "Task", "Solved", "`last.ckpt` solves it", *steps], learning)
    print()
    print_table(["Method", "Dense task", "M steps", "Return by seed"], dense)
    print()
    print_table(["Method", "Task", "Thousand steps per CPU s", "Whole command, s", "Peak MB"], cost)


def plot(groups: dict[tuple[str, str], list[dict]], file: Path) -> None:
    from rl_lightning.cli.report.plots import learning_curves

    panels: dict[str, dict] = {}
    for (method, task), runs in groups.items():
        if method in COMPARED:
            panels.setdefault(task, {})[METHODS[method].label] = [[(0, 0), *each["curve"]] for each in runs]
    if panels:
        figure = learning_curves({TASKS[task]: curves for task, curves in panels.items()}, "eval/success")
        for task, axes in zip(panels, figure.axes, strict=True):
            axes.plot(PUBLISHED[task] * 1e6, 1, "k*", markersize=11)
            axes.annotate("published", (PUBLISHED[task] * 1e6, 0.9), ha="center", fontsize=8)
        figure.savefig(file, dpi=100)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 to 10, baselines 1 to 3. Tuned on 0 and 100+")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="further settings of the agents")
    parser.add_argument("--reuse", action="store_true", help="take the runs that --out already holds from there")


def run(options: argparse.Namespace) -> bool:
    file, groups = options.out / "exploration.jsonl", {}
    earlier = [json.loads(line) for line in file.read_text().splitlines()] if options.reuse and file.exists() else []
    python("-c", f"from {__name__} import *; fill_the_kernel_cache()")
    for method in options.methods:
        for task in (task for task in options.tasks if task in METHODS[method].tasks):
            seeds, group = options.seeds or METHODS[method].seeds, [method, task, options.set]
            runs = {each["seed"]: each for each in earlier if [each["method"], each["task"], each["set"]] == group}
            if missing := [seed for seed in seeds if seed not in runs]:
                runs |= {each["seed"]: keep(file, each) for each in measure(method, task, missing, options.set)}
            groups[method, task] = [runs[seed] for seed in seeds]
    print_results(groups)
    plot(groups, options.out / "exploration.png")
    ours = [runs for (method, _), runs in groups.items() if method == "cmae"]
    return (
        all(solved(runs) >= 0.7 * len(runs) for runs in ours)
        and 30 * sum(map(solved, ours)) >= 25 * sum(map(len, ours))
        and all(speed(each) >= LEAST_SPEED and each["peak_mb"] < MOST_MB for runs in ours for each in runs)
    )


def fill_the_kernel_cache() -> None:
    """Runs in a child process, so that no timed run compiles."""
    import lightning as L

    import rl_lightning as rl

    for name in ("Pass", "SecretRoom", "PushBox"):
        for compiled in (True, False):
            agent = rl.CMAE(f"rl_lightning/{name}-v0", total_timesteps=900, eval_episodes=1, compile=compiled)
            L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False).fit(agent)
