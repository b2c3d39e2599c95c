"""Trains the teams' presets and the controls of their exploration, and scores each final policy on fresh episodes."""

import argparse
import math

from benchmarks.rows import Row, add_parts_and_seeds, part
from benchmarks.runs import run_parts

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts_and_seeds(parser, ROWS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, {name: part(rows, options.seeds) for name, rows in ROWS.items()})
