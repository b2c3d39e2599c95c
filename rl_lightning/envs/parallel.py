"""What `parallel_env` returns. Only this module imports PettingZoo."""

from copy import deepcopy
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.core import RenderFrame
from pettingzoo import ParallelEnv

from rl_lightning.envs.interface import Choice, Info, Options
from rl_lightning.errors import SettingError

Value = TypeVar("Value")
ByAgent = dict[str, Value]


class ParallelTeam(ParallelEnv):
    """Hands the entries of a joint action to the agents "agent_0", "agent_1" and so on."""

    def __init__(self, env: gym.Env) -> None:
        joint = env.action_space
        if not isinstance(joint, spaces.MultiDiscrete) or len(joint.shape) != 1:
            raise SettingError(f"parallel_env needs a MultiDiscrete action with an entry for each agent, not {joint}.")
        self.env, self.state_space, self.render_mode = env, env.observation_space, env.render_mode
        self.metadata = {**env.metadata, "name": env.spec.id if env.spec else type(env.unwrapped).__name__}
        self.possible_agents = [f"agent_{i}" for i in range(len(joint))]
        self.agents: list[str] = []
        self.observation_spaces = self._for_each(self.state_space)
        self.action_spaces = {agent: joint[i] for i, agent in enumerate(self.possible_agents)}
        self._state: Any = None  # the environment's observation

    def _for_each(self, value: Value) -> ByAgent[Value]:
        return {agent: deepcopy(value) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> gym.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gym.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Options | None = None) -> tuple[ByAgent[Any], ByAgent[Info]]:
        self._state, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._for_each(self._state), self._for_each(info)

    def step(self, actions: ByAgent[Choice]) -> tuple[ByAgent[Any], ...]:
        if missing := [agent for agent in self.possible_agents if agent not in actions]:
            raise SettingError(f"Every agent needs an action, but {missing} have none.")
        outcome = self.env.step(np.array([actions[agent] for agent in self.possible_agents]))
        self._state, _, terminated, truncated, _ = outcome
        if terminated or truncated:
            self.agents = []
        return tuple(map(self._for_each, outcome))

    def state(self) -> Any:
        return deepcopy(self._state)

    def render(self) -> RenderFrame | list[RenderFrame] | None:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
