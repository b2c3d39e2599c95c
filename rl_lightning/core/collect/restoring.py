"""Restores an environment without pickle, by playing its running episode again."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from rl_lightning.state import State


class EpisodeRestorer(gym.Wrapper):
    """Remembers how the running episode began, and its actions and edits since.

    After `resume_from` is set to a `snapshot()`, the next `reset` plays that episode again and returns its last
    observation. If the outcome differs, it starts a new episode. `resumed` says which it was.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.resume_from: dict[str, Any] | None = None
        self.resumed = False
        self.step_cap: int | None = None  # while set, it truncates episodes
        self.cell_to_delete = -1
        self._deleted: list[tuple[int, int]] = []  # after how many actions, and which cell
        self._start: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._observation: Any = None
        self._return = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.resume_from is not None:
            snapshot, self.resume_from = self.resume_from, None
            self.env.reset(seed=seed)
            info, seed = self._replay(snapshot), None
            self.resumed = info is not None
            if info is not None:
                return self._observation, info
        self._start = {"seed": seed, "random": self._random_state()}
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._actions, self._deleted, self._return = [], [], 0.0
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._actions.append(action.copy() if type(action) is np.ndarray else action)
        result = self.env.step(action)
        self._observation = result[0]
        self._return += float(result[1])
        if self.step_cap is not None and len(self._actions) >= self.step_cap and not result[2]:
            return *result[:3], True, result[4]
        return result

    def delete_cell(self) -> Any:
        """The observation after the environment's `delete(cell_to_delete)`, unless that is −1."""
        if self.cell_to_delete >= 0:
            self._deleted.append((len(self._actions), self.cell_to_delete))
            self._observation = self.env.get_wrapper_attr("delete")(self.cell_to_delete)
        return self._observation

    def snapshot(self) -> State:
        """What `resume_from` needs, in plain values and arrays."""
        events = {"actions": np.array(self._actions), "deleted": list(self._deleted)}
        return {**self._start, **events, "outcome": self._outcome()}

    def _random_state(self) -> Any:
        generator = self.unwrapped.np_random
        return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None

    def _outcome(self) -> dict[str, Any]:
        flat = np.asarray(gym.spaces.flatten(self.observation_space, self._observation))
        return {"observation": flat, "return": self._return, "random": self._random_state()}

    def _replay(self, snapshot: State) -> dict[str, Any] | None:
        if snapshot["random"] is not None:
            self.unwrapped.np_random.bit_generator.state = copy.deepcopy(snapshot["random"])
        _, info = self.reset(seed=snapshot["seed"])
        for time, action in enumerate(np.array(snapshot["actions"])):
            for cell in (cell for when, cell in snapshot["deleted"] if when == time):
                self.cell_to_delete = cell
                self.delete_cell()
            mask = info.get("action_mask")
            if np.ndim(action) == 0 and mask is not None and not mask[action - getattr(self.action_space, "start", 0)]:
                return None  # the episode went another way, and a strict environment would raise
            _, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                return None
        found, wanted = self._outcome(), snapshot["outcome"]
        same = np.array_equal(found["observation"], wanted["observation"]) and found["return"] == wanted["return"]
        return info if same and repr(found["random"]) == repr(wanted["random"]) else None
