"""Plays episodes with a policy, on environments of its own, and leaves training's random streams alone."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from rl_lightning.core.collector import Collector, Episode
from rl_lightning.core.environments import EnvFacts, EnvSource
from rl_lightning.core.spaces import interchangeable
from rl_lightning.errors import SettingError, tell
from rl_lightning.networks.policy import Policy

_AT_ONCE = 10
STEPS_WITHOUT_LIMIT = 10_000


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of the process's global random streams."""
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore what `random_state` returned."""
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


def require_same_spaces(policy: Policy, facts: EnvFacts, name: str) -> None:
    """Refuse an environment that the policy cannot act in."""
    for kind, ours, theirs in (
        ("observations", policy.observations.space, facts.observation_space),
        ("actions", policy.actions.space, facts.action_space),
    ):
        if not interchangeable(ours, theirs, bounds=kind == "actions"):
            raise SettingError(f"The agent has {kind} {ours}, but {name} has {theirs}.")


def play(
    policy: Policy, source: EnvSource, episodes: int, seed: int, deterministic: bool, max_steps: int | None
) -> list[Episode]:
    """Play episodes. Episode i starts from `reset(seed=seed + i)`, and short ones are not favoured."""
    if not episodes:
        return []
    env = source.make_vector(min(episodes, _AT_ONCE))
    with nullcontext() if source.ready else closing(env), policy.acting():
        facts = EnvFacts.of_vector(env)
        require_same_spaces(policy, facts, "the evaluation environment")
        limit = max_steps or facts.time_limit or STEPS_WITHOUT_LIMIT
        collector = Collector(env, policy, "evaluation")
        rng = None if deterministic else np.random.default_rng(seed)
        played: list[Episode] = []
        while len(played) < episodes:
            wanted = min(env.num_envs, episodes - len(played))
            collector.reset(seed + len(played))
            first: dict[int, Episode] = {}
            for _ in range(limit):
                collector.step(policy.choose(collector.observation, collector.action_mask, rng))
                while collector.finished:
                    episode = collector.finished.pop()
                    if episode.env < wanted:
                        first.setdefault(episode.env, episode)
                if len(first) == wanted:
                    break
            else:
                if max_steps is None:
                    tell(f"An evaluation episode was cut after {limit} steps. Set eval_max_steps, or a time limit.")
            played += [first.get(i) or Episode(i, float(collector.returns[i]), limit, None) for i in range(wanted)]
    return played


def summarize(episodes: list[Episode]) -> dict[str, Any]:
    """Means of `return`, `length` and, if some episode reports it, `success`; and each episode's in `returns`."""
    returns = [episode.total_reward for episode in episodes]
    summary = {"return": float(np.mean(returns)), "length": float(np.mean([episode.length for episode in episodes]))}
    if any(episode.success is not None for episode in episodes):
        summary["success"] = float(np.mean([bool(episode.success) for episode in episodes]))
    return {**summary, "returns": returns}
