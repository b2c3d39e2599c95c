"""A batch of a `TensorEnv`'s episodes behind NumPy arrays, for evaluation and for agents that act in NumPy."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from rl_lightning.batch import Batch, map_leaves, named_leaves
from rl_lightning.core.collect import reading
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.facts import time_limit
from rl_lightning.core.collect.reading import Misread, Report
from rl_lightning.core.collect.tensor_rules import TensorRules
from rl_lightning.core.collect.vector import Reports, VectorStep
from rl_lightning.envs.tensor import CPU, TensorEnv, action_tensor, drawing_from
from rl_lightning.envs.wrappers import layers, name_of
from rl_lightning.networks import nesting
from rl_lightning.state import State, Stateful

_ADDED_BY_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def steps_in_batches(env: gym.Env) -> bool:
    """Whether it is a tensor environment, with no wrapper or method of its own that needs single steps."""
    *wrappers, inner = layers(env)
    plain = isinstance(inner, TensorEnv) and (type(inner).step, type(inner).reset) == (TensorEnv.step, TensorEnv.reset)
    return plain and all(type(each) in _ADDED_BY_MAKE for each in wrappers)


def attributes_of(env: TensorEnv) -> dict[str, tuple[Any, int]]:
    """Each attribute, and how often it was changed in place, if it is a tensor."""
    return {name: (each, each._version if isinstance(each, Tensor) else 0) for name, each in vars(env).items()}


def changed_attribute(env: TensorEnv, before: dict[str, tuple[Any, int]]) -> str | None:
    now = attributes_of(env).items()
    changed = (
        n for n, (each, version) in now if n not in before or before[n][0] is not each or before[n][1] != version
    )
    return next(changed, None)


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()


class TensorVectorEnv(VectorEnv):
    """`Copies` of a tensor environment. Its `episodes` are all that a checkpoint needs."""

    resets_next_step = False
    episodes: Batch

    def __init__(self, env: gym.Env, n: int, label: str) -> None:
        assert isinstance(env.unwrapped, TensorEnv)
        self.envs, self.task, self.num_envs, self.device = [env], env.unwrapped, n, CPU
        self.name, self._who = name_of(env), f"{label} environment"
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.rules = TensorRules(self.task, time_limit(env))
        self._read = reading.observation_reader(env.observation_space, (n,))
        self._whole_info, self._self_changing = False, False
        self._attributes = attributes_of(self.task)

    def to(self, device: torch.device) -> None:
        self.device, attributes = device, vars(self.task)
        attributes.update({k: v.to(device) for k, v in attributes.items() if isinstance(v, Tensor | torch.nn.Module)})
        self._attributes = attributes_of(self.task)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around calls of the environment's methods."""
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except Misread as error:
            raise error.of(self._who, f"for a batch of {self.name}") from None

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Reports]:
        """Episode i starts as a single environment does after `reset(seed=seed + i)`."""
        starts, self.np_random = [], np.random.default_rng([seed, self.num_envs])
        with self.running():
            for i in range(self.num_envs):
                with drawing_from(np.random.default_rng(seed + i), self.device):
                    starts.append(self.rules.start(self.task, 1, self.device))
            self.episodes = Batch(named_leaves(map_leaves(lambda *rows: torch.cat(rows), *starts)))
            return self.observed(self.episodes), self.reports(self.episodes)

    def step(self, actions: Any) -> VectorStep:
        with self.running(), drawing_from(self.np_random, self.device):
            fresh, action = self.rules.start(self.task, self.num_envs, self.device), action_tensor(actions, self.device)
            self.episodes, outcome = self.rules.advance(self.task, self.episodes, action, fresh)
            reward, terminated, truncated = (_numpy(outcome[name]) for name in ("reward", "terminated", "truncated"))
            reports = self.reports(self.episodes)
            if ended := (terminated | truncated).nonzero()[0].tolist():
                last, last_reports = self.observed(outcome), self.reports(outcome)
                for i in ended:
                    final = nesting.map_nested(lambda rows, i=i: rows[i], last)
                    reports[i] = {**reports.get(i, {}), "final_obs": final, "final_info": last_reports.get(i, {})}
            return self.observed(self.episodes), reward.astype(np.float64), terminated, truncated, reports

    def observed(self, episodes: Batch) -> Any:
        arrays = {key: tensor.numpy(force=True) for key, tensor in named_leaves(episodes["seen"]).items()}
        return self._read(nesting.unflatten(self.single_observation_space, arrays))

    def reports(self, episodes: Batch) -> Reports:
        reports: dict[int, Report] = {i: {"info": {}} for i in range(self.num_envs) if self._whole_info}
        for field, in_report, in_info in (
            ("legal", "action_mask", "action_mask"),
            ("success", "success", "is_success"),
        ):
            for i, row in enumerate(_numpy(episodes[field]) if field in episodes else ()):
                report = reports.setdefault(i, {})
                report[in_report] = report.get("info", {})[in_info] = row if row.ndim else bool(row)
        return reports

    def report_whole_info(self) -> None:
        self._whole_info = True

    def task_returns(self) -> Sequence[float | None]:
        return [None] * self.num_envs

    def cap_episodes(self, steps: int | None) -> None:
        self.rules.limit = min(filter(None, (steps, time_limit(self.envs[0]))), default=None)

    def has(self, name: str) -> bool:
        return hasattr(self.task, name)

    def carry_out(self, command: Command) -> list[Any]:
        """Once, since all episodes share one environment. An attribute that is a tensor stays one."""
        self._self_changing |= changed_attribute(self.task, self._attributes) is not None
        if command.kind == "set" and isinstance(old := getattr(self.task, command.name), Tensor):
            command = command._replace(args=(torch.as_tensor(command.args[0]).to(old),))
        result = command.apply(self.task)
        self.to(self.device)
        return [result]

    def renewed_masks(self) -> Sequence[np.ndarray | None]:
        with self.running():
            self.episodes["legal"] = self.rules.legal(self.task, self.episodes["state"], self.num_envs)
        return list(_numpy(self.episodes["legal"]))

    def state_dict(self) -> Any:
        """`None` if the environment keeps a state in its attributes, and has no `state_dict` to give it."""
        own = copy.deepcopy(self.task.state_dict()) if isinstance(self.task, Stateful) else None
        if own is None and (self._self_changing or changed_attribute(self.task, self._attributes)):
            return None
        episodes = dict(self.episodes.map(lambda tensor: tensor.to(CPU, copy=True)))
        return {"episodes": episodes, "random": self.np_random.bit_generator.state, "own": own}

    def load_state_dict(self, state: State) -> None:
        self.episodes = Batch(state["episodes"]).map(lambda tensor: tensor.to(self.device, copy=True))
        self.np_random.bit_generator.state = state["random"]
        if isinstance(self.task, Stateful) and state["own"] is not None:
            self.task.load_state_dict(state["own"])
            self.to(self.device)

    def close_extras(self, **kwargs: Any) -> None:
        self.envs[0].close()
