"""From an agent's `env` settings to vector environments."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_lightning import parts, trust
from rl_lightning.core.collect.restoring import EpisodeRestorer
from rl_lightning.core.collect.vector import LeanSyncVectorEnv, PatientAsyncVectorEnv
from rl_lightning.envs.teams import TeamEnv
from rl_lightning.errors import Error, SettingError, install_hint, require_extra
from rl_lightning.settings import EnvChoice, Settings, Unsaved

# Packages that register ids when imported: a pattern for those ids, and the extra that installs the package.
_FARAMA = {
    "ale_py": (r"ALE/|\w+NoFrameskip-", "atari"),
    "minigrid": (r"MiniGrid-|BabyAI-", "minigrid"),
    "gymnasium_robotics": (r"Fetch|Hand|AdroitHand|PointMaze|AntMaze|FrankaKitchen", "robotics"),
}
_EXTRA_BY_MODULE = {"Box2D": "box2d", "mujoco": "mujoco", "cv2": "atari"}

Wrapper = Callable[[gym.Env], gym.Env]
Made = TypeVar("Made", gym.Env, VectorEnv)


def _register(env_id: str) -> None:
    for package, (pattern, extra) in _FARAMA.items():
        if env_id not in gym.registry and re.match(pattern, env_id):
            require_extra(package, extra, env_id)


@dataclass(frozen=True)
class EnvSource:
    """How to make environments: from an id, a function or class, or a ready vector environment."""

    env: Any
    kwargs: Settings = field(default_factory=dict)
    wrappers: Sequence[Wrapper] = ()
    vectorization_mode: str = "sync"
    watched: bool = False
    setting: str = "env"  # which errors point to

    def __post_init__(self) -> None:
        if self.env is None:
            raise SettingError('An agent needs an environment, such as env="CartPole-v1".')
        if isinstance(self.env, str):
            trust.env_id(self.env)
        trust.require(*self.wrappers if isinstance(self.wrappers, Sequence) else ())
        if isinstance(self.env, gym.Env):
            raise SettingError(
                "env must be an id, a function that returns an Env, or a VectorEnv. One Env cannot serve both "
                "training and evaluation: pass env=lambda: MyEnv()."
            )
        if self.ready and (self.kwargs or self.wrappers):
            raise SettingError("env_kwargs and wrappers cannot apply to a ready VectorEnv. Build it with them.")
        if self.vectorization_mode == "vector_entry_point" and (self.wrappers or not isinstance(self.env, str)):
            raise SettingError('vectorization_mode="vector_entry_point" needs an id and no wrappers. Use "sync".')

    @property
    def ready(self) -> bool:
        """Whether the user made the vector environment, and so closes it."""
        return isinstance(self.env, VectorEnv)

    @property
    def recorded(self) -> bool:
        """Whether training's environments are single ones that the library makes, and so can wrap."""
        return not self.ready and self.vectorization_mode != "vector_entry_point"

    @property
    def shown(self) -> bool:
        """Whether someone watches, or films, its episodes."""
        return self.watched or (isinstance(self.kwargs, dict) and self.kwargs.get("render_mode") is not None)

    @contextmanager
    def sample(self) -> Iterator[gym.Env | VectorEnv]:
        """An environment whose methods can be asked. It is not to be stepped."""
        vector = self.env.unwrapped if self.ready else None
        if vector is not None and not isinstance(vector, AsyncVectorEnv):
            yield vector.envs[0] if isinstance(vector, SyncVectorEnv) else self.env
            return
        with closing(vector.env_fns[0]() if vector else self.make() if self.recorded else self.make_vector(1)) as env:
            yield env

    def _guarded(self, make: Callable[[], Made]) -> Made:
        for setting in (self.env, self.kwargs, self.wrappers):
            if isinstance(setting, Unsaved):
                setting()
        try:
            if isinstance(self.env, str):
                _register(self.env)
            return make()
        except Error:
            raise
        except (gym.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
            missing = error if isinstance(error, ImportError) else error.__cause__
            module = str(missing.name).partition(".")[0] if isinstance(missing, ImportError) else ""
            extra = _EXTRA_BY_MODULE.get(module)
            reason = f"it needs the extra {extra}. {install_hint(extra)}" if extra else str(error)
            if isinstance(error, gym.error.NameNotFound) and re.fullmatch(r"\w+(\.\w+)+", str(self.env)):
                reason = f"no such id. For a class, write {{class_path: {self.env}}}."
            elif isinstance(error, gym.error.NameNotFound) and ":" not in str(self.env):
                reason += f" If a module of yours registers it, write MODULE:{self.env}."
            raise SettingError(f"Cannot make the environment {self.env!r}: {reason}", self.setting) from error

    def _make(self) -> gym.Env:
        if isinstance(self.env, str):
            # The collector's own checks name the environment and step; Gymnasium's would only warn beside them.
            env = gym.make(trust.env_id(self.env), **{"disable_env_checker": True, **self.kwargs})
            if type(env) is gym.wrappers.TimeLimit and type(env.env) is gym.wrappers.OrderEnforcing:
                env.env = env.env.env  # the collector always resets first, and this check slows a cheap step by a tenth
        else:
            env = parts.factory("env", self.env)(**self.kwargs)
        if hasattr(env, "possible_agents"):  # PettingZoo's
            env = TeamEnv(env)
        if not isinstance(env, gym.Env):
            raise SettingError(f"env must return a gymnasium.Env, not a {type(env).__name__}.")
        for wrapper in self.wrappers:
            env = parts.factory("Each entry of wrappers", wrapper)(env)
        return env

    def make(self) -> gym.Env:
        return self._guarded(self._make)

    def make_vector(self, n: int, restorable: bool = False, edits: tuple[str, ...] = ()) -> VectorEnv:
        """`n` environments, each inside an `EpisodeRestorer` if `restorable`; or the ready vector environment."""
        if self.ready:
            return self.env
        if self.vectorization_mode == "vector_entry_point":
            return self._guarded(lambda: gym.make_vec(trust.env_id(self.env), n, "vector_entry_point", **self.kwargs))
        kind = PatientAsyncVectorEnv if self.vectorization_mode == "async" else LeanSyncVectorEnv
        return kind((lambda: EpisodeRestorer(self.make(), edits)) if restorable else self.make, n)

    def inspect(self) -> "EnvFacts":
        """What can be learned of the environment without stepping it."""
        if self.ready:
            return EnvFacts.of_vector(self.env)
        if self.vectorization_mode == "vector_entry_point":
            with closing(self.make_vector(1)) as vector:
                return EnvFacts.of_vector(vector)
        with closing(self.make()) as env:
            if "<NormalizeObservation" in str(env):
                warnings.warn(
                    "NormalizeObservation keeps its statistics outside the checkpoint, so evaluation and a loaded "
                    "agent would see other inputs. Use normalize_observations=True instead.",
                    stacklevel=1,
                )
            stack = env.stack_size if isinstance(env, gym.wrappers.FrameStackObservation) else 1
            return EnvFacts(env.observation_space, env.action_space, _time_limit(env), stack, _layout(env))

    def for_evaluation(self, env: EnvChoice | None, kwargs: Settings | None) -> "EnvSource":
        """The source of evaluation environments, given the settings `eval_env` and `eval_env_kwargs`."""
        if isinstance(env, VectorEnv):
            if env is self.env:
                raise SettingError("eval_env must not be the very environment that training steps.")
            return EnvSource(env, kwargs or {})
        if env is not None:
            return EnvSource(env, kwargs or {}, self.wrappers, setting="eval_env")
        if not self.ready:
            if isinstance(kwargs, Unsaved) or isinstance(self.kwargs, Unsaved):
                return replace(self, kwargs=kwargs or self.kwargs)
            single = self.vectorization_mode != "vector_entry_point" or gym.spec(self.env).entry_point is not None
            mode = "sync" if single else self.vectorization_mode
            return replace(self, kwargs={**self.kwargs, **(kwargs or {})}, vectorization_mode=mode)
        vector, spec = self.env, self.env.spec
        if isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and not kwargs:
            copy = vector.env_fns[0]()
            if all(copy.unwrapped is not env.unwrapped for env in getattr(vector, "envs", ())):
                copy.close()
                return EnvSource(vector.env_fns[0])
        elif vector.unwrapped is vector and spec is not None and spec.entry_point is not None:
            own = {k: v for k, v in spec.kwargs.items() if k not in ("num_envs", "vectorization_mode")}
            return EnvSource(functools.partial(gym.make, spec.id), {**own, **(kwargs or {})})
        raise SettingError(
            "Evaluation needs environments of its own, and this ready VectorEnv cannot be copied. "
            "Pass eval_env, or eval_episodes=0."
        )


def _time_limit(env: gym.Env | None) -> int | None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None


def _layout(env: gym.Env | VectorEnv) -> dict[str, list[str]] | None:
    """The environment's `layout`, if that is a dictionary of lists of names."""
    layout = getattr(getattr(env, "unwrapped", None), "layout", None)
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

    @classmethod
    def of_vector(cls, env: VectorEnv) -> "EnvFacts":
        first = getattr(env.unwrapped, "envs", [None])[0]
        limit = env.spec.max_episode_steps if env.spec else _time_limit(first)
        return cls(env.single_observation_space, env.single_action_space, limit, layout=_layout(first or env))
