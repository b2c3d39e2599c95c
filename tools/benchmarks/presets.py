"""Trains presets by their command, and scores each best.ckpt on fresh episodes with the deterministic policy."""

import argparse
import tempfile
import time
from dataclasses import dataclass

from benchmarks.common import keep, print_table, python, report

FIRST_EPISODE_SEED = 10_000


@dataclass
class Task:
    metric: str
    bar: float | None  # None where it only stands beside the others
    options: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (1, 2, 3)
    episodes: int = 100


def train_and_score(name: str, task: Task, seed: int) -> None:
    """Runs in a child process."""
    from rl_lightning import load
    from rl_lightning.cli import main
    from rl_lightning.cli.commands import CLI

    spent, fit = {}, CLI.fit

    def timed_fit(cli: CLI) -> None:
        start = time.process_time()
        fit(cli)
        spent.update(
            best=str(cli.folder.result), training_cpu_seconds=time.process_time() - start, steps=cli.model.num_timesteps
        )

    CLI.fit = timed_fit
    with tempfile.TemporaryDirectory() as root:
        options = [f"--seed_everything={seed}", f"--trainer.default_root_dir={root}", *task.options]
        main(["fit", "--config", name.split()[0], *options])
        finished_at = time.time()
        agent = load(spent.pop("best"), trust=True)
        score = agent.evaluate(task.episodes, FIRST_EPISODE_SEED)[task.metric]
    report(score=score, best_step=agent.num_timesteps, finished_at=finished_at, **spent)


def add_arguments(parser: argparse.ArgumentParser, tasks: dict[str, Task]) -> None:
    parser.add_argument("presets", nargs="*", help=f"default: all of {', '.join(tasks)}")
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="default: 1 2 3. The presets were tuned on 0 and from 100 up"
    )


def run(options: argparse.Namespace, tasks: dict[str, Task]) -> bool:
    if unknown := set(options.presets) - set(tasks):
        raise SystemExit(f"No such task: {', '.join(unknown)}. There are: {', '.join(tasks)}.")
    rows, passed = [], True
    for name in options.presets or tasks:
        task, runs = tasks[name], []
        for seed in options.seeds or task.seeds:
            start = time.time()
            result = python("-c", f"from {__name__} import *; train_and_score({name!r}, {task}, {seed})").result
            result["wall_seconds"] = result.pop("finished_at") - start
            runs.append(keep(options.out / f"{options.suite}.jsonl", {"task": name, "seed": seed, **result}))
        passed &= task.bar is None or all(each["score"] >= task.bar for each in runs)
        scores = ", ".join(
            f"{each['score']:.{3 if task.episodes > 100 else 2 if task.metric == 'success' else 1}f}" for each in runs
        )
        slowest = [f"{max(each[key] for each in runs):.1f}" for key in ("training_cpu_seconds", "wall_seconds")]
        bar = "" if task.bar is None else f"{task.metric} ≥ {task.bar}"
        rows.append([f"`{name}`", f"{runs[0]['steps']:,}", bar, scores, *slowest])
    print_table(["Preset", "Steps", "Bar", "Score by seed", "Training, CPU s", "Whole command, s"], rows)
    return passed
