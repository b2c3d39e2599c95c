"""What can be learned of an environment without stepping it."""

from dataclasses import dataclass, field

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rl_lightning.core.collect import native
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.envs.tensor import TensorEnv
from rl_lightning.envs.wrappers import first_copy, layers, wrapper_attr

_ADDED_BY_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def steps_in_batches(env: gym.Env) -> bool:
    """Whether it is a tensor environment, with no wrapper or method of its own that needs single steps."""
    *wrappers, inner = layers(env)
    plain = isinstance(inner, TensorEnv) and (type(inner).step, type(inner).reset) == (TensorEnv.step, TensorEnv.reset)
    return plain and all(type(each) in _ADDED_BY_MAKE for each in wrappers)


def time_limit(env: gym.Env | VectorEnv) -> int | None:
    limits = (each for each in layers(env) if isinstance(each, gym.wrappers.TimeLimit))
    own = env.unwrapped.max_episode_steps if isinstance(env.unwrapped, TensorEnv) else None
    return min(filter(None, (next((each._max_episode_steps for each in limits), None), own)), default=None)


def _layout(env: gym.Env | VectorEnv) -> dict[str, list[str]] | None:
    """The environment's `layout`, if that is a dictionary of lists of names."""
    layout = wrapper_attr(env, "layout")
    named = isinstance(layout, dict) and all(
        isinstance(names, list) and all(isinstance(name, str) for name in names) for names in layout.values()
    )
    return layout if named else None


@dataclass(frozen=True)
class EnvFacts:
    """The spaces of one environment, its time limit, how many frames its observations stack, and its layout."""

    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None = None
    frame_stack: int = 1
    layout: dict[str, list[str]] | None = None
    in_tensors: bool = field(default=False, compare=False)  # whether it `steps_in_batches`, or is a simulator
    inferred: bool = False  # whether the actions are those of a log, which may be fewer than its environment has

    @classmethod
    def of(cls, env: gym.Env) -> "EnvFacts":
        stack = env.stack_size if isinstance(env, gym.wrappers.FrameStackObservation) else 1
        return cls(env.observation_space, env.action_space, time_limit(env), stack, _layout(env), steps_in_batches(env))

    @classmethod
    def of_vector(cls, env: VectorEnv) -> "EnvFacts":
        first = first_copy(env)
        spaces, in_tensors = (env.single_observation_space, env.single_action_space), isinstance(env, DeviceVectorEnv)
        limit = env.rules.limit if isinstance(env, DeviceVectorEnv) else native.time_limit(env) or time_limit(first)
        return cls(*spaces, limit, layout=_layout(first), in_tensors=in_tensors)
