"""Environments as people really write them. Each odd habit leaves the task as it is, so a tidy twin gives the truth."""

import functools
from decimal import Decimal
from fractions import Fraction

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rl_lightning.networks.nesting import flatten, map_nested

OBSERVATIONS = [
    spaces.Box(-1, 1, (3,)),
    spaces.Box(-1, 1, (1,), np.float64),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([3, 4]),
    spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
]
ACTIONS = [
    spaces.Discrete(4),
    spaces.MultiDiscrete([3, 2]),
    spaces.Box(-2, 2, (2,)),
    spaces.Dict(kind=spaces.MultiDiscrete([3, 2]), power=spaces.Box(0, 1, (2,))),
]
OBSERVATION_FORMS = [
    np.asarray,
    lambda value: np.asarray(value).tolist(),
    lambda value: np.asarray(value, np.float64),
    lambda value: np.asarray(value)[None],
    lambda value: np.squeeze(value)[()],
    torch.tensor,
]
REWARD_FORMS = [float, np.float32, np.array, lambda reward: np.array([reward]), lambda reward: [reward], torch.tensor]
REWARD_FORMS += [Fraction, Decimal, lambda reward: torch.tensor(reward, dtype=torch.bfloat16, requires_grad=True)]
FLAG_FORMS = [bool, np.bool_, int, lambda flag: np.array([flag]), lambda flag: flag or None]
CLUTTER = [0, 0.9, None, "text", {"a": 1}, {"a": None}, np.zeros(2), np.zeros(3, int), [1, 2], True]


class Tidy(gym.Env):
    """Random observations, masks and ends. Rewards, success and the metric "cost" depend on the actions."""

    def __init__(self, observation_space=OBSERVATIONS[0], action_space=ACTIONS[0], masked=False):
        self.observation_space, self.action_space, self.masked = observation_space, action_space, masked
        choices = action_space["kind"] if isinstance(action_space, spaces.Dict) else action_space
        self.sizes = np.ravel(getattr(choices, "nvec", getattr(choices, "n", [])))

    def _look(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.masks = [(self.np_random.permutation(n) < max(n // 2, 1)).astype(np.int8) for n in self.sizes]
        info = {"action_mask": np.concatenate(self.masks)} if self.masked and self.masks else {}
        return self.observation_space.sample(), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._look()

    def step(self, action):
        assert self.action_space.contains(action)
        if self.masked and self.masks:
            chosen = np.ravel(action["kind"] if isinstance(action, dict) else action)
            assert all(mask[choice] for mask, choice in zip(self.masks, chosen, strict=True))
        reward = round(4 * float(sum(np.sum(part) for part in flatten(action).values()))) / 4
        (observation, info), end = self._look(), self.np_random.random()
        info |= {"is_success": reward > 1, "metrics": {"cost": 0.9 if reward > 1 else 0.0}}
        if end < 0.15:
            info.pop("action_mask", None)
        return observation, reward, bool(end < 0.15), bool(end > 0.85), info


class Odd(Tidy):
    """`Tidy`, with habits that are drawn from a seed."""

    def __init__(self, habits, reuses=True, **settings):
        super().__init__(**settings)
        rng = np.random.default_rng(habits)
        self.forms = [forms[rng.integers(len(forms))] for forms in (OBSERVATION_FORMS, REWARD_FORMS, FLAG_FORMS)]
        self.reuses, self.edits, by_method = (rng.random(3) < [0.5 * reuses, 0.7, 0.5]).tolist()
        self.buffers, self.info, self.mask, self.clutter = None, {}, np.zeros(int(self.sizes.sum()), np.int8), rng
        if self.masked and by_method:
            self.action_masks = (lambda: self.mask) if habits % 2 else self.mask

    def _spoil(self, observation, info):
        if self.reuses:
            self.buffers = self.buffers if self.buffers is not None else map_nested(np.array, observation)
            map_nested(np.copyto, self.buffers, observation)
        self.info.clear()
        self.info.update(info, **{f"key{self.clutter.integers(2)}": CLUTTER[self.clutter.integers(len(CLUTTER))]})
        if "action_mask" in info:
            self.mask[:], self.info["action_mask"] = info["action_mask"], self.mask
            if hasattr(self, "action_masks"):
                del self.info["action_mask"]
        if "metrics" in info:
            self.info["metrics"] = {"cost": info["metrics"]["cost"] or 0, "remark": "no number"}
            self.info["is_success"] = self.forms[2](info["is_success"]) or 0
        return self.buffers if self.reuses else map_nested(self.forms[0], observation), self.info

    def reset(self, *, seed=None, options=None):
        return self._spoil(*super().reset(seed=seed))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        for part in flatten(action).values():
            if self.edits and isinstance(part, np.ndarray):
                part[...] = 0
        (observation, info), (_, as_reward, as_flag) = self._spoil(observation, info), self.forms
        return observation, as_reward(reward), as_flag(terminated), as_flag(truncated), info


class Broken(Tidy):
    """Replaces one of the values of `reset`, or of the third step; or with `place=None`, all of them."""

    def __init__(self, method, place, value, **settings):
        super().__init__(**settings)
        self.fault, self.time = (method, place, value), 0

    def _break(self, method, result):
        wanted, place, value = self.fault
        if method != wanted or self.time not in (0, 3):
            return result
        return value(result) if place is None else (*result[:place], value, *result[place + 1 :])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._break("reset", super().reset(seed=seed))

    def step(self, action):
        self.time += 1
        observation, reward, *_ = super().step(action)
        info = {"action_mask": np.concatenate(self.masks)} if self.masked else {}
        return self._break("step", (observation, reward, False, self.time == 5, info))


def draw(seed):
    """Settings for `Tidy` and `Odd`."""
    rng = np.random.default_rng([seed, 1])
    seen, taken = (choices[rng.integers(len(choices))] for choices in (OBSERVATIONS, ACTIONS))
    return {"observation_space": seen, "action_space": taken, "masked": bool(rng.integers(2))}


def in_mode(mode, make, n=3):
    """An agent's settings for "sync" or "async", or for a ready vector such as "Sync SameStep"."""
    if " " not in mode:
        return {"env": make, "n_envs": n, "vectorization_mode": mode}
    kind, autoreset = mode.split()
    vector = {"Sync": SyncVectorEnv, "Async": AsyncVectorEnv}[kind]
    return {"env": vector([functools.partial(make)] * n, autoreset_mode=AutoresetMode(autoreset))}
