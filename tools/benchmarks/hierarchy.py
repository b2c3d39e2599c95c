"""Causal hierarchies and their baselines, each scored by its best.ckpt on 200 fresh, unedited boards."""

import argparse
import itertools
import math
import statistics
import time

import gymnasium as gym
import numpy as np

from benchmarks.common import print_table
from benchmarks.runs import Runs, add_parts, best, listed, run_parts

BOARDS, FIRST_BOARD_SEED, SEEDS = 200, 10_000, (1, 2, 3)
MOST_CPU_SECONDS, GOOD = 300, 0.8
LEVEL_BARS = {"diamonds3": 0.9, "doors-and-key": 0.9, "strict5": 0.9, "plain-maze": 0.8}


def _with_epsilon(agent):
    if hasattr(agent.policy.head, "epsilon"):
        agent.policy.head.epsilon = 0.05  # flat DQN is evaluated as the hierarchies are
    return agent


def train(runs: Runs, preset: str, seeds: tuple[int, ...] = SEEDS, **settings) -> list[dict]:
    from lightning.pytorch import Callback

    class Curve(Callback):
        def __init__(self) -> None:
            self.scores = {"curve": []}

        def on_fit_start(self, trainer, agent) -> None:
            _with_epsilon(agent)

        def on_validation_end(self, trainer, agent) -> None:
            self.scores["curve"].append((agent.num_timesteps, agent.last_evaluation["success"]))

    def score(cli) -> dict:
        agent = _with_epsilon(best(cli))
        wins = [agent.evaluate(BOARDS, FIRST_BOARD_SEED, each)["success"] for each in (False, True)]
        return dict(zip(("wins", "deterministic"), wins, strict=True))

    return [runs(preset, seed, score, Curve(), **settings) for seed in seeds]


def reached(run: dict) -> float:
    """The steps at the first evaluation that won GOOD of its boards."""
    from rl_lightning.cli.report.statistics import steps_to

    return steps_to(run["curve"], GOOD)


def show(groups: dict[str, list[dict]]) -> None:
    def steps(run: dict) -> str:
        return "never" if reached(run) == math.inf else f"{reached(run) / 1000:,.0f}"

    rows = []
    for name, each in groups.items():
        scores = listed(each, "wins"), listed(each, "deterministic"), ", ".join(map(steps, each))
        rows.append([name, f"{each[0]['steps'] / 1000:,.0f}", *scores, listed(each, "cpu_seconds", 0)])
    print_table(["Run", "Thousand steps", "Wins", "Deterministic", f"Thousand steps to {GOOD}", "CPU s"], rows)


def wins(each: list[dict], bar: float) -> bool:
    return all(run["wins"] >= bar and run["cpu_seconds"] <= MOST_CPU_SECONDS for run in each)


def median_wins(each: list[dict]) -> float:
    return statistics.median(run["wins"] for run in each)


def sooner(ours: list[dict], baseline: list[dict], factor: int) -> bool:
    """By the medians. A baseline that never gets there counts with its budget."""
    theirs = statistics.median(min(reached(run), run["steps"]) for run in baseline)
    return factor * statistics.median(map(reached, ours)) <= theirs


def game(runs: Runs) -> bool:
    env, actions = gym.make_vec("rl_lightning/Puzzle-v0", 128), np.random.default_rng(1).integers(4, size=(5000, 128))
    env.reset(seed=1)
    env.step(actions[0])
    start = time.process_time()
    for action in actions:
        env.step(action)
    speed = actions.size / (time.process_time() - start)
    print(f"{speed:,.0f} random steps per CPU-second on 128 boards of diamonds4")
    return speed >= 200_000


