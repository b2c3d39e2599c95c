"""Plays many episodes of a problem at once, or follows every outcome of a policy."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rl_lightning import checks
from rl_lightning.batch import Batch, Rng
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import EnvFacts
from rl_lightning.core.data.experts import expert_policy, loaded
from rl_lightning.envs.deliberation.decision import Decision
from rl_lightning.envs.deliberation.env import belief_env
from rl_lightning.envs.deliberation.problem import Problem, WrittenBelief, distinct
from rl_lightning.errors import SettingError
from rl_lightning.metareasoning.policies import LinearPolicy, MaxQPolicy, ScoringPolicy
from rl_lightning.networks import Policy
from rl_lightning.networks.carrying_policy import CarryingPolicy
from rl_lightning.ranks import Ranks

PolicyLike = Policy | Agent | str | os.PathLike[str] | Callable[..., ArrayLike]
MAX_BELIEFS = 5_000_000
AT_ONCE = 4096  # so that the features stay in the processor's cache


class TooManyBeliefs(SettingError):
    """An exact value would take more memory than it may."""


class Played(NamedTuple):
    """Each episode's return and length; and, if kept, each step's episode, step, belief, action and return_to_go."""

    returns: np.ndarray
    lengths: np.ndarray
    steps: Batch


def policy_for(env: gym.Env, given: PolicyLike) -> Policy:
    """A decision problem may have been edited since a policy was made for it. Only weights carry over to it."""
    given, problem = loaded(given), belief_env(env).problem
    policy = getattr(given, "policy", given)
    if isinstance(problem, Decision) and isinstance(policy, ScoringPolicy) and policy.problem != problem:
        if not isinstance(policy, LinearPolicy):
            raise SettingError(f"This {type(policy).__name__} was made for another problem. Make one for this one.")
        given = policy.on(env)
    policy = expert_policy(given, EnvFacts.of(env))
    if policy.history is not None or isinstance(policy, CarryingPolicy):
        raise SettingError("A belief holds all that was seen, so recurrent policies cannot be simulated. Use evaluate.")
    return policy


def play(
    problem: Problem,
    policy: Policy,
    beliefs: np.ndarray,
    instances: np.ndarray,
    rng: Rng,
    first_actions: np.ndarray | None = None,
    keep_steps: bool = False,
) -> Played:
    """An episode from each belief, on its instance. Without `rng`, the policy is deterministic."""
    returns, lengths, kept = np.zeros(len(beliefs)), np.zeros(len(beliefs), np.int64), []
    for start in range(0, len(beliefs), AT_ONCE):
        now, time = beliefs[start : start + AT_ONCE], 0
        running = start + np.arange(len(now))
        while len(running):
            given = first_actions is not None and not time
            action = first_actions[running] if given else policy.choose(now, problem.legal(now), rng)  # type: ignore[index]
            if keep_steps:
                step = Batch(episode=running, step=np.full(len(now), time), belief=now, action=action)
                kept.append(Batch(**step, return_to_go=-returns[running]))  # the whole return is added below
            stops, time = action == problem.stop, time + 1
            ended, running, action = running[stops], running[~stops], action[~stops]
            returns[ended] += problem.payoff(now[stops], instances[ended])
            returns[running] -= problem.costs[action]
            lengths[ended], now = time, problem.compute(now[~stops], action, instances[running])
    steps = Batch.join(kept) if kept else Batch()
    if kept:
        steps = steps.take(np.argsort(steps.episode, kind="stable"))
        steps["return_to_go"] += returns[steps.episode]
    return Played(returns, lengths, steps)


def squared_errors(policy: ScoringPolicy, played: Played) -> np.ndarray:
    """For each episode, the sum over its steps of (return-to-go − score of the action)²."""
    steps = played.steps
    if not steps:
        return np.zeros(0)
    q = np.take_along_axis(policy.scores(steps.belief), steps.action[:, None], 1)[:, 0]
    return np.bincount(steps.episode, (steps.return_to_go - q) ** 2)


def _play_seeds(
    env: gym.Env, policy: PolicyLike, episodes: int, seed: int, deterministic: bool, keep_steps: bool
) -> Played:
    env, seed = belief_env(env), checks.whole(0)("seed", seed)
    beliefs, instances = env.instances(checks.count("episodes", episodes), seed)
    rng = None if deterministic else np.random.default_rng([seed, 1])
    return play(env.problem, policy_for(env, policy), beliefs, instances, rng, keep_steps=keep_steps)


def simulate(
    env: gym.Env, policy: PolicyLike, episodes: int = 10_000, seed: int = 0, deterministic: bool = True
) -> np.ndarray:
    """Each episode's return, as `env.reset(seed=seed + i)` and stepping would give it, only faster.

    `policy` is a policy, an agent, a checkpoint's path or a function of the observation.
    """
    return _play_seeds(env, policy, episodes, seed, deterministic, keep_steps=False).returns


def q_error(
    env: gym.Env, theta: Sequence[float], episodes: int = 1000, seed: int = 0, epsilon: float = 0.0
) -> dict[str, float]:
    """The "sum" and "mean" over all steps of (return-to-go − Q)², under the ε-greedy policy of that linear Q."""
    policy = MaxQPolicy(env, theta, epsilon)
    played = _play_seeds(env, policy, episodes, seed, deterministic=not epsilon, keep_steps=True)
    total = float(squared_errors(policy, played).sum())
    return {"sum": total, "mean": total / int(played.lengths.sum())}


def exact_value(
    env: gym.Env, policy: PolicyLike, revealed: WrittenBelief | None = None, max_beliefs: int = MAX_BELIEFS
) -> float:
    """The expected return of a deterministic policy, from the environment's start beliefs or from `revealed`."""
    env = belief_env(env)
    beliefs = env.start_beliefs if revealed is None else env.problem.belief(revealed)[None]
    return follow(env.problem, policy_for(env, policy), beliefs, max_beliefs).value


class Followed(NamedTuple):
    """A policy's expected return, and how often it makes each computation on average."""

    value: float
    made: np.ndarray


def follow(
    problem: Problem, policy: Policy, beliefs: np.ndarray, max_beliefs: int = MAX_BELIEFS, ranks: Ranks | None = None
) -> Followed:
    """Every outcome of a deterministic policy, from equally likely beliefs. The ranks share out its choices."""
    chance: np.ndarray = np.full(len(beliefs), 1 / len(beliefs))
    value, made, seen = 0.0, np.zeros(problem.stop), 1
    while True:
        own = ranks.share_of(len(beliefs)) if ranks else range(len(beliefs))
        shares = (beliefs[start : min(start + AT_ONCE, own.stop)] for start in own[::AT_ONCE])
        chosen = [policy.choose(share, problem.legal(share), None) for share in shares]
        action = np.concatenate([each for some in ranks.gather(chosen) for each in some] if ranks else chosen)
        stops = action == problem.stop
        value += chance[stops] @ problem.stop_value(beliefs[stops])
        made += np.bincount(action[~stops], chance[~stops], problem.stop)
        if stops.all():
            return Followed(float(value - made @ problem.costs), made)
        beliefs, action = beliefs[~stops], action[~stops]
        chances = chance[~stops, None] * problem.chances(beliefs, action)
        if (seen := seen + int(np.count_nonzero(chances))) > max_beliefs:
            raise TooManyBeliefs(f"The policy reaches over {max_beliefs:,} beliefs. Use simulate or raise max_beliefs.")
        rows, outcomes = chances.nonzero()
        beliefs, where = distinct(problem.after(beliefs[rows], action[rows], outcomes))
        chance = np.bincount(where, chances[rows, outcomes])
