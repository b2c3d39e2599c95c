"""From an agent's `env` settings to vector environments."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_lightning import parts, trust
from rl_lightning.core.collect import native, registry, simulators
from rl_lightning.core.collect.boundary import Boundary
from rl_lightning.core.collect.facts import EnvFacts, steps_in_batches
from rl_lightning.core.collect.reading import OLD_INTERFACE
from rl_lightning.core.collect.ready import check_ready
from rl_lightning.core.collect.restoring import EpisodeRestorer
from rl_lightning.core.collect.scoring import task_in
from rl_lightning.core.collect.spaces import interchangeable
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.collect.teams import Team, TeamRules
from rl_lightning.core.collect.tensor_vector import TensorVectorEnv
from rl_lightning.core.collect.vector import LeanSyncVectorEnv, PatientAsyncVectorEnv
from rl_lightning.envs.teams import AgentsEnv, TeamEnv
from rl_lightning.envs.wrappers import name_of
from rl_lightning.errors import Error, SettingError, install_hint
from rl_lightning.settings import EnvChoice, Settings, Unsaved
from rl_lightning.state import State

_EXTRA_BY_MODULE = {"Box2D": "box2d", "mujoco": "mujoco", "cv2": "atari"}
_NATIVE = "vector_entry_point"
_made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

Wrapper = Callable[[gym.Env], gym.Env]
Made = TypeVar("Made")


class _SameInstance(SettingError):
    pass


def _require_new(env: Any, setting: str) -> None:
    inner = getattr(env, "unwrapped", env)
    if id(inner) in _made:
        raise _SameInstance(
            f"{setting} returned the same {type(inner).__name__} again. Training and evaluation step copies of their "
            "own, so make the environment inside the function, as in lambda: MyEnv().",
            setting,
        )
    _made[id(inner)] = inner


def _purpose(training: bool) -> str:
    return "training" if training else "evaluation"


def _not_an_env(made: Any) -> str:
    kinds = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(made).__mro__}
    if "gymnasium.VectorEnv" in kinds:
        return f' For a function that takes num_envs and returns a VectorEnv, set vectorization_mode="{_NATIVE}".'
    if "stable_baselines3.VecEnv" in kinds:
        return " Give what makes one environment, with n_envs."
    if hasattr(made, "possible_agents"):
        return " Give its class, or a function that makes one, since training and evaluation step copies of their own."
    if simulators.steps_a_batch(made):
        return f" {simulators.AS_SIMULATOR}"
    return f" {OLD_INTERFACE}" if hasattr(made, "step") else ""


@dataclass(frozen=True)
class EnvSource:
    """How to make environments: from an id, a function or class, or a ready vector environment."""

    env: Any
    kwargs: Settings = field(default_factory=dict)
    wrappers: Sequence[Wrapper] = ()
    vectorization_mode: str = "sync"
    watched: bool = False
    setting: str = "env"  # which errors point to
    eval_n_envs: int | None = None
    team: TeamRules | None = None  # if each environment becomes a `Team`, after its wrappers
    camera: Wrapper | None = None  # the outermost wrapper
    optional: bool = False  # whether `env` may be `None`

    def __post_init__(self) -> None:
        if self.env is None and not self.optional:
            raise SettingError('An agent needs an environment, such as env="CartPole-v1".')
        if inspect.ismodule(self.env):
            vars(self)["env"] = self.env.__name__
        if isinstance(self.env, str) and trust.env_id(self.env).startswith(native.POOL):
            vars(self)["vectorization_mode"] = _NATIVE
        trust.require(*self.wrappers if isinstance(self.wrappers, Sequence) else ())
        vars(self)["env"] = simulators.as_vector(self.env, _purpose(self.setting == "env"))
        if isinstance(self.env, gym.Env) and not self.ready and not simulators.steps_a_batch(self.env):
            raise SettingError(
                "env must be an id, a function that returns an Env, or a VectorEnv. One Env cannot serve both "
                "training and evaluation: pass env=lambda: MyEnv()."
            )
        if not self.ready and not callable(self.env) and (hint := _not_an_env(self.env)):
            raise SettingError(f"{self.setting} cannot be a {type(self.env).__name__}.{hint}", self.setting)
        if self.ready and (self.kwargs or self.wrappers):
            raise SettingError("env_kwargs and wrappers cannot apply to a ready VectorEnv. Build it with them.")
        if self.vectorization_mode == _NATIVE and self.wrappers:
            raise SettingError(f'A native vector environment takes no wrappers, as {_NATIVE} or envpool. Use "sync".')
        if self.team is not None and not self.recorded:
            raise SettingError(
                "A team needs single environments, not a ready or native vector of them. "
                'Give an id, a class or a function, with n_envs and vectorization_mode "sync" or "async".',
                self.setting,
            )

    def __getstate__(self) -> State:
        return vars(self) | {"registered": registry.pack()}

    def __setstate__(self, state: State) -> None:
        registry.receive(state.pop("registered", {}), state["env"])
        vars(self).update(state)

    @property
    def ready(self) -> bool:
        """Whether the user made the vector environment, and so closes it."""
        return isinstance(self.env, VectorEnv)

    @property
    def recorded(self) -> bool:
        """Whether training's environments are single ones that the library makes, and so can wrap."""
        return not self.ready and self.vectorization_mode != _NATIVE

    @property
    def shown(self) -> bool:
        """Whether someone watches, or films, its episodes."""
        return self.watched or (isinstance(self.kwargs, dict) and self.kwargs.get("render_mode") is not None)

    @property
    def samples_live(self) -> bool:
        """Whether `sample` gives an environment that training steps."""
        return self.ready and not isinstance(self.env.unwrapped, AsyncVectorEnv)

    @contextmanager
    def sample(self, reset: bool = False) -> Iterator[gym.Env | VectorEnv]:
        """An environment whose methods can be asked. It is not to be stepped. Only a new one is `reset`."""
        vector = self.env.unwrapped if self.ready else None
        if self.samples_live:
            yield vector.envs[0] if isinstance(vector, SyncVectorEnv) else self.env
            return
        with closing(vector.env_fns[0]() if vector else self.make() if self.recorded else self.make_vector(1)) as env:
            if reset:
                with isolated_randomness():
                    env.reset(seed=0)
            yield env

    def _guarded(self, make: Callable[[], Made]) -> Made:
        if self.env is None:
            raise SettingError(
                "This agent learned from a log, and has no environment. Give it one as env. To judge it on a log, use "
                "`test --demonstrations`, or rl_lightning.evaluate_offline."
            )
        for setting in (self.env, self.kwargs, self.wrappers):
            if isinstance(setting, Unsaved):
                setting()
        try:
            if isinstance(self.env, str):
                registry.register(self.env)
            return make()
        except Error:
            raise
        except (gym.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
            if isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv) and registry.unpack():
                return self._guarded(make)
            missing = error if isinstance(error, ImportError) else error.__cause__
            module = str(missing.name).partition(".")[0] if isinstance(missing, ImportError) else ""
            extra = _EXTRA_BY_MODULE.get(module)
            reason = f"it needs the extra {extra}. {install_hint(extra)}" if extra else str(error)
            if isinstance(error, gym.error.NameNotFound) and ":" not in str(self.env):
                reason += f" If a module of yours registers it, write MODULE:{self.env}."
            raise SettingError(f"Cannot make the environment {self.env!r}: {reason}", self.setting) from error

    def _make(self) -> tuple[gym.Env, gym.Env]:
        """An environment, and the task inside it. An id or a class names the task; a function may add wrappers."""
        if names_task := isinstance(self.env, str) and not registry.is_path(self.env):
            # The boundary's own checks name the environment and step; Gymnasium's would only warn beside them.
            env = gym.make(trust.env_id(self.env), **{"disable_env_checker": True, **self.kwargs})
            if type(env) is gym.wrappers.TimeLimit and type(env.env) is gym.wrappers.OrderEnforcing:
                env.env = env.env.env  # the collector always resets first, and this check slows a cheap step by a tenth
        else:
            factory = registry.at_path(self.env) if isinstance(self.env, str) else parts.factory("env", self.env)
            env, names_task = factory(**self.kwargs), inspect.isclass(getattr(factory, "func", factory))
        team = hasattr(env, "possible_agents")  # PettingZoo's
        if not team and (isinstance(env, VectorEnv) or not isinstance(env, gym.Env)):
            raise SettingError(f"env must return a gymnasium.Env, not a {type(env).__name__}.{_not_an_env(env)}")
        if simulators.steps_a_batch(env):
            env.close()
            raise SettingError(f"{name_of(env)} is no single environment. {simulators.AS_SIMULATOR}", self.setting)
        _require_new(env, self.setting)
        if team:
            env = TeamEnv(env) if self.team is None else AgentsEnv(env)
        task = env if names_task else task_in(env)
        for wrapper in self.wrappers:
            env = parts.factory("Each entry of wrappers", wrapper)(env)
            if not isinstance(env, gym.Env):
                raise SettingError(f"Each entry of wrappers must return a gymnasium.Env, not a {type(env).__name__}.")
        if lacking := [name for name in ("observation_space", "action_space") if not hasattr(env, name)]:
            raise SettingError(f"{name_of(env)} has no {lacking[0]}. Set it in the constructor.", self.setting)
        env = env if self.team is None else Team(env, self.team)
        return env if self.camera is None else self.camera(env), task

    def make(self) -> gym.Env:
        return self._guarded(self._make)[0]

    def _make_copy(
        self, i: int, made: tuple[gym.Env, gym.Env] | None = None, *, training: bool, edits: tuple[str, ...]
    ) -> gym.Env:
        env = Boundary(*made or self._guarded(self._make), f"{_purpose(training)} environment {i}")
        return EpisodeRestorer(env, edits, self.vectorization_mode == "async") if training else env

    def _make_native(self, n: int, training: bool) -> VectorEnv:
        if isinstance(self.env, str):
            return simulators.as_vector(
                native.make(trust.env_id(self.env), n, self.kwargs, training), _purpose(training)
            )
        factory = parts.factory("env", self.env)
        single = (
            inspect.isclass(factory)
            and not issubclass(factory, VectorEnv)
            and "num_envs" not in inspect.signature(factory).parameters
        )
        env = None if single else simulators.as_vector(factory(num_envs=n, **self.kwargs), _purpose(training))
        if not isinstance(env, VectorEnv) or env.num_envs != n:
            raise SettingError(f'With "{_NATIVE}", env must make a VectorEnv of num_envs environments. Use "sync".')
        _require_new(env, self.setting)
        return env

    def make_vector(
        self, n: int, restorable: bool = False, edits: tuple[str, ...] = (), entropy: Sequence[int] = ()
    ) -> VectorEnv:
        """`n` environments, or the ready vector environment.

        Args:
            n: How many.
            restorable: They are training's, and so each sits inside an `EpisodeRestorer`.
            edits: For those.
            entropy: Seeds the global random streams of worker processes.
        """
        if self.ready:
            return self.env
        if self.vectorization_mode == _NATIVE:
            return self._guarded(lambda: self._make_native(n, restorable))
        make = functools.partial(self._make_copy, training=restorable, edits=edits)
        if self.vectorization_mode == "async":
            return PatientAsyncVectorEnv(make, n, entropy)
        first = self._guarded(self._make)
        if steps_in_batches(first[0]) and not self.shown and not edits:
            return TensorVectorEnv(first[0], n, _purpose(restorable))
        with ExitStack() as opened:
            copies = [opened.enter_context(make(0, first))]
            try:
                copies.extend(opened.enter_context(make(i)) for i in range(1, n))
                vector = LeanSyncVectorEnv(copies)
            except Exception as error:
                if len(copies) == n or isinstance(error, _SameInstance):
                    raise
                setting = "n_envs" if restorable else "eval_n_envs"
                failure = f"Only {len(copies)} of {n} copies of the environment could be opened ({error!r})."
                raise SettingError(f"{failure} Lower {setting}.", setting) from error
            opened.pop_all()
        return vector

    def owning(self, env: VectorEnv) -> AbstractContextManager[VectorEnv]:
        """Closes what `make_vector` gave, unless that is the user's own."""
        return nullcontext(env) if self.ready else closing(env)

    def inspect(self) -> EnvFacts:
        """What can be learned of the environment without stepping it."""
        if self.ready:
            return EnvFacts.of_vector(self.env)
        with self.sample() as env:
            if isinstance(env, VectorEnv):
                return EnvFacts.of_vector(env)
            if "<NormalizeObservation" in str(env):
                warnings.warn(
                    "NormalizeObservation keeps its statistics outside the checkpoint, so evaluation and a loaded "
                    "agent would see other inputs. Use normalize_observations=True instead.",
                    stacklevel=1,
                )
            return EnvFacts.of(env)

    def check(self) -> EnvFacts:
        """`inspect`, and refuse a ready vector environment that would be misread."""
        if self.ready and not isinstance(self.env, simulators.Simulator):
            with isolated_randomness():
                check_ready(self.env, self.setting)
        return self.inspect()

    @functools.cached_property
    def _like_singles(self) -> bool:
        """Whether a native vector environment has a single version with the same spaces. ALE's has not."""
        try:
            single, own = replace(self, vectorization_mode="sync").inspect(), self.inspect()
        except SettingError:
            return False
        alike = interchangeable(single.observation_space, own.observation_space, bounds=False)
        return alike and interchangeable(single.action_space, own.action_space, bounds=True)

    def for_evaluation(
        self, env: EnvChoice | None, kwargs: Settings | None, wrappers: Sequence[Wrapper] | None = None
    ) -> "EnvSource":
        """The source of evaluation environments, given `eval_env`, `eval_env_kwargs` and `eval_wrappers`."""
        if isinstance(env, VectorEnv):
            if simulators.as_given(env) is simulators.as_given(self.env):
                raise SettingError("eval_env must not be the very environment that training steps.")
            return EnvSource(env, kwargs or {}, wrappers or (), setting="eval_env", team=self.team)
        if env is None and self.ready:
            return self._copy_of_ready().for_evaluation(None, kwargs, wrappers)
        wrappers = self.wrappers if wrappers is None else wrappers
        alike = env is None or (isinstance(env, str) and isinstance(self.env, str))
        stays_native = self.vectorization_mode == _NATIVE and alike and not wrappers and not self._like_singles
        how: Settings = {"wrappers": wrappers, "vectorization_mode": _NATIVE if stays_native else "sync"}
        if env is not None:
            return replace(self, env=env, kwargs=kwargs or {}, setting="eval_env", **how)
        if isinstance(kwargs, Unsaved) or isinstance(self.kwargs, Unsaved):
            return replace(self, kwargs=kwargs or self.kwargs, **how)
        return replace(self, kwargs={**self.kwargs, **(kwargs or {})}, **how)

    def _copy_of_ready(self) -> "EnvSource":
        vector, spec = self.env, self.env.spec
        if native.is_pool(vector):
            return replace(self, env=functools.partial(native.copy_pool, vector), vectorization_mode=_NATIVE)
        if isinstance(vector, SyncVectorEnv | AsyncVectorEnv):
            copy = vector.env_fns[0]()
            if all(copy.unwrapped is not env.unwrapped for env in getattr(vector, "envs", ())):
                copy.close()
                return replace(self, env=vector.env_fns[0], vectorization_mode="sync")
        elif vector.unwrapped is vector and spec is not None:
            own = {k: v for k, v in spec.kwargs.items() if k not in ("num_envs", "vectorization_mode")}
            return replace(self, env=spec.id, kwargs=own, vectorization_mode=_NATIVE)
        raise SettingError(
            "Evaluation needs environments of its own, and this ready VectorEnv cannot be copied. "
            "Pass eval_env, or eval_episodes=0."
        )
