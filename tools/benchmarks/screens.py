"""Observations and actions of Pong's sizes, without the emulator: the last four of some random 84×84 frames."""

import gymnasium as gym
import numpy as np


class Screens(gym.Env):
    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space, self.action_space = gym.spaces.Box(0, 255, (84, 84), np.uint8), gym.spaces.Discrete(6)
        self.frames = np.random.default_rng(0).integers(256, size=(64, 84, 84), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.frames[0], {}

    def step(self, action: int) -> tuple:
        return self.frames[self.np_random.integers(64)], float(action == 0), self.np_random.random() < 1e-3, False, {}


gym.register("Screens-v0", lambda **options: gym.wrappers.FrameStackObservation(Screens(**options), 4))
