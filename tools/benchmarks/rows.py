"""Parts that are a list of presets, each with its settings and its bar, whose final policies play fresh episodes."""

import argparse
import math
import statistics
from dataclasses import dataclass, field

from benchmarks.common import print_table
from benchmarks.runs import Runs, add_parts, listed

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


def add_parts_and_seeds(parser: argparse.ArgumentParser, parts: dict) -> None:
    add_parts(parser, parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="default: 1 2 3. Tuned on 100 and up")
