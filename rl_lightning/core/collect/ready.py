"""What a user's own vector environment would hide from the boundary, looked for before a run."""

import pickle
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_lightning.core.collect import native
from rl_lightning.core.collect.boundary import Boundary
from rl_lightning.core.collect.scoring import may_change_rewards, task_in
from rl_lightning.envs.wrappers import layers, name_of
from rl_lightning.errors import SettingError, warn
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.nesting import map_nested

_MOST_STEPS = 100


def check_ready(env: VectorEnv, setting: str) -> None:
    base: Any = env.unwrapped
    given, instead = f"The VectorEnv given as {setting}", f"Give {setting} as an id or a function."
    if isinstance(base, SyncVectorEnv) and len({id(each.unwrapped) for each in base.envs}) < base.num_envs:
        raise SettingError(f"{given} holds the same environment twice. Make each anew.", setting)
    if native.is_pool(base) and base.is_async:
        raise SettingError(f"{given} steps only some of its environments at a time. Leave batch_size out.", setting)
    if "autoreset_mode" not in env.metadata:
        warn(f'{given} has no metadata["autoreset_mode"], so it is taken to reset in the step after an episode ends.')
    hides_rewards = native.clips(env)
    if isinstance(base, AsyncVectorEnv):
        with closing(base.env_fns[0]()) as one:
            if _reset_overwrites_last_step(one) and base.autoreset_mode is AutoresetMode.SAME_STEP:
                lost = f"{name_of(one)} reuses its observation or its info, so the last of each episode would be lost"
                raise SettingError(f"{given} resets within the step, and {lost}. {instead}", setting)
            counters = (each for each in layers(one) if type(each).__name__ in ("Monitor", "RecordEpisodeStatistics"))
            hides_rewards = may_change_rewards(next((each.env for each in counters), one), task_in(one))
    if hides_rewards:
        warn(f"{given} may change rewards unseen, and its return is then not the task's own. {instead}")


class _Keeping(gym.Wrapper):
    def step(self, action: Any) -> Any:
        self.latest = self.env.step(action)
        return self.latest


def _reset_overwrites_last_step(env: gym.Env) -> bool:
    """Plays an episode at random through the boundary, which also finds what the workers would cast unseen."""
    checked = Boundary(keeping := _Keeping(env), keeping, "environment")
    actions, rng, (_, report) = actions_of(env.action_space), np.random.default_rng(0), checked.reset(seed=0)
    for _ in range(_MOST_STEPS):
        mask = actions.convert_mask(report["action_mask"], 1) if "action_mask" in report else None
        *_, terminated, truncated, report = checked.step(
            map_nested(lambda batch: batch[0], actions.to_env(actions.random(1, rng, mask)))
        )
        if terminated or truncated:
            break
    sent = pickle.dumps(keeping.latest)
    checked.reset()
    return pickle.dumps(keeping.latest) != sent
