"""Mocks of Isaac Lab, ManiSkill and Brax, with the interfaces of their releases 2.3, 3.0 and 0.14, on one small task.

A copy observes the steps of its episode and its own number. Its reward is −(action − ½)². Copy 0 terminates after two
steps, and the others run out of time after three.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

SEEN, TAKEN, LIMIT = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-1, 1, (1,)), 3


class Physics:
    """Writes into the same tensors in every step."""

    def __init__(self, num_envs=3, device="cpu"):
        self.num_envs, self.device = num_envs, torch.device(device)
        self.number = torch.arange(num_envs, dtype=torch.float32, device=device)
        self.seen, self.reward = torch.stack([self.number * 0, self.number], 1), self.number * 0
        self.ended, self.cut = (torch.zeros(num_envs, dtype=torch.bool, device=device) for _ in range(2))

    def restart(self):
        self.seen[:, 0].zero_()
        return self.seen

    def move(self, action):
        """Returns the observations as they were before any reset."""
        assert (action.device, action.dtype, action.shape) == (self.seen.device, torch.float32, (self.num_envs, 1))
        time = self.seen[:, 0].add_(1)
        self.reward.copy_(-(action.sub_(0.5)[:, 0] ** 2))
        self.ended.copy_((time == 2) & (self.number == 0))
        self.cut.copy_(time == LIMIT)
        last = self.seen.clone()
        time.mul_(~(self.ended | self.cut))
        return last


class IsaacLab(Physics, gym.Env):
    is_vector_env, max_episode_length = True, LIMIT
    single_observation_space = gym.spaces.Dict(policy=SEEN, critic=gym.spaces.Box(-np.inf, np.inf, (1,)))
    single_action_space = TAKEN

    def __init__(self, num_envs=3, device="cpu", is_finite_horizon=False, compute_final_obs=False):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(is_finite_horizon=is_finite_horizon, compute_final_obs=compute_final_obs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space, self.extras = gym.vector.utils.batch_space(TAKEN, num_envs), {"log": {}}

    def _groups(self, seen):
        return {"policy": seen, "critic": self.reward[:, None]}

    def reset(self, seed=None, options=None):
        return self._groups(self.restart()), self.extras

    def step(self, action):
        last = self.move(action)
        if self.cfg.compute_final_obs and (self.ended | self.cut).any():  # and it stays there in later steps
            self.extras["final_obs"] = self._groups(last)
        return self._groups(self.seen), self.reward, self.ended, self.cut, self.extras


class ManiSkill(Physics, gym.vector.VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space, auto_reset = SEEN, TAKEN, True

    def reset(self, *, seed=None, options=None):
        return self.restart(), {"success": self.ended & False}

    def step(self, actions):
        last, info = self.move(actions), {"success": self.ended & False}
        if (done := self.ended | self.cut).any():
            info |= {"final_observation": last, "final_info": {"success": self.ended}, "_final_observation": done}
        return self.seen, self.reward, self.ended, self.cut, info


class Brax(Physics):
    def __init__(self, num_envs=3, device="cpu"):
        super().__init__(num_envs, device)
        self.observation_space, self.action_space = (
            SimpleNamespace(low=np.stack([one.low] * num_envs), high=np.stack([one.high] * num_envs), dtype=one.dtype)
            for one in (SEEN, TAKEN)
        )

    def seed(self, seed=0):
        self.seeded = seed

    def reset(self):
        return self.restart()

    def step(self, action):
        self.move(action)
        return self.seen, self.reward, (self.ended | self.cut).float(), {"truncation": self.cut.float()}

    def close(self):
        pass
