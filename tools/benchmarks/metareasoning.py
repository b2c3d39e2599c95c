"""BMPS, its baselines and people against the exact optimum; the speed of simulating and solving; search."""

import argparse
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.common import print_table, python, report
from benchmarks.runs import Runs, add_parts, best, listed, run_parts

SEEDS, FIRST_EPISODE_SEED = (1, 2, 3), 10_000
SEARCH_WEIGHTS = (0, -1, -1.5, -2, -2.5, -3, -3.5, -4, -5, -6, -8, -12)
CONSTANT_HIGH_OPTIMUM = 34.611256  # the part `speed` checks it


def exact(cli) -> dict:
    from rl_lightning.metareasoning import exact_value

    return {"value": exact_value(cli.model.source.make(), best(cli)), "theta": getattr(best(cli), "theta", None)}


def sampled(env, policy, episodes: int, seed: int = FIRST_EPISODE_SEED) -> dict:
    from rl_lightning.metareasoning import simulate

    returns = simulate(env, policy, episodes, seed)
    return {"value": float(returns.mean()), "error": float(returns.std() / episodes**0.5)}


def timed_solve(preset: str) -> None:
    """Runs in a child process."""
    from rl_lightning.envs import MouselabEnv
    from rl_lightning.metareasoning import solve

    solve(MouselabEnv("binary-2"))  # compiles, or reads numba's cache
    start = time.process_time()
    solution = solve(MouselabEnv(preset))
    report(value=solution.value, beliefs=solution.n_beliefs, seconds=time.process_time() - start)


def speed(runs: Runs) -> bool:
    from rl_lightning.envs import MouselabEnv
    from rl_lightning.metareasoning import BMPSPolicy, simulate

    env = MouselabEnv("constant_high")
    simulate(small := MouselabEnv("small"), BMPSPolicy(small, (1, 0, 0, 1)), 1)
    start = time.process_time()
    simulate(env, BMPSPolicy(env, (0.255, 0.71, 0.035, 1.211)), 100_000)
    rate = 100_000 / (time.process_time() - start)
    print(f"{rate:,.0f} episodes of a tuned policy per CPU-second on constant_high")
    solved = {}
    for preset in ("312-const", "constant_high"):
        child = python("-c", f"from {__name__} import timed_solve; timed_solve({preset!r})")
        solved[preset] = found = child.result
        print(
            f"{preset}: {found['value']:.6f}, {found['seconds']:.1f} s, {child.peak_mb:.0f} MB "
            f"for {found['beliefs']:,} beliefs"
        )
    right = abs(solved["constant_high"]["value"] - CONSTANT_HIGH_OPTIMUM) < 1e-6
    return rate >= 5000 and solved["312-const"]["seconds"] < 10 and right


def trees(runs: Runs) -> bool:
    from rl_lightning.envs import MouselabEnv
    from rl_lightning.metareasoning import solve

    small, rows, passed = solve(MouselabEnv("312-const")).value, [], True
    tasks = {
        "bmps/312-const": (small, 0.97, exact),
        "bmps/constant-high": (CONSTANT_HIGH_OPTIMUM, 0.98, lambda cli: sampled(MouselabEnv(), best(cli), 300_000)),
        "dagger/312-const": (small, 0, exact),
    }
    for preset, (optimum, bar, score) in tasks.items():
        each = [runs(preset, seed, score) for seed in (SEEDS if bar else SEEDS[:1])]
        each = [run | {"share": 100 * run["value"] / optimum} for run in each]
        passed &= all(run["share"] >= 100 * bar and run["cpu_seconds"] <= 300 for run in each)
        error = f"± {100 * max(run['error'] for run in each) / optimum:.2f}" if "error" in each[0] else "exact"
        rows.append([preset, f"{optimum:.3f}", f"{listed(each, 'share', 1)} ({error})", listed(each, "cpu_seconds", 0)])
    print_table(["Preset", "Optimum", "% of it, by seed", "CPU s"], rows)
    return passed


def _with_baselines(runs: Runs, preset: str, cases: list[tuple[dict, float]], value) -> float:
    """Prints each method's mean over environments, each divided by its scale, and returns that of BMPS."""
    from rl_lightning import metareasoning as meta

    def scores(cli, i: int) -> dict:
        env = cli.model.source.make()
        policies = {
            "BMPS": best(cli),
            "Blinkered": meta.BlinkeredPolicy(env),
            "Meta-greedy": meta.MetaGreedyPolicy(env),
        }
        policies["Full deliberation"], optimum = meta.FullDeliberationPolicy(env), meta.solve(env).value
        return {"methods": {"Optimal": {"value": optimum}} | {name: value(env, p, i) for name, p in policies.items()}}

    found = [runs(preset, 1, lambda cli, i=i: scores(cli, i), env_kwargs=kwargs) for i, (kwargs, _) in enumerate(cases)]
    scales, means, rows = np.array([scale for _, scale in cases]), {}, []
    for name in found[0]["methods"]:
        values, errors = (
            np.array([run["methods"][name].get(k, 0) for run in found]) / scales for k in ("value", "error")
        )
        means[name] = values.mean()
        rows.append([name, f"{means[name]:.4f}", f"{np.linalg.norm(errors) / len(cases):.4f}"])
    print_table([preset, "Mean", "Standard error"], rows)
    return means["BMPS"]