def graphs(runs: Runs) -> bool:
    from rl_lightning.hierarchy import causal_graph

    def chain(*gems: int) -> set:
        return {(f"gem_{cause}", f"gem_{effect}") for cause, effect in itertools.pairwise(gems)}

    truths = {"diamonds1": chain(1, 2, 3, 4), "diamonds2": chain(1, 2, 3) | chain(4, 5, 6)}
    truths |= {"diamonds3": chain(1, 3, 4) | chain(2, 3, 5), "diamonds4": chain(1, 2, 3, 4)}
    truths |= {"strict5": chain(1, 2, 3, 4, 5), "doors-and-key": {("yellow_key", "yellow_door")}}
    rows = []
    for level, failure in [(level, 0) for level in truths] + [(level, 0.1) for level in list(truths)[:-1]]:
        env, start = gym.make("rl_lightning/Puzzle-v0", level=level, failure_probability=failure), time.process_time()
        right = sum(causal_graph(env, seed=seed).edges == truths[level] for seed in SEEDS)
        rows.append([level, failure, right, f"{(time.process_time() - start) / len(SEEDS):.1f}"])
    print_table(["Level", "failure_probability", "Seeds with exactly the true edges", "CPU s"], rows)
    return all(row[2] == len(SEEDS) for row in rows)


def diamonds(runs: Runs) -> bool:
    from rl_lightning.cli.report.plots import learning_curves

    bars = {"teleporter/diamonds4": 0.95, "meta-teleporter/diamonds4": 0.85, "dqn/diamonds4": 0, "ppo/diamonds4": 0}
    groups = {preset: train(runs, preset) for preset in bars}
    show(groups)
    curves = {preset: [run["curve"] for run in each] for preset, each in groups.items()}
    learning_curves({"diamonds4": curves}, "eval/success").savefig(runs.out / "hierarchy.png", dpi=80)
    faster = sooner(groups["teleporter/diamonds4"], groups["dqn/diamonds4"], 3)
    return faster and all(wins(groups[preset], bar) for preset, bar in bars.items())


def beside_flat_agents(runs: Runs, level: str) -> dict[str, list[dict]]:
    """Three seeds of a level's preset, and one of each flat agent."""
    own = {} if level == "diamonds4" else {"env_kwargs": {"level": level}}
    flat = {kind: train(runs, f"{kind}/diamonds4", seeds=(1,), **own) for kind in ("dqn", "ppo")}
    return {"teleporter": train(runs, f"teleporter/{'strict5-graph' if level == 'strict5' else level}"), **flat}


def levels(runs: Runs) -> bool:
    from rl_lightning.envs.puzzle.levels import NAMES

    found, rows = {level: beside_flat_agents(runs, level) for level in NAMES}, []
    for level, groups in found.items():
        seconds = (f"{statistics.median(run['cpu_seconds'] for run in each):.0f}" for each in groups.values())
        steps, scores = groups["teleporter"][0]["steps"], (listed(each, "wins") for each in groups.values())
        rows.append([f"`{level}`", f"{steps / 1000:,.0f}", *scores, ", ".join(seconds)])
    print_table(["Level", "Thousand steps", "Teleporter, by seed", "DQN", "PPO", "CPU s of each"], rows)
    return all(median_wins(found[level]["teleporter"]) >= bar for level, bar in LEVEL_BARS.items())


def doorkey(runs: Runs) -> bool:
    groups = {preset: train(runs, preset) for preset in ("teleporter/doorkey", "ppo/doorkey")}
    show(groups)
    return median_wins(groups["teleporter/doorkey"]) >= 0.9


def edits(runs: Runs) -> bool:
    learned, plain = train(runs, "counterfactual/strict5"), train(runs, "teleporter/strict5")
    control = train(runs, "counterfactual/strict5", edit_score="random")
    groups = {"counterfactual/strict5": learned, "with random deletions": control, "teleporter/strict5": plain}
    show(groups | {"teleporter/strict5-graph": train(runs, "teleporter/strict5-graph")})
    return wins(learned, 0.9) and sooner(learned, plain, 2)


def maze(runs: Runs) -> bool:
    """What each kind of planning adds; and long ways, where a third tier has its best chance."""
    settings = {"env_kwargs": {"level": "plain-maze"}, "total_timesteps": 614_400}
    groups = {kind: train(runs, f"{kind}/diamonds4", **settings) for kind in ("teleporter", "meta-teleporter")}
    groups["only the mover plans"] = train(runs, "teleporter/plain-maze", tier_iterations="null")
    show(groups | {"teleporter/plain-maze": train(runs, "teleporter/plain-maze")})
    return True


def lights(runs: Runs) -> bool:
    show({preset: train(runs, preset) for preset in ("counterfactual/lights1", "teleporter/lights1")})
    return True


PARTS = {part.__name__: part for part in (game, graphs, diamonds, levels, doorkey, edits, maze, lights)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, PARTS)
