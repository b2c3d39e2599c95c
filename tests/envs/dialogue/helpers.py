import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from tests.helpers import ROOT

REAL_DATA = Path(os.environ.get("RL_LIGHTNING_DATA") or ROOT.parent / "shared/data").expanduser().absolute()
needs_real_data = pytest.mark.skipif(
    not (REAL_DATA / "multiwoz/test.json.zip").is_file(),
    reason=f"MultiWOZ's archives are not in {REAL_DATA}; `rl-lightning data multiwoz` downloads them",
)


def make(**settings):
    return gym.make("rl_lightning/Dialogue-v0", **settings)


def ones(env, observation):
    """The names of the bits that are set."""
    names = env.unwrapped.layout["observation"]
    return {names[position] for position in np.flatnonzero(observation)}


def say(env, name):
    """Take the action of this name."""
    return env.step(env.unwrapped.layout["actions"].index(name))


def play(env, policy, seed=None):
    """One episode's observations, rewards and last info."""
    observations, rewards, terminated = [env.reset(seed=seed)[0]], [], False
    while not terminated:
        observation, reward, terminated, truncated, info = env.step(policy(observations[-1]))
        assert not truncated
        assert terminated or info == {}
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), rewards, info


def random_policy(env, seed):
    rng = np.random.default_rng(seed)
    return lambda observation: rng.integers(env.action_space.n)
