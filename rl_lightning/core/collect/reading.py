"""Reads what `reset` and `step` return. What has one meaning is copied into its proper form; the rest is refused."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import is_tensor

from rl_lightning.envs.interface import Info
from rl_lightning.errors import SettingError, TrainingError
from rl_lightning.networks import nesting
from rl_lightning.networks.actions import actions_of

# What the library takes from one call of `reset` or `step`. Each key may be absent.
#   action_mask       booleans, one for each option
#   success, metrics  at an episode's end
#   task_return       there too, if wrappers may have changed the rewards
#   unfinished        a wrapper ended the episode, and the task may go on
#   continues         a wrapper answered the reset, and the task does go on
#   info              a copy of the whole info, if it was asked for
Report = dict[str, Any]
INFO_KEYS = ("action_mask", "is_success", "success", "metrics")  # "success" is that of Gymnasium-Robotics' mazes
_FEW = 32  # values, which Python tests sooner than NumPy does
INDEX = np.int64  # of a Discrete action, which needs no copy
SCALARS = (float, int, np.floating, np.integer, np.bool_)

OLD_INTERFACE = (
    "Gymnasium's reset(*, seed=None, options=None) returns (observation, info), and its step returns (observation, "
    "reward, terminated, truncated, info). shimmy.GymV21CompatibilityV0 adapts an environment written for the old Gym."
)


class Misread(Exception):
    """Something that an environment gave, and what to do about it."""

    def __init__(self, given: str, remedy: str) -> None:
        self.given, self.remedy = given, remedy

    def of(self, who: str, when: str) -> TrainingError:
        return TrainingError(f"The {who} gave {self.given}, {when}. {self.remedy}")


def moment(steps: int, name: str) -> str:
    return f"in step {steps} of an episode of {name}" if steps else f"in the reset of {name}"


def shown(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 120 else f"{text[:117]}..."


def copied(value: Any) -> Any:
    """A value that shares no array or container with the original. Other objects may not be copyable, and stay."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set, deque):
        return type(value)(map(copied, value))
    return value.detach().clone() if is_tensor(value) else value


