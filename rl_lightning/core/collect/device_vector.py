"""The base of vector environments whose episodes are tensors. For evaluation and NumPy's agents, it gives arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from rl_lightning.batch import Batch, as_arrays, named_leaves
from rl_lightning.core.collect import reading
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.reading import Misread, Report
from rl_lightning.core.collect.tensor_rules import TensorRules
from rl_lightning.core.collect.vector import Reports, VectorStep
from rl_lightning.devices import CPU, read_together
from rl_lightning.envs.tensor import action_tensor
from rl_lightning.networks import nesting


class DeviceVectorEnv(VectorEnv):
    """`Copies` that reset within the step. Its `episodes` are what `TensorRules` describes."""

    resets_next_step = False
    pure = False  # whether its step can be compiled
    episodes: Batch
    rules: TensorRules
    unrestored: Sequence[str] = ()  # the attributes that differ from those of the state that was loaded

    def __init__(self, spaces: tuple[gym.Space, gym.Space], n: int, name: str, label: str) -> None:
        self.num_envs, self.device, self.name, self._who = n, CPU, name, f"{label} environment"
        self.single_observation_space, self.single_action_space = spaces
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._read = reading.observation_reader(self.single_observation_space, (self.num_envs,))
        self._whole_info = False

    def to(self, device: torch.device) -> None:
        self.device = device

    def starts(self, n: int) -> Batch:
        """`n` episodes at their starts, for `advance`."""
        raise NotImplementedError

    def advance(self, episodes: Batch, action: Any, fresh: Batch) -> tuple[Batch, Batch]:
        """The episodes after one step, with new ones in place of those that ended; and the step's outcome."""
        raise NotImplementedError

    def cap_episodes(self, steps: int | None) -> None:
        raise NotImplementedError

    def has(self, name: str) -> bool:
        raise NotImplementedError

    def carry_out(self, command: Command) -> list[Any]:
        raise NotImplementedError

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around calls of the environment's methods."""
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except Misread as error:
            raise error.of(self._who, f"for a batch of {self.name}") from None

    def step(self, actions: Any) -> VectorStep:
        with self.running():
            fresh, action = self.starts(self.num_envs), action_tensor(actions, self.device)
            self.episodes, outcome = self.advance(self.episodes, action, fresh)
            now, last = _arrays(self.episodes), _arrays(outcome)
            reports = self._reports(now)
            read_together(self)
            if ended := (last["terminated"] | last["truncated"]).nonzero()[0].tolist():
                seen, last_reports = self._observed(last), self._reports(last)
                for i in ended:
                    final = nesting.map_nested(lambda rows, i=i: rows[i], seen)
                    reports[i] = {**reports.get(i, {}), "final_obs": final, "final_info": last_reports.get(i, {})}
            reward = last["reward"].astype(np.float64)
            return self._observed(now), reward, last["terminated"], last["truncated"], reports

    def begun(self) -> tuple[Any, Reports]:
        """What `reset` returns, once it has set `episodes`."""
        return self._observed(arrays := _arrays(self.episodes)), self._reports(arrays)

    def _observed(self, arrays: Batch) -> Any:
        return self._read(nesting.unflatten(self.single_observation_space, named_leaves(arrays["seen"])))

    def _reports(self, arrays: Batch) -> Reports:
        reports: dict[int, Report] = {i: {"info": {}} for i in range(self.num_envs) if self._whole_info}
        for field, in_report, in_info in (
            ("legal", "action_mask", "action_mask"),
            ("success", "success", "is_success"),
        ):
            for i, row in enumerate(arrays.get(field, ())):
                report = reports.setdefault(i, {})
                report[in_report] = report.get("info", {})[in_info] = row if row.ndim else bool(row)
        return reports

    def unread(self) -> list[Tensor]:
        """What it wants read along with a rollout's outcomes."""
        return []

    def take_in(self, arrived: list[Tensor]) -> None:
        """See `Reader`."""

    def report_whole_info(self) -> None:
        self._whole_info = True

    def task_returns(self) -> Sequence[float | None]:
        return [None] * self.num_envs

    def renewed_masks(self) -> Sequence[np.ndarray | None]:
        return ()


def _arrays(episodes: Batch) -> Batch:
    return as_arrays(Batch({name: field for name, field in episodes.items() if name not in ("state", "lengths")}))
