"""Steps a vector environment, and turns what comes back into transitions, whatever its autoreset mode."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from rl_lightning.batch import Batch, Mask, Observation, map_leaves, named_leaves
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.core.collect.foreign import ForeignCopies
from rl_lightning.core.collect.reading import Misread, Report, copied, moment
from rl_lightning.core.collect.vector import Copies, LeanSyncVectorEnv, PatientAsyncVectorEnv, Reports
from rl_lightning.envs.interface import Info
from rl_lightning.envs.wrappers import first_copy
from rl_lightning.errors import TrainingError
from rl_lightning.networks import Policy
from rl_lightning.networks.observations import advance_window, start_window
from rl_lightning.state import State, Stateful

_EVERY_MASK = 'Give info["action_mask"] from reset and from every step, or write a method action_masks().'
_NOTHING: Report = {}


class Episode(NamedTuple):
    """A finished episode. `success` is `None` where the environment reports none."""

    env: int
    total_reward: float  # the task's own
    length: int
    success: bool | None
    metrics: dict[str, float] = {}  # what the environment reported in info["metrics"]
    steps: Batch | None = None  # only where they were asked for
    wrapped_reward: float | None = None  # what the agent got, if wrappers may have changed the rewards
    start: Batch | None = None  # where asked for: the first observation and action, and the `discounted_return`

    @property
    def received(self) -> float:
        return self.total_reward if self.wrapped_reward is None else self.wrapped_reward


class Collector:
    """Holds each environment's current `observation` and `action_mask`, and appends to `finished` as episodes end."""

    observation: Observation
    action_mask: Mask

    def __init__(self, env: VectorEnv, policy: Policy, label: str = "training") -> None:
        self.env, self.n_envs, self._label = env, env.num_envs, label
        own = isinstance(env, LeanSyncVectorEnv | PatientAsyncVectorEnv | DeviceVectorEnv)
        self.copies: Copies = env if own else ForeignCopies(env, label)  # type: ignore[assignment]
        self._observations, self._actions, self._history = policy.observations, policy.actions, policy.history
        floats = [key for key, leaf in self._observations.leaves.items() if leaf.dtype.kind == "f"]
        self._float_entries = [(key, f"observation (key {key!r})" if key else "observation") for key in floats]
        self.resets_next_step = self.copies.resets_next_step
        self._one = np.ones(self.n_envs, np.int64)  # NumPy adds an array twice as fast as a number
        self.finished: list[Episode] = []
        self.returns = np.zeros(self.n_envs)
        self.lengths = np.zeros(self.n_envs, np.int64)
        self._resetting = np.zeros(self.n_envs, bool)  # in next-step mode: the coming step only resets
        # Episodes that a wrapper ended, as at the loss of a life, while the task goes on.
        self._unfinished: dict[int, Episode] = {}
        self.carried_on = False  # whether a wrapper has answered a reset itself, and so kept a game going
        self.recall: Any = None  # what the policy remembers of these episodes, while it acts in others
        self.watchers: list[Callable[[Batch], None]] = []
        self.reads_info = False
        self.infos: list[Info] | None = None  # of the latest step, after `keep_info`

    def reset(self, seed: int) -> None:
        """Start an episode everywhere. Environment i gets `seed + i`."""
        raw, reports = self.copies.reset(seed=seed)
        self.returns[:], self.lengths[:] = 0, 0
        self._resetting, self._unfinished = np.zeros(self.n_envs, bool), {}
        self.carried_on = any(report.get("continues") for report in reports.values())
        starting = ~self._resetting
        observation = self._own(raw, starting)
        self.observation = observation if self._history is None else start_window(observation, self._history)
        masked = any("action_mask" in report for report in reports.values())
        self.action_mask = self._masks(reports, starting, starting) if masked else None

    def keep_info(self) -> None:
        """From now on, `infos` has a copy of each environment's info."""
        self.reads_info = True
        self.copies.report_whole_info()

    def watch(self, watcher: Callable[[Batch], None]) -> None:
        """Show a function a copy of each step, with `info`, and with actions as the environments got them."""
        self.watchers.append(watcher)
        self.keep_info()

    def step(self, action: np.ndarray) -> Batch:
        """Take one action in each environment. `next_observation` is the true one, also at an episode's end."""
        raw, reward, ends, cuts, reports = self.copies.step(self._actions.to_env(action))
        rewards = reward.astype(np.float32)
        step = Batch(observation=self.observation, action=action, reward=rewards, terminated=ends, truncated=cuts)
        done = starting = ends | cuts
        ended = done.nonzero()[0].tolist()
        if self.resets_next_step:
            starting, self._resetting = self._resetting, done
            valid = step["valid"] = ~starting
            self.returns += reward * valid
            self.lengths += valid
        else:
            self.returns, self.lengths = self.returns + reward, self.lengths + self._one  # in place is slower
        self._require_finite(rewards, "reward")
        current = following = self._own(raw, starting)
        last = reports  # those of the step itself, where `reports` has those of the resets that followed
        if ended and not self.resets_next_step:
            following = self._with_final(current, reports, ended)
            last = reports | {i: reports[i]["final_info"] for i in ended}
        if self._history is not None:
            following = advance_window(self.observation, following)
            current = advance_window(self.observation, current, starting)
        step["next_observation"], self.observation = following, current
        if self.action_mask is not None:
            step["action_mask"], self.action_mask = self.action_mask, self._masks(reports, ~self._resetting, starting)
            step["next_action_mask"] = self.action_mask if last is reports else self._masks(last, ~done)
        elif reports:
            self._require_no_mask(last, None)
            self._require_no_mask(reports, starting)
        for i in ended:
            self._finish(i, last.get(i, _NOTHING))
        for i in [i for i in self._unfinished if starting[i]] if self._unfinished else ():
            if reports.get(i, _NOTHING).get("continues"):
                self.carried_on = True
            else:
                self.finished.append(self._unfinished.pop(i))
        if self.reads_info:
            self.infos = [last.get(i, _NOTHING).get("info", {}) for i in range(self.n_envs)]
            for watcher in self.watchers:
                watcher(Batch(copied({**step, "action": self._actions.to_env(action), "info": self.infos})))
        return step

    def unread(self) -> list[Tensor]:
        """What must be read to bring the attributes up to date. Those of this collector always are."""
        return []

    def take_in(self, arrived: list[Tensor]) -> None:
        """See `Reader`."""

    def edit(self, name: str, arguments: list[list[int | float] | None]) -> Sequence[np.ndarray]:
        """Call a method of each environment that has arguments, so that a resume does too. Returns the observations."""
        self._each.set_attr("arguments", arguments)
        return self._each.call("call_with_arguments", name)

    def carry_out(self, command: Command) -> list[Any]:
        """Each environment's result. Masks that come from a method are asked for again, since they may have changed."""
        if not self.copies.has(command.name):
            raise command.unknown(self.copies.name, dir(first_copy(self.env).unwrapped))
        results = self.copies.carry_out(command)
        if self.action_mask is not None and command.kind != "get":
            renewed = {
                i: {"action_mask": mask} for i, mask in enumerate(self.copies.renewed_masks()) if mask is not None
            }
            rows = np.isin(np.arange(self.n_envs), list(renewed))
            self.action_mask = self.action_mask.copy()
            self.action_mask[rows] = self._masks(renewed, rows & ~self._resetting)[rows]
        return results

    def cap_episodes(self, steps: int | None) -> None:
        """Truncate episodes at this length from now on, or no longer."""
        self._each.call("cap_episodes", steps)

    @property
    def _each(self) -> SyncVectorEnv | AsyncVectorEnv:
        """The environments, where they sit inside `EpisodeRestorer`s."""
        assert isinstance(self.env, SyncVectorEnv | AsyncVectorEnv)
        return self.env

    def _episode(self, i: int, report: Report) -> Episode:
        total, length = float(self.returns[i]), int(self.lengths[i])
        if (earlier := self._unfinished.get(i)) is not None:
            total, length = total + earlier.received, length + earlier.length
        episode = Episode(i, total, length, report.get("success"), report.get("metrics", {}))
        own = report.get("task_return")
        return episode if own is None else episode._replace(total_reward=float(own), wrapped_reward=total)

    def _finish(self, i: int, report: Report) -> None:
        episode = self._episode(i, report)
        if report.get("unfinished"):
            self._unfinished[i] = episode
        else:
            self.finished.append(episode)
            self._unfinished.pop(i, None)
        self.returns[i], self.lengths[i] = 0, 0

    def running(self) -> list[Episode]:
        """Each environment's episode, as if it ended now. One that a wrapper has just ended has its outcome."""
        cut = [self._episode(i, {"task_return": own}) for i, own in enumerate(self.copies.task_returns())]
        return [each if self.lengths[i] else self._unfinished.get(i, each) for i, each in enumerate(cut)]

    def _refuse(self, i: int, given: str, remedy: str, starting: np.ndarray | None) -> TrainingError:
        steps = 0 if starting is not None and starting[i] else int(self.lengths[i])
        return Misread(given, remedy).of(f"{self._label} environment {i}", moment(steps, self.copies.name))

    def _require_finite(self, array: np.ndarray, what: str, starting: np.ndarray | None = None) -> None:
        # The sum is the quicker test. It can overflow, so the exact one decides.
        total = sum(array.ravel().tolist()) if array.size <= 64 else np.add.reduce(array, None, np.float64)
        if not math.isfinite(total) and len(bad := np.argwhere(~np.isfinite(array))):
            remedy = "Keep it finite, and within float32's ±3e38."
            raise self._refuse(bad[0][0], f"a non-finite {what}, {array[tuple(bad[0])]}", remedy, starting)

    def _own(self, raw: Any, starting: np.ndarray | None) -> Observation:
        return self._finite(self._observations.convert(raw, copy=False), starting)

    def _finite(self, observation: Observation, starting: np.ndarray | None) -> Observation:
        for key, what in self._float_entries:
            self._require_finite(observation[key] if isinstance(observation, dict) else observation, what, starting)
        return observation

    def _with_final(self, observation: Observation, reports: Reports, ended: list[int]) -> Observation:
        observation = map_leaves(np.copy, observation)
        for i in ended:
            final = self._observations.convert(reports[i]["final_obs"], copy=False)
            for key, array in named_leaves(observation).items():
                array[i] = named_leaves(final)[key]
        return self._finite(observation, None)

    def _require_no_mask(self, reports: Reports, starting: np.ndarray | None) -> None:
        for i, report in reports.items():
            if "action_mask" in report:
                raise self._refuse(i, "an action mask, though its first reset gave none", _EVERY_MASK, starting)

    def _masks(self, reports: Reports, needed: np.ndarray, starting: np.ndarray | None = None) -> np.ndarray:
        """Where no mask is `needed`, after an episode's end, a missing or empty one allows all."""
        choices = self._actions.maskable
        joined = np.zeros((self.n_envs, choices.options), bool)
        for i, report in reports.items():
            joined[i] = report.get("action_mask", False)
        mask = choices.pad_mask(joined)
        empty = ~mask.any(-1).reshape(self.n_envs, -1).all(-1)
        if np.count_nonzero(empty):
            for i in np.flatnonzero(empty & needed).tolist():
                if "action_mask" not in reports.get(i, _NOTHING):
                    raise self._refuse(i, "no action mask", _EVERY_MASK, starting)
                remedy = "End the episode there, or leave one action legal."
                raise self._refuse(i, "no legal action in its action mask", remedy, starting)
            mask[empty] = choices.exists
        return mask

    def state_dict(self, recorded: bool) -> State:
        """The running episodes. `recorded` says whether the environments sit inside `EpisodeRestorer`s."""
        episodes = list(self._each.call("snapshot")) if recorded and not isinstance(self.env, Stateful) else None
        envs = {"episodes": episodes, "env": self.env.state_dict() if isinstance(self.env, Stateful) else None}
        seen = {"observation": self.observation, "action_mask": self.action_mask, "recall": copy.deepcopy(self.recall)}
        tallies = {"returns": self.returns.copy(), "lengths": self.lengths.copy(), "resetting": self._resetting}
        beneath = {"task_returns": self.copies.returns.copy()} if isinstance(self.copies, ForeignCopies) else {}
        return envs | seen | tallies | beneath

    def begin(self, seed: int, commands: Sequence[Command]) -> None:
        """`reset`, with episodes that start after the commands. Those may need an environment that has been reset."""
        self.reset(seed)
        for command in commands:
            self.carry_out(command)
        if commands:
            self.reset(seed)

    def resume(self, state: State, seed: int, recorded: bool, commands: Sequence[Command] = ()) -> np.ndarray:
        """Continue the saved episodes where possible, and start new ones elsewhere. Returns which continue."""
        fits = len(state["returns"]) == self.n_envs
        if replay := fits and recorded and state["episodes"] is not None and not isinstance(self.env, Stateful):
            self._each.set_attr("resume_from", state["episodes"])
            self._each.set_attr("resume_commands", [list(commands) for _ in range(self.n_envs)])
        self.begin(seed, () if replay else commands)
        resumed = np.array(self._each.get_attr("resumed")) if replay else np.zeros(self.n_envs, bool)
        if fits and state["env"] is not None and isinstance(self.env, Stateful):
            self.env.load_state_dict(state["env"])
            resumed[:] = True
            if isinstance(self.copies, ForeignCopies):
                self.copies.returns[:] = state.get("task_returns", state["returns"])
        if resumed.any():
            for name in ("observation", "action_mask", "returns", "lengths"):
                if getattr(self, name) is not None and state[name] is not None:
                    for key, array in named_leaves(getattr(self, name)).items():
                        array[resumed] = named_leaves(state[name])[key][resumed]
            self._resetting = resumed & state["resetting"]
            self.recall = copy.deepcopy(state.get("recall"))
        return resumed
