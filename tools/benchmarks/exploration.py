"""Trains CMAE and its baselines on the three sparse tasks, by their commands, and scores each last.ckpt."""

import argparse
import json
import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import keep, median_and_range, print_table, python, report

TASKS = {"pass": "Pass", "secret-room": "Secret-Room", "push-box": "Push-Box"}
PUBLISHED = {"pass": 2.8, "secret-room": 2.5, "push-box": 2.45}  # millions of steps, read from the authors' poster
EPISODES, FIRST_EPISODE_SEED = 10, 10_000
LEAST_SPEED, MOST_MB = 25_000, 900


@dataclass
class Method:
    label: str
    algorithm: str
    options: tuple[str, ...] = ()
    seeds: range = range(1, 11)


METHODS = {
    "cmae": Method("CMAE", "cmae"),
    "repeat": Method(
        "CMAE, repeating", "cmae", ("--model.repeat_probability=0.9", "--model.total_timesteps=1_200_000")
    ),
    "plain": Method("Q-learning", "qlearning", seeds=range(1, 4)),
    "bonus": Method("Q-learning, count bonus", "qlearning", ("--model.count_bonus=0.05",), range(1, 4)),
    # For their speed alone.
    "general": Method(
        "CMAE, through the collector", "cmae", ("--model.compile=false", "--model.total_timesteps=300_000"), range(1, 2)
    ),
}
COLOURS = {"cmae": "#0072B2", "repeat": "#009E73", "plain": "#555555", "bonus": "#D55E00"}


def train_and_score(preset: str, seed: int, options: tuple[str, ...]) -> None:
    """Runs in a child process."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from rl_lightning import load
    from rl_lightning.cli import main

    with tempfile.TemporaryDirectory() as root:
        start, folder = time.process_time(), Path(root, "lightning_logs/version_0")
        main(["fit", "--config", preset, f"--seed_everything={seed}", f"--trainer.default_root_dir={root}", *options])
        seconds, finished_at = time.process_time() - start, time.time()
        curve = [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars("eval/success")]
        agent = load(folder / "checkpoints/last.ckpt")
        score = agent.evaluate(EPISODES, FIRST_EPISODE_SEED)
    report(
        steps=agent.num_timesteps,
        solved_at=next((step for step, success in curve if success == 1), None),
        last_success=score["success"],
        last_length=score["length"],
        cpu_seconds=seconds,
        finished_at=finished_at,
        curve=curve,
    )


def measure(method: str, task: str, seed: int, options: tuple[str, ...]) -> dict:
    start, arguments = time.time(), (f"{METHODS[method].algorithm}/{task}", seed, METHODS[method].options + options)
    # The imports stand before the clock starts; everything else that the command does is timed.
    child = python("-c", f"import rl_lightning.cli.commands; from {__name__} import *; train_and_score{arguments}")
    result = child.result
    result["wall_seconds"] = result.pop("finished_at") - start
    return {"method": method, "task": task, "seed": seed, "peak_mb": child.peak_mb, **result}


def solved(runs: list[dict]) -> int:
    return sum(each["last_success"] == 1 for each in runs)


def speed(run: dict) -> float:
    return run["steps"] / run["cpu_seconds"]


def print_results(groups: dict[tuple[str, str], list[dict]]) -> None:
    def millions(steps: float | None) -> str:
        return "–" if steps in (None, math.inf) else f"{steps / 1e6:.2f}"

    learning, cost = [], []
    for (method, task), runs in groups.items():
        names, firsts = [METHODS[method].label, TASKS[task]], [each["solved_at"] for each in runs]
        median = millions(statistics.median(first or math.inf for first in firsts))
        counts = [f"{count} of {len(runs)}" for count in (sum(map(bool, firsts)), solved(runs))]
        if method in COLOURS:
            learning.append([*names, *counts, median, " ".join(map(millions, firsts))])
        speeds, seconds = [speed(each) / 1000 for each in runs], [each["wall_seconds"] for each in runs]
        peak = f"{max(each['peak_mb'] for each in runs):.0f}"
        cost.append([*names, median_and_range(speeds, 0), median_and_range(seconds, 0), peak])
    print_table(["Method", "Task", "Solved", "`last.ckpt` solves it", "Median, M steps", "By seed"], learning)
    print()
    print_table(["Method", "Task", "Thousand steps per CPU s", "Whole command, s", "Peak MB"], cost)


def plot(groups: dict[tuple[str, str], list[dict]], file: Path) -> None:
    import matplotlib.figure
    import numpy as np

    figure = matplotlib.figure.Figure((10, 3.2), layout="constrained")
    panels = dict(zip(TASKS, figure.subplots(1, len(TASKS), sharey=True), strict=True))
    for (method, task), runs in groups.items():
        if method in COLOURS:
            steps, success = np.mean([[(0, 0), *each["curve"]] for each in runs], axis=0).T
            style = ":" if method == "bonus" else "-"
            panels[task].plot(steps / 1e6, success, style, color=COLOURS[method], label=METHODS[method].label, lw=2)
    for task, panel in panels.items():
        panel.plot(PUBLISHED[task], 1, "k*", markersize=11, label="CMAE, published: first at 1.0")
        panel.set(title=TASKS[task], xlabel="Million steps", xlim=(0, 3), ylim=(-0.04, 1.06))
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Success, mean over seeds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=100)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 to 10, baselines 1 to 3. Tuned on 0 and 100+")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="further settings of the agents")
    parser.add_argument("--reuse", action="store_true", help="take the runs that --out already holds from there")


def run(options: argparse.Namespace) -> bool:
    file, extra = options.out / "exploration.jsonl", tuple(f"--model.{setting}" for setting in options.set)
    earlier = map(json.loads, file.read_text().splitlines()) if options.reuse and file.exists() else ()
    known = {(each["method"], each["task"], each["seed"]): each for each in earlier if each["set"] == options.set}
    python("-c", f"from {__name__} import *; fill_the_kernel_cache()")
    groups = {
        (method, task): [
            known.get((method, task, seed)) or keep(file, {"set": options.set, **measure(method, task, seed, extra)})
            for seed in options.seeds or METHODS[method].seeds
        ]
        for method in options.methods
        for task in options.tasks
    }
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
