"""Trains the teams' presets and the controls of their exploration, and scores each final policy on fresh episodes."""

import argparse
import math
import statistics
from dataclasses import dataclass, field

from benchmarks.common import print_table
from benchmarks.runs import Runs, add_parts, listed, run_parts

SEEDS, EPISODES, FIRST_EPISODE_SEED = (1, 2, 3), 500, 10_000
MOST_CPU_MINUTES = 20


@dataclass
class Row:
    label: str
    preset: str
    metric: str
    bar: float | None = None  # for the median; None where it only stands beside the others
    settings: dict = field(default_factory=dict)
    episodes: int = EPISODES
    ceiling: float = math.inf  # which a control's median must stay under


WALK = {"exploration": {"class_path": "rl_lightning.RandomWalk", "init_args": {"repeat_probability": 0.8}}}
SLIP = {"env_kwargs": {"slip": 0.1}}
NO_GOALS = {"exploration_learning_rate": 0}


def push_box(settings: dict, most_alone: float) -> list[Row]:
    shared = {"preset": "qmix/push-box-cmae", "metric": "success", "episodes": 10}  # every episode is the same
    return [
        Row("Cooperative exploration", bar=0.8, settings=settings, **shared),
        Row("The same, not repeating", settings=settings | {"exploration.repeat_probability": 0}, **shared),
        Row("No exploration part", settings=settings | {"exploration": "null"}, ceiling=most_alone, **shared),
        Row("Random walk, repeating", settings=settings | WALK, **shared),
    ]


def slipping(task: str) -> list[Row]:
    preset = f"cmae/{task}"
    return [
        Row("CMAE", preset, "success", 0.8, SLIP),
        Row("CMAE without routes", preset, "success", None, SLIP | {"follow_routes": False}, 100),
        Row("No goals", preset, "success", None, SLIP | NO_GOALS, 100),
        Row("Random walk, repeating", preset, "success", None, SLIP | NO_GOALS | {"repeat_probability": 0.8}),
    ]


ROWS = {
    "speaker-listener": [Row("MAPPO", "mappo/speaker-listener", "return", -11)],
    "spread": [Row("MAPPO", "mappo/spread", "return", -14)],
    "foraging": [Row("QMIX", "qmix/foraging", "return", 0.9)],
    "push-box": push_box({}, 0.2),
    "push-box-15": push_box(
        {"env_kwargs": {"size": 15}, "total_timesteps": 400_000, "epoch_timesteps": 50_000}, math.inf
    ),
    **{f"slip-{task}": slipping(task) for task in ("pass", "push-box", "secret-room")},
}


def train(runs: Runs, row: Row, seed: int) -> dict:
    def score(cli) -> dict:
        from rl_lightning.cli.report.logs import curve_of

        curve = curve_of(cli.folder.place.path, f"eval/{row.metric}")
        return {"score": cli.model.evaluate(row.episodes, FIRST_EPISODE_SEED)[row.metric], "curve": curve}

    return runs(row.preset, seed, score, **row.settings)


def first_solved(run: dict) -> str:
    return next((f"{step / 1e6:.2f}" for step, success in run["curve"] if success >= 0.9), "–")


def part(rows: list[Row], seeds: list[int]):
    def measure(runs: Runs) -> bool:
        lines, passed = [], True
        for row in rows:
            found = [train(runs, row, seed) for seed in seeds]
            median = statistics.median(each["score"] for each in found)
            minutes = max(each["cpu_seconds"] for each in found) / 60
            passed &= row.bar is None or (median >= row.bar and minutes <= MOST_CPU_MINUTES)
            passed &= median < row.ceiling
            solved = ", ".join(map(first_solved, found)) if row.metric == "success" else ""
            scores = f"{median:.2f}", listed(found, "score", 2)
            lines.append([row.label, f"`{row.preset}`", f"{found[0]['steps']:,}", *scores, solved, f"{minutes:.1f}"])
        print_table(["Method", "Preset", "Steps", "Median", "By seed", "First at 0.9, M steps", "CPU minutes"], lines)
        return passed

    return measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="default: 1 2 3. Tuned on 100 and up")


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, {name: part(rows, options.seeds) for name, rows in ROWS.items()})
