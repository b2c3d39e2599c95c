"""Steps a vector environment, and turns what comes back into transitions, whatever its autoreset mode."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_lightning.batch import Batch, Mask, Observation, map_leaves, named_leaves
from rl_lightning.errors import TrainingError
from rl_lightning.networks import Policy
from rl_lightning.networks.actions import DiscreteActions
from rl_lightning.networks.observations import advance_window, start_window
from rl_lightning.state import State, Stateful


class Episode(NamedTuple):
    """A finished episode. `success` is `None` where the environment reports none."""

    env: int
    total_reward: float
    length: int
    success: bool | None
    metrics: dict[str, float] = {}  # what the environment reported in info["metrics"]
    steps: Batch | None = None  # only where they were asked for


def _reports(info: State, key: str, env: int) -> bool:
    """Whether one environment gave a number under a key of a vector environment's info."""
    if not isinstance(info.get(key), np.ndarray | list) or (f"_{key}" in info and not info[f"_{key}"][env]):
        return False
    return isinstance(info[key][env], int | float | np.number | np.bool_)


class Collector:
    """Holds each environment's current `observation` and `action_mask`, and appends to `finished` as episodes end."""

    observation: Observation
    action_mask: Mask

    def __init__(self, env: VectorEnv, policy: Policy, label: str = "training") -> None:
        self.env, self.n_envs, self._label = env, env.num_envs, label
        self._observations, self._actions, self._history = policy.observations, policy.actions, policy.history
        floats = [key for key, leaf in self._observations.leaves.items() if leaf.dtype.kind == "f"]
        self._float_entries = [(key, f"observation (key {key!r})" if key else "observation") for key in floats]
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.resets_next_step = self._mode is AutoresetMode.NEXT_STEP
        self._one = np.ones(self.n_envs, np.int64)  # NumPy adds an array twice as fast as a number
        self.finished: list[Episode] = []
        self.returns = np.zeros(self.n_envs)
        self.lengths = np.zeros(self.n_envs, np.int64)
        self._resetting = np.zeros(self.n_envs, bool)  # in next-step mode: the coming step only resets
        self.recall: Any = None  # what the policy remembers of these episodes, while it acts in others

    def reset(self, seed: int) -> None:
        """Start an episode everywhere. Environment i gets `seed + i`."""
        raw, info = self.env.reset(seed=seed)
        self.returns[:], self.lengths[:] = 0, 0
        self._resetting = np.zeros(self.n_envs, bool)
        observation = self._checked(self._observations.convert(raw))
        self.observation = observation if self._history is None else start_window(observation, self._history)
        masked = "action_mask" in info and isinstance(self._actions, DiscreteActions)
        self.action_mask = self._mask(info, ~self._resetting) if masked else None

    def step(self, action: np.ndarray) -> Batch:
        """Take one action in each environment. `next_observation` is the true one, also at an episode's end."""
        raw, reward, terminated, truncated, info = self.env.step(self._actions.to_env(action))
        rewards, ends, cuts = np.array(reward, np.float32), np.array(terminated, bool), np.array(truncated, bool)
        step = Batch(observation=self.observation, action=action, reward=rewards, terminated=ends, truncated=cuts)
        self._require_finite(rewards, "reward")
        current = following = self._checked(self._observations.convert(raw))
        done = ends | cuts
        ended = done.nonzero()[0].tolist()
        starting, last_info = done, info
        if self.resets_next_step:
            starting, self._resetting = self._resetting, done
            valid = step["valid"] = ~starting
            self.returns += reward * valid
            self.lengths += valid
        else:
            self.returns += reward
            self.lengths = self.lengths + self._one  # NumPy is slower in place, on one element
            if len(ended) and self._mode is AutoresetMode.SAME_STEP:
                following, last_info = self._with_final(current, info["final_obs"], ended), info.get("final_info", {})
            elif len(ended):
                raw, first_info = self.env.reset(options={"reset_mask": done.copy()})
                current = self._checked(self._observations.convert(raw))
                info = self._merge_masks(info, first_info, done)
        if self._history is not None:
            following = advance_window(self.observation, following)
            current = advance_window(self.observation, current, starting)
        step["next_observation"], self.observation = following, current
        if self.action_mask is not None:
            step["action_mask"], self.action_mask = self.action_mask, self._mask(info, ~self._resetting)
            step["next_action_mask"] = self.action_mask
            if len(ended):
                step["next_action_mask"] = self.action_mask.copy()
                step["next_action_mask"][ended] = self._mask(last_info, np.zeros_like(done))[ended]
        for i in ended:
            self._finish(i, last_info)
        return step

    def edit(self, name: str, arguments: list[list[int | float] | None]) -> Sequence[np.ndarray]:
        """Call a method of each environment that has arguments, so that a resume does too. Returns the observations."""
        self._each.set_attr("arguments", arguments)
        return self._each.call("call_with_arguments", name)

    def cap_episodes(self, steps: int | None) -> None:
        """Truncate episodes at this length from now on, or no longer."""
        self._each.set_attr("step_cap", steps)

    @property
    def _each(self) -> SyncVectorEnv | AsyncVectorEnv:
        """The environments, where they sit inside `EpisodeRestorer`s."""
        assert isinstance(self.env, SyncVectorEnv | AsyncVectorEnv)
        return self.env

    def _finish(self, i: int, info: State) -> None:
        key = "is_success" if "is_success" in info else "success"  # the latter in Gymnasium-Robotics' mazes
        success = bool(info[key][i]) if _reports(info, key, i) else None
        given = info["metrics"] if isinstance(info.get("metrics"), dict) else {}
        metrics = {name: float(given[name][i]) for name in given if name[:1] != "_" and _reports(given, name, i)}
        self.finished.append(Episode(i, float(self.returns[i]), int(self.lengths[i]), success, metrics))
        self.returns[i], self.lengths[i] = 0, 0

    def _require_finite(self, array: np.ndarray, what: str) -> None:
        # The sum is the quicker test. It can overflow, so the exact one decides.
        total = sum(array.ravel().tolist()) if array.size <= 64 else np.add.reduce(array, None, np.float64)
        if not math.isfinite(total) and len(bad := np.argwhere(~np.isfinite(array))):
            env = bad[0][0]
            raise TrainingError(
                f"The {self._label} environment {env} gave a non-finite {what}, {array[tuple(bad[0])]}, "
                f"after {self.lengths[env]} steps of an episode."
            )

    def _with_final(self, observation: Observation, finals: np.ndarray, ended: list[int]) -> Observation:
        observation = map_leaves(np.copy, observation)
        for i in ended:
            final = self._observations.convert(finals[i])
            for key, array in named_leaves(observation).items():
                array[i] = named_leaves(final)[key]
        return self._checked(observation)

    def _checked(self, observation: Observation) -> Observation:
        for key, what in self._float_entries:
            self._require_finite(observation[key] if isinstance(observation, dict) else observation, what)
        return observation

    def _merge_masks(self, info: State, first_info: State, done: np.ndarray) -> State:
        if self.action_mask is None:
            return info
        masks = [(first_info if done[i] else info)["action_mask"][i] for i in range(self.n_envs)]
        return {"action_mask": masks}

    def _mask(self, info: State, needed: np.ndarray) -> np.ndarray:
        """The masks in `info`. Where none is `needed`, after an episode's end, a missing or empty one allows all."""
        actions, given = self._actions.discrete, info.get("_action_mask", np.full(self.n_envs, "action_mask" in info))
        mask = np.zeros((self.n_envs, *actions.exists.shape), bool)
        if given.any():
            rows = info["action_mask"]
            rows = rows[given] if isinstance(rows, np.ndarray) else rows
            mask[given] = actions.convert_mask(rows, int(given.sum()))
        empty = ~mask.any(-1).reshape(self.n_envs, -1).all(-1)
        if (empty & needed).any():
            raise TrainingError(
                f"The {self._label} environment {(empty & needed).argmax()} gave no legal action in "
                'info["action_mask"], though its episode continues.'
            )
        mask[empty] = actions.exists
        return mask

    def state_dict(self, recorded: bool) -> State:
        """The running episodes. `recorded` says whether the environments sit inside `EpisodeRestorer`s."""
        episodes = list(self._each.call("snapshot")) if recorded else None
        envs = {"episodes": episodes, "env": self.env.state_dict() if isinstance(self.env, Stateful) else None}
        seen = {"observation": self.observation, "action_mask": self.action_mask, "recall": copy.deepcopy(self.recall)}
        tallies = {"returns": self.returns.copy(), "lengths": self.lengths.copy(), "resetting": self._resetting}
        return envs | seen | tallies

    def resume(self, state: State, seed: int, recorded: bool) -> np.ndarray:
        """Continue the saved episodes where possible, and start new ones elsewhere. Returns which continue."""
        fits = len(state["returns"]) == self.n_envs
        replay = fits and recorded and state["episodes"] is not None
        if replay:
            self._each.set_attr("resume_from", state["episodes"])
        self.reset(seed)
        resumed = np.array(self._each.get_attr("resumed")) if replay else np.zeros(self.n_envs, bool)
        if fits and state["env"] is not None and isinstance(self.env, Stateful):
            self.env.load_state_dict(state["env"])
            resumed[:] = True
        if resumed.any():
            for name in ("observation", "action_mask", "returns", "lengths"):
                if getattr(self, name) is not None:
                    for key, array in named_leaves(getattr(self, name)).items():
                        array[resumed] = named_leaves(state[name])[key][resumed]
            self._resetting = resumed & state["resetting"]
            self.recall = copy.deepcopy(state.get("recall"))
        return resumed
