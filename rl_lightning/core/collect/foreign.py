"""The boundary of a vector environment that is not the library's: a ready one, or a task's native one."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import is_tensor

from rl_lightning.core.collect import batched_info, reading
from rl_lightning.core.collect.boundary import Boundary
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.reading import InfoReader, Misread, Report
from rl_lightning.core.collect.scoring import may_change_rewards, task_in
from rl_lightning.core.collect.simulators import AS_SIMULATOR
from rl_lightning.core.collect.vector import Reports, VectorStep
from rl_lightning.envs.interface import Info
from rl_lightning.envs.wrappers import first_copy, name_of, owner_of, wrapper_attr
from rl_lightning.networks.nesting import flatten, map_nested

_REPORT = "rl_lightning_report"
_READ = (*reading.INFO_KEYS, _REPORT)
_LAST_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
_DECLARE = (
    'A vector environment that resets within the step needs metadata["autoreset_mode"] = AutoresetMode.SAME_STEP, '
    'and the last observation in info["final_obs"].'
)


class _InnerBoundary(Boundary):
    """Inside a user's `SyncVectorEnv`, whose vector wrappers may need the info. The report travels in it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reports_always = True

    def _report(self, info: Info, terminated: bool, truncated: bool) -> Report:
        return {**info, _REPORT: SimpleNamespace(**super()._report(info, terminated, truncated))}


