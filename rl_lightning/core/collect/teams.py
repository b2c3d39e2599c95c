"""Any environment in the one form that a team of agents learns from."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning.core.collect import reading
from rl_lightning.core.collect.reading import Misread
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.envs.interface import Info, Options, ResetResult, StepResult
from rl_lightning.envs.teams import LIVING, AgentsEnv, blank
from rl_lightning.envs.wrappers import owner_of
from rl_lightning.errors import SettingError, warn
from rl_lightning.networks import nesting
from rl_lightning.networks.roster import ALIVE, STATE, VIEWS, agents_of


@dataclass(frozen=True)
class TeamRules:
    """The settings `team_reward` and `use_state`."""

    reward: Literal["sum", "mean"] | None = None
    use_state: bool = True


def _state_of(env: gym.Env) -> tuple[spaces.Space, Callable[[], Any]] | None:
    """The space of an environment's state and the method that gives it, if it has one."""
    found: Any
    if isinstance(inner := env.unwrapped, AgentsEnv):
        with isolated_randomness():
            found = inner.find_state()
    else:
        owner = owner_of(env, "state_space")
        found = None if owner is None else (owner.state_space, getattr(owner, "state", None))
    if found is not None and not (isinstance(found[0], spaces.Space) and callable(found[1])):
        raise SettingError("A state_space must be a space, beside a method state(). Or set use_state=False.")
    return found


def _check_shared_view(env: gym.Env, keys: list[Any]) -> None:
    """Agents who were meant to have views of their own must not get everyone's unnoticed."""
    if isinstance(env.unwrapped, AgentsEnv):
        raise SettingError("A wrapper has merged the agents' observations. Keep an entry for each agent.", "wrappers")
    if isinstance(env.observation_space, spaces.Dict) and env.observation_space.spaces.keys() > set(keys):
        warn(
            f"The observation has more entries than the agents {keys}, so each agent sees all of it. "
            "To keep them apart, move the rest into a method state() with a state_space."
        )


