"""Small tasks, and small reward models for them."""

import functools

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.core.collect.evaluation import isolated_randomness
from tests import toys

GUESS = "toys/Guess-v0"


class Door(gym.Env):
    """Action 1 ends the episode, and nothing is ever paid."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 0.0, bool(action), False, {}


class Pick(gym.Env):
    """Shows one of four bits, whose index is the right action. It has all that an environment can offer a reward."""

    observation_space = spaces.MultiBinary(4)
    action_space = spaces.Discrete(4)
    action_labels = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    action_features = np.array([[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]], np.float32)

    def __init__(self, names="abcd"):
        self.layout = {"actions": list(names)}

    def _show(self):
        self.right = self.np_random.integers(4)
        return np.eye(4, dtype=np.int8)[self.right]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        paid = float(action == self.right)
        return self._show(), paid, bool(self.np_random.random() < 0.2), False, {}

    def demonstrations(self, split="train", episodes="40"):
        shown = np.random.default_rng(len(split)).integers(4, size=(int(episodes), 4))
        bits, last = np.eye(4, dtype=np.int8), np.tile([False, False, True], int(episodes))
        return {
            "observation": bits[shown[:, :-1].ravel()],
            "action": shown[:, :-1].ravel(),
            "next_observation": bits[shown[:, 1:].ravel()],
            "terminated": last,
            "truncated": np.zeros_like(last),
        }


DOOR, PICK = "toys/Door-v0", "toys/Pick-v0"
gym.register(DOOR, Door, max_episode_steps=10)
gym.register(PICK, Pick, max_episode_steps=20)


def stay(observation):
    return 0


def leave(observation):
    return 1


def small(cls=rl.OfflineGAN, env=PICK, **settings):
    budget = {"total_timesteps": 1920, "encoder_timesteps": 960, "epoch_timesteps": 960, "batch_size": 16}
    rates = {"learning_rate": 5e-3, "encoder_learning_rate": 5e-3, "dropout": 0.1}
    data = {} if "expert" in settings else {"demonstrations": "env"}
    return cls(env, **{**budget, **rates, **data, **settings})


@functools.cache
def guess_model(continuous=False):
    """A trained model for Guess, made without a Trainer, so that each rank of a DDP run can make the same one."""
    with isolated_randomness(torch.device("cpu")):
        torch.manual_seed(0)
        expert = (lambda observation: [0.5]) if continuous else toys.guess_expert
        data = {"expert": expert, "expert_episodes": 30, "env_kwargs": {"continuous": continuous}}
        model = small(env=GUESS, encoder="none", random_action_share=1.0, **data)
        model.update.start()
        for batch in model.run.cycles(until=model.total_timesteps):
            model.train_on(batch)
        model.run.close(keep=False)
    return model
