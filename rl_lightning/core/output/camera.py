"""Environments that pass on a picture of each state, whether they render pixels or text."""

import ctypes.util
import functools
import os
import sys
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rl_lightning.core.collect import EnvSource
from rl_lightning.errors import SettingError, install_hint

Screen = Callable[[Image.Image, float], None]  # gets each picture, and the pictures per second

_MODES = ("rgb_array", "ansi")
_LONGEST_SIDE = 640  # of a snapshot
_COLUMNS, _LINES, _MARGIN = 100, 40, 12


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    import matplotlib  # it ships a font of even width

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf", 15)


def picture_of(rendered: Any) -> Image.Image:
    """What `render` returned, as a picture. Of a long text, the end is shown."""
    if not isinstance(rendered, str):
        pixels = np.asarray(rendered)
        if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (3,), (4,)):
            found = f"{pixels.dtype} of shape {pixels.shape}" if pixels.ndim else repr(rendered)
            raise SettingError(f"The environment's render() must return uint8 [height, width, 3] or text, not {found}.")
        return Image.fromarray(pixels).convert("RGB")
    from rich.text import Text

    lines = Text.from_ansi(rendered).plain.splitlines()
    shown = [part for line in lines for part in textwrap.wrap(line, _COLUMNS, drop_whitespace=False) or [""]][-_LINES:]
    width = round(_font().getlength("m") * max(map(len, shown), default=1))
    picture = Image.new("RGB", (width + 2 * _MARGIN, 18 * len(shown) + 2 * _MARGIN), "white")
    for i, line in enumerate(shown):
        ImageDraw.Draw(picture).text((_MARGIN, _MARGIN + 18 * i), line, "black", _font())
    return picture


class _Camera(gym.Wrapper):
    """Films from each seeded reset to the episode's end, and so not the automatic reset that follows it."""

    def __init__(self, env: gym.Env, mode: str, screen: Screen) -> None:
        super().__init__(env)
        if env.render_mode is None:  # made by a function that takes no render_mode
            env.unwrapped.render_mode = mode
        self._screen = screen

    def _show(self) -> None:
        try:
            rendered = self.env.render()
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise SettingError(f"The environment cannot draw itself: {error}. {install_hint('video')}") from None
        self._screen(picture_of(rendered), self.metadata.get("render_fps") or 10)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._show()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._show()
        return result


class _Snapshots(_Camera):
    """While `takes_snapshots` is set, `snapshot_taken` has what a screen would be given after the latest step."""

    def __init__(self, env: gym.Env, mode: str) -> None:
        super().__init__(env, mode, self._keep)
        self.takes_snapshots = False
        self.snapshot_taken: tuple[Image.Image, float] | None = None

    def _keep(self, picture: Image.Image, fps: float) -> None:
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.BILINEAR)
        self.snapshot_taken = picture, fps

    def _show(self) -> None:
        if self.takes_snapshots:
            super()._show()


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def _draw_without_devices(env: gym.Env | gym.vector.VectorEnv) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if has_display():
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if hasattr(env.unwrapped, "mujoco_renderer") and "MUJOCO_GL" not in os.environ:
        if not (found := [name for name in ("EGL", "OSMesa") if ctypes.util.find_library(name)]):
            raise SettingError("Without a display, MuJoCo draws through EGL or OSMesa. Install libegl1 or libosmesa6.")
        os.environ["MUJOCO_GL"] = found[0].lower()


def filmed(source: EnvSource, screen: Screen) -> EnvSource:
    """The same environments, which show each state of their episodes on a screen."""
    if not source.recorded:
        raise SettingError("A video needs single environments, not a VectorEnv. Give eval_env an id or a function.")
    rendering, mode = _rendering(source)
    return replace(rendering, camera=lambda env: _Camera(env, mode, screen), watched=True)


def with_snapshots(source: EnvSource) -> EnvSource:
    """The same environments, which draw themselves after each step while they are told to. See `_Snapshots`."""
    if not source.recorded:
        raise SettingError("Clips need single environments, not a VectorEnv. Give env an id or a function.")
    rendering, mode = _rendering(source)
    rendering = replace(rendering, camera=functools.partial(_Snapshots, mode=mode))
    with rendering.sample() as env:
        env.set_wrapper_attr("takes_snapshots", True)  # type: ignore[union-attr]
        env.reset(seed=0)
    return rendering


def _rendering(source: EnvSource) -> tuple[EnvSource, str]:
    with source.sample() as env:
        offered = [env.render_mode, *(mode for mode in _MODES if mode in env.metadata.get("render_modes", ()))]
        mode = next((mode for mode in offered if mode in _MODES), None)
        if mode is None:
            raise SettingError(
                f"{type(env.unwrapped).__name__} cannot be filmed. Give it a render() that returns uint8 "
                '[height, width, 3], and metadata = {"render_modes": ["rgb_array"]}; or text, and ["ansi"].'
            )
        _draw_without_devices(env)
    rendering = replace(source, kwargs={**source.kwargs, "render_mode": mode})
    try:
        rendering.make().close()
    except SettingError:
        rendering = source
    return rendering, mode
