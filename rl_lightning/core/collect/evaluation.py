"""Plays episodes with a policy, on environments of its own, and leaves training's random streams alone."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from rl_lightning.batch import Batch
from rl_lightning.core.collect.collector import Collector, Episode
from rl_lightning.core.collect.environments import EnvFacts, EnvSource
from rl_lightning.core.collect.spaces import interchangeable
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory import EpisodeMemory
from rl_lightning.networks import Policy
from rl_lightning.state import State

_AT_ONCE = 10
STEPS_WITHOUT_LIMIT = 10_000


class Remembering(Protocol):
    recall: Any


def random_state(device: torch.device) -> State:
    """The state of the process's global random streams."""
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: State, device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu().clone())
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"].cpu().clone(), device)


@contextmanager
def isolated_randomness(device: torch.device) -> Iterator[None]:
    """Put the global random streams back afterwards."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)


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
        if not interchangeable(ours, theirs, bounds=kind == "actions"):
            raise SettingError(f"{owner} has {kind} {ours}, but {name} has {theirs}.")
    for part, names in (policy.layout or {}).items():
        for i, (own, other) in enumerate(zip_longest(names, (facts.layout or {}).get(part, names))):
            if own != other:
                raise SettingError(
                    f"{owner} has {own!r} at position {i} of its {part}, but {name} has {other!r}. "
                    "Their layouts differ, so use the data and settings that it was trained with."
                )


def play(
    policy: Policy,
    source: EnvSource,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int | None,
    keep_steps: bool = False,
    n_envs: int = 1,
) -> list[Episode]:
    """Play episodes. Episode i starts from `reset(seed=seed + i)`, and short ones are not favoured.

    With `keep_steps`, each episode comes with its steps. Ten are played at once, or `n_envs` if that is more.
    """
    if not episodes:
        return []
    env = source.make_vector(1 if source.shown else min(episodes, max(n_envs, _AT_ONCE)))
    opened, fresh = nullcontext() if source.ready else closing(env), SimpleNamespace(recall=None)
    with opened, policy.acting(), Recalling(policy, fresh):
        facts = EnvFacts.of_vector(env)
        require_same_spaces(policy, facts, "the evaluation environment")
        limit = max_steps or facts.time_limit or STEPS_WITHOUT_LIMIT
        collector = Collector(env, policy, "evaluation")
        rng = None if deterministic else np.random.default_rng(seed)
        played: list[Episode] = []
        while len(played) < episodes:
            wanted = min(env.num_envs, episodes - len(played))
            collector.reset(seed + len(played))
            policy.begin(np.ones(env.num_envs, bool))
            first: dict[int, Episode] = {}
            kept = [EpisodeMemory(1) for _ in range(wanted if keep_steps else 0)]
            for time in range(1, limit + 1):
                action = policy.choose(collector.observation, collector.action_mask, rng)
                for name, values in policy.annotations().items() if source.shown and source.recorded else ():
                    env.set_attr(name, values)  # type: ignore[attr-defined]
                step = collector.step(action)
                for i in (i for i, memory in enumerate(kept) if not len(memory)):
                    kept[i].add(Batch(step.take([i]), truncated=step["truncated"][[i]] | (time == limit)))
                while collector.finished:
                    episode = collector.finished.pop()
                    if episode.env < wanted:
                        first.setdefault(episode.env, episode)
                if len(first) == wanted:
                    break
            else:
                if max_steps is None:
                    warn(f"An evaluation episode was cut after {limit} steps. Set eval_max_steps, or a time limit.")
            for i in range(wanted):
                episode = first.get(i) or Episode(i, float(collector.returns[i]), limit, None)
                played.append(episode._replace(steps=kept[i].episodes[0]) if keep_steps else episode)
    return played


def summarize(episodes: list[Episode]) -> State:
    """Means of `return`, `length` and, where reported, `success` and other metrics; each return in `returns`."""
    returns = [episode.total_reward for episode in episodes]
    summary = {"return": float(np.mean(returns)), "length": float(np.mean([episode.length for episode in episodes]))}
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
