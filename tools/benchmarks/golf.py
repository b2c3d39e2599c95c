"""PPO on a small task whose action is a Dict of one Discrete and one Box."""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.common import keep, print_table, python, report

SHOTS, BAR = 9, 0.9
SETTINGS = {"n_envs": 16, "n_steps": 64, "batch_size": 256, "gamma": 0.0, "learning_rate": [3e-3, 0]}
SETTINGS |= {"total_timesteps": 500_000, "ent_coef": [0.1, 0], "eval_episodes": 0}


class Golf(gym.Env):
    """Nine shots at distances from 0 to 3. A ball flies `club + power`, and earns 1 less twice its miss, or else 0.

    The optimum is 1 a shot. The right club with the best constant power gets half of that.
    """

    observation_space = spaces.Box(-1.5, 1.5, (1,))
    action_space = spaces.Dict(club=spaces.Discrete(3), power=spaces.Box(0, 1, ()))

    def _tee(self) -> np.ndarray:
        self.distance = self.np_random.uniform(0, 3)
        return np.float32([self.distance - 1.5])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.shots = 0
        return self._tee(), {}

    def step(self, action: dict) -> tuple:
        self.shots += 1
        reward = max(1 - 2 * abs(action["club"] + action["power"] - self.distance), 0)
        return self._tee(), reward, self.shots == SHOTS, False, {}


def measure(seed: int) -> None:
    """Runs in a child process."""
    import lightning as L

    import rl_lightning as rl

    L.seed_everything(seed)
    agent = rl.PPO(Golf, **SETTINGS)
    L.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu").fit(agent)
    report(share=agent.evaluate(1000, seed=1000 * seed)["return"] / SHOTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])


def run(options: argparse.Namespace) -> bool:
    rows = []
    for seed in options.seeds:
        child = python("-c", f"from {__name__} import measure; measure({seed})")
        rows.append(keep(options.out / "golf.jsonl", {"seed": seed, **child.result, "seconds": child.cpu_seconds}))
    cells = [[row["seed"], f"{row['share']:.3f}", f"{row['seconds']:.0f}"] for row in rows]
    print_table(["Seed", "Share of the optimum", "CPU seconds"], cells)
    return all(row["share"] >= BAR for row in rows)
