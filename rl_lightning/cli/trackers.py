"""A command's loggers: TensorBoard in the run's folder, and MLflow and W&B, which go on in the same run."""

import functools
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsspec import url_to_fs
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from rl_lightning.core.loop import lightning_internals
from rl_lightning.errors import warn
from rl_lightning.files import is_url, locate, replacing


class BucketBoard(TensorBoardLogger):
    """Writes its events on this machine, and uploads them whole. To append a scalar, a bucket rewrites the file."""

    def __init__(self, address: str, purge_step: int | None) -> None:
        super().__init__(address, "", "", default_hp_metric=False)
        self._purge_step = purge_step
        self._staging: str | None = None

    @property
    def _fs(self) -> Any:
        """The parent keeps the one that it was made with, which a forked rank cannot use."""
        return url_to_fs(self.save_dir, use_listings_cache=False)[0]

    @_fs.setter
    def _fs(self, unused: Any) -> None:
        pass

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if self._staging is None:
            self._staging = tempfile.mkdtemp(prefix="rl-lightning-")
            self._experiment = SummaryWriter(self._staging, purge_step=self._purge_step)
        return self._experiment

    @rank_zero_only
    def upload(self) -> None:
        if self._staging is not None:
            self.experiment.flush()
            for events in Path(self._staging).iterdir():
                with replacing(locate(self.log_dir) / events.name) as file, events.open("rb") as source:
                    shutil.copyfileobj(source, file)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        super().finalize(status)
        self.upload()
        if self._staging is not None:
            shutil.rmtree(self._staging, ignore_errors=True)
        self._staging = self._experiment = self._purge_step = None


def board_in(address: str, purge_step: int | None = None) -> TensorBoardLogger:
    if is_url(address):
        return BucketBoard(address, purge_step)
    (root, name), version = os.path.split(os.path.dirname(address)), os.path.basename(address)
    return TensorBoardLogger(root, name, version, default_hp_metric=False, purge_step=purge_step)


def _tracking(loggers: list[Logger]) -> dict[str, Logger]:
    """By names that a resumed command gives them again."""
    found: dict[str, Logger] = {}
    for kind in (MLFlowLogger, WandbLogger):
        found |= {f"{kind.__name__} {i}": each for i, each in enumerate(e for e in loggers if isinstance(e, kind))}
    return found


def run_ids(loggers: list[Logger]) -> dict[str, str]:
    return {name: each.version for name, each in _tracking(loggers).items() if isinstance(each.version, str)}


def continue_runs(loggers: list[Logger], ids: dict[str, str]) -> None:
    """Point the loggers at the runs that `run_ids` gave."""
    for name, logger in _tracking(loggers).items():
        if isinstance(logger, MLFlowLogger) and name in ids:
            _continue_mlflow(logger, ids[name])
        elif name in ids:
            lightning_internals.continue_run(logger, ids[name])


def _continue_mlflow(logger: MLFlowLogger, run_id: str) -> None:
    from mlflow.exceptions import MlflowException

    client = lightning_internals.mlflow_client(logger)
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        run = None
    if run is None or run.info.lifecycle_stage != "active":
        warn(f"MLflow no longer has the run {run_id}, so it starts another.")
    elif lightning_internals.continue_run(logger, run_id):
        client.update_run(run_id, "RUNNING")
        vars(logger)["log_hyperparams"] = functools.partial(_log_changes, logger, run.data.params)


@rank_zero_only
def _log_changes(logger: MLFlowLogger, logged: dict[str, str], params: dict[str, Any]) -> None:
    """MLflow refuses a new value for a parameter, so that becomes a tag."""
    from mlflow.exceptions import MlflowException

    for key, value in params.items():
        try:
            if logged.get(key) != str(value):
                type(logger).log_hyperparams(logger, {key: value})
        except MlflowException:
            logger.experiment.set_tag(logger.run_id, f"resumed/{key}", str(value)[:250])


@dataclass
class Saved:
    """What a logger with `log_model` reads of a `ModelCheckpoint`."""

    monitor: str
    last_model_path: str = ""
    best_model_path: str = ""
    best_model_score: float | None = None
    current_score: float | None = None
    save_top_k: int = 1
    mode: str = "max"
