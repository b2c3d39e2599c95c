"""Learns from logs, judges policies on logs whose right answers are known, and loads a large one."""

import argparse
import functools
import importlib.metadata
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.rows import FIRST_EPISODE_SEED, MOST_CPU_MINUTES, add_parts_and_seeds
from benchmarks.runs import Runs, listed, run_parts

LOG_SEED = 1_000_000  # times the run's, for the first logged episode


def scored(episodes: int):
    return lambda cli: {"score": cli.model.evaluate(episodes, FIRST_EPISODE_SEED)["return"]}


def compare(rows: dict[str, list[dict]]) -> dict[str, float]:
    medians = {label: statistics.median(each["score"] for each in found) for label, found in rows.items()}
    minutes = {label: max(each.get("cpu_seconds", 0) for each in found) / 60 for label, found in rows.items()}
    lines = [[x, f"{medians[x]:,.0f}", listed(rows[x], "score", 0), f"{minutes[x]:.1f}"] for x in rows]
    print_table(["Method", "Median", "By seed", "CPU minutes"], lines)
    return {label: median if minutes[label] <= MOST_CPU_MINUTES else -np.inf for label, median in medians.items()}


def returns_of(log) -> np.ndarray:
    return np.add.reduceat(log.reward, log.length.cumsum() - log.length)


