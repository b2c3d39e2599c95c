"""The vector environments of envpool and ALE, which can clip rewards and end episodes where no wrapper sees it."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rl_lightning.envs.interface import Options
from rl_lightning.errors import SettingError, require_extra, suggest
from rl_lightning.settings import Settings

POOL = "envpool/"  # before the name of one of envpool's tasks
# By package, the setting that clips rewards to ±1, and its default.
_CLIPPING = {"ale_py": ("reward_clipping", True), "envpool": ("reward_clip", False)}


class EnvPool(VectorEnv):
    """A pool takes its seed when it is made, so a seeded reset makes a new one."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make
        self._open(0)

    def _open(self, seed: int) -> None:
        self.pool = self._make(seed % (2**31 - 2**20))  # each copy adds its number, within int32
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, on the precision of the pool's bounds
            for name in ("num_envs", "metadata", "single_observation_space", "single_action_space"):
                setattr(self, name, getattr(self.pool, name))

    def reset(self, *, seed: Any = None, options: Options | None = None) -> Any:
        if seed is not None:
            self.pool.close()
            self._open(seed)
        return self.pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()


def is_pool(env: object) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def _make_pool(task: str, n: int, kwargs: Settings) -> VectorEnv:
    envpool = require_extra("envpool", "envpool", f"{POOL}{task}")
    if task not in (tasks := envpool.list_all_envs()):
        raise SettingError(f"envpool has no task {task!r}.{suggest(task, tasks)}", "env")
    if kwargs.keys() & {"seed", "num_envs", "batch_size"}:
        raise SettingError("Leave seed, num_envs and batch_size out of env_kwargs. The run's seed and n_envs set them.")
    return EnvPool(lambda seed: envpool.make_gymnasium(task, num_envs=n, seed=seed, **kwargs))


def copy_pool(pool: Any, num_envs: int, **kwargs: Any) -> VectorEnv:
    """A pool with the settings of a ready one."""

    def make(seed: int) -> VectorEnv:
        own = {"num_envs": num_envs, "batch_size": num_envs, "seed": seed, "env_seed": []}
        config = pool.spec.config._asdict()
        whole = {name: False for name in ("reward_clip", "episodic_life") if name in config}
        return type(pool)(type(pool.spec)(pool.spec.config._replace(**whole | kwargs | own)))

    return EnvPool(make)


def time_limit(env: VectorEnv) -> int | None:
    base: Any = env.unwrapped.pool if isinstance(env.unwrapped, EnvPool) else env.unwrapped
    limit = (base.spec.config if is_pool(base) else base.spec).max_episode_steps if base.spec else None
    return None if limit is None or limit >= 2**31 - 1 else limit


def clips(env: VectorEnv) -> bool:
    """Whether a ready vector environment clips its rewards itself."""
    base: Any = env.unwrapped
    package = "envpool" if is_pool(base) else type(base).__module__.partition(".")[0]
    name, default = _CLIPPING.get(package, ("", False))
    return bool(name) and (base.spec.config._asdict() if is_pool(base) else getattr(base.spec, "kwargs", {})).get(
        name, default
    )


def make(env_id: str, n: int, kwargs: Settings, training: bool) -> VectorEnv:
    """A task's own vector version. Clipping becomes a wrapper, and evaluation plays all lives."""
    spec = gym.registry.get(env_id.rpartition(":")[2])
    package = "envpool" if env_id.startswith(POOL) else str(spec and spec.vector_entry_point).partition(".")[0]
    name, default = _CLIPPING.get(package, ("", False))
    clips = kwargs.get(name, default)
    own: Settings = {name: False} if clips else {}
    own |= {"episodic_life": False} if name and not training and kwargs.get("episodic_life") else {}
    if package == "envpool":
        env = _make_pool(env_id.removeprefix(POOL), n, kwargs | own)
    else:
        env = gym.make_vec(env_id, n, "vector_entry_point", **kwargs | own)
    return _Clipped(env) if clips else env


class _Clipped(gym.vector.VectorRewardWrapper):
    def rewards(self, rewards: Any) -> Any:
        return rewards.clip(-1, 1)