class Team(gym.Wrapper):
    """Observes each agent's view, the state if there is one, and who is alive. The reward is the team's.

    If the observation has no entry for each agent, it is the state, and all agents see it.
    """

    def __init__(self, env: gym.Env, rules: TeamRules) -> None:
        super().__init__(env)
        self._keys = list(agents_of(env.action_space, env.observation_space))
        self._own_views = nesting.children(env.observation_space).keys() == set(self._keys)
        if not self._own_views and len(self._keys) > 1:
            _check_shared_view(env, self._keys)
        entries: list[tuple[str, spaces.Space]] = [(VIEWS if self._own_views else STATE, env.observation_space)]
        self._state: Callable[[], Any] | None = None
        if self._own_views and rules.use_state and (found := _state_of(env)) is not None:
            self._state_space, self._state = found
            entries.append((STATE, self._state_space))
            self._latest_state = blank(self._state_space)
            self._state_reader = reading.observation_reader(self._state_space)
        self.observation_space = spaces.Dict([*entries, (ALIVE, spaces.Box(0, 1, (len(self._keys),), np.int8))])
        self.reward_rule = rules.reward or ("mean" if isinstance(env.unwrapped, AgentsEnv) else "sum")
        self._names = [f"agent_{key}" if isinstance(key, int) else key for key in self._keys]
        self._everyone = self._alive = np.ones(len(self._keys), np.int8)
        self._returns: list[float] | None = None  # of each agent, if they have rewards of their own
        views = nesting.children(env.observation_space) if self._own_views else {}
        self._with_masks = [key for key, view in views.items() if "action_mask" in nesting.children(view)]
        self._masked = False  # once there was a mask, there is one after its agent has left

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[Any]:
        result = self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)
        self._returns, self._alive = None, self._everyone
        observation, info = reading.unpack(result, "reset")
        team, info = self._report(observation, reading.info_of(info), False, False)
        if self._state is not None:
            self._check_state(team[STATE])
        return team, info

    def step(self, action: Any) -> StepResult[Any]:
        try:
            result = self.env.step(action)
        except TypeError as error:
            self._explain(error)
            raise
        observation, reward, terminated, truncated, info = reading.unpack(result, "step")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = self._read_flags(terminated, truncated)
        reward, info = self._team_reward(reward), reading.info_of(info)
        if (terminated or truncated) and self._returns is not None:
            metrics = {f"agent_return/{name}": each for name, each in zip(self._names, self._returns, strict=True)}
            metrics[f"team_return_{self.reward_rule}"] = self._combined(self._returns)
            info = info | {"metrics": {**info.get("metrics", {}), **metrics}}
        observation, info = self._report(observation, info, terminated, truncated)
        return observation, reward, terminated, truncated, info

    def _explain(self, error: TypeError) -> None:
        """Most of Gymnasium's wrappers that read the reward take it for one number."""
        callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if self.unwrapped is not self.env and not any(each is self.unwrapped for each in callers):
            remedy = "A team's wrappers may see an entry for each agent. The logs have returns without a wrapper."
            raise Misread(f"a wrapper's error {str(error)!r}", remedy) from error

    def _check_state(self, state: Any) -> None:
        try:
            self._state_reader(state)
        except Misread:
            given = f"{reading.shown(state)} from state(), which does not fit {self._state_space}"
            raise Misread(given, "Correct the state or the state_space, or set use_state=False.") from None

    def _for_each(self, given: Any, what: str) -> list[float]:
        """A number for each agent, from a list, an array or a dictionary."""
        if isinstance(given, Mapping):
            entries = [given[key] for key in self._keys] if given.keys() == set(self._keys) else []
        else:
            entries = list(given) if isinstance(given, list | tuple) or np.ndim(given) else []
        numbers = [number for number in map(reading.number, entries) if number is not None]
        if not len(numbers) == len(entries) == len(self._keys):
            remedy = f"Give one for the whole team, or one for each of its agents, {self._names}."
            raise Misread(f"{reading.shown(given)} as {what}", remedy)
        return numbers

    def _combined(self, rewards: list[float]) -> float:
        return sum(rewards) / (len(rewards) if self.reward_rule == "mean" else 1)

    def _team_reward(self, given: Any) -> float:
        if isinstance(given, reading.SCALARS) or getattr(given, "ndim", 1) == 0:
            return float(given)
        rewards = self._for_each(given, "its reward")
        self._returns = [a + b for a, b in zip(self._returns or [0.0] * len(rewards), rewards, strict=True)]
        return self._combined(rewards)

    def _read_flags(self, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        """An agent whose own flag is set has left. The episode ends when all have."""
        ended, cut = (
            np.array(self._for_each(flag, name), bool)
            if isinstance(flag, Mapping) or np.size(flag) > 1
            else reading.flags(flag, (), name)
            for flag, name in ((terminated, "terminated"), (truncated, "truncated"))
        )
        playing = self._alive.astype(bool) & ~ended
        over = not (playing & ~cut).any()
        self._alive = (playing if over else playing & ~cut).astype(np.int8)
        return not playing.any(), over and bool(playing.any())

    def _report(self, observation: Any, info: Info, terminated: bool, truncated: bool) -> ResetResult[Any]:
        if LIVING in info:
            self._alive = np.array([key in info[LIVING] for key in self._keys], np.int8)
        team = {VIEWS if self._own_views else STATE: observation, ALIVE: self._alive}
        if self._state is not None:
            team[STATE] = self._read_state(self._state, terminated, truncated)
        if self._masked or self._with_masks or "action_mask" in info:
            info = info | {"action_mask": self._masks(observation, info.get("action_mask"))}
        return team, info

    def _read_state(self, state: Callable[[], Any], terminated: bool, truncated: bool) -> Any:
        try:
            self._latest_state = state()
        except Exception as error:  # many have no state once the agents are gone. After a termination none is needed.
            if truncated and not terminated:
                remedy = "Learning needs the state at which an episode was cut. Give it, or set use_state=False."
                raise Misread(f"{error!r} from state()", remedy) from error
            if not terminated:
                raise
        return self._latest_state

    def _masks(self, observation: Any, given: Any) -> Any:
        """The living agents' masks. An agent without one may do anything."""
        if isinstance(given, Mapping):
            masks = dict(given)
        elif given is None:
            masks = {}
        elif len(self._keys) > 1 and len(given) == len(self._keys) and not np.isscalar(given[0]):
            masks = dict(zip(self._keys, given, strict=True))
        else:
            return given  # joined end to end
        self._masked = True
        living = [key for key, alive in zip(self._keys, self._alive.tolist(), strict=True) if alive]
        masks = {key: observation[key]["action_mask"] for key in self._with_masks if key in living} | masks
        masks = {key: mask for key, mask in masks.items() if key in living or key not in self._keys}
        if isinstance(self.action_space, spaces.MultiDiscrete):
            return [masks.get(i, np.ones(n, bool)) for i, n in enumerate(self.action_space.nvec)]
        return masks
