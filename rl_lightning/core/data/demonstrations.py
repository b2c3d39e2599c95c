"""Demonstrations as an agent meets them: recorded from a policy, checked against its spaces, read as transitions."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.batch import Batch, Observation, batch_size, map_leaves
from rl_lightning.core.collect import evaluation
from rl_lightning.core.collect.environments import EnvSource, Wrapper
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.data import env_demonstrations
from rl_lightning.core.data.experts import expert_policy
from rl_lightning.core.data.recording import Recording
from rl_lightning.envs.wrappers import SelectKey, layers
from rl_lightning.errors import SettingError
from rl_lightning.memory import Demonstrations
from rl_lightning.networks import Policy, nesting
from rl_lightning.settings import EnvChoice, Settings, Unsaved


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
    """
    at_once = None if eval_n_envs is None else checks.count("eval_n_envs", eval_n_envs)
    source = EnvSource(env, env_kwargs or {}, wrappers or (), eval_n_envs=at_once)
    policy = expert_policy(expert, source.check(), trust)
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


def open_demonstrations(choice: Any, source: EnvSource) -> Demonstrations:
    """What the setting `demonstrations` names."""
    if isinstance(choice, Unsaved):
        choice()
    if isinstance(choice, Demonstrations):
        return _as_selected(choice, source)
    if isinstance(choice, str) and choice.partition(":")[0] == "env":
        return env_demonstrations.read(choice, source)
    if not isinstance(choice, str | os.PathLike):
        raise checks.refuse("demonstrations", choice, 'a file\'s path, "minari:ID", "env" or a Demonstrations')
    return _as_selected(Demonstrations.load(choice), source)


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


class Transitions:
    """The steps of demonstrations, in the form in which a policy's collector would have given them."""

    def __init__(self, demonstrations: Demonstrations, policy: Policy) -> None:
        self.demonstrations, self._history = demonstrations, policy.history
        self.observation = policy.observations.checked(demonstrations.observation, "The demonstrations' observation")
        self._action = policy.actions.from_env(demonstrations.action, "The demonstrations' action")
        self.length = demonstrations.length
        self.first_step = self.length.cumsum() - self.length
        self._episode = np.repeat(np.arange(len(self.length)), self.length)
        self._mask, mask = None, demonstrations.action_mask
        if mask is not None and (choices := policy.actions.choices) is not None:
            if mask[0].size != choices.options:
                raise SettingError(
                    f"The demonstrations' action_mask has shape {mask.shape[1:]}, "
                    f"and the environment's has {(choices.options,)}."
                )
            self._mask = policy.actions.convert_mask(mask, len(mask))
            legal = policy.actions.is_legal(self._action, self._mask[np.arange(len(self)) + self._episode])
            if not legal.all():
                raise SettingError(f"The demonstrations' action in row {legal.argmin()} is masked out.")
            self._mask[~self._mask.any(-1).reshape(len(mask), -1).all(-1)] = choices.exists  # after an end

    def __len__(self) -> int:
        return len(self._action)

    def in_columns(self, n: int, from_starts: bool) -> np.ndarray:
        """All steps by number, as `n` stretches of one length, [time, n]. The last wraps round to fill up.

        With `from_starts`, each begins where an episode does, so that they overlap.
        """
        first = np.arange(n) * (length := -(-len(self) // n))
        if from_starts:
            first = self.first_step[self._episode[np.arange(n) * len(self) // n]]
            length = np.diff([*first, len(self)]).max()
        return (np.arange(length)[:, None] + first) % len(self)

    def read(self, steps: np.ndarray, outcomes: bool = True) -> Batch:
        """Some steps by number: `observation`, `action`, any `action_mask`, and with `outcomes` all that followed."""
        episode = self._episode[steps]
        at = steps + episode  # each earlier episode has one observation more than it has steps
        batch = Batch(observation=self._observations(at, episode), action=self._action[steps])
        if self._mask is not None:
            batch["action_mask"] = self._mask[at]
        if outcomes:
            last = steps == self.first_step[episode] + self.length[episode] - 1
            reward, ended = self.demonstrations.reward, self.demonstrations.terminated[episode]
            batch["reward"] = (np.zeros(len(steps)) if reward is None else reward[steps]).astype(np.float32)
            batch.update(terminated=last & ended, truncated=last & ~ended)
            batch["next_observation"] = self._observations(at + 1, episode)
            if self._mask is not None:
                batch["next_action_mask"] = self._mask[at + 1]
        return batch

    def _observations(self, at: np.ndarray, episode: np.ndarray) -> Observation:
        if self._history is not None:  # a window repeats the episode's first observation
            first = self.first_step[episode] + episode
            at = np.maximum(at[:, None] + np.arange(1 - self._history, 1), first[:, None])
        return map_leaves(lambda array: array[at], self.observation)

    def in_chunks(self, size: int = 1024) -> Iterator[Observation]:
        """All observations, a few at a time."""
        for start in range(0, batch_size(self.observation), size):
            yield map_leaves(lambda array, start=start: array[start : start + size], self.observation)
