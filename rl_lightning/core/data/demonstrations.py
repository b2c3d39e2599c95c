"""Demonstrations as an agent meets them: recorded from a policy, or opened for its spaces."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from lightning.pytorch.utilities import rank_zero_only

from rl_lightning import checks
from rl_lightning.core.collect import EnvFacts, evaluation
from rl_lightning.core.collect.environments import EnvSource, Wrapper
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.data import env_demonstrations, log_spaces, replay_logs
from rl_lightning.core.data.experts import expert_policy, with_random_actions
from rl_lightning.core.data.recording import Recording
from rl_lightning.core.data.transitions import Transitions as Transitions
from rl_lightning.envs.wrappers import SelectKey, layers
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory import Demonstrations
from rl_lightning.memory.logs.kinds import Reading, is_table
from rl_lightning.networks import Policy, nesting
from rl_lightning.settings import EnvChoice, Settings, Unsaved

_AS_IT_IS = Reading()


def record(
    expert: Any,
    env: EnvChoice,
    *,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    env_kwargs: Settings | None = None,
    wrappers: list[Wrapper] | None = None,
    max_steps: int | None = None,
    trust: bool = False,
    eval_n_envs: int | None = None,
    epsilon: float = 0.0,
) -> Demonstrations:
    """Play episodes, and keep them. Episode i starts from `reset(seed=seed + i)`.

    Args:
        expert: A function of one observation, its import path, an agent, or a checkpoint's path.
        env: As an agent takes it, with `env_kwargs` and `wrappers`.
        episodes: How many.
        seed: Of the first episode.
        deterministic: An agent takes its best action instead of sampling one.
        env_kwargs: Arguments for making the environment.
        wrappers: Applied to it, innermost first.
        max_steps: Cuts an episode. Default: the environment's time limit, or else 10,000.
        trust: Allow a checkpoint to name code of its own.
        eval_n_envs: Environments that are open at once. Default: 10.
        epsilon: The share of the steps that take a random legal action instead.
    """
    at_once = None if eval_n_envs is None else checks.count("eval_n_envs", eval_n_envs)
    source = EnvSource(env, env_kwargs or {}, wrappers or (), eval_n_envs=at_once)
    policy = with_random_actions(
        expert_policy(expert, source.check(), trust), checks.fraction("epsilon", epsilon), seed
    )
    limit = None if max_steps is None else checks.count("max_steps", max_steps)
    episodes, seed = checks.count("episodes", episodes), checks.whole(0)("seed", seed)
    return record_policy(policy, source, episodes, seed, deterministic, limit)


def record_policy(
    policy: Policy, source: EnvSource, episodes: int, seed: int, deterministic: bool, max_steps: int | None
) -> Demonstrations:
    recording = Recording(policy)
    with isolated_randomness():
        played = evaluation.play(policy, source, episodes, seed, deterministic, max_steps, on_steps=recording.add)
    return recording.finish(played)


def open_demonstrations(
    choice: Any, source: EnvSource, facts: EnvFacts | None = None, reading: Reading = _AS_IT_IS
) -> Demonstrations:
    """What the setting `demonstrations` names. With `facts`, a table is brought into the form of those spaces."""
    if isinstance(choice, Unsaved):
        choice()
    if isinstance(choice, str) and choice.partition(":")[0] == "env":
        return env_demonstrations.read(choice, source)
    if not (isinstance(choice, str | os.PathLike | Mapping | Demonstrations) or is_table(choice)):
        kinds = 'a file\'s path, "minari:ID", "env", a DataFrame, a dictionary of arrays or a Demonstrations'
        raise SettingError(f"demonstrations must be {kinds}, not {choice!r:.200}.", "demonstrations")
    if isinstance(choice, str | os.PathLike) and str(choice).endswith(".ckpt"):
        choice = replay_logs.read(choice)
    reading = reading if facts is None else log_spaces.for_spaces(reading, facts)
    found = choice if isinstance(choice, Demonstrations) else Demonstrations.load(choice, **reading._asdict())
    for note in () if getattr(rank_zero_only, "rank", 0) else found.notes:
        warn(note)
    found = found if source.env is None else _as_selected(found, source)
    return found if facts is None else log_spaces.conform(found, facts, reading)


@checks.Rule
def arrays_as_demonstrations(name: str, choice: Any) -> Any:
    """The rule of the setting `demonstrations`. Checkpoints and loggers would store a dictionary of arrays whole."""
    return Demonstrations.from_arrays(choice) if isinstance(choice, Mapping) else choice


def _as_selected(demonstrations: Demonstrations, source: EnvSource) -> Demonstrations:
    """Data of a whole Dict observation, with the entries that the environment's wrappers select.

    It stops at any other wrapper of observations, since that may read more than the observation.
    """
    observation = demonstrations.observation
    if not isinstance(observation, dict):
        return demonstrations
    with source.sample() as env:
        wrappers = [layer for layer in layers(env) if isinstance(layer, gym.ObservationWrapper)]
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, gym.wrappers.FilterObservation):
            kept = set(map(str, nesting.children(wrapper.observation_space)))
            observation = {name: array for name, array in observation.items() if name.partition("/")[0] in kept}
        elif isinstance(wrapper, SelectKey) or type(wrapper).__name__ == "ImgObsWrapper":  # MiniGrid's
            key = f"{getattr(wrapper, 'key', 'image')}/"
            inner = {name[len(key) :]: array for name, array in observation.items() if f"{name}/".startswith(key)}
            observation = inner or observation
        else:
            break
    selected = copy.copy(demonstrations)
    selected.observation = observation.get("", observation)
    return selected
