"""Between PettingZoo's parallel API and Gymnasium's, in which a team is one agent with a joint action."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.core import RenderFrame

from rl_lightning.envs.interface import Choice, Info, Options, ResetResult, StepResult
from rl_lightning.errors import SettingError, TrainingError, require_extra
from rl_lightning.trust import env_id

if TYPE_CHECKING:
    from rl_lightning.envs.parallel import ParallelTeam

LIVING = "living_agents"  # the key of an info that lists them


class _FromParallel(gym.Env):
    """What both views of a PettingZoo parallel environment share."""

    def __init__(self, env: Any) -> None:
        if hasattr(env, "agent_iter"):
            raise SettingError("This PettingZoo environment takes turns. Use its parallel_env.")
        self.env, self.agents = env, list(env.possible_agents)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self._successes: dict[Hashable, Any] = {}

    def _success(self, infos: dict[Hashable, Info]) -> Info:
        """The team succeeds if all who report on it do. An agent that has left keeps its last report."""
        self._successes |= {a: infos[a]["is_success"] for a in self.agents if "is_success" in (infos.get(a) or ())}
        info: Info = {"is_success": all(self._successes.values())} if self._successes else {}
        self._successes = {agent: won for agent, won in self._successes.items() if agent not in self.env.agents}
        return info

    def render(self) -> RenderFrame | None:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class TeamEnv(_FromParallel):
    """A PettingZoo parallel environment with Discrete actions, as a Gymnasium one with a joint action.

    It observes `state()` where there is a `state_space`, and otherwise every agent's observation. The reward is the
    mean over all agents. An agent that has left keeps its last observation and success, and the episode ends
    when none is left.
    """

    def __init__(self, env: Any) -> None:
        """`env` is a `pettingzoo.ParallelEnv`."""
        super().__init__(env)
        self._actions = [env.action_space(agent) for agent in self.agents]
        if not all(isinstance(space, spaces.Discrete) for space in self._actions):
            raise SettingError(
                f"Each agent of a PettingZoo environment needs Discrete actions, not {self._actions}. MAPPO takes any."
            )
        self.action_space = spaces.MultiDiscrete([s.n for s in self._actions], start=[s.start for s in self._actions])
        self._has_state = hasattr(env, "state_space")
        views = map(env.observation_space, self.agents)
        self.observation_space = env.state_space if self._has_state else spaces.Tuple(views)
        self._latest: dict[Hashable, Any] = {}
        self._masked = False  # once an agent has given a mask, the team's stays after that agent has left

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[Any]:
        super().reset(seed=seed)
        # Every episode's seed comes from np_random, which is what a checkpoint restores.
        observations, infos = self.env.reset(seed=int(self.np_random.integers(2**31)), options=options)
        if absent := [agent for agent in self.agents if agent not in observations]:
            raise SettingError(f"Every possible agent must be there from the episode's start, but {absent} are not.")
        self._successes = {}
        return self._report(observations, infos)

    def step(self, action: Iterable[Choice]) -> StepResult[Any]:
        chosen = dict(zip(self.agents, action, strict=True))
        observations, rewards, _, truncations, infos = self.env.step({a: chosen[a] for a in self.env.agents})
        observation, info = self._report(observations, infos)
        ended, cut = not self.env.agents, any(truncations.values())
        return observation, float(sum(rewards.values())) / len(self.agents), ended and not cut, ended and cut, info

    def _report(self, observations: dict[Hashable, Any], infos: dict[Hashable, Info]) -> ResetResult[Any]:
        self._latest.update(observations)
        # What an agent leaves behind is copied, since the environment may go on writing into that array.
        self._latest.update({a: copy.deepcopy(observations[a]) for a in observations if a not in self.env.agents})
        info = self._success(infos)
        masks = [self._mask(observations.get(agent), infos.get(agent)) for agent in self.agents]
        self._masked = self._masked or any(mask is not None for mask in masks)
        if self._masked:
            info["action_mask"] = tuple(
                np.asarray(mask if mask is not None and np.any(mask) else np.ones(space.n), np.int8)
                for mask, space in zip(masks, self._actions, strict=True)
            )
        return self.env.state() if self._has_state else tuple(map(self._latest.get, self.agents)), info

    @staticmethod
    def _mask(*places: np.ndarray | Info | None) -> np.ndarray | None:
        return next((each["action_mask"] for each in places if isinstance(each, dict) and "action_mask" in each), None)


class AgentsEnv(_FromParallel):
    """A PettingZoo parallel environment as a Gymnasium one whose observation, action and reward are dictionaries.

    Their keys are the agents' names, as text. An agent that has left keeps its last observation, one that has yet to
    join has a blank one, and the actions of both are dropped. The info lists the living, and at a truncation those who
    would have played on.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._names = {agent: str(agent) for agent in self.agents}
        if not self.agents or len(set(self._names.values())) < len(self.agents):
            raise SettingError(f"possible_agents must list agents with different names, not {self.agents}.")
        views = spaces.Dict([(name, env.observation_space(agent)) for agent, name in self._names.items()])
        self.action_space = spaces.Dict([(name, env.action_space(agent)) for agent, name in self._names.items()])
        self.observation_space, self._blanks = views, {name: blank(views[name]) for name in views}
        self._living: list[Hashable] = []
        self._absent = self._blanks  # what each agent is shown as while it is absent

    @property
    def adapted(self) -> Any:
        """The environment that has the user's methods and attributes."""
        return getattr(self.env, "unwrapped", self.env)

    def find_state(self) -> tuple[spaces.Space, Callable[[], Any]] | None:
        """The state's space and its method. PettingZoo asks for no `state_space`, so a first state may show it."""
        if (space := getattr(self.env, "state_space", None)) is not None:
            return space, self.env.state
        method = getattr(type(self.adapted), "state", None)
        if not callable(method) or method.__module__ == "pettingzoo.utils.env":  # which only raises
            return None
        self.env.reset(seed=0)
        try:
            state = np.asarray(self.env.state())
        except NotImplementedError:
            return None
        if state.dtype.kind not in "biuf":
            raise SettingError("state() returns no array of numbers. Declare its state_space, or set use_state=False.")
        low, high, dtype = (0, 255, np.uint8) if state.dtype == np.uint8 else (-np.inf, np.inf, np.float32)
        return spaces.Box(low, high, state.shape, dtype), self.env.state

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[Any]:
        super().reset(seed=seed)
        # Later episodes' seeds come from np_random, which is what a checkpoint restores.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        observations, infos = self._by_agent(self.env.reset(seed=seed, options=options), "reset", "observations, infos")
        self._living, self._successes, self._absent = list(self.env.agents), {}, dict(self._blanks)
        if not self._living:
            raise TrainingError("The environment has no agents after its reset. Set self.agents there.")
        observation, info = self._report(observations, infos, self._living)
        if len(self._living) < len(self.agents):  # one who joins later may bring the first mask
            info.setdefault("action_mask", {})
        return observation, info

    def step(self, action: dict[str, Any]) -> tuple[Any, Any, bool, bool, Info]:
        result = self.env.step({agent: action[self._names[agent]] for agent in self._living})
        expected = "observations, rewards, terminations, truncations, infos"
        observations, rewards, terminations, truncations, infos = self._by_agent(result, "step", expected)
        if unpaid := [agent for agent in self._living if agent not in rewards]:
            raise TrainingError(f"The environment gave no reward for {unpaid}, which acted in that step.")
        acted, everyone = self._living, "__all__"  # as RLlib has it
        ended, timed_out = (
            {a for a in self.agents if flags.get(a) or flags.get(everyone)} for flags in (terminations, truncations)
        )
        self._living = [a for a in self.env.agents if a not in ended and a not in timed_out]
        cut = [] if self._living else [a for a in acted if a in timed_out and a not in ended]
        for agent in acted:
            if agent not in self._living and observations.get(agent) is not None:
                self._absent[self._names[agent]] = copy.deepcopy(observations[agent])
        observation, info = self._report(observations, infos, self._living or cut)
        paid = {name: rewards.get(agent, 0.0) for agent, name in self._names.items()}
        return observation, paid, not (self._living or cut), bool(cut), info

    def _by_agent(self, result: Any, method: str, expected: str) -> Any:
        fits = isinstance(result, tuple | list) and len(result) == expected.count(",") + 1
        if not fits or not all(isinstance(each, Mapping) for each in result):
            raise TrainingError(f"{method} must return {expected}, each a dictionary by agent, not {result!r:.200}.")
        named = (*self.env.agents, *(result[1] if method == "step" else ()))  # a stray reward would be lost
        if unknown := [agent for agent in named if agent not in self._names]:
            raise TrainingError(f"{method} names {unknown[0]!r}, which is not among possible_agents, {self.agents}.")
        return result

    def _report(self, observations: dict[Hashable, Any], infos: dict[Hashable, Info], living: list[Hashable]) -> Any:
        if blind := [agent for agent in living if agent not in observations]:
            raise TrainingError(
                f"The environment gave no observation for {blind}. Give one for each agent, at a truncation too."
            )
        own = {self._names[agent]: infos.get(agent) or {} for agent in living}
        info = {LIVING: list(own), **self._success(infos)}
        info |= {key: infos[key] for key in ("is_success", "metrics") if key in infos}  # given for the whole team
        if masks := {name: each["action_mask"] for name, each in own.items() if "action_mask" in each}:
            info["action_mask"] = masks
        if not self._living:
            reported = [(infos.get(agent) or {}).get("metrics", {}) for agent in self.agents]
            names = dict.fromkeys(name for each in reported for name in each)
            means = {name: np.mean([each[name] for each in reported if name in each]) for name in names}
            info["metrics"] = means | info.get("metrics", {})
        return self._absent | {self._names[agent]: observations[agent] for agent in living}, info


def blank(space: spaces.Space) -> Any:
    """A value of the space's form that stands in for the observation of an absent agent."""
    if isinstance(space, spaces.Dict):
        return {key: blank(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank, space))
    return np.full(space.shape or (), getattr(space, "start", 0), space.dtype)


def parallel_env(id: str, **kwargs: Any) -> "ParallelTeam":
    """A Gymnasium task with a joint action, as a PettingZoo parallel environment.

    Each entry of the MultiDiscrete action is an agent, which sees the whole observation and gets the whole reward.

    Args:
        id: Such as "rl_lightning/Pass-v0".
        **kwargs: Passed to `gymnasium.make`.
    """
    require_extra("pettingzoo", "pettingzoo", "parallel_env")
    from rl_lightning.envs.parallel import ParallelTeam

    return ParallelTeam(gym.make(env_id(id), **kwargs))
