"""What a command-line run writes into its folder: its config and its two checkpoints. And its closing message."""

import math
import os
import re
import shlex
import shutil
from contextlib import nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint

from rl_lightning.cli import trackers
from rl_lightning.cli.folders import Folder
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.loop import lifecycle, lightning_internals
from rl_lightning.core.loop.progress import ProgressBar
from rl_lightning.core.loop.run import run_of
from rl_lightning.core.loop.slurm import JobNote
from rl_lightning.errors import warn
from rl_lightning.files import Location, locate, replacing, shown
from rl_lightning.state import State


def folder_name(text: str) -> str:
    """The text in characters that every file system and shell takes."""
    return re.sub(r"[^\w.=,+-]+", "_", text, flags=re.ASCII).strip("._")[:100] or "_"


class RunFolder(Checkpoint):
    """Writes `config.yaml`, `last.ckpt` after every epoch, and `best.ckpt`, which has no memory."""

    def __init__(self, monitor: str | None, saving: bool, mode: str = "max") -> None:
        self.monitor, self.saving, self.mode = monitor, saving, mode
        self._sign = 1 if mode == "max" else -1
        self.place = Folder(".")
        self.note: JobNote | None = None
        self.config_text = self.resume_options = ""
        self.best_score, self.best_step = -self._sign * math.inf, 0
        self.run_ids: dict[str, str] = {}  # of the loggers
        self._saved_step: int | None = None
        self._for_loggers = trackers.Saved(monitor or "", mode=mode)

    @property
    def result(self) -> str:
        """The best checkpoint, or the last if nothing was evaluated."""
        return self.place.checkpoint("best" if self._file("best").exists() else "last")

    def _file(self, name: str) -> Location:
        return locate(self.place.checkpoint(name))

    def setup(self, trainer: pl.Trainer, agent: pl.LightningModule, stage: str) -> None:
        self.place.address, self.place.is_new = trainer.strategy.broadcast((self.place.address, self.place.is_new))
        self.run_ids, run_of(agent).folder = trackers.run_ids(trainer.loggers), self.place.address

    def on_load_checkpoint(self, trainer: pl.Trainer, agent: pl.LightningModule, checkpoint: State) -> None:
        checkpoint.get("callbacks", {}).pop("Timer", None)  # max_time limits each command, as a cluster's queue does
        saved = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if not self.place.is_new and saved and not self._chose_alike(saved):
            self.best_step = saved["best_step"]
            self.forget_best(trainer, folder_name(saved["monitor"] or ""))

    def _chose_alike(self, saved: State) -> bool:
        return (saved["monitor"], saved.get("mode", "max")) == (self.monitor, self.mode)

    def on_train_start(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        self._saved_step = run_of(agent).num_timesteps

    def on_train_batch_start(self, trainer: pl.Trainer, agent: pl.LightningModule, *args: Any) -> None:
        # Only now is the run known to start, so that a refused resume leaves the old config.
        if self.config_text and trainer.is_global_zero:
            with replacing(self.place.path / "config.yaml") as file:
                file.write(self.config_text.encode())
        self.config_text = ""

    def on_validation_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if self.monitor is None:
            return
        logged = trainer.callback_metrics.get(self.monitor)  # only rank 0 has the diagnostics
        if (score := trainer.strategy.broadcast(None if logged is None else float(logged))) is None:
            if trainer.is_global_zero:
                warn(f"No best.ckpt yet: --monitor {self.monitor} is not among {', '.join(trainer.callback_metrics)}.")
            return
        self._for_loggers.current_score = score
        # Of two that tie, the one that trained longer is usually the steadier.
        if self._sign * score >= self._sign * self.best_score:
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
            self.place.require_held()
            plugin = lifecycle.save_atomically(trainer)
            with plugin.in_background() if plugin else nullcontext():
                trainer.save_checkpoint(self.place.checkpoint(name), weights_only=False)

    def _save_last(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if self._saved_step != run_of(agent).num_timesteps:
            for board in (each for each in trainer.loggers if isinstance(each, trackers.BucketBoard)):
                board.upload()
            self._save(trainer, "last")
            self._saved_step = run_of(agent).num_timesteps
            if self.saving and trainer.is_global_zero:
                self._tell_loggers(trainer)

    def _tell_loggers(self, trainer: pl.Trainer) -> None:
        saved: Any = self._for_loggers
        saved.last_model_path, saved.best_model_path = map(self.place.checkpoint, ("last", "best"))
        saved.best_model_score = self.best_score
        for logger in filter(lightning_internals.logs_models, trainer.loggers):
            lifecycle.finish_saving(trainer)
            logger.after_save_checkpoint(saved)

    def save_interrupted(self, trainer: pl.Trainer, agent: pl.LightningModule, requeue: bool) -> None:
        """Called by the agent when a signal stops the run."""
        self._save_last(trainer, agent)
        lifecycle.finish_saving(trainer)
        if isinstance(trainer.progress_bar_callback, ProgressBar):
            trainer.progress_bar_callback.close()
        if trainer.is_global_zero:
            if requeue and self.note is not None:
                self.note.write(self.place.checkpoint("last"), requeued=True)
            print(f"Stopped at step {run_of(agent).num_timesteps:,}.{self._how_to_resume()}", flush=True)

    def _how_to_resume(self) -> str:
        command = f"rl-lightning fit --ckpt_path {_quoted(self.place.checkpoint('last'))}{self.resume_options}"
        return f" Resume with:\n  {command}" if self.saving else ""

    def state_dict(self) -> State:
        best = {"monitor": self.monitor, "best_score": self.best_score, "best_step": self.best_step}
        return best | {"mode": self.mode, "run_ids": self.run_ids}

    def load_state_dict(self, state_dict: State) -> None:
        if not self.place.is_new and self._chose_alike(state_dict):
            self.best_score, self.best_step = state_dict["best_score"], state_dict["best_step"]

    def forget_best(self, trainer: pl.Trainer, label: str) -> None:
        """Let the next evaluation be the best. The earlier file is kept under another name."""
        kept = self._file(f"best-{label}-{self.best_step}")
        if trainer.is_global_zero and self._file("best").exists() and not kept.exists():
            with replacing(kept) as copy, self._file("best").open("rb") as best:
                shutil.copyfileobj(best, copy)
            warn(f"The earlier best.ckpt is kept as {shown(kept)}.")
        self.best_score = -self._sign * math.inf

    def teardown(self, trainer: pl.Trainer, agent: pl.LightningModule, stage: str) -> None:
        """Only rank 0 knows the result, and under `ddp_fork` or `ddp_spawn` that is not the command's own process."""
        assert isinstance(agent, Agent)
        if trainer.is_global_zero:
            print(self._summary(trainer, agent), flush=True)

    def _summary(self, trainer: pl.Trainer, agent: Agent) -> str:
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
        lines += [agent.test_report()] if not agent.has_simulator and agent.main_score in metrics else []
        if self._file("best").exists() and math.isfinite(self.best_score):
            best = f"{self.monitor} {self.best_score:.2f} at step {self.best_step:,}"
            lines.append(f"Best checkpoint ({best}): {shown(self._file('best'))}")
        if self._file("last").exists():
            lines.append(f"Last checkpoint: {shown(self._file('last'))}")
        if trainer.loggers:
            above = os.path.dirname(self.place.address)
            lines.append(
                f"Curves: tensorboard --logdir {_quoted(self.place.address if above.endswith(':') else above)}"
            )
        return "\n".join(lines)


def _quoted(address: str) -> str:
    return shlex.quote(shown(locate(address)))
