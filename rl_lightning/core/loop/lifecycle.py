"""What a Trainer is given so that it can run an agent: a few settings, and a callback."""

import functools
import multiprocessing
import os
import signal
import sys
from collections import Counter
from contextlib import nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from rl_lightning.core.collect.watchdog import Watchdog
from rl_lightning.core.loop import best_scores, lightning_internals, slurm
from rl_lightning.core.loop.dataset import NO_WORKERS
from rl_lightning.core.loop.run import Run, run_of
from rl_lightning.core.loop.signals import Interrupted, StopRequests
from rl_lightning.core.store import checkpoints
from rl_lightning.core.store.saving import AtomicCheckpointIO
from rl_lightning.core.store.streaming import save_together
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import FilePath, address_of
from rl_lightning.state import State

_finished = Counter[str]()  # the runs of this process within a job, by their descriptions


def attach(trainer: pl.Trainer) -> None:
    """Called before the Trainer settles its epoch limit and the checkpoint that it starts from."""
    lightning_internals.spare_cloud_imports()
    lightning_internals.lift_epoch_limit(trainer)
    lightning_internals.replace_hpc_checkpoints(trainer, _requeued_from)


def _description(trainer: pl.Trainer) -> str:
    agent = trainer.lightning_module
    return ascii([type(agent).__name__, dict(agent.hparams), os.environ.get("PL_GLOBAL_SEED"), sys.argv[1:]])


def _job_note(trainer: pl.Trainer) -> slurm.JobNote:
    """Settings do not tell two lambdas apart. But a script that starts again comes to its runs in the same order."""
    return slurm.JobNote(trainer.default_root_dir, what := _description(trainer), _finished[what])


def _requeued_from(trainer: pl.Trainer) -> str | None:
    return _job_note(trainer).read() if trainer.state.fn == "fit" else None


def save_atomically(trainer: pl.Trainer) -> AtomicCheckpointIO | None:
    """Give the Trainer the library's way to save. Returns its plugin, unless the user has chosen another."""
    strategy = trainer.strategy
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = AtomicCheckpointIO()
    vars(strategy)["save_checkpoint"] = functools.partial(_save, strategy)
    return strategy.checkpoint_io if isinstance(strategy.checkpoint_io, AtomicCheckpointIO) else None


def _save(strategy: Strategy, *args: Any, **kwargs: Any) -> None:
    run = getattr(strategy.lightning_module, "run", None)  # the Trainer may since have been given another module
    with run.statistics.timing("saving") if isinstance(run, Run) else nullcontext():
        save_together(strategy, *args, **kwargs)


def finish_saving(trainer: pl.Trainer) -> None:
    """Wait until the disk has every checkpoint."""
    if plugin := save_atomically(trainer):
        plugin.wait()


def save(agent: pl.LightningModule, path: FilePath) -> None:
    """The agent's Trainer adds the state of its callbacks and its loss scale. Without one, there is none to add."""
    trainer = agent._trainer
    if trainer is not None and trainer.lightning_module is agent:
        save_atomically(trainer)
        trainer.save_checkpoint(address_of(path), weights_only=False)
        finish_saving(trainer)
        return
    run, plugin = run_of(agent), AtomicCheckpointIO()
    checkpoint: State = {"pytorch-lightning_version": pl.__version__, "epoch": run.epochs, "global_step": run.rounds}
    checkpoint |= {"state_dict": agent.state_dict(), "optimizer_states": [], "lr_schedulers": []}
    agent.on_save_checkpoint(checkpoint)
    try:
        plugin.save_checkpoint(checkpoint, path)
    finally:
        plugin.teardown()


