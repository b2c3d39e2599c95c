"""`predict`: an agent's or an expert's episodes as demonstrations, as a video, or in a window."""

from contextlib import closing, suppress
from typing import Any

from jsonargparse import ArgumentParser

from rl_lightning import checks
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import evaluation
from rl_lightning.core.data.experts import expert_policy
from rl_lightning.core.data.recording import Recording
from rl_lightning.core.output import camera, video, window
from rl_lightning.errors import SettingError
from rl_lightning.files import check_output
from rl_lightning.memory import minari_sets
from rl_lightning.settings import Settings
from rl_lightning.state import State


def add_arguments(parser: ArgumentParser) -> None:
    outputs = 'A video, .mp4 or .gif; or demonstrations, .npz or "minari:ID". Default: demonstrations.npz.'
    outputs += " For a table, .csv or .parquet. Default: recommendations.csv."
    parser.add_argument("--output", type=str | None, help=outputs)
    parser.add_argument("--window", action="store_true", help="Show the episodes live, and write nothing.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing file.")
    parser.add_argument("--expert", type=Any, help="Play this: a function's or class's import path, or a checkpoint.")


class _Player:
    """Plays `--expert`; or else the checkpoint's policy; or else the config's expert."""

    def __init__(self, agent: Agent, options: Settings, usual_episodes: int) -> None:
        expert = options["expert"] or (agent if options["ckpt_path"] else agent.hparams.get("expert"))
        if expert is None:
            raise SettingError("predict needs --ckpt_path, or --expert with --model.env or a --config.")
        self.agent, self.policy = agent, expert_policy(expert, agent.facts, agent.run.trusted)
        self.episodes = checks.count("episodes", usual_episodes if options["episodes"] is None else options["episodes"])
        self.seed = int(options["seed_everything"])
        self.how = self.episodes, self.seed, options["deterministic"]

    def show(self, screen: camera.Screen) -> str:
        agent, source = self.agent, camera.filmed(self.agent.eval_source(), screen)
        if self.policy is agent.policy:
            played = agent.play(*self.how, source=source)
        else:
            played = evaluation.play(self.policy, source, *self.how, agent.eval_max_steps)
        return self._in_words(evaluation.summarize(played))

    def record(self, output: str) -> str:
        source, recording = self.agent.eval_source(), Recording(self.policy)
        played = evaluation.play(self.policy, source, *self.how, self.agent.eval_max_steps, on_steps=recording.add)
        recorded = recording.finish(played)
        if output.startswith(minari_sets.PREFIX):
            with source.sample() as env:
                recorded.to_minari(output.removeprefix(minari_sets.PREFIX), env)
        else:
            recorded.save(output)
        return self._in_words(evaluation.summarize(played))

    def _in_words(self, means: State) -> str:
        scores = ", ".join(f"{name} {means[name]:.2f}" for name in ("return", "success") if name in means)
        episodes = f"{self.episodes:,} episode{'s' * (self.episodes > 1)}"
        return f"{episodes}, {means['length'] * self.episodes:,.0f} steps, from seed {self.seed} ({scores})"


def predict(agent: Agent, options: Settings) -> None:
    output, overwrite = options["output"] or "demonstrations.npz", options["overwrite"]
    if options["window"]:
        if options["output"]:
            raise SettingError("Give either --window or --output.")
        with closing(window.Window()) as screen, suppress(window.Closed):
            print(f"Showed {_Player(agent, options, 10).show(screen)}")
    elif output.lower().endswith(video.ENDINGS):
        path, film = video.check_video_output(output, overwrite), video.Film()
        played = _Player(agent, options, 1).show(film)
        film.save(path)
        print(f"Filmed {played} in {output}")
    else:
        if output.startswith(minari_sets.PREFIX):
            minari_sets.check_new(output.removeprefix(minari_sets.PREFIX))
        else:
            check_output(output, (".npz", *video.ENDINGS), overwrite)
        print(f"Recorded {_Player(agent, options, 10).record(output)} in {output}")
