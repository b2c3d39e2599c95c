"""Pictures as a GIF or an MP4."""

import io
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO, Protocol

from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image

from rl_lightning import checks
from rl_lightning.core.collect import EnvSource, Episode
from rl_lightning.core.output.camera import filmed
from rl_lightning.errors import require_extra
from rl_lightning.files import FilePath, Location, check_output, replacing

ENDINGS = (".mp4", ".gif")
_MOST_GIF_FPS = 25  # browsers slow quicker ones down
_LAST_PICTURE_MS = 1000


class Player(Protocol):
    """What filming needs of an agent."""

    def eval_source(self) -> EnvSource: ...
    def play(self, episodes: int, seed: int, deterministic: bool, *, source: EnvSource) -> list[Episode]: ...


class Film:
    """A screen that keeps its pictures, compressed. They may differ in size."""

    def __init__(self) -> None:
        self._pictures: list[io.BytesIO] = []
        self.width = self.height = 0
        self.fps = 1.0

    def __call__(self, picture: Image.Image, fps: float) -> None:
        self._pictures.append(io.BytesIO())
        picture.save(self._pictures[-1], "png", compress_level=1)
        self.width, self.height = (max(old, new + new % 2) for old, new in zip(self.size, picture.size, strict=True))
        self.fps = fps

    @property
    def size(self) -> tuple[int, int]:
        """Of the largest picture, rounded up to the even sides that H.264 needs."""
        return self.width, self.height

    def _frames(self, every: int = 1) -> Iterator[Image.Image]:
        for kept in [*self._pictures[:-1:every], self._pictures[-1]]:
            frame = Image.new("RGB", self.size, "white")
            frame.paste(Image.open(kept))
            yield frame

    def write_gif(self, file: BinaryIO) -> None:
        """A loop that rests on its last picture."""
        every = math.ceil(self.fps / _MOST_GIF_FPS)
        first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in self._frames(every))
        durations = [round(1000 * every / self.fps, -1)] * len(rest) + [_LAST_PICTURE_MS]
        first.save(file, "gif", save_all=True, append_images=rest, duration=durations, loop=0)

    def write_mp4(self, file: BinaryIO) -> None:
        """H.264, which browsers and slides play."""
        av = require_extra("av", "video", "An MP4")
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=Fraction(self.fps).limit_denominator(1000))
            stream.width, stream.height, stream.pix_fmt = *self.size, "yuv420p"
            for frame in self._frames():
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())

    def save(self, path: Location) -> None:
        """In the format that the name ends in."""
        with replacing(path) as file:
            (self.write_gif if path.suffix.lower() == ".gif" else self.write_mp4)(file)

    def log(self, board: TensorBoardLogger, name: str, step: int) -> None:
        """Send it to TensorBoard, which plays a GIF among its images."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        self.write_gif(gif := io.BytesIO())
        image = Summary.Image(height=self.height, width=self.width, colorspace=3, encoded_image_string=gif.getvalue())
        board.experiment.file_writer.add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)


def check_video_output(output: FilePath, overwrite: bool) -> Location:
    """`check_output`, and that the format can be written."""
    path = check_output(output, ENDINGS, overwrite)
    if path.suffix.lower() == ".mp4":
        require_extra("av", "video", "An MP4")
    return path


def check_camera(source: EnvSource) -> None:
    with filmed(source, Film()).sample() as env:
        env.reset(seed=0)


def render(agent: Player, episodes: int, seed: int, deterministic: bool) -> Film:
    """The episodes that `evaluate` plays."""
    agent.play(episodes, seed, deterministic, source=filmed(agent.eval_source(), made := Film()))
    return made


def record_video(
    agent: Player,
    output: FilePath,
    *,
    episodes: int = 1,
    seed: int = 0,
    deterministic: bool = True,
    overwrite: bool = False,
) -> None:
    """Write the episodes that `agent.evaluate` plays to a video. It needs no display.

    Args:
        agent: Whose evaluation environment renders as "rgb_array" or "ansi".
        output: A .gif, or with the extra `video` an .mp4.
        episodes: How many, one after another.
        seed: Of the first episode.
        deterministic: Take the best action instead of sampling one.
        overwrite: Replace an existing file.
    """
    path = check_video_output(output, overwrite)
    render(agent, checks.count("episodes", episodes), checks.whole(0)("seed", seed), deterministic).save(path)


film, shoot = record_video, render
