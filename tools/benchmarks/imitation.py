"""Trains the presets of imitation and hindsight, and scores each best.ckpt on fresh episodes."""

import argparse

from benchmarks import presets
from benchmarks.presets import Task

TASKS = {
    "dqn/bitflip-her": Task("success", 0.95),
    "dqn/bitflip-her without hindsight": Task("success", None, ("--model.memory.hindsight=false",)),
    "ddpg/fetchreach-her": Task("success", 0.95),
    "sac/fetchreach-her": Task("success", 0.95),
    "dagger/fetchpick": Task("success", 0.95),
    "bc/fetchpick": Task("success", 0.95),
    "dagger/fetchpush": Task("success", 0.85),
    "bc/fetchpush": Task("success", None),
    "dagger/loan": Task("success", 0.98, episodes=2000),
    "bc/loan": Task("success", None, episodes=2000),
    "ppo/loan": Task("success", None, episodes=2000),
    "dqn/bitflip50-her": Task("success", None, seeds=(1, 2)),
    "ddpg/fetchpush-her": Task("success", None, seeds=(1,)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    presets.add_arguments(parser, TASKS)


def run(options: argparse.Namespace) -> bool:
    return presets.run(options, TASKS)
