"""Simulators that step a batch of tensors and reset within the step, such as Isaac Lab, ManiSkill and Brax.

They differ in where they keep their spaces, an episode's last observation, and the sign that time ran out.
"""

from collections.abc import Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from rl_lightning.batch import Batch, map_leaves
from rl_lightning.core.collect import reading
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.core.collect.reading import Misread
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.collect.tensor_rules import TensorRules, chosen, shaped
from rl_lightning.core.collect.vector import Reports
from rl_lightning.envs import wrappers
from rl_lightning.envs.interface import Info
from rl_lightning.errors import SettingError, warn
from rl_lightning.networks import nesting
from rl_lightning.state import State, Stateful

AS_SIMULATOR = (
    'A simulator that steps a batch is given ready, or by a function of num_envs with "vector_entry_point" as '
    "vectorization_mode, and must reset within its step. Put ManiSkill's into a ManiSkillVectorEnv. One of your own "
    'is a VectorEnv with metadata["autoreset_mode"] = AutoresetMode.SAME_STEP, and a device.'
)
_CHANGE_OBSERVATIONS = gym.ObservationWrapper | gym.vector.VectorObservationWrapper
_LAST_OBSERVATION = ("final_obs", "final_observation")


def _attribute(env: Any, name: str) -> Any:
    """`wrapper_attr`, also through wrappers that are not Gymnasium's, as ManiSkill's vector is not."""
    found = wrappers.wrapper_attr(env, name)
    return getattr(getattr(env, "unwrapped", None), name, None) if found is None else found


def _without_empty(space: gym.Space) -> gym.Space:
    """ManiSkill's `extra` may have no entries."""
    if not isinstance(space, gym.spaces.Dict):
        return space
    children = [(key, _without_empty(child)) for key, child in space.items()]
    return gym.spaces.Dict([(key, child) for key, child in children if child != gym.spaces.Dict()])


def steps_a_batch(env: Any) -> bool:
    """Whether what passes for a single environment is a simulator of several."""
    several = _attribute(env, "num_envs") not in (None, 1) and _attribute(env, "device") is not None
    return several or _attribute(env, "is_vector_env") is True


def as_vector(env: Any, label: str) -> Any:
    """A simulator as a vector environment. Anything else is returned as it is."""
    if isinstance(env, type | DeviceVectorEnv) or not hasattr(env, "step") or _attribute(env, "num_envs") is None:
        return env
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or not (hasattr(env, "device") or hasattr(inner, "device")):
        return env
    if getattr(env, "auto_reset", True) is False:
        raise SettingError("The simulator must reset the episodes that end. Make it with auto_reset=True.")
    declared = (_attribute(env, "metadata") or {}).get("autoreset_mode")
    same_step = declared in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value)
    if isinstance(env, VectorEnv):
        resets = same_step or (declared is None and hasattr(env, "auto_reset"))
        return Simulator(env, label) if resets and _gives_tensors(env) else env
    if isinstance(env, gym.Env):  # whose metadata say nothing: Gymnasium 1.3's vectors write into those of the class
        return Simulator(env, label) if _attribute(env, "is_vector_env") else env
    return Simulator(env, label) if same_step else Brax(env, label)


def as_given(env: Any) -> Any:
    """The inverse of `as_vector`."""
    return env.simulator if isinstance(env, Simulator) else env


def _gives_tensors(env: VectorEnv) -> bool:
    with isolated_randomness():
        first, *_ = env.reset(seed=0)
    return any(isinstance(each, Tensor) for each in nesting.flatten(first).values())


