"""Tiny environments whose right answers are known."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-1, 1, (1,))


class Guess(gym.Env):
    """Shows a sign, and pays for answering with it. Episodes have random lengths."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, continuous=False, end=0.15, slow_while=""):
        self.action_space, self.end = BOX if continuous else spaces.Discrete(2), end
        self.slow_while = slow_while  # this file exists

    def _show(self):
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.array([self.sign, self.np_random.uniform(-1, 1)], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        if self.slow_while and os.path.exists(self.slow_while):
            time.sleep(0.04)
        answer = float(action[0]) if self.action_space is BOX else 2.0 * action - 1
        reward, ended = answer * self.sign, bool(self.np_random.random() < self.end)
        return self._show(), reward, ended, False, {"is_success": reward > 0} if ended else {}


class Pictures(gym.Env):
    """Random pictures of 4 KB, in episodes of three steps."""

    observation_space, action_space = spaces.Box(0, 255, (64, 64), np.uint8), spaces.Discrete(2)

    def _show(self):
        return self.np_random.integers(256, size=(64, 64), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        self.steps += 1
        return self._show(), float(action), self.steps == 3, False, {}


def guess_expert(observation):
    return int(observation[0] > 0)


def guess_box_expert(observation):
    return observation[:1]


class GuessGoal(gym.Wrapper):
    """Guess as a goal task: the sign is the goal, and the last answer is what was achieved."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(observation=BOX, achieved_goal=BOX, desired_goal=BOX)

    def reset(self, **kwargs):
        shown, info = self.env.reset(**kwargs)
        self.goal = shown[:1]
        return {"observation": shown[1:], "achieved_goal": np.zeros(1, np.float32), "desired_goal": self.goal}, info

    def step(self, action):
        shown, _, terminated, truncated, _ = self.env.step(action)
        answer = np.array(action if self.action_space is BOX else [2 * action - 1], np.float32)
        reward = float(self.compute_reward(answer, self.goal, {}))
        observation = {"observation": shown[1:], "achieved_goal": answer, "desired_goal": self.goal}
        return observation, reward, terminated, truncated, {"is_success": reward > 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal * desired_goal).sum(-1)


def guess_goal_expert(observation):
    return observation["desired_goal"]


class GuessTwice(gym.ActionWrapper):
    """Guess with a Dict action, whose answer is the mean of a choice and a number."""

    action_space = spaces.Dict(choice=spaces.Discrete(2), number=BOX)

    def action(self, action):
        return (2 * action["choice"] - 1 + np.asarray(action["number"], float)) / 2  # alike in NumPy 1 and 2


def guess_twice_expert(observation):
    return {"choice": guess_expert(observation), "number": observation[:1]}


class GuessWhole(gym.ObservationWrapper):
    """Guess for tables: the sign, and the noise in 100 bins."""

    observation_space = spaces.MultiDiscrete([3, 101], start=[-1, -50])

    def observation(self, observation):
        return np.rint(observation * [1, 50]).astype(np.int64)


class GuessCell(gym.Wrapper):
    """Guess as a grid world: on a ring of three cells, a coin lies on the sign's side of the player."""

    observation_space, deletable_planes = spaces.MultiBinary((4, 1, 3)), [2, 3]

    def _planes(self, shown):
        self.planes = np.zeros((4, 1, 3), np.int8)
        self.planes[0, 0, self.player] = self.planes[1, 0, (self.player + int(shown[0])) % 3] = 1
        self.planes[2:].flat = np.unpackbits(np.uint8(127 + 127 * shown[1]))[:6]  # clutter
        return self.planes.copy()

    def reset(self, **kwargs):
        shown, info = self.env.reset(**kwargs)
        self.player = 0
        return self._planes(shown), info

    def step(self, action):
        shown, *outcome = self.env.step(action)
        self.player = (self.player + 2 * action - 1) % 3
        return self._planes(shown), *outcome

    def delete(self, cell):
        self.planes[2:, 0, cell] = 0
        return self.planes.copy()


class Count(gym.Env):
    """Observes [episode, step], pays 1 a step, and ends after a length that depends on its seed."""

    observation_space = spaces.Box(0, 1e6, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=None, truncate=False):
        self.length, self.truncate, self.episode = length, truncate, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.length or 2 + seed % 3
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {"action_mask": np.array([1, 0], np.int8)}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        info = {"action_mask": np.array([1, self.time % 2], np.int8)}
        return (
            np.array([self.episode, self.time], np.float32),
            1.0,
            ended and not self.truncate,
            ended and self.truncate,
            info,
        )


class Strict(gym.Env):
    """Any spaces, with random observations. It refuses an action outside its space, its dtype or its mask."""

    def __init__(self, observation_space=BOX, action_space=BOX, masked=False, length=5, terminate=False, reward=1.0):
        self.observation_space, self.action_space = observation_space, action_space
        self.masked, self.length, self.terminate, self.reward = masked, length, terminate, reward

    def _show(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        if not self.masked:
            return self.observation_space.sample(), {}
        sizes = np.ravel(getattr(self.action_space, "nvec", None) if self.action_space.shape else self.action_space.n)
        self.masks = [(self.np_random.permutation(n) < max(n // 2, 1)).astype(np.int8) for n in sizes]
        return self.observation_space.sample(), {"action_mask": tuple(self.masks) if len(sizes) > 1 else self.masks[0]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action.dtype == self.action_space.dtype
        if self.masked:
            assert all(m[a] for m, a in zip(self.masks, np.ravel(action - self.action_space.start), strict=True))
        self.time += 1
        (observation, info), ended = self._show(), self.time == self.length
        return observation, self.reward, ended and self.terminate, ended, info


class Recall(gym.Env):
    """Shows a sign once, and two steps later pays for repeating it."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = int(self.np_random.integers(2)), 0
        return np.array([2 * self.sign - 1], np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), float(self.time == 3 and action == self.sign), self.time == 3, False, {}


class Faulty(Guess):
    """Gives a NaN after so many steps."""

    def __init__(self, what, after):
        super().__init__()
        self.what, self.left = what, after

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        if self.left < 0:
            observation, reward = (observation, np.nan) if self.what == "reward" else (observation * np.nan, reward)
        return observation, reward, *rest


for toy in (Guess, Faulty):
    gym.register(f"toys/{toy.__name__}-v0", toy, max_episode_steps=20)
