"""Between PettingZoo's parallel API and Gymnasium's, in which a team is one agent with a joint action."""

import copy
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.core import RenderFrame

from rl_lightning.envs.interface import Choice, Info, Options, ResetResult, StepResult
from rl_lightning.errors import SettingError, require_extra
from rl_lightning.trust import env_id

if TYPE_CHECKING:
    from rl_lightning.envs.parallel import ParallelTeam


class TeamEnv(gym.Env):
    """A PettingZoo parallel environment with Discrete actions, as a Gymnasium one with a joint action.

    It observes `state()` where there is a `state_space`, and otherwise every agent's observation. The reward is the
    mean over all agents. An agent that has left keeps its last observation and success, and the episode ends
    when none is left.
    """

    def __init__(self, env: Any) -> None:
        """`env` is a `pettingzoo.ParallelEnv`."""
        if hasattr(env, "agent_iter"):
            raise SettingError("This PettingZoo environment takes turns. Use its parallel_env.")
        self.env, self.agents = env, list(env.possible_agents)
        self._actions = [env.action_space(agent) for agent in self.agents]
        if not all(isinstance(space, spaces.Discrete) for space in self._actions):
            raise SettingError(f"Each agent of a PettingZoo environment needs Discrete actions, not {self._actions}.")
        self.action_space = spaces.MultiDiscrete([s.n for s in self._actions], start=[s.start for s in self._actions])
        self._has_state = hasattr(env, "state_space")
        views = map(env.observation_space, self.agents)
        self.observation_space = env.state_space if self._has_state else spaces.Tuple(views)
        self.metadata, self.render_mode = {"render_modes": [], **env.metadata}, getattr(env, "render_mode", None)
        self._latest: dict[Hashable, Any] = {}
        self._successes: dict[Hashable, Any] = {}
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
        self._successes |= {a: infos[a]["is_success"] for a in self.agents if "is_success" in (infos.get(a) or ())}
        info: Info = {"is_success": all(self._successes.values())} if self._successes else {}
        self._successes = {agent: won for agent, won in self._successes.items() if agent not in self.env.agents}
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

    def render(self) -> RenderFrame | None:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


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
