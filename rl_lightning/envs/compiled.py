"""Environments whose rules are one numba function, so that a tabular agent can play whole episodes in a kernel."""

from collections.abc import Callable, Sequence

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rl_lightning.envs.interface import Options, ResetResult, StepResult
from rl_lightning.errors import SettingError

Rules = Callable[[np.ndarray, np.ndarray], tuple[float, bool, bool]]
SEEDS = 2**53  # of an episode with chance


class CompiledEnv(gym.Env):
    """A task with one start, MultiDiscrete observations, and one action for each agent."""

    observation_space: spaces.MultiDiscrete
    action_space: spaces.MultiDiscrete
    has_chance = False

    def __init__(
        self, rules: Rules, start: Sequence[int], ranges: Sequence[int], actions: Sequence[int], chance: bool = False
    ) -> None:
        """
        Args:
            rules: A `numba.njit` function of the state and the joint action, both int64 vectors. It changes the state
                in place, and returns the reward as a float, whether the episode terminated, and whether in success.
            start: The first state. Entries beyond `ranges` are not observed: settings, or the rewards given so far.
            ranges: How many values each observed variable takes.
            actions: How many actions each agent has.
            chance: The state gets a last, hidden entry that each episode seeds anew. The rules draw from it with
                `rl_lightning.envs.draw(state)`, and from nothing else.
        """
        if len(start) < len(ranges):
            raise SettingError(f"start must have a value for each of the {len(ranges)} ranges, not {list(start)}.")
        self.rules, self.start, self.has_chance = rules, np.array([*start, *[0] * chance], np.int64), chance
        self.observation_space, self.action_space = spaces.MultiDiscrete(list(ranges)), spaces.MultiDiscrete([*actions])
        self.state = self.start.copy()
        self._observed, self._actions = len(ranges), [range(n) for n in actions]

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[np.ndarray]:
        super().reset(seed=seed)
        self.state = self.start.copy()
        if self.has_chance:
            self.state[-1] = self.np_random.integers(SEEDS)
        return self.state[: self._observed].copy(), {}

    def step(self, action: ArrayLike) -> StepResult[np.ndarray]:
        joint = np.array(action, np.int64)
        # Compiled code checks no bounds.
        if joint.shape != (len(self._actions),) or not all(map(range.__contains__, self._actions, joint.tolist())):
            raise SettingError(f"The action {action!r} is not in {self.action_space}.")
        reward, terminated, success = self.rules(self.state, joint)
        return self.state[: self._observed].copy(), reward, terminated, False, {"is_success": success}
