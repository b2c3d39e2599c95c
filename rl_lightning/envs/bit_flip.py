"""Bit flipping (Andrychowicz et al., 2017, section 3.1)."""

import numpy as np
from gymnasium import spaces

from rl_lightning import checks, settings
from rl_lightning.envs.interface import Choice, Info, Options, ResetResult, StepResult
from rl_lightning.envs.text import TextEnv, TextMode


class BitFlipEnv(TextEnv):
    """Turn random bits into a random goal, one flip a step. A step's reward is −1, or 0 if it matches."""

    @settings.checked
    def __init__(self, n_bits: settings.Count = 20, render_mode: TextMode | None = None) -> None:
        """
        Args:
            n_bits: The number of bits, which is also the most steps in an episode.
            render_mode: "ansi" or "human".
        """
        super().__init__(render_mode)
        self.n_bits = n_bits
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(n_bits) for key in keys})
        self.action_space = spaces.Discrete(n_bits)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[dict[str, np.ndarray]]:
        super().reset(seed=seed)
        self._bits = self._goal = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        while (self._bits == self._goal).all():
            self._goal = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Choice) -> StepResult[dict[str, np.ndarray]]:
        if not 0 <= action < self.n_bits:
            raise checks.refuse("The action", action, f"a bit from 0 to {self.n_bits - 1}")
        self._bits[action] ^= 1
        self._steps += 1
        matched = self._bits.tobytes() == self._goal.tobytes()
        truncated = self._steps >= self.n_bits and not matched
        return self._observe(), matched - 1.0, matched, truncated, {"is_success": matched}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Info) -> np.ndarray:
        """The reward for one pair of goals, or for a batch."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - np.float32(1)

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Info) -> np.ndarray:
        return (achieved_goal == desired_goal).all(-1)

    def _observe(self) -> dict[str, np.ndarray]:
        self.show()
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}

    def describe(self) -> str:
        marks = "".join(" ^"[differs] for differs in self._bits ^ self._goal)
        return f"bits {''.join(map(str, self._bits))}\ngoal {''.join(map(str, self._goal))}\n     {marks}"
