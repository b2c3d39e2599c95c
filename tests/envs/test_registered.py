import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl_lightning.envs import TerminateWhen
from tests.helpers import python

# Dialogue needs its corpus, and the tensor ones torch. They are checked beside their other tests.
IDS = [name for name in gym.registry if re.match("rl_lightning/(?!Dialogue|Tensor)", name)]


@pytest.mark.parametrize("name", IDS)
@pytest.mark.filterwarnings("error")
def test_passes_gymnasiums_checker_and_renders(name):
    check_env(gym.make(name, render_mode="ansi").unwrapped)
    env = gym.make(name, render_mode="ansi")
    env.reset(seed=0)
    assert len(env.render()) > 20


def test_environments_need_no_torch():
    code = f"import sys, gymnasium, rl_lightning; [gymnasium.make(name).reset() for name in {IDS}]"
    assert python("-c", f"{code}; print('torch' in sys.modules)").split() == ["False"]


@pytest.mark.parametrize("n_bits", [1, 2, 7])
def test_bit_flipping_keeps_its_rules(n_bits):
    env, rng = gym.make("rl_lightning/BitFlip-v0", n_bits=n_bits), np.random.default_rng(0)
    for seed in range(50):
        before, _ = env.reset(seed=seed)
        assert (before["achieved_goal"] != before["desired_goal"]).any()
        for time in range(1, n_bits + 1):
            after, reward, terminated, truncated, info = env.step(action := rng.integers(n_bits))
            assert (before["observation"] ^ after["observation"]).nonzero()[0].tolist() == [action]
            matched, before = (after["achieved_goal"] == after["desired_goal"]).all(), after
            assert (reward, terminated, info["is_success"]) == (matched - 1, matched, matched)
            assert truncated == (time == n_bits and not matched)
            if terminated:
                break


class Scripted(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(8)

    def step(self, action):
        return action, 0.0, bool(action & 4), bool(action & 2), {"is_success": bool(action & 1)}


@pytest.mark.parametrize(
    ("condition", "terminal"),
    [("success", [1, 3]), ("success_at_limit", [3]), (lambda observation: observation == 2, [2])],
)
def test_termination_rules(condition, terminal):
    steps = [TerminateWhen(Scripted(), condition).step(action) for action in range(8)]
    assert [action for action, step in enumerate(steps) if step[2]] == [*terminal, 4, 5, 6, 7]
    assert [action for action, step in enumerate(steps) if step[3]] == [2, 3, 6, 7]
