"""A batch of a `TensorEnv`'s episodes."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import Batch
from rl_lightning.core.collect import tensor_attributes
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.core.collect.facts import time_limit
from rl_lightning.core.collect.reading import Misread
from rl_lightning.core.collect.tensor_rules import TensorRules, joined
from rl_lightning.core.collect.vector import Reports, VectorStep
from rl_lightning.devices import CPU
from rl_lightning.envs.tensor import TensorEnv, action_tensor, drawing_from
from rl_lightning.envs.wrappers import name_of
from rl_lightning.errors import Error, SettingError
from rl_lightning.networks import nesting
from rl_lightning.state import State, Stateful

_ON_BATCHES = (
    "A tensor environment's methods get batches of any size. Use torch.where in place of if, and keep what differs "
    "between copies in the state. With compile=False, the traceback shows the line."
)


class TensorVectorEnv(DeviceVectorEnv):
    """Its `episodes` are all that a checkpoint needs."""

    def __init__(self, env: gym.Env, n: int, label: str) -> None:
        assert isinstance(env.unwrapped, TensorEnv)
        super().__init__((env.observation_space, env.action_space), n, name_of(env), label)
        self.envs, self.task, self.pure = [env], env.unwrapped, env.unwrapped.pure
        self.rules = TensorRules(self.task.observation_space, self.task.action_space, time_limit(env))
        self._cap: int | None = None

    def to(self, device: torch.device) -> None:
        self.device = device
        tensor_attributes.move(self.task, device)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        except RuntimeError as error:
            if not isinstance(error, Error):
                error.add_note(_ON_BATCHES)
            raise

    def starts(self, n: int) -> Batch:
        return self.rules.start(self.task, n, self.device)

    def advance(self, episodes: Batch, action: Any, fresh: Batch) -> tuple[Batch, Batch]:
        return self.rules.advance(self.task, episodes, action, fresh)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Reports]:
        """Episode i starts as a single environment does after `reset(seed=seed + i)`."""
        starts, self.np_random = [], np.random.default_rng([seed, self.num_envs])
        self.task.np_random = self.np_random
        with self.running():
            self._require_plain_starts()
            for i in range(self.num_envs):
                with drawing_from(np.random.default_rng(seed + i), self.device):
                    starts.append(self.starts(1))
            self.episodes = joined(starts)
            return self.begun()

    def _require_plain_starts(self) -> None:
        """`initial` is called in every step, so a goal that it kept in an attribute would change in mid-episode."""
        with drawing_from(np.random.default_rng(0), self.device):
            self.starts(1)  # which may fill a cache
            before = tensor_attributes.marks(self.task)
            self.starts(1)
        if self.task.pure and (name := tensor_attributes.first_change(self.task, before, Tensor)):
            raise Misread(f"a new {name} in initial", "Put what belongs to an episode into the state that it returns.")

    def step(self, actions: Any) -> VectorStep:
        with drawing_from(self.np_random, self.device):
            return super().step(actions)

    def cap_episodes(self, steps: int | None) -> None:
        self._cap = steps
        self.rules.limit = min(filter(None, (steps, time_limit(self.envs[0]))), default=None)

    def has(self, name: str) -> bool:
        return hasattr(self.task, name)

    def carry_out(self, command: Command) -> list[Any]:
        """Once, since all episodes share one environment. An attribute that is a tensor stays one."""
        if command.kind == "set" and isinstance(old := getattr(self.task, command.name), Tensor):
            new = torch.as_tensor(command.args[0])
            if not old.is_floating_point() and not torch.equal(new.to(old.dtype).to(new.dtype), new):
                raise SettingError(f"{command.name} is a {old.dtype} tensor, which cannot hold {command.args[0]}.")
            command = command._replace(args=(new.to(old),))
        result = command.apply(self.task)
        self.to(self.device)
        self.cap_episodes(self._cap)  # max_episode_steps may have changed
        return [result]

    def renewed_masks(self) -> Sequence[np.ndarray | None]:
        with self.running():
            self.episodes["legal"] = self.rules.legal(self.task, self.episodes["state"], self.num_envs)
        return list(self.episodes["legal"].numpy(force=True).copy())

    def _checksums(self) -> dict[str, int]:
        return {path: each for path, each in tensor_attributes.checksums(self.task).items() if path != "_np_random"}

    def state_dict(self) -> State:
        own = copy.deepcopy(self.task.state_dict()) if isinstance(self.task, Stateful) else None
        episodes = dict(self.episodes.map(lambda tensor: tensor.to(CPU, copy=True)))
        random = self.np_random.bit_generator.state
        return {"episodes": episodes, "random": random, "own": own, "checksums": self._checksums()}

    def load_state_dict(self, state: State) -> None:
        self.episodes = Batch(state["episodes"]).map(lambda tensor: tensor.to(self.device, copy=True))
        self.np_random.bit_generator.state = state["random"]
        if isinstance(self.task, Stateful) and state["own"] is not None:
            self.task.load_state_dict(state["own"])
            self.to(self.device)
        now = self._checksums()
        self.unrestored = [path for path, saved in state["checksums"].items() if now.get(path) != saved]

    def mixes_copies(self, actions: Any, first_ones: Any) -> bool:
        """Whether the first copy's step changes when all others are like it, as it does after a sum over the batch."""
        outcomes, alike = [], self.episodes.map(lambda tensor: tensor[:1].expand_as(tensor))
        for episodes, taken in ((self.episodes, actions), (alike, first_ones)):
            with self.running(), drawing_from(np.random.default_rng(0), self.device):
                action = action_tensor(taken, self.device)
                own, fresh = (episodes.map(torch.clone) for _ in range(2))
                outcomes.append(nesting.flatten(self.rules.advance(self.task, own, action, fresh)[1].take(0)))
        first, second = outcomes
        return not all(torch.allclose(first[key], second[key], 1e-4, 1e-6, equal_nan=True) for key in first)

    def close_extras(self, **kwargs: Any) -> None:
        self.envs[0].close()
