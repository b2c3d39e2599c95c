"""Gymnasium's vector environments, fitted for training: a leaner synchronous step, and workers that outlast Ctrl-C."""

import atexit
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rl_lightning.errors import TrainingError
from rl_lightning.state import State

_GRACE_SECONDS = 120

VectorStep = tuple[Any, np.ndarray, np.ndarray, np.ndarray, State]


class LeanSyncVectorEnv(SyncVectorEnv):
    """Steps like a same-step `SyncVectorEnv`, without its copies and dispatch where observations are plain arrays."""

    def __init__(self, make: Callable[[], gym.Env], n: int) -> None:
        super().__init__([make] * n, autoreset_mode=AutoresetMode.SAME_STEP)
        space = self.single_observation_space
        self._shape, self._dtype = None if space.shape is None else (n, *space.shape), space.dtype
        self._steps = [env.step for env in self.envs]

    def step(self, actions: np.ndarray) -> VectorStep:
        if self._shape is None:
            return super().step(actions)
        n, observations = self.num_envs, np.empty(self._shape, self._dtype)
        rewards, terminations, truncations = np.empty(n), np.zeros(n, bool), np.zeros(n, bool)
        infos: State = {}
        for i, step in enumerate(self._steps):
            observation, rewards[i], terminated, truncated, info = step(actions[i])
            if terminated or truncated:
                terminations[i], truncations[i] = terminated, truncated
                # A copy, since an environment may write its next observation into the same array.
                infos = self._add_info(infos, {"final_obs": np.array(observation), "final_info": info}, i)
                observation, info = self.envs[i].reset()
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

    def step(self, actions: np.ndarray) -> VectorStep:
        with self._noticing_deaths():
            return super().step(actions)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple:
        with self._noticing_deaths():
            return super().call(name, *args, **kwargs)

    @contextmanager
    def _noticing_deaths(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            if any(pipe is None for pipe in self.parent_pipes):  # the environment's own exception
                raise
            wait([worker.sentinel for worker in self.processes], timeout=5)
            for i, worker in enumerate(self.processes):
                worker.join(0.1)
                if worker.exitcode is not None:
                    raise TrainingError(f"The process of environment {i} died with status {worker.exitcode}.") from None
            raise

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        atexit.unregister(self.close)
        if not terminate and self._state.value == "default" and all(worker.is_alive() for worker in self.processes):
            super().close_extras(timeout)
            return
        for worker in self.processes:  # after a fault, they may never answer
            worker.kill()
            worker.join()
