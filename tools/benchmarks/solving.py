"""Whole-command CPU seconds until a task is solved, with the tuned settings of RL Baselines3 Zoo for every library."""

import argparse
import itertools
import math
import statistics
import tempfile

import gymnasium as gym
import numpy as np

from benchmarks import contenders
from benchmarks.common import keep, print_table, python, report

_PPO = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
_PPO |= {"learning_rate": [1e-3, 0.0], "clip_range": [0.2, 0.0], "net_arch": [64, 64], "total_timesteps": 100_000}
_DQN = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000, "train_freq": 256}
_DQN |= {"gradient_steps": 128, "target_update_interval": 10, "exploration_fraction": 0.16}
_DQN |= {"exploration_final_eps": 0.04, "net_arch": [256, 256], "total_timesteps": 50_000}
_SAC = {"learning_rate": 1e-3, "net_arch": [256, 256], "total_timesteps": 20_000}
# Environment, settings, the return that counts as solved, and the steps between checks.
TASKS = {
    "PPO": ("CartPole-v1", _PPO, 475, 2560),
    "DQN": ("CartPole-v1", _DQN, 475, 2560),
    "SAC": ("Pendulum-v1", _SAC, -200, 512),
}
CONTENDERS = ("SB3", "SBX", "default")
EPISODES = 10


def mean_return(env_id: str, act: contenders.Actor) -> float:
    env = gym.make_vec(env_id, EPISODES, "sync")
    observation, _ = env.reset(seed=10_000)
    returns, running = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        observation, reward, terminated, truncated, _ = env.step(np.asarray(act(observation)))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def solve(contender: str, task: str, seed: int, accelerator: str) -> None:
    """Runs in a child process."""
    env, settings, bar, spacing = TASKS[task]
    state = {"checked": 0, "solved_at": None}

    def watcher_for(act: contenders.Actor) -> contenders.Watcher:
        def watch(steps: int, updates: int) -> bool:
            if steps // spacing > state["checked"]:
                state.update(checked=steps // spacing, solved_at=steps if mean_return(env, act) >= bar else None)
            return state["solved_at"] is not None

        return watch

    contenders.train(contender, task, env, settings, seed, accelerator, watcher_for)
    report(solved_at=state["solved_at"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu")


def run(options: argparse.Namespace) -> bool:
    cells: dict[tuple[str, str], list[str]] = {}
    times: dict[tuple[str, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as cache:  # empty, so that the first seed compiles cold
        for seed, task, name in itertools.product(options.seeds, options.tasks, options.contenders):
            code = f"from {__name__} import solve; solve{(name, task, seed, options.accelerator)!r}"
            child = python("-c", code, env={"TORCHINDUCTOR_CACHE_DIR": cache})
            row = {"task": task, "contender": name, "seed": seed, **child.result}
            row |= {"cpu_seconds": child.cpu_seconds, "wall_seconds": child.wall_seconds}
            steps = keep(options.out / "solving.jsonl", row)["solved_at"]
            seconds = child.cpu_seconds if options.accelerator == "cpu" else child.wall_seconds
            outcome = f"{steps / 1000:.1f}k" if steps else "unsolved"
            cells.setdefault((task, name), []).append(f"{seconds:.1f} ({outcome})")
            times.setdefault((task, name), []).append(seconds if steps else math.inf)
    medians = {key: statistics.median(each) for key, each in times.items()}
    rows = [
        [
            f"{task}, {TASKS[task][0]}",
            name.replace("default", "rl_lightning"),
            f"{medians[task, name]:.1f}",
            ", ".join(own),
        ]
        for (task, name), own in cells.items()
    ]
    print_table(["Task", "Library", "Median, s", "Seconds (steps), by seed"], rows)
    return all(medians.get((task, "default"), 0) < medians.get((task, "SB3"), math.inf) for task in options.tasks)
