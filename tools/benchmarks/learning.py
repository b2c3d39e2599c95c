"""Trains each preset by its command, and scores best.ckpt on 100 fresh episodes with the deterministic policy."""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym

from benchmarks.common import keep, print_table, python, report

EPISODES, FIRST_EPISODE_SEED = 100, 10_000


@dataclass
class Task:
    metric: str
    bar: float | None  # None for a control
    options: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (1, 2, 3)


TASKS = {
    "ppo/cartpole": Task("return", 475),
    "dqn/cartpole": Task("return", 475),
    "sac/pendulum": Task("return", -180),
    "ppo/lunarlander": Task("return", 200),
    "reinforce/cartpole": Task("return", 475),
    "a2c/cartpole": Task("return", 475),
    "ddpg/pendulum": Task("return", -180),
    "td3/pendulum": Task("return", -180),
    "dqn/acrobot": Task("return", -100),
    "dqn/taxi": Task("return", 7),
    "ppo/cartpole-no-velocity": Task("return", 400),
    "ppo/cartpole-no-velocity feed-forward": Task("return", None, ("--model.network=null", "--model.net_arch=[64,64]")),
    "ppo/minigrid": Task("success", 0.9),
    "ppo/cartpole-fast": Task("return", 475, seeds=(1, 2, 3, 4, 5)),
    "ppo/halfcheetah": Task("return", 1443, seeds=(1,)),
}


class StrictMask(gym.Wrapper):
    """Fails the run at the first illegal action."""

    def reset(self, **kwargs):
        observation, self.info = self.env.reset(**kwargs)
        return observation, self.info

    def step(self, action):
        if not self.info["action_mask"][action]:
            raise RuntimeError(f"Action {action} is illegal under {self.info['action_mask']}.")
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


def train_and_score(name: str, seed: int) -> None:
    """Runs in a child process."""
    from rl_lightning import load
    from rl_lightning.cli import main
    from rl_lightning.cli.commands import CLI

    spent, fit = {}, CLI.fit

    def timed_fit(cli: CLI) -> None:
        start = time.process_time()
        fit(cli)
        spent.update(training_cpu_seconds=time.process_time() - start, steps=cli.model.num_timesteps)

    CLI.fit = timed_fit
    strict = ["--model.wrappers=[benchmarks.learning.StrictMask]"] if name == "dqn/taxi" else []
    with tempfile.TemporaryDirectory() as root:
        options = [f"--seed_everything={seed}", f"--trainer.default_root_dir={root}", *TASKS[name].options, *strict]
        main(["fit", "--config", name.split()[0], *options])
        finished_at = time.time()
        agent = load(Path(root, "lightning_logs/version_0/checkpoints/best.ckpt"), trust=True)
        score = agent.evaluate(EPISODES, FIRST_EPISODE_SEED)[TASKS[name].metric]
    report(score=score, best_step=agent.num_timesteps, finished_at=finished_at, **spent)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("presets", nargs="*", help=f"default: all of {', '.join(TASKS)}")
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="default: 1 2 3. The presets were tuned on 0 and from 100 up"
    )


def run(options: argparse.Namespace) -> bool:
    if unknown := set(options.presets) - set(TASKS):
        raise SystemExit(f"No such task: {', '.join(unknown)}. There are: {', '.join(TASKS)}.")
    rows, passed = [], True
    for name in options.presets or TASKS:
        task, runs = TASKS[name], []
        for seed in options.seeds or task.seeds:
            start = time.time()
            result = python("-c", f"from {__name__} import *; train_and_score({name!r}, {seed})").result
            result["wall_seconds"] = result.pop("finished_at") - start
            runs.append(keep(options.out / "learning.jsonl", {"task": name, "seed": seed, **result}))
        passed &= task.bar is None or all(each["score"] >= task.bar for each in runs)
        scores = ", ".join(f"{each['score']:.{2 if task.metric == 'success' else 1}f}" for each in runs)
        slowest = [f"{max(each[key] for each in runs):.1f}" for key in ("training_cpu_seconds", "wall_seconds")]
        bar = "control" if task.bar is None else f"{task.metric} ≥ {task.bar}"
        rows.append([f"`{name}`", f"{runs[0]['steps']:,}", bar, scores, *slowest])
    print_table(["Preset", "Steps", "Bar", "Score by seed", "Training, CPU s", "Whole command, s"], rows)
    return passed
