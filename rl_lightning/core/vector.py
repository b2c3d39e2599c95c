"""Gymnasium's vector environments, fitted for training: a leaner synchronous step, and workers that outlast Ctrl-C."""

import atexit
import os
import signal
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

_GRACE_SECONDS = 120


class LeanSyncVectorEnv(SyncVectorEnv):
    """Steps like a same-step `SyncVectorEnv`, without its copies and dispatch where observations are plain arrays."""

    def __init__(self, make: Callable[[], gym.Env], n: int) -> None:
        super().__init__([make] * n, autoreset_mode=AutoresetMode.SAME_STEP)
        self._plain = self.single_observation_space.shape is not None

    def step(self, actions: Any) -> Any:
        if not self._plain:
            return super().step(actions)
        n, space = self.num_envs, self.single_observation_space
        observations = np.empty((n, *space.shape), space.dtype)  # type: ignore[misc]
        rewards, terminations, truncations = np.empty(n), np.zeros(n, bool), np.zeros(n, bool)
        infos: dict[str, Any] = {}
        for i, env in enumerate(self.envs):
            observation, rewards[i], terminated, truncated, info = env.step(actions[i])
            if terminated or truncated:
                terminations[i], truncations[i] = terminated, truncated
                # A copy, since an environment may write its next observation into the same array.
                infos = self._add_info(infos, {"final_obs": np.array(observation), "final_info": info}, i)
                observation, info = env.reset()
            observations[i] = observation
            if info:
                infos = self._add_info(infos, info, i)
        return observations, rewards, terminations, truncations, infos


class PatientAsyncVectorEnv(AsyncVectorEnv):
    """Workers that leave signals to the trainer, which still needs them to finish the round and save."""

    def __init__(self, make: Callable[[], gym.Env], n: int) -> None:
        trainer = os.getpid()

        def make_in_worker() -> gym.Env:
            if os.getpid() != trainer:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
            return make()

        super().__init__([make_in_worker] * n, autoreset_mode=AutoresetMode.SAME_STEP)
        atexit.register(self.close)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        atexit.unregister(self.close)
        if not terminate and self._state.value == "default" and all(worker.is_alive() for worker in self.processes):
            super().close_extras(timeout)
            return
        for worker in self.processes:  # after a fault, they may never answer
            worker.kill()
            worker.join()
