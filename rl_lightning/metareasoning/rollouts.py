"""Data sets of beliefs, actions and their returns-to-go, as CSV; and the linear Q function that fits them."""

import gzip
import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from rich.console import Console
from rich.progress import track

from rl_lightning import checks
from rl_lightning.batch import Batch
from rl_lightning.envs.deliberation.env import BeliefEnv, belief_env
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief, distinct
from rl_lightning.errors import SettingError
from rl_lightning.files import FilePath, check_output, replacing
from rl_lightning.metareasoning import simulation
from rl_lightning.metareasoning.policies import INFORMATION
from rl_lightning.metareasoning.rollout_files import FORMAT_VERSION, read_rollouts

if TYPE_CHECKING:
    import pandas as pd

_Path = FilePath


def write_rollouts(
    output: _Path,
    env: gym.Env,
    policy: simulation.PolicyLike,
    *,
    instances: int = 1000,
    pairs: Sequence[tuple[WrittenBelief, int]] | None = None,
    repeats: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = False,
) -> int:
    """Write a row for each step of sampled episodes, and return their number.

    Args:
        output: A .csv or .csv.gz file, by its path or fsspec URL.
        env: A Decision, Mouselab, Bandit or Stopping environment.
        policy: A policy, an agent, a checkpoint's path or a function of the observation.
        instances: Instance i is that of `env.reset(seed=seed + i)`.
        pairs: Instead, start from each different (belief, action), with hidden rewards drawn anew for every episode.
        repeats: Episodes for each instance (30), or for each pair (300).
        seed: Of the instances and of the policy's choices.
        overwrite: Replace an existing file.
        progress: Show a bar.
    """
    path = check_output(output, (".csv", ".csv.gz"), overwrite)
    env, seed = belief_env(env), checks.whole(0)("seed", seed)
    repeats = checks.count("repeats", (30 if pairs is None else 300) if repeats is None else repeats)
    policy, rng, rows = simulation.policy_for(env, policy), np.random.default_rng([seed, 1]), 0
    beliefs, given = env.instances(checks.count("instances", instances), seed) if pairs is None else _starts(env, pairs)
    shares = np.array_split(np.arange(len(beliefs)), min(-(-len(beliefs) * repeats // 2000), len(beliefs)))
    zipped = path.suffix.lower() == ".gz"
    with replacing(path) as file, gzip.GzipFile("", "wb", 3, file, 0) if zipped else nullcontext(file) as out:
        for share in track(shares, "Rollouts", console=Console(stderr=True), disable=not progress):
            source = share.repeat(repeats)
            draws = given[source] if pairs is None else rng.random((len(source), env.problem.n_draws))
            first = None if pairs is None else given[source]
            steps = simulation.play(env.problem, policy, beliefs[source], draws, rng, first, keep_steps=True).steps
            origin = {"instance" if pairs is None else "pair": source[steps.episode], "repeat": steps.episode % repeats}
            _table(env.problem, origin, steps).to_csv(out, header=not rows, index=False, lineterminator="\n")
            rows += len(steps.step)
    return rows


def _starts(env: BeliefEnv, pairs: Sequence[tuple[WrittenBelief, int]]) -> tuple[np.ndarray, np.ndarray]:
    found = {}
    for given, action in pairs:
        belief = env.problem.belief(given)
        legal, text = env.problem.legal(belief[None])[0].nonzero()[0].tolist(), env.encode(belief)
        found[text, checks.one_of(*legal)(f"The action at {text}", action)] = belief
    if not found:
        raise SettingError("pairs is empty.")
    return np.array(list(found.values())), np.array([action for _, action in found])


def _table(problem: Problem, origin: dict[str, np.ndarray], steps: Batch) -> "pd.DataFrame":
    import pandas as pd  # slow to import

    beliefs, where = distinct(steps.belief)
    gains = np.pad(problem.information(beliefs), ((0, 0), (0, 1), (0, 0)))[where, steps.action]
    columns = {
        "step": steps.step,
        "belief": np.array([problem.encode(belief) for belief in beliefs], object)[where],
        "action": steps.action,
        "return_to_go": steps.return_to_go,
        "is_stop": (steps.action == problem.stop).astype(int),
        "stop_value": problem.stop_value(beliefs)[where],
        **dict(zip(INFORMATION, gains.T, strict=True)),
        "cost": problem.costs.take(steps.action, mode="clip"),  # a stop's is not charged
    }
    return pd.DataFrame({"format_version": FORMAT_VERSION, **origin, **columns}).round(12)


def regress(rollouts: "_Path | pd.DataFrame") -> dict[str, Any]:
    """Least squares of return-to-go on the five features, without intercept.

    Returns "theta", for `MaxQPolicy`, and that Q's "mean_absolute_error" against the mean return of each of N
    "pairs": the given ones, or all of an on-policy data set.
    """
    table = read_rollouts(rollouts) if isinstance(rollouts, str | os.PathLike) else rollouts
    stops, stop_value = table.is_stop.to_numpy(bool), table.stop_value.to_numpy(float)
    phi = np.column_stack([-table.cost.to_numpy(float) * ~stops, table[list(INFORMATION)], stop_value])
    theta = np.linalg.lstsq(phi, table.return_to_go.to_numpy(float), rcond=None)[0]
    errors = table.assign(error=np.where(stops, stop_value, phi @ theta) - table.return_to_go)
    errors = errors[errors.step == 0] if "pair" in table else errors
    means = errors.groupby(["belief", "action"], observed=True).error.mean()
    return {"theta": theta.tolist(), "mean_absolute_error": float(means.abs().mean()), "pairs": len(means)}