def bandit(runs: Runs) -> bool:
    cases = [({"n_arms": k, "cost": cost}, 1) for k in range(2, 6) for cost in np.logspace(-4, -1, 7).round(7).tolist()]
    mean = _with_baselines(
        runs, "bmps/bandit", cases, lambda env, p, i: sampled(env, p, 3000, FIRST_EPISODE_SEED * (i + 1))
    )
    return abs(mean / 0.6535 - 1) <= 0.01


def binary(runs: Runs) -> bool:
    from rl_lightning.metareasoning import exact_value

    cases = [({"preset": f"binary-{height}", "cost": 2.0**-k}, height) for height in (2, 3) for k in range(8)]
    mean = _with_baselines(runs, "bmps/binary-tree", cases, lambda env, p, i: {"value": exact_value(env, p)})
    return abs(mean / 0.367 - 1) <= 0.01


def people(runs: Runs) -> bool:
    from rl_lightning.cli import main

    if not (clicks := Path(os.environ.get("RL_LIGHTNING_DATA", ""), "mouselab/human_clicks.jsonl")).exists():
        print("Skipped: it needs mouselab/human_clicks.jsonl under $RL_LIGHTNING_DATA.")
        return True
    brief = {"n_candidates": 100, "local_candidates": 70}
    others = [{"env_kwargs": {"preset": preset}, **brief} for preset in ("312-inc", "312-dec")]
    agents = [runs("bmps/312-const", 1, exact, **settings)["best"] for settings in ({}, *others)]
    main(["metareasoning", "people", str(clicks), "--ckpt_path", *agents])
    return True


def search(runs: Runs) -> bool:
    from rl_lightning import record
    from rl_lightning.envs import SearchEnv
    from rl_lightning.metareasoning import PriorityPolicy

    def mean_return(policy, kwargs: dict) -> dict:
        played = record(policy, SearchEnv, env_kwargs=kwargs, episodes=200, seed=FIRST_EPISODE_SEED)
        return {"return": float(played.reward.sum() / 200)}

    rows, passed = [], True
    for kwargs in ({"cost": c, "env_kwargs": {"cheap_border": b}} for b in (False, True) for c in (0.05, 0.5)):
        fixed = {w: mean_return(PriorityPolicy(SearchEnv(), w), kwargs)["return"] for w in SEARCH_WEIGHTS}
        each = [
            runs("learned-search/grid", s, lambda cli, k=kwargs: mean_return(cli.model, k), env_kwargs=kwargs)
            for s in SEEDS
        ]
        names, w = (
            ["Cheap border" if kwargs["env_kwargs"]["cheap_border"] else "Plain", kwargs["cost"]],
            max(fixed, key=fixed.get),
        )
        rows.append(
            [*names, f"{fixed[0]:.1f}", f"{fixed[-1]:.1f}", f"{fixed[w]:.1f} (w = {w})", listed(each, "return", 1)]
        )
        passed &= np.median([run["return"] for run in each]) >= fixed[w] - 1
    print_table(["Grid", "Cost", "Uniform-cost", "A*", "The best fixed weight", "Learned, by seed"], rows)
    return passed


def decisions(runs: Runs) -> bool:
    """As shares of what the optimum gains over deciding at once."""
    from rl_lightning import metareasoning as meta
    from rl_lightning.envs import DecisionEnv

    rows, passed = [], True
    for name in ("hiring", "takeover", "gearbox"):
        env = DecisionEnv(name)
        at_once, optimum = env.problem.stop_value(env.start_beliefs)[0], meta.solve(env).value
        each = [runs(f"bmps/{name}", seed, exact) for seed in SEEDS]
        values = [meta.exact_value(env, kind(env)) for kind in (meta.MetaGreedyPolicy, meta.BlinkeredPolicy)]
        greedy, blinkered, *found = (
            100 * (np.array([*values, *(run["value"] for run in each)]) - at_once) / (optimum - at_once)
        )
        scores = ", ".join(f"{share:.1f}" for share in found)
        rows.append(
            [
                f"`bmps/{name}`",
                env.problem.stop,
                f"{greedy:.1f}",
                f"{blinkered:.1f}",
                scores,
                listed(each, "cpu_seconds", 0),
            ]
        )
        passed &= greedy < 85 and np.median(found) >= 95 and max(run["cpu_seconds"] for run in each) < 120
    print_table(["Preset", "Tests", "Meta-greedy", "Blinkered", "BMPS, by seed", "CPU s"], rows)
    return passed


def stopping(runs: Runs) -> bool:
    from rl_lightning.metareasoning import exact_value

    cases = [({"cost": cost}, 1) for cost in np.logspace(-4, -1, 7).round(7).tolist()]
    _with_baselines(runs, "bmps/stopping", cases, lambda env, p, i: {"value": exact_value(env, p)})
    return True


PARTS = {part.__name__: part for part in (speed, decisions, trees, bandit, binary, stopping, people, search)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts(parser, PARTS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, PARTS)
