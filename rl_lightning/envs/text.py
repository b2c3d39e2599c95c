"""The base of environments that show themselves as text."""

from typing import Literal

import gymnasium as gym

from rl_lightning import settings

TextMode = Literal["ansi", "human"]


class TextEnv(gym.Env):
    """`render_mode="ansi"` returns the text, and `"human"` prints it. A subclass writes `describe`."""

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 4}

    @settings.checked
    def __init__(self, render_mode: TextMode | None = None) -> None:
        self.render_mode = render_mode

    def describe(self) -> str:
        """The present state."""
        raise NotImplementedError

    def show(self) -> None:
        """Called after each reset and step."""
        if self.render_mode == "human":
            print(self.describe())

    def render(self) -> str | None:
        return self.describe() if self.render_mode == "ansi" else None
