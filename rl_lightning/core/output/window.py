"""Pictures in a window, as they come."""

import os

from PIL import Image

from rl_lightning.core.output.camera import has_display
from rl_lightning.errors import SettingError, require_extra


class Closed(Exception):
    """The user closed the window."""


class Window:
    """A screen that keeps the environment's pace."""

    def __init__(self) -> None:
        if not has_display() and "SDL_VIDEODRIVER" not in os.environ:
            raise SettingError("There is no display for a window. Write a video with --output episode.mp4 or .gif.")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame = require_extra("pygame", "video", "A window")
        self._clock = self._pygame.time.Clock()

    def __call__(self, picture: Image.Image, fps: float) -> None:
        pygame = self._pygame
        pygame.display.init()  # an environment that draws with pygame shuts it down as it closes
        surface = pygame.display.get_surface()
        size = tuple(map(max, picture.size, surface.get_size() if surface else (0, 0)))
        if surface is None or size != surface.get_size():
            surface = pygame.display.set_mode(size)
            pygame.display.set_caption("rl_lightning")
        surface.fill("white")
        surface.blit(pygame.image.frombytes(picture.tobytes(), picture.size, "RGB"), (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise Closed
        self._clock.tick(fps)

    def close(self) -> None:
        self._pygame.display.quit()
