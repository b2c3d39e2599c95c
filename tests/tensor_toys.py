"""Tiny tensor environments whose right answers are known."""

import gymnasium as gym
import torch
from gymnasium import spaces

from rl_lightning.envs import TensorEnv
from tests.toys import BOX


class TensorGuess(TensorEnv):
    """`toys.Guess` in torch. The state also holds the last reward."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, continuous=False, end=0.15, slow_while=""):
        self.action_space, self.end, self.pay = BOX if continuous else spaces.Discrete(2), end, torch.tensor(1.0)

    def initial(self, n, device):
        draws = 2 * torch.rand(n, 2, device=device) - 1
        return torch.stack([torch.where(draws[:, 0] < 0, -1.0, 1.0), draws[:, 1], torch.zeros(n, device=device)], 1)

    def transition(self, state, action):
        answer = action[:, 0] if self.action_space is BOX else 2 * action - 1
        ended = torch.rand(len(state), device=state.device) < self.end
        reward = self.pay * answer * state[:, 0]
        return torch.cat([self.initial(len(state), state.device)[:, :2], reward[:, None]], 1), reward, ended

    def observation(self, state):
        return state[:, :2]

    def success(self, state):
        return state[:, 2] > 0


class Corridor(TensorEnv):
    """Walk left, stay or walk right, and sing one of two notes. The right end wins, and the left is a wall."""

    observation_space = spaces.Dict(place=spaces.Discrete(5), song=spaces.Tuple([spaces.Box(0, 9, (1,))]))
    action_space = spaces.MultiDiscrete([3, 2])
    max_episode_steps = 6

    def initial(self, n, device):
        return {"place": torch.randint(3, (n,), device=device), "notes": torch.zeros(n, 1, device=device)}

    def transition(self, state, action):
        state["place"] += action[:, 0] - 1  # in place, which must spoil no observation
        state["notes"] = state["notes"] + action[:, 1:]
        return state, state["place"] / 4, state["place"] == 4

    def observation(self, state):
        return {"place": state["place"], "song": (state["notes"],)}

    def action_mask(self, state):
        running = state["place"] < 4
        return torch.stack([running & (state["place"] > 0), *[running] * 4], 1)

    def success(self, state):
        return state["place"] == 4


ID = "toys/TensorGuess-v0"
gym.register(ID, TensorGuess, max_episode_steps=20)