def best_tenth(log, file: Path) -> str:
    """For the control that clones only the best episodes."""
    import rl_lightning as rl

    episodes = list(log)
    rl.Demonstrations.from_episodes([episodes[i] for i in returns_of(log).argsort()[-len(log) // 10 :]]).save(file)
    return str(file)


def halfcheetah(runs: Runs, seeds: list[int]) -> bool:
    from rl_lightning.core.data import replay_logs

    rows: dict[str, list[dict]] = {}
    for seed in seeds:
        online = runs("sac/halfcheetah", seed, scored(20))
        log = replay_logs.read(replay := online["best"].replace("best.ckpt", "last.ckpt"))
        train = functools.partial(runs, seed=seed, score=scored(20), demonstrations=replay)
        found = {"The log": {"score": returns_of(log).mean()}, "SAC, at the end of the log": online}
        found |= {
            name: train(f"{name.lower().replace('+', '')}/halfcheetah-replay") for name in ("IQL", "TD3+BC", "BC")
        }
        best = best_tenth(log, runs.out / f"halfcheetah-best-{seed}.npz")
        found["BC on the best tenth"] = train("bc/halfcheetah-replay", demonstrations=best)
        for label, each in found.items():
            rows.setdefault(label, []).append(each)
    medians = compare(rows)
    return min(medians["IQL"], medians["TD3+BC"]) >= 1.25 * max(medians["BC"], 0)


def cartpole_log(runs: Runs, seed: int):
    """About 50,000 steps of an expert, half of them random."""
    import rl_lightning as rl

    expert = runs("ppo/cartpole-fast", seed, scored(20))["best"]
    log = rl.record(expert, "CartPole-v1", episodes=600, seed=seed * LOG_SEED, epsilon=0.5)
    return expert, rl.Demonstrations.from_episodes(list(log)[: np.searchsorted(log.length.cumsum(), 50_000) + 1])


def cartpole(runs: Runs, seeds: list[int]) -> bool:
    import lightning as L

    import rl_lightning as rl

    def with_controls(cli) -> dict:
        log, small = cli.model.transitions.demonstrations, {"net_arch": [64, 64], "learning_rate": [1e-3, 0.0]}
        found = scored(100)(cli) | {"The log": float(returns_of(log).mean()), "steps_logged": int(log.length.sum())}
        for cls in (rl.BC, rl.IQL):
            budget = {"total_timesteps": cli.model.total_timesteps, "epoch_timesteps": cli.model.total_timesteps}
            agent = cls(
                "CartPole-v1", demonstrations=log, batch_size=256, normalize_observations=True, **budget, **small
            )
            L.Trainer(
                logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
            ).fit(agent)
            found[cls.__name__] = agent.evaluate(100, FIRST_EPISODE_SEED)["return"]
        return found

    found = [runs("cql/cartpole-logs", seed, with_controls) for seed in seeds]
    print(f"Logged steps: {listed(found, 'steps_logged', 0)}")
    return (
        compare({"CQL": found} | {x: [{"score": each[x]} for each in found] for x in ("IQL", "BC", "The log")})["CQL"]
        >= 475
    )


def in_words(scores: dict) -> str:
    return f"{scores['value']:.4g} ± {scores['value_high'] - scores['value']:.2g}"


def cartpole_values(runs: Runs, seeds: list[int]) -> bool:
    """Only the first two policies have a bar. The last one swings into states that the log lacks."""
    import rl_lightning as rl
    from rl_lightning.core.data.experts import with_random_actions

    lines: dict[str, list[tuple[float, dict]]] = {}
    for seed in seeds:
        expert, log = cartpole_log(runs, seed)
        policy = rl.load(expert).policy
        policies = {
            "The expert": (policy, True),
            "The expert, 75% random": (with_random_actions(policy, 0.75, seed), False),
        }
        policies["Random"] = with_random_actions(policy, 1, seed), False
        policies["Towards the pole's lean"] = (lambda observation: int(observation[2] > 0)), True
        for name, (judged, deterministic) in policies.items():
            lengths = rl.record(judged, "CartPole-v1", episodes=1000, seed=FIRST_EPISODE_SEED).length
            scores = rl.evaluate_offline(judged, log, gamma=0.99, deterministic=deterministic, seed=seed)
            lines.setdefault(name, []).append((np.mean((1 - 0.99**lengths) / 0.01), scores))
    errors = {
        x: statistics.median(abs(scores["value"] / truth - 1) for truth, scores in found) for x, found in lines.items()
    }
    cells = {
        x: (", ".join(f"{truth:.1f}" for truth, _ in found), ", ".join(in_words(s) for _, s in found))
        for x, found in lines.items()
    }
    print_table(
        ["Policy", "Rollouts", "Fitted Q evaluation", "Median error"],
        [[x, *cells[x], f"{errors[x]:.1%}"] for x in lines],
    )
    return max(list(errors.values())[:2]) <= 0.1


def sepsis_log(task: dict, rng: np.random.Generator, episodes: int = 10_000):
    """The clinicians' episodes, as a table of each state's 47 features."""
    import pandas as pd

    rows = []
    for episode in range(episodes):
        state = rng.choice(716, p=task["d_0"])
        while state < 713:
            action = rng.choice(25, p=task["expert_policy"][state])
            following = rng.choice(716, p=task["tx_mat"][state, action])
            rows.append((episode, state, action, task["r_mat"][state, action, following], following >= 713))
            state = following
    table = pd.DataFrame(rows, columns=["episode", "state", "action", "reward", "terminated"])
    return table.join(pd.DataFrame(task["state_cluster_centers"][table.pop("state")]).add_prefix("obs_"))


def sepsis_value(task: dict, policy: np.ndarray) -> float:
    """Exactly, for each state's probabilities of the actions."""
    moves, reward = (
        np.einsum("sa,sat->st", policy, task["tx_mat"]),
        (policy * (task["tx_mat"] * task["r_mat"]).sum(-1)).sum(-1),
    )
    return float(task["d_0"][:713] @ np.linalg.solve(np.eye(713) - moves[:713, :713], reward[:713]))


def sepsis(runs: Runs, seeds: list[int]) -> bool:
    """Needs `pip install --no-deps icu-sepsis==2.0.1`, of which only the tables are read."""
    import lightning as L

    import rl_lightning as rl

    task = dict(
        np.load(importlib.metadata.distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    )
    features, lines, errors = task["state_cluster_centers"].astype(np.float32), [], []
    states = {row.tobytes(): state for state, row in enumerate(features[:713])}
    for seed in seeds:
        L.seed_everything(seed, verbose=False)
        log = sepsis_log(task, rng := np.random.default_rng(seed))

        def clinicians(observation: np.ndarray, rng=rng) -> int:
            return rng.choice(25, p=task["expert_policy"][states[observation.tobytes()]])

        scores = rl.evaluate_offline(clinicians, log, gamma=1, deterministic=False, seed=seed)
        errors.append(abs(scores["value"] - (truth := sepsis_value(task, task["expert_policy"]))))
        agent = rl.CQL(demonstrations=log, gamma=1, total_updates=10_000, epoch_timesteps=10**7, net_arch=[64, 64])
        L.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False).fit(
            agent
        )
        exact = sepsis_value(task, np.eye(25)[agent.act(features)])
        lines.append(
            [
                str(seed),
                f"{truth:.4f}",
                f"{scores['logged_value']:.4f}",
                in_words(scores),
                f"{exact:.4f}",
                in_words(agent.last_evaluation),
            ]
        )
    print_table(
        ["Seed", "Clinicians, exact", "Their log", "Their estimate", "CQL, exact", "CQL, on held-out episodes"], lines
    )
    return statistics.median(errors) <= 0.02


LOAD = """
import json, sys, time
import pandas, psutil, pyarrow.parquet
from rl_lightning import IQL
before, start = psutil.Process().memory_info().rss, time.perf_counter()
agent = IQL(demonstrations=sys.argv[1], eval_episodes=0)
log, seconds = agent.transitions.demonstrations, time.perf_counter() - start
peak = int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024 - before
print(json.dumps([seconds, peak, sum(array.nbytes for array in log.arrays().values())]))
"""


def loading(runs: Runs, seeds: list[int], rows: int = 10**7) -> bool:
    """From the file to an agent with its transitions, in a process of its own."""
    import pandas as pd

    rng, step = np.random.default_rng(0), np.arange(rows)
    columns = {f"obs_{i}": rng.normal(size=rows).astype(np.float32) for i in range(4)}
    columns |= {"action": rng.integers(2, size=rows), "reward": rng.normal(size=rows).astype(np.float32)}
    table = pd.DataFrame({"episode": step // 200, **columns, "terminated": step % 200 == 199, "truncated": False})
    awkward = table.assign(action=np.array(["left", "right"])[table.action]).iloc[np.argsort(step % 200, kind="stable")]
    writers = {
        "plain.csv": functools.partial(table.to_csv, index=False),
        "words-commas-and-mixed-episodes.csv": functools.partial(awkward.to_csv, index=False, sep=";", decimal=","),
        "plain.parquet": table.to_parquet,
    }
    lines, passed = [], True
    with tempfile.TemporaryDirectory() as folder:
        for name, write in writers.items():
            write(file := Path(folder, name))
            printed = subprocess.run(
                [sys.executable, "-c", LOAD, file], capture_output=True, check=True, text=True
            ).stdout
            seconds, peak, size = json.loads(printed)
            lines.append(
                [
                    name,
                    f"{file.stat().st_size / 1e6:,.0f}",
                    f"{seconds:.1f}",
                    f"{size / 1e6:,.0f}",
                    f"{peak / size:.2f}",
                ]
            )
            passed &= seconds < 60 and peak < 3 * size
    print_table(["File", "MB", "Seconds", "Arrays, MB", "Peak memory over that"], lines)
    return passed


PARTS = {
    "halfcheetah": halfcheetah,
    "cartpole": cartpole,
    "cartpole-values": cartpole_values,
    "sepsis": sepsis,
    "loading": loading,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_parts_and_seeds(parser, PARTS)


def run(options: argparse.Namespace) -> bool:
    return run_parts(options, {name: functools.partial(part, seeds=options.seeds) for name, part in PARTS.items()})
