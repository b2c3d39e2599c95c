"""Trains the presets for the field's standard tasks, and sets their scores beside published ones.

A score is that of the last policy, not of the best checkpoint: its deterministic mean over fresh episodes. A run that
--out holds is not repeated, and `--out docs` renews the manual's figure.
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import keep, print_table, python, report
from benchmarks.presets import FIRST_EPISODE_SEED

WINDOW = "--model.network={class_path: rl_lightning.networks.Recurrent, init_args: {history: 8}}"
PICK = ("--model.env=FetchPickAndPlace-v4", "--model.total_timesteps=250_000")


@dataclass
class Task:
    panel: str  # of the figure
    bar: float | None  # None for a control, or a preset on a task that it was not tuned for
    published: float | None = None  # at the same number of steps; docs/results.md names the sources
    seeds: tuple[int, ...] = (1, 2, 3)
    episodes: int = 100
    metric: str = "return"
    options: tuple[str, ...] = ()


TASKS = {
    "sac/halfcheetah": Task("HalfCheetah", 4500, 6156, episodes=20),
    "crossq/halfcheetah": Task("HalfCheetah", 6000, 8112, episodes=20),
    "tqc/hopper": Task("Hopper", 2000, 3601, (1,), episodes=20),
    "sac/mountaincar-sde": Task("MountainCarContinuous", 90, 94.7),
    "pqn/minatar-breakout": Task("MinAtar Breakout, 5M steps", 15),
    **{
        f"pqn/minatar-breakout {game}": Task(
            f"MinAtar {game}, 5M steps", None, seeds=(1,), options=(f"--model.env=MinAtar/{game}-v1",)
        )
        for game in ("Asterix", "Freeway", "SpaceInvaders")
    },
    "qrdqn/minatar-breakout": Task("MinAtar Breakout, 1M steps", 12),
    "dqn/minatar-breakout": Task("MinAtar Breakout, 1M steps", None, 9),
    "ppo/repeat-first": Task("RepeatFirstEasy", 0.9),
    "ppo/repeat-first window": Task(
        "RepeatFirstEasy", None, seeds=(1,), options=(WINDOW, "--model.sequence_length=null")
    ),
    "dqn/repeat-previous": Task("RepeatPreviousEasy", 0.9),
    "ddpg/fetchpush-relay": Task("FetchPush", 0.9, seeds=(1,), metric="success"),
    "ddpg/fetchpick-demos": Task("FetchPickAndPlace", 0.9, seeds=(1,), metric="success"),
    "ddpg/fetchpush-relay PickAndPlace": Task("FetchPickAndPlace", None, seeds=(1,), metric="success", options=PICK),
    "pqn/pong": Task("Pong", 15, seeds=(1,), episodes=20),
}


def train_and_score(name: str, seed: int) -> None:
    """Runs in a child process."""
    from rl_lightning.cli import main
    from rl_lightning.cli.commands import CLI
    from rl_lightning.cli.report.logs import curve_of

    task, fit, found = TASKS[name], CLI.fit, {}

    def timed_fit(cli: CLI) -> None:
        start = time.process_time()
        fit(cli)
        found.update(agent=cli.model, minutes=round((time.process_time() - start) / 60, 1))

    CLI.fit = timed_fit
    with tempfile.TemporaryDirectory() as root:
        options = [f"--seed_everything={seed}", f"--trainer.default_root_dir={root}", *task.options]
        main(["fit", "--config", name.split()[0], *options])
        (folder,) = Path(root).glob("lightning_logs/version_*")
        curve = [[step, round(value, 3)] for step, value in curve_of(folder, f"eval/{task.metric}")]
        training = curve_of(folder, f"train/{task.metric}")
    agent = found.pop("agent")
    score = agent.evaluate(task.episodes, FIRST_EPISODE_SEED)[task.metric]
    late = statistics.mean(value for step, value in training if step > 0.95 * training[-1][0])
    report(steps=agent.num_timesteps, score=round(score, 3), training=round(late, 3), **found, curve=curve)


def draw(runs: dict[str, list[dict]], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = list(dict.fromkeys(TASKS[name].panel for name in runs))
    figure = Figure(figsize=(12, 2.7 * (rows := -(-len(panels) // 3))), layout="constrained")
    for i, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 3, i, title=panel, xlabel="environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for j, name in enumerate(name for name in runs if TASKS[name].panel == panel):
            for k, each in enumerate(runs[name]):
                axes.plot(*zip(*each["curve"], strict=True), f"C{j}", linewidth=1, label=None if k else name)
            if TASKS[name].published is not None:
                axes.plot(runs[name][0]["steps"], TASKS[name].published, f"C{j}*", markersize=11)
            axes.set_ylabel(TASKS[name].metric)
        axes.legend(fontsize="small")
    figure.savefig(file, dpi=80)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("presets", nargs="*", help=f"default: all of {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 2 3, or 1. Tuning took seeds from 100 up")


def _kept(file: Path, name: str) -> list[dict]:
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
    return sorted((row for row in rows if row["task"] == name), key=lambda row: row["seed"])


def run(options: argparse.Namespace) -> bool:
    if unknown := set(options.presets) - set(TASKS):
        raise SystemExit(f"No such task: {', '.join(unknown)}. There are: {', '.join(TASKS)}.")
    file, rows, passed = options.out / "published.jsonl", [], True
    for name in options.presets or TASKS:
        task = TASKS[name]
        for seed in options.seeds or task.seeds:
            if all(each["seed"] != seed for each in _kept(file, name)):
                result = python("-c", f"from {__name__} import *; train_and_score({name!r}, {seed})").result
                keep(file, {"task": name, "seed": seed, **result})
        runs = _kept(file, name)
        median, training, minutes = (
            statistics.median(r[key] for r in runs) for key in ("score", "training", "minutes")
        )
        passed &= task.bar is None or median >= task.bar
        scores = ", ".join(f"{each['score']:,.4g}" for each in runs)
        rows.append([f"`{name}`", f"{runs[0]['steps']:,}", f"{median:,.4g}", scores, f"{training:,.4g}", minutes])
    print_table(["Preset", "Steps", "Median", "By seed", "While training", "CPU minutes"], rows)
    draw({name: runs for name in TASKS if (runs := _kept(file, name))}, options.out / "published.png")
    return passed
