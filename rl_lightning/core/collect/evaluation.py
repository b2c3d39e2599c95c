"""Plays episodes with a policy, on environments of its own, and leaves training's random streams alone."""

from collections.abc import Callable
from contextlib import closing
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from rl_lightning.batch import Batch, Rng
from rl_lightning.core.collect.collector import Collector, Episode
from rl_lightning.core.collect.environments import EnvSource
from rl_lightning.core.collect.facts import EnvFacts
from rl_lightning.core.collect.spaces import interchangeable, lies_within
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.errors import SettingError, TrainingError, warn
from rl_lightning.networks import Policy
from rl_lightning.state import State

_AT_ONCE = 10
STEPS_WITHOUT_LIMIT = 10_000
OnSteps = Callable[[Batch, np.ndarray], None]  # takes a step of each running episode, and those episodes' numbers


class Remembering(Protocol):
    recall: Any


class Recalling:
    """Lets a policy act in the holder's episodes, and leaves alone those that the caller of `act` is in."""

    def __init__(self, policy: Policy, holder: Remembering) -> None:
        self._policy, self._holder = policy, holder

    def __enter__(self) -> None:  # a generator, or nn.Module's setattr, would slow every step
        self._before, vars(self._policy)["recall"] = self._policy.recall, self._holder.recall

    def __exit__(self, *error: Any) -> None:
        self._holder.recall, vars(self._policy)["recall"] = self._policy.recall, self._before


def require_same_spaces(policy: Policy, facts: EnvFacts, name: str, owner: str = "The agent") -> None:
    """Refuse an environment that the policy cannot act in."""
    for kind, ours, theirs in (
        ("observations", policy.observations.space, facts.observation_space),
        ("actions", policy.actions.space, facts.action_space),
    ):
        if not interchangeable(ours, theirs, bounds=kind == "actions") and not (
            kind == "actions" and policy.inferred and lies_within(ours, theirs)
        ):
            hint = " For the environment's spaces, give env when you train from the log." * policy.inferred
            raise SettingError(f"{owner} has {kind} {ours}, but {name} has {theirs}.{hint}")
    for part, names in (policy.layout or {}).items():
        for i, (own, other) in enumerate(zip_longest(names, (facts.layout or {}).get(part, names))):
            if own != other:
                raise SettingError(
                    f"{owner} has {own!r} at position {i} of its {part}, but {name} has {other!r}. "
                    "Their layouts differ, so use the data and settings that it was trained with."
                )


def copies_for(source: EnvSource, episodes: int, n_envs: int) -> int:
    """How many episodes are played at once: `eval_n_envs`, or else ten, or `n_envs` if that is more."""
    return 1 if source.shown else min(episodes, source.eval_n_envs or max(n_envs, _AT_ONCE))


def require_copies(source: EnvSource, policy: Policy, n: int) -> None:
    """Refuse a simulator that cannot start `n` evaluation environments beside those that are open."""
    try:
        with isolated_randomness(), closing(source.make_vector(n)) as env:
            Collector(env, policy, "evaluation").reset(0)
    except TrainingError:
        raise
    except Exception as error:
        cause = error.__cause__ if getattr(error, "key", "") == "eval_n_envs" else error
        raise SettingError(
            f"Evaluation could not start {n} more cop{'ies' if n > 1 else 'y'} of the environment beside training's "
            f"({cause!r}). Lower eval_n_envs. If a process can hold only one, train with "
            'vectorization_mode="async" and eval_n_envs=1. With eval_episodes=0, nothing is evaluated.',
            "eval_n_envs",
        ) from error


