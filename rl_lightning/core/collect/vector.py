"""The library's vector environments: Gymnasium's, with a leaner step, and with workers that outlast Ctrl-C."""

import atexit
import functools
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.reading import Report
from rl_lightning.core.collect.streams import seed_streams
from rl_lightning.errors import Error, TrainingError
from rl_lightning.networks.nesting import map_nested

_GRACE_SECONDS = 120

# By environment, where there is something to report. If an episode ended and the next began in one step, the report
# is that of the reset, and also holds the last observation as "final_obs" and the step's report as "final_info".
Reports = dict[Any, Report]
VectorStep = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Reports]


class Copies(Protocol):
    """What a collector steps. Every array that it returns is new, and fits its space."""

    resets_next_step: bool

    @property
    def name(self) -> str: ...
    def reset(self, *, seed: int) -> tuple[Any, Reports]: ...
    def step(self, actions: Any) -> VectorStep: ...
    def report_whole_info(self) -> None: ...
    def task_returns(self) -> Sequence[float | None]: ...
    def has(self, name: str) -> bool: ...
    def carry_out(self, command: Command) -> list[Any]: ...
    def renewed_masks(self) -> Sequence[np.ndarray | None]: ...


class OwnCopies:
    """`Copies` for a vector of environments that each sit inside a `Boundary`."""

    resets_next_step = False
    call: Callable[..., tuple[Any, ...]]

    @property
    def name(self) -> str:
        return self.call("task_name")[0]

    def _add_info(self, reports: Reports, report: Report, i: int) -> Reports:
        """In place of Gymnasium's batching, which gives each key the type and shape of its first value."""
        if report:
            reports[i] = report
        return reports

    def report_whole_info(self) -> None:
        self.call("report_whole_info")

    def task_returns(self) -> Sequence[float | None]:
        return self.call("task_return_so_far")

    def has(self, name: str) -> bool:
        return all(self.call("has_beneath", name))

    def carry_out(self, command: Command) -> list[Any]:
        return list(self.call("carry_out", command))

    def renewed_masks(self) -> Sequence[np.ndarray | None]:
        return self.call("renewed_mask")


class LeanSyncVectorEnv(OwnCopies, SyncVectorEnv):
    """Steps like a same-step `SyncVectorEnv`, without its copies and dispatch."""

    def __init__(self, envs: list[gym.Env]) -> None:
        super().__init__([lambda env=env: env for env in envs], autoreset_mode=AutoresetMode.SAME_STEP)
        space = self.single_observation_space
        self._shape, self._dtype = None if space.shape is None else (self.num_envs, *space.shape), space.dtype
        self._nested_actions = self.single_action_space.shape is None

    def step(self, actions: Any) -> VectorStep:
        if self._nested_actions:
            actions = list(iterate(self.action_space, actions))
        n = self.num_envs
        observations: Any = [None] * n if self._shape is None else np.empty(self._shape, self._dtype)
        rewards, terminations, truncations = np.empty(n), np.zeros(n, bool), np.zeros(n, bool)
        reports: Reports = {}
        for i, env in enumerate(self.envs):
            observation, rewards[i], terminated, truncated, report = env.step(actions[i])
            if terminated or truncated:
                terminations[i], truncations[i] = terminated, truncated
                final = {"final_obs": observation, "final_info": report}
                observation, report = env.reset()
                reports[i] = final | report
            elif report:
                reports[i] = report
            observations[i] = observation
        if self._shape is None:
            observations = map_nested(lambda *rows: np.array(rows), *observations)
        return observations, rewards, terminations, truncations, reports


def _make_in_worker(make: Callable[[int], gym.Env], i: int, trainer: int, entropy: Sequence[int]) -> gym.Env:
    if os.getpid() != trainer:  # Gymnasium also makes one in the trainer's process, for its spaces
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
        if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # SLURM's notice
        seed_streams(*entropy, i)
    return make(i)


class PatientAsyncVectorEnv(OwnCopies, AsyncVectorEnv):
    """Workers that leave signals to the trainer, which still needs them to finish the round and save."""

    def __init__(self, make: Callable[[int], gym.Env], n: int, entropy: Sequence[int]) -> None:
        """`make` gets each worker's number. That and `entropy` seed the worker's global random streams."""
        makers = [functools.partial(_make_in_worker, make, i, os.getpid(), entropy) for i in range(n)]
        with self._noticing_deaths():
            super().__init__(makers, autoreset_mode=AutoresetMode.SAME_STEP)
            self.task = self.name  # which a worker that hangs could not tell
        atexit.register(self.close)

    def reset(self, **kwargs: Any) -> tuple[Any, Reports]:
        with self._noticing_deaths():
            return super().reset(**kwargs)

    def step(self, actions: Any) -> VectorStep:
        with self._noticing_deaths():
            return super().step(actions)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple:
        with self._noticing_deaths():
            return AsyncVectorEnv.call(self, name, *args, **kwargs)

    def _raise_if_errors(self, successes: Any) -> None:
        """Gymnasium shows a worker's traceback in warnings. The library's own errors need none."""
        if all(successes):
            return
        try:
            with warnings.catch_warnings(record=True) as caught:
                super()._raise_if_errors(successes)
        except Exception as error:
            for each in () if isinstance(error, Error) else caught:
                warnings.showwarning(each.message, each.category, each.filename, each.lineno)
            raise

    @contextmanager
    def _noticing_deaths(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            pipes = getattr(self, "parent_pipes", [None])
            if any(pipe is None for pipe in pipes):  # the environment's own exception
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