def _numbers(raw: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """An array of this shape, if `raw` holds real numbers and differs from it only in dimensions of length 1."""
    if type(raw) is np.ndarray and raw.shape == shape and raw.dtype.kind in "biuf":
        return raw
    try:
        array = np.asarray(
            (raw.cpu().double() if raw.is_floating_point() else raw).numpy(force=True) if is_tensor(raw) else raw
        )
        if array.dtype.kind == "O":
            array = (
                array.astype(float)
                if all(isinstance(each, Number) for each in array.flat)
                else np.array(array.tolist())
            )
    except (TypeError, ValueError, RuntimeError):
        return None
    fits = array.shape == shape or [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
    return array.reshape(shape) if fits and array.dtype.kind in "biuf" else None


def number(raw: Any) -> float | None:
    """The one number in a scalar, an array, a tensor or a list."""
    if isinstance(raw, SCALARS):
        return float(raw)
    array = None if raw is None else _numbers(raw, ())
    return None if array is None else float(array)


def unpack(result: Any, method: str) -> tuple[Any, ...]:
    """The values that `reset` or `step` must return."""
    count = 2 if method == "reset" else 5
    if not isinstance(result, (tuple, list)) or len(result) != count:
        raise Misread(f"{shown(result)} in place of {count} values", OLD_INTERFACE)
    return tuple(result)


def rewards(raw: Any, shape: tuple[int, ...]) -> np.ndarray:
    if (array := _numbers(raw, shape)) is None:
        remedy = "Return one number for each step. Add up a reward that has several parts, and give 0 for none."
        remedy += " MAPPO and QMIX take one for each agent of a team." * isinstance(raw, list | tuple | Mapping)
        raise Misread(f"the reward {shown(raw)}", remedy)
    return array.astype(np.float64)


def flags(raw: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = _numbers(np.zeros(shape, bool) if raw is None else raw, shape)
    if array is None or (array.dtype != bool and (array.astype(bool) != array).any()):
        raise Misread(f"{shown(raw)} as {name}", f"Return True or False. {OLD_INTERFACE}")
    return array.astype(bool)


def info_of(raw: Any) -> Info:
    if isinstance(raw, dict):
        return raw
    if raw is not None and not isinstance(raw, Mapping):
        raise Misread(f"{shown(raw)} as its info", f"Return a dictionary. {OLD_INTERFACE}")
    return dict(raw or {})


def _range_test(space: spaces.Space, batched: bool) -> Callable[[np.ndarray], bool] | None:
    """Whether an array of the space's dtype lies in it. A Box's bounds are not tested: many are only estimates."""
    if isinstance(space, spaces.MultiBinary):
        return lambda array: bool(array.view(np.uint8).max(initial=0) <= 1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    lowest = np.asarray(space.start, np.int64)
    sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.uint64)
    if not batched and sizes.size <= _FEW:
        ranges = [range(low, low + n) for low, n in zip(lowest.ravel().tolist(), sizes.ravel().tolist(), strict=True)]
        return lambda array: all(map(range.__contains__, ranges, array.ravel().tolist()))
    return lambda array: not np.count_nonzero((array - lowest).astype(np.uint64) >= sizes)  # negatives wrap round


def _leaf_reader(space: spaces.Space, where: str, batch: tuple[int, ...]) -> Callable[[Any], Any]:
    shape, dtype, in_range = (*batch, *(space.shape or ())), np.dtype(space.dtype), _range_test(space, bool(batch))
    remedy = "Correct the observation, or declare the observation_space that it belongs to."

    def read(raw: Any) -> np.ndarray:
        if type(raw) is np.ndarray and raw.dtype is dtype and raw.shape == shape:
            array = raw.copy()
        elif (given := _numbers(raw, shape)) is None:
            raise Misread(f"the observation {shown(raw)}{where}, where {shown(space)} needs numbers {shape}", remedy)
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                array = given.astype(dtype)
            if dtype.kind != "f" and (array != given).any():
                lost = given[array != given].flat[0]
                raise Misread(f"an observation with the value {lost}{where}, which {shown(space)} cannot hold", remedy)
        if in_range is not None and not in_range(array):
            raise Misread(
                f"the observation {shown(raw)}{where}, which is outside its observation_space, {shown(space)}", remedy
            )
        return array

    if batch or not isinstance(space, spaces.Discrete):
        return read
    values, kinds = range(int(space.start), int(space.start) + int(space.n)), (int, dtype.type)
    return lambda raw: dtype.type(raw) if type(raw) in kinds and int(raw) in values else read(raw)[()]


def observation_reader(
    space: spaces.Space, batch: tuple[int, ...] = (), path: nesting.Path = ()
) -> Callable[[Any], Any]:
    """A function that copies an observation, or a batch of them, into the space's own nesting, shapes and dtypes."""
    where = f" at key {nesting.key_of(path)!r}" if path else ""
    parts = {key: observation_reader(child, batch, (*path, key)) for key, child in nesting.children(space).items()}
    if not parts:
        return _leaf_reader(space, where, batch)

    def read_dict(raw: Any) -> dict[str, Any]:
        if not isinstance(raw, Mapping) or not raw.keys() >= parts.keys():
            found = f"with the keys {list(raw)}" if isinstance(raw, Mapping) else shown(raw)
            raise Misread(f"the observation {found}{where}", f"Return a dictionary with the keys {list(parts)}.")
        return {key: read(raw[key]) for key, read in parts.items()}

    def read_tuple(raw: Any) -> tuple[Any, ...]:
        if not (isinstance(raw, tuple | list) or np.ndim(raw)) or len(raw) != len(parts):
            raise Misread(f"the observation {shown(raw)}{where}", f"Return a tuple of {len(parts)} entries.")
        return tuple(read(raw[key]) for key, read in parts.items())

    return read_dict if isinstance(space, spaces.Dict) else read_tuple


class InfoReader:
    """Takes the library's keys from one environment's info."""

    def __init__(self, action_space: spaces.Space) -> None:
        self._actions = actions_of(action_space)
        self.takes_masks = self._actions.choices is not None
        self.whole = False  # whether reports also hold a copy of the info

    def mask(self, raw: Any) -> np.ndarray:
        try:
            return self._actions.join_mask(raw)[0]
        except SettingError as error:
            raise Misread(f"the action mask {shown(raw)}", str(error)) from None

    def report(self, info: Info, terminated: bool = False, truncated: bool = False) -> Report:
        report: Report = {"info": copied(info)} if self.whole else {}
        if self.takes_masks and (mask := info.get("action_mask")) is not None:
            try:
                report["action_mask"] = self.mask(mask)
            except Misread:
                if not terminated:  # after which no action is taken or valued
                    raise
        if info and (terminated or truncated):
            success = number(info.get("is_success", info.get("success")))
            if success is not None and not math.isnan(success):
                report["success"] = bool(success)
            if isinstance(given := info.get("metrics"), Mapping):
                values = {str(name): number(value) for name, value in given.items() if not str(name).startswith("_")}
                report["metrics"] = {name: value for name, value in values.items() if value is not None}
        return report
