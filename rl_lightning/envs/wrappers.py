"""Wrappers that need no function as an argument, so that YAML and checkpoints can name them."""

import copy
import operator
from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.core import ActType, ObsType

from rl_lightning.envs.interface import Info
from rl_lightning.errors import SettingError


class StandIn:
    """Takes an environment's place. Unlike a wrapper, it hides neither its attributes nor its class."""

    _stands_for: gym.Env

    def __init__(self, env: gym.Env) -> None:
        vars(self)["_stands_for"] = env

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stands_for)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stands_for, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stands_for, name, value)

    def __repr__(self) -> str:
        return str(self._stands_for)

    def __copy__(self) -> gym.Env:  # a copy, as for looking ahead, is one of the environment alone
        return copy.copy(self._stands_for)

    def __deepcopy__(self, memo: dict[int, Any]) -> gym.Env:
        return copy.deepcopy(self._stands_for, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._stands_for], 0)


def layers(env: gym.Env | gym.vector.VectorEnv) -> Iterator[Any]:
    """An environment's wrappers from the outside in, and then the environment itself."""
    yield (env := env._stands_for if isinstance(env, StandIn) else env)
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)


def owner_of(env: gym.Env | gym.vector.VectorEnv, name: str) -> Any:
    """The outermost layer that holds an attribute, or `None`. A wrapper that only forwards it does not hold it."""
    # `vars` comes last, since Python reads an object's attributes more slowly once it has been asked for them.
    *outer, inner = layers(env)
    adapted = [inner.adapted] if hasattr(type(inner), "adapted") else []  # a PettingZoo environment
    having = [layer for layer in (*outer, inner, *adapted) if hasattr(type(layer), name) or hasattr(layer, name)]
    holding = (layer for layer in having[:-1] if hasattr(type(layer), name) or name in vars(layer))
    return next(holding, having[-1] if having else None)


def wrapper_attr(env: gym.Env | gym.vector.VectorEnv, name: str) -> Any:
    """The attribute of the outermost wrapper that has it, or `None`."""
    owner = owner_of(env, name)
    return None if owner is None else getattr(owner, name)


def first_copy(vector: gym.vector.VectorEnv) -> Any:
    """A vector's first environment, if that is in this process; or else the vector itself."""
    return getattr(vector.unwrapped, "envs", [vector])[0]


def name_of(env: gym.Env | gym.vector.VectorEnv) -> str:
    """The task's id, or else its class's name."""
    inner: Any = env.unwrapped
    return getattr(inner.spec, "id", None) or type(inner.adapted if hasattr(type(inner), "adapted") else inner).__name__


class SelectKey(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Observe one entry of a Dict observation."""

    def __init__(self, env: gym.Env, key: str) -> None:
        """
        Args:
            env: An environment with Dict observations.
            key: The entry to keep.
        """
        gym.utils.RecordConstructorArgs.__init__(self, key=key)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, spaces.Dict) or key not in space.spaces:
            raise SettingError(f"SelectKey needs a Dict observation with the key {key!r}, not {space}.")
        self.key, self.observation_space = key, space[key]

    def observation(self, observation: dict[str, ObsType]) -> ObsType:
        return observation[self.key]


class SelectEntries(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Observe some entries of a vector, and hide the rest."""

    def __init__(self, env: gym.Env, indices: list[int]) -> None:
        """
        Args:
            env: An environment with one-dimensional Box observations.
            indices: The entries to keep.
        """
        gym.utils.RecordConstructorArgs.__init__(self, indices=indices)
        gym.ObservationWrapper.__init__(self, env)
        space, self.indices = env.observation_space, list(indices)
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise SettingError(f"SelectEntries needs a one-dimensional Box observation, not {space}.")
        if not indices or not all(0 <= index < space.shape[0] for index in indices):
            raise SettingError(f"SelectEntries needs indices from 0 to {space.shape[0] - 1}, not {indices}.")
        low, high = space.low[self.indices], space.high[self.indices]
        self.observation_space = spaces.Box(low, high, dtype=low.dtype.type)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.indices]


class SuccessFromReward(gym.Wrapper[ObsType, ActType, ObsType, ActType], gym.utils.RecordConstructorArgs):
    """Report `info["is_success"]` for a task that rewards only success, as MiniGrid's do."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action: ActType) -> tuple[ObsType, SupportsFloat, bool, bool, Info]:
        return with_success(*self.env.step(action))


def with_success(
    observation: ObsType, reward: SupportsFloat, terminated: bool, truncated: bool, info: Info
) -> tuple[ObsType, SupportsFloat, bool, bool, Info]:
    """A step's results. At an episode's end, `info["is_success"]` says whether it terminated with a reward."""
    if terminated or truncated:
        info = {**info, "is_success": bool(terminated and float(reward) > 0)}
    return observation, reward, terminated, truncated, info
