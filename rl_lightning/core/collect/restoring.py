"""Restores an environment without pickle, by playing its running episode again."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rl_lightning.state import State


class EpisodeRestorer(gym.Wrapper):
    """Remembers how the running episode began, and its actions and edits since.

    After `resume_from` is set to a `snapshot()`, the next `reset` plays that episode again and returns its last
    observation. If the outcome differs, it starts a new episode. `resumed` says which it was.
    """

    def __init__(self, env: gym.Env, edits: tuple[str, ...] = ()) -> None:
        """`edits` are the methods that `call` takes. A snapshot comes from a file, and so cannot add to them."""
        super().__init__(env)
        self.resume_from: State | None = None
        self.resumed = False
        self.step_cap: int | None = None  # while set, it truncates episodes
        self.arguments: list[int | float] | None = None  # of the next `call_with_arguments`
        self._edits = edits
        self._calls: list[tuple[int, str, list[int | float]]] = []  # after how many actions, what, and with what
        self._start: State = {}
        self._actions: list[np.ndarray] = []
        self._observation: Any = None
        self._return = 0.0

    def reset(self, *, seed: int | None = None, options: State | None = None) -> tuple[Any, State]:
        if self.resume_from is not None:
            snapshot, self.resume_from = self.resume_from, None
            self.env.reset(seed=seed)
            info, seed = self._replay(snapshot), None
            self.resumed = info is not None
            if info is not None:
                return self._observation, info
        self._start = {"seed": seed, "random": self._random_state()}
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._actions, self._calls, self._return = [], [], 0.0
        return self._observation, info

    def step(self, action: np.ndarray) -> tuple[Any, SupportsFloat, bool, bool, State]:
        self._actions.append(action.copy() if type(action) is np.ndarray else action)
        result = self.env.step(action)
        self._observation = result[0]
        self._return += float(result[1])
        if self.step_cap is not None and len(self._actions) >= self.step_cap and not result[2]:
            return *result[:3], True, result[4]
        return result

    def call(self, name: str, *args: int | float) -> None:
        """Edit the running episode with a method of the environment, which returns the new observation."""
        self._calls.append((len(self._actions), name, list(args)))
        self._observation = self.env.get_wrapper_attr(name)(*args)

    def call_with_arguments(self, name: str) -> Any:
        """The observation after `call`, unless `arguments` is `None`. A vector's own `call` cannot vary them."""
        if self.arguments is not None:
            self.call(name, *self.arguments)
        return self._observation

    def snapshot(self) -> State:
        """What `resume_from` needs, in plain values and arrays."""
        events = {"actions": np.array(self._actions), "calls": list(self._calls), "deleted": []}
        return {**self._start, **events, "outcome": self._outcome()}

    def _random_state(self) -> State | None:
        generator = self.unwrapped.np_random
        return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None

    def _outcome(self) -> State:
        flat = np.asarray(gym.spaces.flatten(self.observation_space, self._observation))
        return {"observation": flat, "return": self._return, "random": self._random_state()}

    def _replay(self, snapshot: State) -> State | None:
        # Format 1 always has "deleted". Its first files list their edits there, and have no "calls".
        calls = snapshot.get("calls") or [(time, "delete", [cell]) for time, cell in snapshot["deleted"]]
        if any(name not in self._edits for _, name, _ in calls):
            return None
        if snapshot["random"] is not None:
            self.unwrapped.np_random.bit_generator.state = copy.deepcopy(snapshot["random"])
        _, info = self.reset(seed=snapshot["seed"])
        for time, action in enumerate(np.array(snapshot["actions"])):
            for _, name, args in (call for call in calls if call[0] == time):
                self.call(name, *args)
            mask = info.get("action_mask")
            if np.ndim(action) == 0 and mask is not None and not mask[action - getattr(self.action_space, "start", 0)]:
                return None  # the episode went another way, and a strict environment would raise
            _, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                return None
        found, wanted = self._outcome(), snapshot["outcome"]
        same = np.array_equal(found["observation"], wanted["observation"]) and found["return"] == wanted["return"]
        return info if same and repr(found["random"]) == repr(wanted["random"]) else None


Recorder = EpisodeRestorer