class Simulator(DeviceVectorEnv):
    """One with Gymnasium's `reset` and `step`. All that it returns is copied, since it may write there again."""

    def __init__(self, env: Any, label: str) -> None:
        self.simulator, (seen, taken) = env, self._spaces(env)
        # Isaac Lab's other groups, such as "critic", hold what a robot could not sense.
        grouped = _attribute(env, "is_vector_env") and isinstance(seen, gym.spaces.Dict) and "policy" in seen.spaces
        self._group = "policy" if grouped else None
        # Such a wrapper would have changed every observation but the last one.
        self._reads_last = not any(isinstance(layer, _CHANGE_OBSERVATIONS) for layer in wrappers.layers(env))
        inner, n = getattr(env, "unwrapped", env), int(_attribute(env, "num_envs"))
        name = getattr(getattr(inner, "spec", None), "id", None) or type(inner).__name__
        super().__init__((_without_empty(seen[self._group] if self._group else seen), taken), n, name, label)
        self.rules = TensorRules(self.single_observation_space, taken, _attribute(env, "max_episode_length"))
        self._time_is_the_task = getattr(_attribute(env, "cfg"), "is_finite_horizon", False) is True
        self._lacked: Tensor | None = None  # whether a cut episode came without its last observation
        self._told = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # weight averaging copies the agent

    def _spaces(self, env: Any) -> tuple[Any, Any]:
        seen, taken = (_attribute(env, f"single_{kind}_space") for kind in ("observation", "action"))
        if not isinstance(seen, gym.Space) or not isinstance(taken, gym.Space):
            raise SettingError("A simulator needs Gymnasium's single_observation_space and single_action_space.")
        return seen, taken

    def _reset(self, seed: int) -> tuple[Any, ...]:
        return reading.unpack(self.simulator.reset(seed=seed), "reset")

    def _step(self, action: Any) -> tuple[Any, ...]:
        return reading.unpack(self.simulator.step(action), "step")

    def _own(self, value: Any, dtype: torch.dtype, what: str) -> Tensor:
        value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        if dtype == torch.bool and isinstance(value, Tensor):
            value = value != 0
        return shaped(value, (self.num_envs,), dtype, what).to(self.device, copy=True)

    def _look(self, raw: Any, info: Info) -> Batch:
        raw = raw[self._group] if self._group and isinstance(raw, Mapping) and self._group in raw else raw
        episodes = Batch(seen=self.rules.seen(raw, self.num_envs, "Return tensors of its single_observation_space."))
        if (legal := self.rules.mask(info.get("action_mask"), self.num_envs)) is not None:
            episodes["legal"] = legal
        return episodes.to(self.device)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Reports]:
        with self.running():
            raw, info = self._reset(seed)
            self.episodes = self._look(raw, reading.info_of(info))
            self._own_device = next(each.device for each in nesting.flatten(raw).values() if isinstance(each, Tensor))
            return self.begun()

    def starts(self, n: int) -> Batch:
        return Batch()

    def advance(self, episodes: Batch, action: Any, fresh: Batch) -> tuple[Batch, Batch]:
        action = nesting.map_nested(lambda tensor: tensor.to(self._own_device, copy=True), action)
        raw, reward, terminated, truncated, info = self._step(action)
        after = self._look(raw, info := reading.info_of(info))
        if after.keys() != episodes.keys():
            raise Misread("an action mask in some steps only", 'Give info["action_mask"] from reset and every step.')
        ends, cuts = self._own(terminated, torch.bool, "terminated"), self._own(truncated, torch.bool, "truncated")
        done, final = ends | cuts, final if isinstance(final := info.get("final_info"), Mapping) else info
        ends = done if self._time_is_the_task else ends
        outcome = Batch(terminated=ends, truncated=cuts, reward=self._own(reward, torch.float32, "its reward"))
        outcome["seen"] = map_leaves(
            lambda last, first: chosen(done, last, first), self._last(info, episodes, cuts & ~ends), after["seen"]
        )
        if "legal" in after:
            last = None if final is info else self.rules.mask(final.get("action_mask"), self.num_envs)
            last = torch.ones_like(after["legal"]) if last is None else last.to(self.device)
            outcome["legal"] = chosen(done, last, after["legal"])
        success = final.get("is_success", final.get("success"))
        if getattr(success, "shape", ())[:1] == (self.num_envs,):
            outcome["success"] = self._own(success, torch.bool, "success")
        return after, outcome

    def _last(self, info: Info, before: Batch, cut: Tensor) -> Any:
        """The last observations, in the rows of episodes that have ended. Without them, the ones before."""
        for key in _LAST_OBSERVATION if self._reads_last else ():
            if isinstance(given := info.get(key), np.ndarray) and given.dtype == object:  # as Gymnasium has it
                some = next((row for row in given if row is not None), None)
                rows = [some if row is None else row for row in given]
                given = (
                    None
                    if some is None
                    else nesting.map_nested(lambda *each: torch.stack([*map(torch.as_tensor, each)]), *rows)
                )
            if given is not None:
                return self._look(given, {})["seen"]
        if not self._told:
            self._lacked = cut.any() if self._lacked is None else self._lacked | cut.any()
        return before["seen"]

    def unread(self) -> list[Tensor]:
        return [] if self._lacked is None else [self._lacked]

    def take_in(self, arrived: list[Tensor]) -> None:
        self._lacked, self._told = None, bool(arrived[0])
        if self._told:
            warn(f"{self.name} gives no last observation. At a time limit, the value of the one before stands in.")

    def has(self, name: str) -> bool:
        return wrappers.owner_of(self.simulator, name) is not None

    def carry_out(self, command: Command) -> list[Any]:
        return [command.apply(self.simulator)]

    def state_dict(self) -> State | None:
        if not isinstance(self.simulator, Stateful):
            return None
        return reading.copied({"episodes": dict(self.episodes), "own": self.simulator.state_dict()})

    def load_state_dict(self, state: State) -> None:
        self.episodes = Batch(state["episodes"]).to(self.device)
        self.simulator.load_state_dict(state["own"])

    def close_extras(self, **kwargs: Any) -> None:
        self.simulator.close()


class Brax(Simulator):
    """Brax's `TorchWrapper` of a `VectorGymWrapper`, which has the old Gym's interface and only batched spaces."""

    def _spaces(self, env: Any) -> tuple[Any, Any]:
        batched = [getattr(env, f"{kind}_space", None) for kind in ("observation", "action")]
        if not hasattr(env, "seed") or any(
            np.shape(getattr(each, "low", 0))[:1] != (env.num_envs,) for each in batched
        ):
            raise SettingError(f"env cannot be a {type(env).__name__}. {AS_SIMULATOR}")
        seen, taken = (gym.spaces.Box(each.low[0], each.high[0], dtype=each.dtype) for each in batched)  # type: ignore[union-attr]
        return seen, taken

    def _reset(self, seed: int) -> tuple[Any, ...]:
        self.simulator.seed(seed)
        return self.simulator.reset(), {}

    def _step(self, action: Any) -> tuple[Any, ...]:
        raw, reward, done, info = self.simulator.step(action)
        if "truncation" not in info:
            raise Misread('no info["truncation"], by which Brax tells a time limit from a termination', AS_SIMULATOR)
        cut = info["truncation"] != 0
        return raw, reward, (done != 0) & ~cut, cut, info