class ForeignCopies:
    """`Copies` for any vector environment, in any autoreset mode."""

    def __init__(self, env: VectorEnv, label: str) -> None:
        self.env, self._who, self._steps = env, f"{label} environment", 0
        self.name = name_of(first_copy(env))
        self._base, self._n = base, n = env.unwrapped, env.num_envs
        of_singles = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(vars(base)["autoreset_mode"] if of_singles else declared)
        self._undeclared, self._resetting = "autoreset_mode" not in env.metadata, np.zeros(n, bool)
        self.resets_next_step = self._mode is AutoresetMode.NEXT_STEP
        self._observations = reading.observation_reader(env.single_observation_space, (n,))
        self._observation = reading.observation_reader(env.single_observation_space)
        self._infos = InfoReader(env.single_action_space)
        self._masks: Any = wrapper_attr(env, "action_masks") if self._infos.takes_masks else None
        self._asked_masks = False
        self._metered = may_change_rewards(env, base)
        self.returns = np.zeros(n)  # beneath the vector wrappers
        self._stated_returns: dict[int, float] = {}  # of the episodes that have just ended

        # What stands in for the vector's own attributes while the library steps it.
        self._stand_ins: dict[str, Any] = {}
        self._inner: list[_InnerBoundary] = []
        if of_singles:
            self._stand_ins["_add_info"] = functools.partial(batched_info.add_whole, base)
        if isinstance(base, SyncVectorEnv):
            self._inner = [_InnerBoundary(one, task_in(one), f"{self._who} {i}") for i, one in enumerate(base.envs)]
            self._stand_ins["envs"] = self._inner
        elif isinstance(base, AsyncVectorEnv) and self._masks is None and self._infos.takes_masks:
            self._masks = functools.partial(base.call, "action_masks") if self.has("action_masks") else None
        if self._metered or isinstance(base, AsyncVectorEnv):
            self._stand_ins["step"] = functools.partial(self._step_base, base.step)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        attributes = vars(self._base) if self._stand_ins else {}
        own = {name: attributes[name] for name in self._stand_ins if name in attributes}
        attributes.update(self._stand_ins)
        try:
            yield
        except Misread as error:
            when = f"in step {self._steps} of {self.name}" if self._steps else f"in the reset of {self.name}"
            raise error.of(f"{self._who}, a vector of {self._n},", when) from None
        finally:
            for name in self._stand_ins:
                del attributes[name]
            attributes.update(own)

    def _step_base(self, step: Any, actions: Any) -> Any:
        result = step(actions)
        _, reward, terminated, truncated, info = reading.unpack(result, "step")
        self.returns += reading.rewards(reward, (self._n,))
        if isinstance(self._base, AsyncVectorEnv):  # in its workers, only a Monitor or the like sees the task
            for i in np.flatnonzero(terminated | truncated).tolist():
                episode = self._row(info.get("final_info", info), i, ("episode",)).get("episode")
                if isinstance(episode, dict) and (total := reading.number(episode.get("r"))) is not None:
                    self._stated_returns[i] = total
        return result

    def reset(self, *, seed: int) -> tuple[Any, Reports]:
        self._steps, self.returns[:], self._resetting = 0, 0, np.zeros(self._n, bool)
        with self._reading():
            observation, info = reading.unpack(self.env.reset(seed=seed), "reset")
            if self._undeclared and any(is_tensor(each) and not each.is_cpu for each in flatten(observation).values()):
                raise Misread('tensors of a device, and has no metadata["autoreset_mode"]', AS_SIMULATOR)
            return self._observations(observation), self._with_masks(self._reports(info, range(self._n)), ())

    def step(self, actions: Any) -> VectorStep:
        self._steps += 1
        with self._reading():
            raw, reward, terminated, truncated, info = reading.unpack(self.env.step(reading.copied(actions)), "step")
            observation, shape = self._observations(raw), (self._n,)
            reward = reading.rewards(reward, shape)
            terminated = reading.flags(terminated, shape, "terminated")
            truncated = reading.flags(truncated, shape, "truncated")
            done = terminated | truncated
            ended = done.nonzero()[0].tolist()
            finals = self._last_reports(info, ended, terminated)
            if self.resets_next_step:
                if ended and (keys := self._row(info, ended[0], _LAST_OBSERVATION)):
                    raise Misread(f"info[{min(keys)!r}], though it counts as resetting in the next step", _DECLARE)
                if self._undeclared and not self._metered and reward[self._resetting].any():
                    raise Misread(
                        "a reward in the step after an episode's end, which counts as only resetting", _DECLARE
                    )
                reports, self._resetting = self._reports(info, (~done).nonzero()[0]) | finals, done
            else:
                if self._mode is AutoresetMode.SAME_STEP:
                    reports, seen = self._reports(info, range(self._n)), [self._final_obs(info, i) for i in ended]
                else:
                    reports, seen = self._reports(info, (~done).nonzero()[0]), [_take(observation, i) for i in ended]
                    if ended:
                        raw, info = reading.unpack(self.env.reset(options={"reset_mask": done.copy()}), "reset")
                        observation, reports = self._observations(raw), reports | self._reports(info, ended)
                for i, final in zip(ended, seen, strict=True):
                    reports[i] = {"final_obs": final, "final_info": finals[i], **reports.get(i, {})}
            unneeded = terminated.nonzero()[0].tolist() if self.resets_next_step else ()
            return observation, reward, terminated, truncated, self._with_masks(reports, unneeded)

    def _row(self, info: Any, i: int, keys: Sequence[str] | None = None) -> Info:
        if type(info) is list:  # as `DictInfoToList` gives it
            return {key: value for key, value in info[i].items() if keys is None or key in keys}
        return batched_info.row(reading.info_of(info), i, self._n, keys)

    def _last_info(self, info: Any, i: int) -> Info:
        """In same-step mode without a "final_info", it is that of the step, except for the next episode's mask."""
        keys = None if self._infos.whole else _READ
        if self._mode is not AutoresetMode.SAME_STEP:
            return self._row(info, i, keys)
        if isinstance(info, dict) and isinstance(info.get("final_info"), dict):
            return self._row(info["final_info"], i, keys)
        if (final := self._row(info, i, ("final_info",)).get("final_info")) is not None:
            return dict(reading.info_of(final))
        return {
            key: value for key, value in self._row(info, i, keys).items() if key not in ("action_mask", "final_obs")
        }

    def _final_obs(self, info: Any, i: int) -> Any:
        if (final := self._row(info, i, ("final_obs",)).get("final_obs")) is None:
            raise Misread('no info["final_obs"] for an episode that ended', _DECLARE)
        return self._observation(final)

    def _report(self, info: Info, terminated: bool = False, truncated: bool = False) -> Report:
        inner = info.pop(_REPORT, None)
        return {**(vars(inner) if inner else {}), **self._infos.report(info, terminated, truncated)}

    def _last_reports(self, info: Any, ended: list[int], terminated: np.ndarray) -> Reports:
        reports = {i: self._report(self._last_info(info, i), terminated[i], True) if info else {} for i in ended}
        if self._stand_ins:
            for i in ended if self._metered else list(self._stated_returns):
                reports[i].setdefault("task_return", self._stated_returns.pop(i, float(self.returns[i])))
            self.returns[ended] = 0
        return reports

    def _reports(self, info: Any, rows: Any) -> Reports:
        keys = None if self._infos.whole else ("action_mask", _REPORT)
        if keys and isinstance(info, Mapping) and not info.keys() & keys:
            return {}
        return {int(i): self._report(self._row(info, i, keys)) for i in rows}

    def _with_masks(self, reports: Reports, unneeded: Sequence[int]) -> Reports:
        self._asked_masks = callable(self._masks) and not any("action_mask" in each for each in reports.values())
        for i, mask in enumerate(self._masks() if self._asked_masks else ()):
            if i not in unneeded:
                reports.setdefault(i, {})["action_mask"] = self._infos.mask(mask)
        return reports

    def renewed_masks(self) -> Sequence[np.ndarray | None]:
        if self._asked_masks:
            return [self._infos.mask(mask) for mask in self._masks()]
        return [each.renewed_mask() for each in self._inner]

    def report_whole_info(self) -> None:
        self._infos.whole = True

    def task_returns(self) -> Sequence[float | None]:
        inner = [each.task_return_so_far() for each in self._inner] or [None] * self._n
        return [outer if own is None and self._metered else own for own, outer in zip(inner, self.returns, strict=True)]

    def _in_singles(self, name: str) -> bool:
        return isinstance(self._base, SyncVectorEnv | AsyncVectorEnv) and all(self._base.call("has_wrapper_attr", name))

    def has(self, name: str) -> bool:
        return self._in_singles(name) or owner_of(self.env, name) is not None

    def carry_out(self, command: Command) -> list[Any]:
        """On each single environment, or else once on the vector."""
        base, (kind, name, args, kwargs, _) = self._base, command
        if not self._in_singles(name):
            return [command.apply(self.env)]
        if isinstance(base, SyncVectorEnv):
            return [command.apply(env) for env in base.envs]
        assert isinstance(base, AsyncVectorEnv)
        if kind == "call":
            return list(base.call(name, *args, **kwargs))
        return list(base.call(f"{kind}_wrapper_attr", name, *args))


def _take(observation: Any, i: int) -> Any:
    return map_nested(lambda array: array[i], observation)
