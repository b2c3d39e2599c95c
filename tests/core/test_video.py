import io
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from rl_lightning.cli import main
from rl_lightning.core.output import video
from tests import toys
from tests.conformance.cases import make
from tests.helpers import assert_same, fit, saved, weights


class Greys(toys.Count):
    """Three steps, each lighter. Its sides are odd, and its constructor takes no render_mode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self):
        super().__init__(length=3)

    def render(self):
        return np.full((21, 33, 3), 60 * self.time, np.uint8)


def greys(pictures):
    return [round(np.asarray(picture.convert("L"))[5, 5] / 60) for picture in pictures]


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


def test_a_gif_shows_each_state_of_each_episode_once():
    rl.film(rl.DQN(Greys), "a film.GIF", episodes=2)
    gif = Image.open("a film.GIF")
    assert (gif.size, gif.info["duration"]) == ((34, 22), 200)
    assert greys(ImageSequence.Iterator(gif)) == [0, 1, 2, 3] * 2


def test_an_mp4_does_too():
    av = pytest.importorskip("av", reason="needs the extra video")
    rl.film(rl.DQN(Greys), "film.mp4", episodes=2)
    with av.open("film.mp4") as container:
        assert container.streams.video[0].average_rate == 5
        assert greys(frame.to_image() for frame in container.decode(video=0)) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("env", ["CartPole-v1", "rl_lightning/Loan-v0", "rl_lightning/Pass-v0"])
def test_predict_films_pixels_and_text_without_a_display(env, capsys):
    agent = fit(rl.PPO(env, total_timesteps=1, n_steps=8, batch_size=8, eval_episodes=0, eval_max_steps=12))
    main(["predict", f"--ckpt_path={saved(agent)}", "--output=film.gif", "--seed_everything=3"])
    assert f"1 episode, {agent.evaluate(1, seed=3)['length']:.0f} steps" in capsys.readouterr().out
    assert np.asarray(Image.open("film.gif").convert("L")).std() > 5


def test_a_film_of_a_hierarchy_shows_its_targets():
    settings = {"vectorization_mode": "vector_entry_point", "eval_max_steps": 2}
    agent = rl.Teleporter("rl_lightning/Puzzle-v0", **settings)
    flat = rl.DQN("rl_lightning/Puzzle-v0", **settings)
    colours = [[len(frame.getcolors()) for frame in video.render(each, 1, 0, True)._frames()] for each in (agent, flat)]
    assert colours[0][1] > colours[1][1]


def test_the_window_shows_the_frames_and_can_be_closed(monkeypatch, capsys):
    pygame = pytest.importorskip("pygame", reason="needs the extra video")
    options = ["predict", f"--ckpt_path={saved(fit(rl.DQN(Greys, total_timesteps=4)))}", "--trust", "--window"]
    with pytest.raises(SystemExit):
        main(options)
    assert "--output episode.mp4" in capsys.readouterr().err
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    seen = []

    def flip():
        seen.append(pygame.display.get_surface().get_at((5, 5))[0] // 60)
        if len(seen) == 6:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    main(options)
    assert seen == [0, 1, 2, 3, 0, 1]


def test_training_sends_videos_to_tensorboard_and_is_unchanged_by_them():
    def train(interval, logger):
        return fit(make("DQN", env=Greys, epoch_timesteps=52, eval_video_interval=interval), logger=logger)

    assert_same(weights(train(2, board := TensorBoardLogger("."))), weights(train(0, False)))
    videos = EventAccumulator(board.log_dir).Reload().Images("eval/video")
    assert [video.step for video in videos] == [104, 208, 256]
    assert greys(ImageSequence.Iterator(Image.open(io.BytesIO(videos[0].encoded_image_string)))) == [0, 1, 2, 3]


def test_what_cannot_be_filmed_is_refused_before_training():
    with pytest.raises(rl.SettingError, match="Guess cannot be filmed"):
        fit(agent := make("DQN", eval_video_interval=1))
    assert agent.num_timesteps == 0
    Path("kept.gif").write_text("mine")
    with pytest.raises(rl.SettingError, match="exists"):
        rl.film(rl.DQN(Greys), "kept.gif")
    assert Path("kept.gif").read_text() == "mine"