def prepare_trainer(trainer: pl.Trainer, evaluates: bool) -> None:
    """Called at the start of each `fit`, `test` or `validate`."""
    lightning_internals.silence_needless_warnings()
    save_atomically(trainer)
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
        self._watchdog: Watchdog | None = None
        self._changed_tasks: list[str] = []
        self._first_step = 0

    def __reduce__(self) -> Any:
        return type(self), ()

    def setup(self, trainer: pl.Trainer, agent: pl.LightningModule, stage: str) -> None:
        self._requests.received, self._changed_tasks = 0, []
        lightning_internals.handle_requeue_signal(trainer, self._requests.note if stage == "fit" else None)

    def on_load_checkpoint(self, trainer: pl.Trainer, agent: pl.LightningModule, checkpoint: State) -> None:
        self._changed_tasks = best_scores.changed_tasks(checkpoints.record_of(checkpoint)["settings"], agent.hparams)
        if any(isinstance(each, WeightAveraging) for each in vars(trainer)["callbacks"]):  # which restores both
            run_of(agent).saved_shared_state.pop("averaged", None)

    def on_train_start(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        if getattr(trainer.train_dataloader, "num_workers", 0):
            raise SettingError(NO_WORKERS)
        self._watchdog = Watchdog(lambda: bool(self._requests.received))
        self._requests.listen(functools.partial(self._end_at_once, trainer))
        lightning_internals.spare_signal_broadcasts(trainer)
        run = run_of(agent)
        run.requests = self._requests
        collector, self._first_step = run.open(), run.num_timesteps
        for callback in vars(trainer)["callbacks"]:
            if hasattr(callback, "on_env_step"):
                collector.watch(functools.partial(callback.on_env_step, trainer, agent))
        if trainer.enable_validation:
            run.agent.check_eval_copies()
        best_scores.forget_tasks(trainer, self._changed_tasks)

    def on_train_batch_end(self, trainer: pl.Trainer, agent: pl.LightningModule, *args: Any) -> None:
        run = run_of(agent)
        signals = run.signals if run.ranks.size > 1 else [self._requests.received]
        if not (number := max(signals)) or run.agent.finished:
            return
        run.agent.write_statistics()
        requeue = any(each not in (0, signal.SIGINT, signal.SIGTERM) for each in signals)
        savers = [each for each in trainer.checkpoint_callbacks if hasattr(each, "save_interrupted")]
        (savers[0].save_interrupted if savers else _save_interrupted)(trainer, agent, requeue)
        if requeue and trainer.is_global_zero:
            slurm.requeue()
        # Lightning kills every rank as soon as a child exits with an error, so only rank 0 reports the signal.
        raise Interrupted(128 + number if trainer.is_global_zero else 0)

    def _end_at_once(self, trainer: pl.Trainer) -> None:
        suspect = self._watchdog and self._watchdog.suspect()
        waited = f" It was waiting for {suspect}." if suspect else ""
        warn(f"A second SIGTERM ends the run without saving. Its earlier checkpoints are whole.{waited}")
        for worker in multiprocessing.active_children():
            if worker.daemon:  # as an environment's worker is
                worker.kill()
        for rank in getattr(trainer.strategy.launcher, "procs", ()) if not multiprocessing.parent_process() else ():
            rank.kill()
        os._exit(128 + signal.SIGTERM)

    def on_train_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        lightning_internals.bring_last_checkpoints_up_to_date(trainer)
        finish_saving(trainer)
        self._stop_watching()
        run = run_of(agent)
        steps, budget = run.num_timesteps, run.agent.total_timesteps
        if trainer.is_global_zero and self._first_step < budget < steps:
            warn(f"The run took {steps:,} steps, {steps - budget:,} more than its budget, to finish its last round.")
        if slurm.job_id():
            if trainer.is_global_zero:
                _job_note(trainer).remove()
            _finished[_description(trainer)] += 1

    def on_fit_end(self, trainer: pl.Trainer, agent: pl.LightningModule) -> None:
        run_of(agent).close(keep=True)

    def on_exception(self, trainer: pl.Trainer, agent: pl.LightningModule, exception: BaseException) -> None:
        try:
            run_of(agent).close(keep=isinstance(exception, Interrupted))
        finally:
            self._stop_watching()

    def _stop_watching(self) -> None:
        self._requests.release()
        if self._watchdog is not None:
            self._watchdog.close()
        self._watchdog = None


def _save_interrupted(trainer: pl.Trainer, agent: pl.LightningModule, requeue: bool) -> None:
    folder, steps = getattr(trainer.checkpoint_callback, "dirpath", None), run_of(agent).num_timesteps
    if not (folder := folder or (requeue and os.path.join(trainer.log_dir or trainer.default_root_dir, "checkpoints"))):
        return
    job = f"-job{slurm.job_id()}" if slurm.job_id() else ""  # jobs may share a folder
    trainer.save_checkpoint(path := os.path.join(folder, f"interrupted-{steps}{job}.ckpt"), weights_only=False)
    finish_saving(trainer)
    if trainer.is_global_zero:
        _job_note(trainer).write(path, requeue)
        warn(f"Stopped at step {steps}. Resume with trainer.fit(agent, ckpt_path={path!r})")
