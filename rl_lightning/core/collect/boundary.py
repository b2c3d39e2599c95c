"""The wrapper through which each environment is stepped. Nothing that crosses it is shared, or misread."""

import re
import traceback
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.core.collect import reading
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.reading import INDEX, InfoReader, Misread, Report
from rl_lightning.core.collect.scoring import TaskMeter, with_goals
from rl_lightning.envs.interface import Info, Options, ResetResult, StepResult
from rl_lightning.envs.wrappers import name_of, owner_of


class Boundary(gym.Wrapper):
    """Gives observations of exactly the declared space, a float, two booleans, and a `Report` in place of the info.

    A plain array in the middle of an episode is passed on as it is, since the library's vectors copy it at once.
    """

    def __init__(self, env: gym.Env, task: gym.Env, who: str) -> None:
        """`task` is the layer of `env` whose rewards are the score. Errors call the environment `who`."""
        super().__init__(env)
        self._who, self._steps = who, 0
        self._cap: int | None = None
        self._observation = reading.observation_reader(env.observation_space)
        self._shape, self._dtype = env.observation_space.shape, env.observation_space.dtype
        self._plain = np.ndarray if isinstance(env.observation_space, gym.spaces.Box) else None
        self._infos = InfoReader(env.action_space)
        self._masks: Any = owner_of(env, "action_masks") if self._infos.takes_masks else None
        self._meter = TaskMeter.between(env, with_goals(env, task))
        self._reports_always = self._masks is not None
        self._asked_masks = False  # whether the latest mask came from the method

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[Any]:
        self._steps = 0
        if self._meter is not None:
            self._meter.awaits_reset = True
        try:
            result = self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)
            observation, info = reading.unpack(result, "reset")
            report = self._report(reading.info_of(info), False, False)
            observation = self._observation(observation)
        except (Misread, TypeError, ValueError) as error:
            self._explain(error)
            raise
        return observation, report

    def step(self, action: Any) -> StepResult[Any]:
        self._steps += 1
        try:
            result = self.env.step(action if type(action) is INDEX else reading.copied(action))
            try:
                observation, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                observation, reward, terminated, truncated, info = reading.unpack(result, "step")
            if type(reward) is not float:
                reward = float(reward if isinstance(reward, reading.SCALARS) else reading.rewards(reward, ()))
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated, truncated = _flag(terminated, "terminated"), _flag(truncated, "truncated")
            if self._cap and self._steps >= self._cap and not terminated:
                truncated = True
            if type(info) is not dict:
                info = reading.info_of(info)
            if terminated or truncated or self._reports_always:
                observation = self._observation(observation)
                return observation, reward, terminated, truncated, self._report(info, terminated, truncated)
            if not (
                type(observation) is self._plain
                and observation.dtype is self._dtype
                and observation.shape == self._shape
            ):
                observation = self._observation(observation)
            return observation, reward, False, False, self._report(info, False, False) if "action_mask" in info else {}
        except (Misread, ValueError) as error:
            self._explain(error)
            raise

    def _report(self, info: Info, terminated: bool, truncated: bool) -> Report:
        report = self._infos.report(info, terminated, truncated)
        if self._masks is not None:
            self._asked_masks = "action_mask" not in report and not terminated
            if (mask := self.renewed_mask()) is not None:
                report["action_mask"] = mask
        if (meter := self._meter) is not None:
            if meter.total is not None and meter.awaits_reset:  # which never reached the task
                report["continues"] = True
            elif meter.total is not None and (terminated or truncated):
                report.update(task_return=meter.total, unfinished=not meter.over)
            meter.awaits_reset = False
        return report

    def _explain(self, error: Exception) -> None:
        """Raise a clear error in place of a refusal, or of what the old interface causes in Gymnasium's wrappers."""
        if not isinstance(error, Misread):
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            calls_it = str(frame.f_globals.get("__name__")).startswith(("gymnasium.", __package__))
            signs = r"values to unpack \(expected [25]|unpack non-iterable|keyword argument '(seed|options)'"
            if not calls_it or frame.f_code.co_name not in ("step", "reset") or not re.search(signs, str(error)):
                return
            error = Misread(f"the error {str(error)!r}", reading.OLD_INTERFACE)
        raise error.of(self._who, reading.moment(self._steps, self.task_name())) from None

    def task_name(self) -> str:
        return name_of(self.env)

    def renewed_mask(self) -> np.ndarray | None:
        """The present mask, if masks come from `action_masks()`."""
        mask = self._masks.action_masks if self._asked_masks else None
        mask = mask() if callable(mask) else mask  # or a property
        return None if mask is None else self._infos.mask(mask)

    def has_beneath(self, name: str) -> bool:
        return owner_of(self.env, name) is not None

    def apply_beneath(self, command: Command) -> Any:
        """A user's names must not meet those of the library's wrappers."""
        return command.apply(self.env)

    def cap_episodes(self, steps: int | None) -> None:
        self._cap = steps

    def report_whole_info(self) -> None:
        self._infos.whole = self._reports_always = True

    def task_return_so_far(self) -> float | None:
        """Unless it is simply the sum of the rewards."""
        return None if self._meter is None else self._meter.total


def _flag(raw: Any, name: str) -> bool:
    return bool(raw if type(raw) in (bool, np.bool_) else reading.flags(raw, (), name))
