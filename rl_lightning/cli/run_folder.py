"""A command-line run's folder: its config, its two checkpoints, and the closing message."""

import itertools
import math
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint

from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.loop.progress import ProgressBar
from rl_lightning.core.loop.run import run_of
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import CheckpointError, SettingError, warn
from rl_lightning.files import replacing, shown
from rl_lightning.state import State


def claim(root: Path) -> Path:
    """A new `lightning_logs/version_N`. Runs that start together get different ones."""
    logs = root / "lightning_logs"
    try:
        logs.mkdir(parents=True, exist_ok=True)
        taken = [int(n) for path in logs.glob("version_*") if (n := path.name.removeprefix("version_")).isdigit()]
        for number in itertools.count(max(taken, default=-1) + 1):
            try:
                (logs / f"version_{number}").mkdir()
                return logs / f"version_{number}"
            except FileExistsError:
                continue
    except OSError as error:
        raise SettingError(f"Cannot write to {logs}: {error.strerror}. Set --trainer.default_root_dir.") from None
    raise AssertionError


def folder_name(text: str) -> str:
    """The text in characters that every file system and shell takes."""
    return re.sub(r"[^\w.=,+-]+", "_", text, flags=re.ASCII).strip("._")[:100] or "_"


def to_continue(ckpt_path: Path, num_timesteps: int) -> Path | None:
    """The folder of a checkpoint's run, unless resuming there would overwrite a later `last.ckpt`."""
    folder, last = ckpt_path.parent.parent, ckpt_path.with_name("last.ckpt")
    if ckpt_path.parent.name != "checkpoints" or not (folder / "config.yaml").is_file():
        return None
    try:
        ahead = last != ckpt_path and checkpoints.record_of(checkpoints.read(last))["num_timesteps"] >= num_timesteps
    except CheckpointError:
        ahead = False
    return None if ahead else folder


