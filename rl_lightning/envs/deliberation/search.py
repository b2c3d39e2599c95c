"""Best-first search as a task: which node to expand next, and when to stop and follow the best plan."""

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning import checks, settings, trust
from rl_lightning.envs.deliberation.env import MOST_MASKED_ACTIONS
from rl_lightning.envs.interface import Choice, Options, ResetResult, StepResult
from rl_lightning.envs.text import TextEnv, TextMode
from rl_lightning.errors import SettingError


class Node(NamedTuple):
    state: Any
    actions: tuple[int, ...]
    g: float  # the return of those actions
    distance: float


def _key(state: Any) -> Hashable:
    if isinstance(state, np.ndarray | list | tuple):
        return tuple(map(_key, state.ravel().tolist() if isinstance(state, np.ndarray) else state))
    return tuple((name, _key(part)) for name, part in sorted(state.items())) if isinstance(state, dict) else state


class SearchEnv(TextEnv):
    """Action i expands the frontier's i-th oldest node, and the last action carries out the best plan.

    The observation has each frontier node's return and distance in "frontier", and in "plan" whether there is a
    plan, and its return. Stopping is masked until there is one.
    """

    @settings.checked
    def __init__(
        self,
        env: str | Callable[[], gym.Env] = "rl_lightning/CostGrid-v0",
        env_kwargs: dict[str, Any] | None = None,
        cost: settings.NonNegative = 0.01,
        state_attribute: str = "state",
        max_frontier: settings.Count = 128,
        render_mode: TextMode | None = None,
    ) -> None:
        """
        Args:
            env: A deterministic environment with Discrete actions: an id, or a function that makes it. It is searched
                without its wrappers. A method `distance()`, if it has one, estimates the steps that are left.
            env_kwargs: Arguments for making it.
            cost: Of one expansion, which simulates every action.
            state_attribute: The attribute that holds its whole state, and can be set.
            max_frontier: Room for nodes in the observation.
            render_mode: "ansi" or "human".
        """
        super().__init__(render_mode)
        made = gym.make(trust.env_id(env), **env_kwargs or {}) if isinstance(env, str) else env(**env_kwargs or {})
        self.searched = made.unwrapped
        if not isinstance(moves := self.searched.action_space, spaces.Discrete):
            raise SettingError(f"Search needs Discrete actions, not {moves}.")
        self._moves, self._attribute = range(moves.start, moves.start + moves.n), state_attribute
        self.cost, self._room = cost, max_frontier
        largest = float(np.finfo(np.float32).max)
        self.observation_space = spaces.Dict(
            frontier=spaces.Box(-largest, largest, (max_frontier, 2)), plan=spaces.Box(-largest, largest, (2,))
        )
        self.action_space = spaces.Discrete(max_frontier + 1)
        self._frontier: dict[Hashable, Node] = {}
        self._best: dict[Hashable, float] = {}
        self.plan: Node | None = None
        self.expansions = self._wasted = 0

    def _node(self, actions: tuple[int, ...], g: float) -> Node:
        distance = self.searched.distance() if hasattr(self.searched, "distance") else 0
        return Node(copy.deepcopy(getattr(self.searched, self._attribute)), actions, g, distance)

    def _go_to(self, node: Node) -> None:
        setattr(self.searched, self._attribute, copy.deepcopy(node.state))

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[dict[str, np.ndarray]]:
        super().reset(seed=seed)
        self.searched.reset(seed=int(self.np_random.integers(2**31)), options=options)
        if not hasattr(self.searched, self._attribute):
            raise SettingError(f"{self.searched} has no attribute {self._attribute!r}. Set state_attribute.")
        self._start = self._node((), 0.0)
        key = _key(self._start.state)
        self._frontier, self._best, self.plan = {key: self._start}, {key: 0.0}, None
        self.expansions = self._wasted = 0
        return self._seen()

    def step(self, action: Choice) -> StepResult[dict[str, np.ndarray]]:
        if np.ndim(action) or action not in range(self._room + 1):
            raise checks.refuse("The action", action, f"a whole number from 0 to {self._room}")
        reward = -self.cost
        stops = bool(self.plan is not None and action == self._room)
        if stops and self.plan is not None:
            self._go_to(self._start)
            reward = math.fsum(self.searched.step(move)[1] for move in self.plan.actions)
        elif action < len(self._frontier):
            self._expand(self._frontier.pop(list(self._frontier)[action]))
        else:
            self._wasted += 1
        hopeless = (not self._frontier and self.plan is None) or self._wasted >= MOST_MASKED_ACTIONS
        observation, info = self._seen()
        if stops or hopeless:
            info |= {"is_success": stops, "metrics": {"expansions": self.expansions}}
        return observation, reward, stops, hopeless, info

    def _expand(self, node: Node) -> None:
        self.expansions += 1
        for move in self._moves:
            self._go_to(node)
            _, reward, terminated, *_ = self.searched.step(move)
            child = self._node((*node.actions, move), node.g + float(reward))
            if child.g > self._best.get(key := _key(child.state), -np.inf):
                self._best[key] = child.g
                self._frontier.pop(key, None)  # a superseded node costs nothing
                if not terminated:
                    self._frontier[key] = child
                elif self.plan is None or child.g > self.plan.g:
                    self.plan = child
        if len(self._frontier) > self._room:
            raise SettingError(f"The frontier has outgrown max_frontier, {self._room}. Raise it.")

    def _seen(self) -> ResetResult[dict[str, np.ndarray]]:
        self.show()
        frontier, mask = np.zeros((self._room, 2), np.float32), np.zeros(self._room + 1, np.int8)
        if n := len(self._frontier):
            frontier[:n] = [node[2:] for node in self._frontier.values()]
        mask[:n], mask[-1] = 1, self.plan is not None
        plan = np.array([0, 0] if self.plan is None else [1, self.plan.g], np.float32)
        return {"frontier": frontier, "plan": plan}, {"action_mask": mask}

    def describe(self) -> str:
        plan = "No plan yet" if self.plan is None else f"The best plan returns {self.plan.g:g}"
        nodes = (f"{i}: {node.state}, return {node.g:g}" for i, node in enumerate(self._frontier.values()))
        return "\n".join([f"{plan}, after {self.expansions} expansions.", *nodes])

    def close(self) -> None:
        self.searched.close()
