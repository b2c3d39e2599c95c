"""All contact with what Lightning keeps private. `tests/conformance` fails if a release of Lightning moves it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.utilities import cloud_io
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector as LoggerConnector

from rl_lightning.errors import warn
from rl_lightning.state import State

# Advice that does not apply to an environment-backed dataset, and that users cannot act on.
_BESIDE_THE_POINT = (
    r".*does not have many workers",
    r"Your `IterableDataset` has `__len__` defined",
    r"The number of training batches .* is smaller than the logging interval",
    r"Found \d+ module\(s\) in eval mode",
    r"Using ModelCheckpoint with manual optimization",
    r"Total length of .* across ranks is zero",
    r"`LightningModule.configure_optimizers` returned `None`",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Detected call of `lr_scheduler.step\(\)` before",
)


def silence_needless_warnings() -> None:
    for message in _BESIDE_THE_POINT:
        warnings.filterwarnings("ignore", message)


def _is_object_storage(fs: AbstractFileSystem, ask: Callable[..., bool] = cloud_io._is_object_storage) -> bool:
    return not isinstance(fs, LocalFileSystem) and ask(fs)


def spare_cloud_imports() -> None:
    """To find that a local folder is no bucket, Lightning would import each installed cloud's client, for a second."""
    cloud_io._is_object_storage = _is_object_storage


def lift_epoch_limit(trainer: Trainer) -> None:
    """Let the budget end the run, not the 1,000 epochs that a bare Trainer assumes."""
    if trainer.fit_loop.max_epochs is None:
        trainer.fit_loop.max_epochs = -1


def spare_signal_broadcasts(trainer: Trainer) -> None:
    """Before each batch, Lightning's ranks would wait for word of a SIGTERM, though `StopRequests` gets those."""
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None


def count_round(trainer: Trainer) -> None:
    """Advance `global_step` by one. Lightning counts steps of its own optimisers, and saves nothing without them."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def take_over_restart(checkpoint: State) -> None:
    """Keep Lightning from restoring its loops and optimisers.

    It would skip or repeat batches by its own count, and bring back learning rates that the user has overridden.
    """
    checkpoint.pop("loops", None)
    checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []


def set_progress(trainer: Trainer, rounds: int, epochs: int) -> None:
    """Put the Trainer's counters where a resumed run left them. The rest of a broken epoch runs as a short one."""
    loop = trainer.fit_loop
    steps = loop.epoch_loop.manual_optimization.optim_step_progress
    for progress, count in ((loop.epoch_progress, epochs), (steps, rounds)):
        for tracker in (progress.total, progress.current):
            vars(tracker).update(dict.fromkeys(vars(tracker), count))


def set_logging_step(trainer: Trainer, step: int) -> None:
    """Set what `self.log` is plotted against."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


class _LoggerConnector(LoggerConnector):
    """Lightning's own decides when `self.log` is written from the step, which here does not count batches."""

    is_due = False

    @property
    def should_update_logs(self) -> bool:
        if self.trainer.training and hasattr(self.trainer.lightning_module, "num_timesteps"):
            return vars(self.trainer)["log_every_n_steps"] > 0 and (self.is_due or self.trainer.should_stop)
        return super().should_update_logs


def plan_logging(trainer: Trainer, step: int, due: bool) -> None:
    """Plot `self.log` against `step`. It is written if it is `due`, and in every `log_every_n_steps`-th round."""
    connector: Any = trainer._logger_connector
    connector.__class__ = _LoggerConnector
    connector.is_due = due or trainer.global_step % max(vars(trainer)["log_every_n_steps"], 1) == 0
    set_logging_step(trainer, step)


def writes_plain_events(logger: Logger) -> bool:
    """Whether its `log_metrics` does no more than to write TensorBoard's events under the given names."""
    return (
        getattr(logger.log_metrics, "__func__", None) is TensorBoardLogger.log_metrics and not vars(logger)["_prefix"]
    )


def events_of(logger: TensorBoardLogger) -> Any:
    """The writer of its events. A second `fit` finds the first one's closed, and this opens another."""
    return logger.experiment._get_file_writer()


def drop_placeholder_metric(logger: TensorBoardLogger) -> None:
    """By default the logger announces `hp_metric` as the run's only metric, and the HParams tab then shows no other."""
    logger._default_hp_metric = False


def bring_last_checkpoints_up_to_date(trainer: Trainer) -> None:
    """Save the run's end for `ModelCheckpoint(save_last=True)`, which itself writes only along with its other files."""
    for saver in (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)):
        if saver.save_last is True and not saver._should_skip_saving_checkpoint(trainer):
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))


def saves_by_time(trainer: Trainer) -> bool:
    """Whether a `ModelCheckpoint` has a `train_time_interval`, which Lightning ignores under manual optimisation."""
    return any(getattr(callback, "_train_time_interval", None) for callback in trainer.checkpoint_callbacks)


def replace_hpc_checkpoints(trainer: Trainer, find: Callable[[Trainer], str | None]) -> None:
    """Under SLURM and without a `ckpt_path`, Lightning loads any job's `hpc_ckpt_N.ckpt`. Make it ask `find`."""
    vars(trainer._checkpoint_connector)["_parse_ckpt_path"] = functools.partial(_parse_ckpt_path, trainer, find)


def _parse_ckpt_path(
    trainer: Trainer, find: Callable[[Trainer], str | None], stage: Any, path: Any, **how: bool
) -> Any:
    connector = trainer._checkpoint_connector
    if path is None and (path := find(trainer)) is not None and trainer.is_global_zero:
        warn(f"The requeued job resumes from {path}.")
    with patch.object(SLURMEnvironment, "detect", staticmethod(bool)):
        return type(connector)._parse_ckpt_path(connector, stage, path, **how)


def handle_requeue_signal(trainer: Trainer, handler: Callable[..., None] | None) -> None:
    """Replace Lightning's handler, which saves in the middle of a round and into a folder that all jobs share."""
    vars(trainer._signal_connector).pop("_slurm_sigusr_handler_fn", None)
    if handler is not None:
        vars(trainer._signal_connector)["_slurm_sigusr_handler_fn"] = handler


def starts_workers(trainer: Trainer) -> bool:
    """Whether every rank is a child of this process, as under `ddp_fork` and `ddp_spawn`."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def averaging_rates(callback: StochasticWeightAveraging) -> list[float]:
    return callback._swa_lrs if isinstance(callback._swa_lrs, list) else [callback._swa_lrs]


def logs_models(logger: Logger) -> bool:
    return bool(getattr(logger, "_log_model", False))


def continue_run(logger: Logger, run_id: str) -> bool:
    """Point an MLflow or W&B logger at an earlier run, unless the user has named another. Returns whether it is."""
    if isinstance(logger, MLFlowLogger):
        logger._run_id = logger._run_id or run_id
        return logger._run_id == run_id
    assert isinstance(logger, WandbLogger)
    logger._id = logger._wandb_init["id"] = logger._id or run_id
    return logger._id == run_id


def mlflow_client(logger: MLFlowLogger) -> Any:
    """The logger's client, for which its `experiment` would start a run."""
    return logger._mlflow_client
