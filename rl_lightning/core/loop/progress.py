"""A progress bar in environment steps."""

import time
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar as LightningProgressBar
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rl_lightning.core.loop.run import run_of

_SECONDS_BETWEEN_DRAWS = 0.25


class ProgressBar(LightningProgressBar):
    """Shows steps, return, speed and time left. Where the output is no terminal, it prints a line for each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Progress | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        self._first_step, self._started, self._drawn = run_of(agent).num_timesteps, time.monotonic(), 0.0
        console = Console()
        if self._enabled and (console.is_terminal or console.is_jupyter):
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, auto_refresh=False)
            self._task = self._bar.add_task("", total=run_of(agent).agent.total_timesteps)
            self._bar.start()

    def _status(self, trainer: pl.Trainer, agent: pl.LightningModule) -> str:
        run = run_of(agent)
        steps, total, metrics = run.num_timesteps, run.agent.total_timesteps, trainer.progress_bar_metrics
        speed = (steps - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        left = timedelta(seconds=round(max(total - steps, 0) / speed)) if speed else "?"
        labels = {"train/return": "return", "eval/return": "eval", "eval/value": "value"}
        returns = [f"{label} {metrics[key]:.1f}" for key, label in labels.items() if key in metrics]
        return "  ".join([f"{steps:,}/{total:,}", *returns, f"{speed:,.0f} steps/s", f"{left} left"])

    def _draw(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if self._bar is not None:
            steps = run_of(agent).num_timesteps
            self._bar.update(self._task, completed=steps, description=self._status(trainer, agent), refresh=True)
            self._drawn = time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, agent: pl.LightningModule, *args: Any) -> None:
        if time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWS:
            self._draw(trainer, agent)

    def on_train_epoch_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        self._draw(trainer, agent)
        if self._enabled and self._bar is None:
            print(self._status(trainer, agent), flush=True)

    def on_train_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        self.close()

    def on_exception(self, trainer: pl.Trainer, agent: pl.LightningModule, exception: BaseException) -> None:
        self.close()

    def close(self) -> None:
        """Give the terminal back."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
