"""What a Trainer is given so that it can run an agent: a few settings, and a callback."""

import functools
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_lightning.core.loop import lightning_internals
from rl_lightning.core.loop.dataset import NO_WORKERS
from rl_lightning.core.loop.run import run_of
from rl_lightning.core.loop.signals import Interrupted, StopRequests
from rl_lightning.core.store.checkpoints import AtomicCheckpointIO
from rl_lightning.errors import SettingError, warn


def prepare_trainer(trainer: pl.Trainer, evaluates: bool) -> None:
    """Called at the start of each `fit`, `test` or `validate`."""
    lightning_internals.silence_needless_warnings()
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    if trainer.state.fn == "fit":
        trainer.num_sanity_val_steps = 0
        vars(trainer)["reload_dataloaders_every_n_epochs"] = 1  # epochs differ in their number of rounds
        if not evaluates:
            trainer.limit_val_batches = 0
        callbacks = vars(trainer)["callbacks"]
        if not any(isinstance(callback, Lifecycle) for callback in callbacks):
            # After the user's own, so that a round is logged and saved as they asked before a signal ends it.
            callbacks.append(Lifecycle())


class Lifecycle(pl.Callback):
    """Opens and closes the run, and stops it on a signal. As a callback, it also hears of exceptions."""

    def __init__(self) -> None:
        self._requests = StopRequests()

    def on_train_start(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if getattr(trainer.train_dataloader, "num_workers", 0):
            raise SettingError(NO_WORKERS)
        run = run_of(agent)
        collector = run.open()
        for callback in vars(trainer)["callbacks"]:
            if hasattr(callback, "on_env_step"):
                collector.watch(functools.partial(callback.on_env_step, trainer, agent))
        if trainer.enable_validation:
            run.agent.check_eval_copies()
        self._requests.listen()

    def on_train_batch_end(self, trainer: pl.Trainer, agent: pl.LightningModule, *args: Any) -> None:
        run = run_of(agent)
        number = self._requests.agreed(run.ranks)
        if not number or run.agent.finished:
            return
        run.agent.write_statistics()
        if savers := [each for each in trainer.checkpoint_callbacks if hasattr(each, "save_interrupted")]:
            savers[0].save_interrupted(trainer, agent)
        elif folder := getattr(trainer.checkpoint_callback, "dirpath", None):
            path = Path(folder) / f"interrupted-{run.num_timesteps}.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            if trainer.is_global_zero:
                warn(f"Stopped at step {run.num_timesteps}. Resume with trainer.fit(agent, ckpt_path={str(path)!r})")
        # Lightning kills every rank as soon as a child exits with an error, so only rank 0 reports the signal.
        raise Interrupted(128 + number if trainer.is_global_zero else 0)

    def on_fit_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        run_of(agent).close(keep=True)

    def on_train_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        lightning_internals.bring_last_checkpoints_up_to_date(trainer)
        self._requests.release()

    def on_exception(self, trainer: pl.Trainer, agent: pl.LightningModule, exception: BaseException) -> None:
        self._requests.release()
        run_of(agent).close(keep=isinstance(exception, Interrupted))