class RunFolder(Checkpoint):
    """Writes `config.yaml`, `last.ckpt` after every epoch, and `best.ckpt`, which has no memory."""

    def __init__(self, monitor: str, saving: bool) -> None:
        self.monitor, self.saving = monitor, saving
        self.folder, self.is_new = Path(), True
        self._found: set[Path] | None = None  # in the folder, before the run wrote to it
        self.config_text = self.resume_options = ""
        self.best_score, self.best_step = -math.inf, 0
        self._saved_step: int | None = None

    def _path(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.ckpt"

    @property
    def result(self) -> Path:
        """The best checkpoint, or the last if nothing was evaluated."""
        return self._path("best") if self._path("best").exists() else self._path("last")

    def open_at(self, folder: Path) -> None:
        """Start in a folder, or resume the run that it holds."""
        self.folder = folder
        self.is_new = not self._path("last").exists()
        if (folder / "config.yaml").exists() and not (folder / "checkpoints").is_dir():
            raise SettingError(f"{folder} has a config.yaml but is no run's folder. Choose another --run_folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._found = set(folder.iterdir())
            (folder / "checkpoints").mkdir(exist_ok=True)
            if self.is_new and self._path("best").exists():
                kept = self._path("best").rename(self._path(f"best-{self._path('best').stat().st_mtime:.0f}"))
                warn(f"Without a last.ckpt the run starts anew. Its earlier best.ckpt is now {kept}.")
        except OSError as error:
            raise SettingError(f"Cannot write to {folder}: {error.strerror}.") from None

    def setup(self, trainer: pl.Trainer, agent: pl.LightningModule, stage: str) -> None:
        self.folder, self.is_new = trainer.strategy.broadcast((self.folder, self.is_new))

    def on_load_checkpoint(self, trainer: pl.Trainer, agent: pl.LightningModule, checkpoint: State) -> None:
        checkpoint.get("callbacks", {}).pop("Timer", None)  # max_time limits each command, as a cluster's queue does

    def on_train_start(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        self._saved_step = run_of(agent).num_timesteps

    def on_train_batch_start(self, trainer: pl.Trainer, agent: pl.LightningModule, *args: Any) -> None:
        # Only now is the run known to start, so that a refused resume leaves the old config.
        if self.config_text and trainer.is_global_zero:
            with replacing(self.folder / "config.yaml") as file:
                file.write(self.config_text.encode())
        self.config_text = ""

    def on_validation_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if self.monitor not in trainer.callback_metrics:
            if trainer.is_global_zero:
                warn(f"No best.ckpt yet: --monitor {self.monitor} is not among {', '.join(trainer.callback_metrics)}.")
            return
        score = trainer.strategy.broadcast(float(trainer.callback_metrics[self.monitor]))
        if score >= self.best_score:  # of two that tie, the one that trained longer is usually the steadier
            self.best_score, self.best_step = score, run_of(agent).num_timesteps
            assert isinstance(agent, Agent)
            save_memory, agent.save_memory = agent.save_memory, False
            try:
                self._save(trainer, "best")
            finally:
                agent.save_memory = save_memory

    def on_train_epoch_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        self._save_last(trainer, agent)

    def _save(self, trainer: pl.Trainer, name: str) -> None:
        if self.saving:
            trainer.save_checkpoint(self._path(name), weights_only=False)

    def _save_last(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if self._saved_step != run_of(agent).num_timesteps:
            self._save(trainer, "last")
            self._saved_step = run_of(agent).num_timesteps

    def save_interrupted(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        """Called by the agent when a signal stops the run."""
        self._save_last(trainer, agent)
        if isinstance(trainer.progress_bar_callback, ProgressBar):
            trainer.progress_bar_callback.close()
        if trainer.is_global_zero:
            print(f"Stopped at step {run_of(agent).num_timesteps:,}.{self._how_to_resume()}", flush=True)

    def _how_to_resume(self) -> str:
        command = f"rl-lightning fit --ckpt_path {_quoted(self._path('last'))}{self.resume_options}"
        return f" Resume with:\n  {command}" if self.saving else ""

    def state_dict(self) -> State:
        return {"monitor": self.monitor, "best_score": self.best_score, "best_step": self.best_step}

    def load_state_dict(self, state_dict: State) -> None:
        if not self.is_new and state_dict["monitor"] == self.monitor:
            self.best_score, self.best_step = state_dict["best_score"], state_dict["best_step"]

    def forget_best(self, trainer: pl.Trainer) -> None:
        """Let the next evaluation be the best. The earlier file is kept under another name."""
        if trainer.is_global_zero and self._path("best").exists():
            shutil.copy2(self._path("best"), self._path(f"best-wrapped-{self.best_step}"))
        self.best_score = -math.inf

    def discard_if_unused(self) -> None:
        """Remove the folder of a run that failed before its first round."""
        if self._found is not None and not (self.folder / "config.yaml").exists():
            with suppress(OSError):
                for path in {*self.folder.glob("events.*"), *self.folder.glob("hparams.yaml")} - self._found:
                    path.unlink()
                (self.folder / "checkpoints").rmdir()
                self.folder.rmdir()

    def summary(self, trainer: pl.Trainer, agent: Agent) -> str:
        """The score, the checkpoints and the TensorBoard command."""
        metrics, lines = trainer.callback_metrics, [f"Trained for {agent.num_timesteps:,} steps."]
        if not agent.finished:
            lines[0] += self._how_to_resume()
            for limit, count in (("max_steps", trainer.global_step), ("max_epochs", trainer.current_epoch)):
                if self.saving and 0 <= getattr(trainer, limit) <= count:
                    lines[0] += f" --trainer.{limit}=-1"
        kind = "eval" if "eval/return" in metrics else "train"
        scores = [f"{key} {metrics[key]:.2f}" for key in (f"{kind}/return", f"{kind}/success") if key in metrics]
        lines += [f"Score: {', '.join(scores)}"] if scores else []
        if self._path("best").exists():
            best = f"{self.monitor} {self.best_score:.2f} at step {self.best_step:,}"
            lines.append(f"Best checkpoint ({best}): {shown(self._path('best'))}")
        if self._path("last").exists():
            lines.append(f"Last checkpoint: {shown(self._path('last'))}")
        if trainer.loggers:
            lines.append(f"Curves: tensorboard --logdir {_quoted(self.folder.parent)}")
        return "\n".join(lines)


def _quoted(path: Path) -> str:
    return shlex.quote(shown(path))
