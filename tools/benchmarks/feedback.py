"""Trains from preferences, from demonstrations with replay, and with curiosity, each beside its controls."""

import argparse
import os
from pathlib import Path

from benchmarks.rows import Row, add_parts_and_seeds, part
from benchmarks.runs import run_parts

FLIPPED = {"class_path": "rl_lightning.rewards.ScriptedTeacher", "init_args": {"flip_probability": 0.1}}
PREFERENCES, GAIL, COUNTS = "sac/pendulum-preferences", "sac/pendulum-gail", "ppo/keycorridor-counts"
EXPERT_LOG = Path(os.environ.get("RL_LIGHTNING_DATA", "."), "expert-logs", "imitation-pendulum.npz").absolute()


def pendulum(label: str, preset: str, bar: float | None = None, **settings) -> Row:
    return Row(label, preset, "return", bar, {name.replace("__", "."): value for name, value in settings.items()}, 200)


def imitating(kind: str, expert: str) -> dict:
    return {"class_path": f"rl_lightning.{kind}", "init_args": {"expert": f"preset:{expert}"}}


ROWS = {
    "preferences": [
        pendulum("200 answers", PREFERENCES, -200),
        pendulum("200 answers, 10% flipped", PREFERENCES, -250, reward__teacher=FLIPPED),
        pendulum("The task's reward", PREFERENCES, reward="null"),
    ],
    "gail": [
        pendulum("GAIL with SAC", GAIL, -200),
        pendulum("Its expert", "sac/pendulum"),
        pendulum("AIRL with SAC", GAIL, reward=imitating("AIRL", "sac/pendulum")),
        pendulum("GAIL with TD3", "td3/pendulum", reward=imitating("GAIL", "sac/pendulum")),
        pendulum("AIRL with TD3", "td3/pendulum", reward=imitating("AIRL", "sac/pendulum")),
        *(
            Row(
                f"{kind} with DQN", "dqn/cartpole", "return", None, {"reward": imitating(kind, "ppo/cartpole-fast")}, 50
            )
            for kind in ("GAIL", "AIRL")
        ),
    ],
    "gail-log": [
        pendulum("GAIL, from imitation's log", GAIL, -200, reward__expert="null", reward__demonstrations=EXPERT_LOG)
    ],
    "counts": [Row("Episodic counts", COUNTS, "success", 0.8, episodes=200)],
    "counts-control": [Row("No bonus", COUNTS, "success", None, {"curiosity": "null"}, 200, ceiling=0.1)],
    "rnd": [
        Row(label, "ppo/mountaincar-rnd", "return", None, settings, 50)
        for label, settings in (
            ("RND", {}),
            ("No bonus", {"curiosity": "null"}),
            ("No bonus, normalised observations", {"curiosity": "null", "normalize_observations": True}),
        )
    ],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts_and_seeds(parser, ROWS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, {name: part(rows, options.seeds) for name, rows in ROWS.items()})