def play(
    policy: Policy,
    source: EnvSource,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int | None,
    keep_steps: bool = False,
    n_envs: int = 1,
    on_steps: OnSteps | None = None,
    gamma: float | None = None,
) -> list[Episode]:
    """Play episodes. Episode i starts from `reset(seed=seed + i)`, and short ones are not favoured.

    With `keep_steps`, each episode comes with its steps, and with `gamma` with its `start`. `on_steps` is shown the
    steps as they happen.
    """
    played: list[Episode] = []
    kept: dict[int, list[Batch]] = {}

    def show(steps: Batch, envs: np.ndarray) -> None:
        for row, env in enumerate(envs.tolist() if keep_steps else ()):
            kept.setdefault(env, []).append(steps.take([row]))
        if on_steps:
            on_steps(steps, len(played) + envs)

    watcher = show if keep_steps or on_steps else None
    rng, fresh = None if deterministic else np.random.default_rng(seed), SimpleNamespace(recall=None)
    with policy.acting(), Recalling(policy, fresh):
        while len(played) < episodes:
            env = source.make_vector(copies_for(source, episodes, n_envs))
            with source.owning(env):
                facts = EnvFacts.of_vector(env)
                require_same_spaces(policy, facts, "the evaluation environment")
                limit = max_steps or facts.time_limit or STEPS_WITHOUT_LIMIT
                collector = Collector(env, policy, "evaluation")
                for turn, first in enumerate(range(len(played), episodes, env.num_envs)):
                    collector.reset(seed + first)
                    if collector.carried_on and turn and not source.ready:
                        break  # a wrapper ignored the seed, so the rest takes new environments
                    wanted = min(env.num_envs, episodes - first)
                    annotate = source.shown and source.recorded
                    with policy.with_fixed_weights(env.num_envs):
                        ended = _play_once(policy, collector, wanted, rng, limit, watcher, annotate, gamma)
                    played += [each._replace(steps=Batch.join(kept.pop(each.env))) if kept else each for each in ended]
                    if max_steps is None and _was_cut(collector, ended, limit):
                        warn(f"An evaluation episode was cut after {limit} steps. Set eval_max_steps, or a time limit.")
    return played


def _was_cut(collector: Collector, played: list[Episode], limit: int) -> bool:
    return any(each.length == limit and collector.lengths[each.env] for each in played)


def _play_once(
    policy: Policy,
    collector: Collector,
    wanted: int,
    rng: Rng,
    limit: int,
    on_steps: OnSteps | None,
    annotate: bool,
    gamma: float | None,
) -> list[Episode]:
    """The first episode of the first `wanted` environments."""
    policy.begin(np.ones(collector.n_envs, bool))
    first: dict[int, Episode] = {}
    running, start, outcomes = np.arange(wanted), Batch(), []
    for time in range(1, limit + 1):
        action = policy.choose(collector.observation, collector.action_mask, rng)
        for name, values in policy.annotations().items() if annotate else ():
            collector.env.set_attr(name, values)  # type: ignore[attr-defined]
        step = collector.step(action)
        if gamma is not None:
            start = start or Batch(observation=step["observation"], action=action)
            outcomes.append((step["reward"], step["terminated"], step["truncated"]))
        if on_steps and len(running):
            steps = Batch(step.take(running), truncated=step["truncated"][running] | (time == limit))
            on_steps(steps, running)
            running = running[~(steps.terminated | steps.truncated)]
        while collector.finished:
            episode = collector.finished.pop()
            if episode.env < wanted:
                first.setdefault(episode.env, episode)
        if len(first) == wanted:
            break
    cut = collector.running() if len(first) < wanted else []
    played = [first.get(i) or cut[i] for i in range(wanted)]
    if gamma is None:
        return played
    rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
    ends = terminated | truncated
    in_first_episode = ends.cumsum(0) == ends
    start["discounted_return"] = gamma ** np.arange(len(rewards), dtype=float) @ (rewards * in_first_episode)
    return [each._replace(start=start.take(slice(i, i + 1))) for i, each in enumerate(played)]


def summarize(episodes: list[Episode]) -> State:
    """Means of `return`, `length`, and any `wrapped_return`, `success` and metrics; each return in `returns`."""
    returns = [episode.total_reward for episode in episodes]
    summary = {"return": float(np.mean(returns)), "length": float(np.mean([episode.length for episode in episodes]))}
    if any(episode.wrapped_reward is not None for episode in episodes):
        summary["wrapped_return"] = float(np.mean([episode.received for episode in episodes]))
    if any(episode.success is not None for episode in episodes):
        summary["success"] = float(np.mean([bool(episode.success) for episode in episodes]))
    for name in dict.fromkeys(name for episode in episodes for name in episode.metrics):
        summary.setdefault(name, float(np.mean([each.metrics[name] for each in episodes if name in each.metrics])))
    return {**summary, "returns": returns}


def report(summary: State, seed: int, num_timesteps: int) -> str:
    """What `summarize` gave, in words."""
    returns = summary["returns"]
    lines = [f"{len(returns)} episodes from seed {seed}, after {num_timesteps:,} steps of training"]
    for name in (name for name in summary if name != "returns"):
        spread = f" ± {np.std(returns):.2f}" if name == "return" else ""
        lines.append(f"eval/{name:7} {summary[name]:.2f}{spread}")
    return "\n".join(lines)
