"""The game as a Gymnasium environment, single and vectorised. Equal seeds give equal games in both."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from rl_lightning import checks, settings
from rl_lightning.envs.interface import Choice, Info, Options, ResetResult, StepResult
from rl_lightning.envs.puzzle import pictures
from rl_lightning.envs.puzzle.game import Game, open_level
from rl_lightning.state import State

_RENDERERS: dict[str, Callable[..., str | np.ndarray]] = {"rgb_array": pictures.picture, "ansi": pictures.text}


class PuzzleEnv(gym.Env):
    """Reach the goal once the level's objects are dealt with. A win gives a reward of 1, and death −1."""

    metadata = {"render_modes": list(_RENDERERS), "render_fps": 4}

    @settings.checked
    def __init__(
        self,
        level: str | os.PathLike[str] = "diamonds4",
        width: settings.Count | None = None,
        height: settings.Count | None = None,
        max_steps: settings.Count | None = None,
        failure_probability: settings.Fraction = 0.0,
        render_mode: Literal["rgb_array", "ansi"] | None = None,
    ) -> None:
        """
        Args:
            level: A built-in level's name, a text map, or the path of one.
            width: Of a built-in level, with its walls. Default: 9.
            height: The same.
            max_steps: Truncates a game. Default: 100 on the built-in gem levels, and 200 elsewhere.
            failure_probability: Skips each kind of object's reaction, and the check for a win, independently.
            render_mode: "rgb_array" or "ansi".
        """
        self._game = game = Game(1, open_level(level, width, height), max_steps, failure_probability)
        self.observation_space, self.action_space = game.observation_space, spaces.Discrete(4)
        self.target_cells, self.deletable_planes = game.target_cells, game.deletable_planes
        self.layout, self.render_mode = {"planes": game.level.planes}, render_mode
        self.targets: Sequence[int] = ()  # cells to mark when rendering

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[np.ndarray]:
        super().reset(seed=seed)
        self._game.start(0, self.np_random)
        self.targets = ()
        return self._game.observe()[0], {}

    def step(self, action: Choice) -> StepResult[np.ndarray]:
        reward, terminated, truncated = (each.item() for each in self._game.step([action]))
        info = {"is_success": reward > 0} if terminated or truncated else {}
        return self._game.observe()[0], reward, terminated, truncated, info

    def delete(self, cell: int) -> np.ndarray:
        """Empty the cell y · width + x of the running game, and return the observation."""
        self._game.delete([cell])
        return self._game.observe()[0]

    def render(self) -> str | np.ndarray | None:
        return _RENDERERS[self.render_mode](self._game.boards[0], self.targets) if self.render_mode else None


class PuzzleVectorEnv(VectorEnv):
    """Many boards in one kernel. A game that ends restarts in the same step."""

    metadata = {**PuzzleEnv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int = 1, *, max_episode_steps: int | None = None, **kwargs: Any) -> None:
        """`kwargs` are those of `PuzzleEnv`."""
        single = PuzzleEnv(**{"max_steps": max_episode_steps, **kwargs})
        self.num_envs = n = checks.count("num_envs", num_envs)
        self._game = Game(n, single._game.level, single._game.max_steps, single._game.failure)
        self.single_observation_space, self.single_action_space = single.observation_space, single.action_space
        self.observation_space = batch_space(single.observation_space, n)
        self.action_space = batch_space(single.action_space, n)
        self.target_cells, self.deletable_planes = single.target_cells, single.deletable_planes
        self.layout, self.render_mode = single.layout, single.render_mode
        self.targets: Sequence[Sequence[int]] = [()] * n
        self._rngs = [np.random.default_rng() for _ in range(n)]

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Options | None = None
    ) -> ResetResult[np.ndarray]:
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed or [None] * self.num_envs
        wanted = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        for i in np.flatnonzero(wanted).tolist():
            if seeds[i] is not None:
                self._rngs[i] = np.random.default_rng(seeds[i])
            self._game.start(i, self._rngs[i])
        return self._game.observe(), {}

    def step(self, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        rewards, terminated, truncated = self._game.step(actions)
        observations, done, info = self._game.observe(), terminated | truncated, {}
        if len(ended := done.nonzero()[0]):
            final = np.full(self.num_envs, None)
            for i in ended.tolist():
                final[i] = observations[i].copy()
                self._game.start(i, self._rngs[i])
            observations[ended] = self._game.observe(ended)
            outcome = {"is_success": rewards > 0, "_is_success": done}
            info = {"final_obs": final, "_final_obs": done, "final_info": outcome, "_final_info": done}
        return observations, rewards, terminated, truncated, info

    def delete(self, cells: ArrayLike) -> np.ndarray:
        """Empty one cell of each board, or none for −1, and return the observations."""
        self._game.delete(cells)
        return self._game.observe()

    def render(self) -> tuple[str | np.ndarray, ...] | None:
        return tuple(map(_RENDERERS[self.render_mode], self._game.boards, self.targets)) if self.render_mode else None

    def state_dict(self) -> State:
        arrays = {name: getattr(self._game, name).copy() for name in ("boards", "steps", "streams")}
        return {"game": arrays, "rngs": [rng.bit_generator.state for rng in self._rngs]}

    def load_state_dict(self, state: State) -> None:
        for name, saved in state["game"].items():
            getattr(self._game, name)[:] = saved
        for rng, saved in zip(self._rngs, state["rngs"], strict=True):
            rng.bit_generator.state = saved
