"""MiniGrid's environments as boards of planes, which the causal hierarchies take."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning import checks
from rl_lightning.envs.interface import Info
from rl_lightning.envs.wrappers import with_success
from rl_lightning.errors import SettingError

_HEADINGS = ("right", "down", "left", "up")
_COLORS = ("red", "green", "blue", "purple", "yellow", "grey")
_PLANES: dict[str, tuple[str, ...]] = {kind: (kind,) for kind in ("wall", "goal", "lava", "floor")}
_PLANES |= {kind: (kind, f"carried_{kind}") for kind in ("key", "ball", "box")}
_PLANES |= {"door": ("locked_door", "closed_door", "open_door")}
_COLORED = ("key", "ball", "box", "door")


class MiniGridPlanes(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """The whole grid as binary planes: the player, its heading, and each kind of object. The actions stay MiniGrid's.

    A heading and a carried object are shown on the player's cell. The mission's text is left out.
    """

    def __init__(self, env: gym.Env, objects: list[str] | None = None, colors: list[str] | None = None) -> None:
        """
        Args:
            env: One of MiniGrid's environments.
            objects: The kinds that it has, so that the others need no planes. Default: all eight.
            colors: Keys, balls, boxes and doors of these colours get planes of their own.
        """
        gym.utils.RecordConstructorArgs.__init__(self, objects=objects, colors=colors)
        gym.ObservationWrapper.__init__(self, env)
        grid: Any = env.unwrapped
        if not all(hasattr(grid, name) for name in ("grid", "agent_dir", "carrying")):
            raise SettingError(f"MiniGridPlanes needs one of MiniGrid's environments, not {type(grid).__name__}.")
        kinds = checks.list_of(checks.one_of(*_PLANES))("objects", objects or list(_PLANES))
        self._colors = checks.list_of(checks.one_of(*_COLORS))("colors", colors or [])
        names = ["player", *(f"heading_{each}" for each in _HEADINGS)]
        for kind in (kind for kind in _PLANES if kind in kinds):
            prefixes = ["", *(f"{color}_" for color in _COLORS if color in self._colors and kind in _COLORED)]
            names += [prefix + name for prefix in prefixes for name in _PLANES[kind]]
        self.layout, self._plane_of = {"planes": names}, {name: plane for plane, name in enumerate(names)}
        self.observation_space = spaces.Box(0, 1, (len(names), grid.height, grid.width), np.uint8)
        self.target_cells = np.pad(np.ones((grid.height - 2, grid.width - 2), bool), 1)
        fixed = ("player", "heading", "goal", "carried")
        self.deletable_planes = [plane for plane, name in enumerate(names) if not any(word in name for word in fixed)]

    def delete(self, cell: int) -> np.ndarray:
        """Empty the cell y · width + x, unless it is the goal or on the border, and return the observation."""
        things = self.unwrapped.grid.grid  # type: ignore[attr-defined]
        if self.target_cells.flat[cell] and getattr(things[cell], "type", None) != "goal":
            things[cell] = None
        return self.observation(None)

    def _plane(self, thing: Any, carried: bool = False) -> int:
        name = "carried_" * carried + thing.type
        if thing.type == "door":
            name = f"{'open' if thing.is_open else 'locked' if thing.is_locked else 'closed'}_door"
        if thing.color in self._colors and thing.type in _COLORED:
            name = f"{thing.color}_{name}"
        if name not in self._plane_of:
            raise SettingError(f"The grid holds a {thing.type}, which is not among MiniGridPlanes' objects.")
        return self._plane_of[name]

    def observation(self, observation: Any) -> np.ndarray:
        env: Any = self.unwrapped
        planes = np.zeros((len(self._plane_of), env.height * env.width), np.uint8)
        for cell, thing in enumerate(env.grid.grid):
            if thing is not None:
                planes[self._plane(thing), cell] = 1
        own = [0, 1 + env.agent_dir, *([] if env.carrying is None else [self._plane(env.carrying, carried=True)])]
        planes[own, env.agent_pos[1] * env.width + env.agent_pos[0]] = 1
        return planes.reshape(-1, env.height, env.width)

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, Info]:
        return with_success(*super().step(action))
