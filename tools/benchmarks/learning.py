"""Trains each preset by its command, and scores best.ckpt on 100 fresh episodes with the deterministic policy."""

import argparse

import gymnasium as gym

from benchmarks import presets
from benchmarks.presets import Task

TASKS = {
    "ppo/cartpole": Task("return", 475),
    "dqn/cartpole": Task("return", 475),
    "sac/pendulum": Task("return", -180),
    "sac/pendulum bf16": Task("return", -180, ("--trainer.precision=bf16-mixed",)),
    "ppo/lunarlander": Task("return", 200),
    "reinforce/cartpole": Task("return", 475),
    "a2c/cartpole": Task("return", 475),
    "ddpg/pendulum": Task("return", -180),
    "td3/pendulum": Task("return", -180),
    "dqn/acrobot": Task("return", -100),
    "dqn/taxi": Task("return", 7, ("--model.wrappers=[benchmarks.learning.StrictMask]",)),
    "ppo/cartpole-no-velocity": Task("return", 400),
    "ppo/cartpole-no-velocity feed-forward": Task("return", None, ("--model.network=null", "--model.net_arch=[64,64]")),
    "ppo/minigrid": Task("success", 0.9),
    "ppo/cartpole-fast": Task("return", 475, seeds=(1, 2, 3, 4, 5)),
    "ppo/halfcheetah": Task("return", 1443, seeds=(1,)),
}


class StrictMask(gym.Wrapper):
    """Fails the run at the first illegal action."""

    def reset(self, **kwargs):
        observation, self.info = self.env.reset(**kwargs)
        return observation, self.info

    def step(self, action):
        if not self.info["action_mask"][action]:
            raise RuntimeError(f"Action {action} is illegal under {self.info['action_mask']}.")
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    presets.add_arguments(parser, TASKS)


def run(options: argparse.Namespace) -> bool:
    return presets.run(options, TASKS)
