"""Episodes written out by hand, and small tasks."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.exploration.steps import Steps


def episode(states, actions=0, rewards=0.0, terminated=False, success=False):
    """One agent's steps through states of one variable. The last state is where it ends."""
    steps = Steps.zeros(len(states) - 1, 1, 1)
    steps.time[:] = range(len(steps.time))
    steps.key[:] = steps.state[:, 0] = states[:-1]
    steps.next_key[:], steps.action[:, 0], steps.reward[:] = states[1:], actions, rewards
    steps.terminated[-1], steps.success[-1] = terminated, success
    return steps


def visits(states, actions):
    """Unconnected steps from the given states, with the given joint actions."""
    steps = Steps.zeros(len(states), len(states[0]), len(actions[0]))
    steps.state[:], steps.action[:] = states, actions
    return steps


def put(table, key, values):
    table[key] = values
    return table


class Line(gym.Env):
    """Action 1 leads one step on, and action 0 back to the start. The far end pays."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=10, pay=1.0, report=True):
        self.observation_space, self.length, self.pay, self.report = spaces.Discrete(length + 1), length, pay, report

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action else 0
        arrived = self.place == self.length
        return self.place, self.pay * arrived, arrived, False, {"is_success": arrived} if self.report else {}


gym.register("toys/Line-v0", Line, max_episode_steps=50)


def ready(*episodes, **settings):
    """A CMAE on Line that has stored these episodes."""
    agent = rl.CMAE("toys/Line-v0", **settings)
    _ = agent.player
    for steps in episodes:
        agent.remember_episodes(steps, agent.visits.add(steps))
    return agent


class Lock:
    """PettingZoo's parallel API. Three agents with 2, 3 and 4 actions must all guess right, stage after stage.

    Each sees only the stage. A miss starts over. The second agent's first action is illegal.
    """

    metadata = {"name": "lock"}
    possible_agents = ("a", "b", "c")
    stages = 6

    def observation_space(self, agent):
        return spaces.Discrete(self.stages + 1)

    def action_space(self, agent):
        return spaces.Discrete(2 + self.possible_agents.index(agent))

    def _for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def _infos(self):
        return self._for_all({"is_success": self.stage == self.stages}) | {"b": {"action_mask": np.array([0, 1, 1])}}

    def reset(self, seed=None, options=None):
        self.agents, self.stage, self.time = list(self.possible_agents), 0, 0
        return self._for_all(0), self._infos()

    def step(self, actions):
        assert actions["b"] != 0
        right = {"a": self.stage % 2, "b": 1 + self.stage // 2 % 2, "c": 3 * self.stage % 4}
        self.stage, self.time = self.stage + 1 if actions == right else 0, self.time + 1
        opened, late = self.stage == self.stages, self.time == 12
        self.agents = [] if opened or late else self.agents
        return *map(self._for_all, (self.stage, float(opened), opened, late and not opened)), self._infos()

    def close(self):
        pass
