"""How an agent meets the Trainer: rounds, epochs, evaluation, logs, signals and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader

from rl_lightning.batch import Batch
from rl_lightning.core.collect import evaluation
from rl_lightning.core.loop import lightning_internals
from rl_lightning.core.loop.dataset import NO_WORKERS, Round, experience_loader
from rl_lightning.core.loop.signals import Interrupted, StopRequests
from rl_lightning.core.loop.trainer_checks import check_memory, check_trainer
from rl_lightning.core.output import camera, video
from rl_lightning.core.store.checkpoints import AtomicCheckpointIO
from rl_lightning.errors import SettingError, warn
from rl_lightning.ranks import Ranks
from rl_lightning.state import State

if TYPE_CHECKING:
    from rl_lightning.core.bases.agent import Agent

_LOGS_PER_EPOCH = 10
# Training's own evaluations take seeds from here up, so that the small seeds users pick give fresh episodes.
_FIRST_VALIDATION_SEED = 2**30


class Lifecycle(pl.Callback):
    """Opens and closes the run, and stops it on a signal. As a callback, it also hears of exceptions."""

    def __init__(self) -> None:
        self._requests = StopRequests()

    def on_train_start(self, trainer: pl.Trainer, agent: Any) -> None:
        if getattr(trainer.train_dataloader, "num_workers", 0):
            raise SettingError(NO_WORKERS)
        agent.run.open()
        self._requests.listen()

    def on_train_batch_end(self, trainer: pl.Trainer, agent: Any, *args: Any) -> None:
        number = self._requests.agreed(agent.run.ranks)
        if not number or agent.finished:
            return
        agent.write_statistics()
        saver: Any = next((each for each in trainer.checkpoint_callbacks if hasattr(each, "save_interrupted")), None)
        if saver is not None:
            saver.save_interrupted(trainer, agent)
        elif folder := getattr(trainer.checkpoint_callback, "dirpath", None):
            path = Path(folder) / f"interrupted-{agent.num_timesteps}.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            if trainer.is_global_zero:
                warn(f"Stopped at step {agent.num_timesteps}. Resume with trainer.fit(agent, ckpt_path={str(path)!r})")
        # Lightning kills every rank as soon as a child exits with an error, so only rank 0 reports the signal.
        raise Interrupted(128 + number if trainer.is_global_zero else 0)

    def on_fit_end(self, trainer: pl.Trainer, agent: Any) -> None:
        agent.run.close(keep=True)

    def on_train_end(self, trainer: pl.Trainer, agent: Any) -> None:
        lightning_internals.bring_last_checkpoints_up_to_date(trainer)
        self._requests.release()

    def on_exception(self, trainer: pl.Trainer, agent: Any, exception: BaseException) -> None:
        self._requests.release()
        agent.run.close(keep=isinstance(exception, Interrupted))


class TrainerHooks(pl.LightningModule):
    """The Lightning side of `Agent`. An algorithm overrides none of it."""

    test_options: dict[str, Any] = {}
    main_score = "eval/return"  # what the command line's best checkpoint is highest in, by default
    draws_in_test = False  # whether `test` has figures for TensorBoard

    @property
    def _agent(self) -> "Agent":
        return self  # type: ignore[return-value]

    @property
    def boards(self) -> list[TensorBoardLogger]:
        """The loggers that take pictures and text: TensorBoard's, on rank 0."""
        loggers = self.trainer.loggers if self.trainer.is_global_zero else ()
        return [logger for logger in loggers if isinstance(logger, TensorBoardLogger)]

    @pl.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: pl.Trainer | None) -> None:
        # The only hook that runs before the Trainer settles its epoch limit.
        pl.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            lightning_internals.lift_epoch_limit(trainer)

    def check_fit(self, trainer: pl.Trainer) -> None:
        """Refuse what would fail later, before a step is taken or a folder made."""
        agent = self._agent
        check_trainer(trainer)
        evaluation.require_same_spaces(agent.policy, agent.source.inspect(), "env")
        if agent.eval_episodes:
            evaluation.require_same_spaces(agent.policy, agent.eval_source().inspect(), "eval_env")
        if agent.eval_video_interval:
            if not agent.eval_episodes:
                raise SettingError("eval_video_interval films evaluations, so it needs eval_episodes above 0.")
            with (
                evaluation.isolated_randomness(agent.device),
                camera.filmed(agent.eval_source(), video.Film()).sample() as env,
            ):
                env.reset(seed=0)
        observation = agent.policy.observations.zeros(agent.n_envs, *filter(None, [agent.policy.history]))
        action = agent.policy.actions.random(agent.n_envs, agent.rng)
        step = Batch(observation=observation, action=action, reward_and_flags=torch.zeros(agent.n_envs, 2).numpy())
        in_ram = [memory for memory in agent.run.memories() if not getattr(memory, "on_device", False)]
        on_cpu = trainer.strategy.root_device.type == "cpu"
        check_memory(sum(m.nbytes(step) for m in (agent.run.memories() if on_cpu else in_ram)), trainer.num_devices)

    def configure_callbacks(self) -> list[pl.Callback]:
        trainer = self.trainer
        lightning_internals.silence_needless_warnings()
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if trainer.state.fn == "fit":
            self.check_fit(trainer)
            trainer.num_sanity_val_steps = 0
            trainer.reload_dataloaders_every_n_epochs = 1  # epochs differ in their number of rounds
            if not self._agent.eval_episodes:
                trainer.limit_val_batches = 0
            callbacks = trainer.callbacks
            if not any(isinstance(callback, Lifecycle) for callback in callbacks):
                # After the user's own, so that a round is logged and saved as they asked before a signal ends it.
                callbacks.append(Lifecycle())
        return []

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        self._agent.run.ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        if stage == "fit":
            self._agent.run.close(keep=True)

    def on_fit_start(self) -> None:
        agent = self._agent
        agent.run.require_resumable()
        for logger in self.trainer.loggers:  # for hparams.yaml, by which `report` tells runs from Python apart
            if isinstance(logger, TensorBoardLogger):
                logger.hparams["algorithm"] = type(self).__name__
            elif isinstance(logger, CSVLogger):
                logger.log_hyperparams({"algorithm": type(self).__name__})
        lightning_internals.set_progress(self.trainer, agent.run.rounds, agent.run.epochs)
        if agent.finished and self.trainer.is_global_zero:
            warn(f"The budget is spent after {agent.num_timesteps:,} steps. Raise {agent.budget_setting} to train on.")

    def train_dataloader(self) -> DataLoader[Round]:
        return experience_loader(self._agent)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # a round moves each of its batches as it makes it

    @contextmanager
    def at_precision(self) -> Iterator[None]:
        """The Trainer's autocast, without the cache that would keep low-precision copies of weights across updates."""
        kind = self.device.type
        with (
            self.trainer.precision_plugin.forward_context() if self._trainer is not None else nullcontext(),
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False),
        ):
            yield

    def training_step(self, batch: Round, batch_idx: int) -> None:
        agent, trainer = self._agent, self.trainer
        with self.at_precision():
            for experience in batch:
                agent.train_on(experience)
        agent.end_round()
        lightning_internals.count_round(trainer)
        agent.run.rounds += 1
        agent.run.epochs += trainer.is_last_batch
        if agent.finished:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        spacing = max(min(agent.epoch_timesteps, agent.total_timesteps) // _LOGS_PER_EPOCH, 1)
        if trainer.is_last_batch or agent.num_timesteps // spacing > agent.run.statistics.flushed_at // spacing:
            self.write_statistics()

    def write_statistics(self) -> None:
        """Log the means since the last call. Every rank must call it."""
        if scalars := self._agent.run.flush_statistics():
            self._write(scalars)

    def _write(self, scalars: dict[str, float]) -> None:
        # self.log costs half a millisecond a call, and plots against the number of batches.
        trainer = self.trainer
        trainer.callback_metrics.update(zip(scalars, torch.tensor(list(scalars.values())), strict=True))
        trainer.progress_bar_metrics.update({key: scalars[key] for key in scalars if key.endswith("/return")})
        for logger in trainer.loggers:
            logger.log_metrics(scalars, step=self._agent.num_timesteps)

    def on_train_end(self) -> None:
        self.write_statistics()

    def val_dataloader(self) -> list[int]:
        return [0]

    def test_dataloader(self) -> list[int]:
        return [0]

    def validation_step(self, batch: int, batch_idx: int) -> None:
        agent = self._agent
        seed, interval = _FIRST_VALIDATION_SEED + agent.run.seed % 2**29, agent.eval_video_interval
        self._evaluate_together(None, seed, agent.eval_deterministic)
        if interval and self.boards and (agent.finished or agent.run.epochs % interval == 0):
            film = video.render(agent, 1, seed, agent.eval_deterministic)
            for board in self.boards:
                film.log(board, "eval/video", agent.num_timesteps)

    def test_step(self, batch: int, batch_idx: int) -> None:
        self._evaluate_together(**self.test_options)

    def _evaluate_together(self, episodes: int | None = None, seed: int = 0, deterministic: bool = True) -> None:
        agent, ranks = self._agent, self._agent.run.ranks
        episodes = episodes or agent.eval_episodes or 10
        first, last = (episodes * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        played = ranks.gather(agent.play(last - first, seed + first, deterministic))
        self.last_evaluation = evaluation.summarize([episode for share in played for episode in share])
        self.log_evaluation({name: value for name, value in self.last_evaluation.items() if name != "returns"})

    def test_report(self) -> str:
        """The latest test, in words."""
        result, seed = dict(self.last_evaluation), self.test_options.get("seed", 0)
        returns = torch.tensor(result.pop("returns"))
        lines = [f"{len(returns)} episodes from seed {seed}, after {self._agent.num_timesteps:,} steps of training"]
        for name, value in result.items():
            spread = f" ± {returns.std(correction=0):.2f}" if name == "return" else ""
            lines.append(f"eval/{name:7} {value:.2f}{spread}")
        return "\n".join(lines)

    def log_evaluation(self, scores: dict[str, float]) -> None:
        """Log scores as `eval/NAME`, for curves and for monitors. Every rank must call it, with the same ones."""
        agent, scalars = self._agent, {f"eval/{name}": value for name, value in scores.items()}
        fitting = self.trainer.state.fn == "fit"
        if fitting:
            self._write(scalars)
        else:  # `test` and `validate` return only what Lightning itself passes to the loggers
            lightning_internals.set_logging_step(self.trainer, agent.num_timesteps)
        self.log_dict(scalars, logger=False if fitting else None, batch_size=1, sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: State) -> None:
        self._agent.run.save(checkpoint)

    def on_load_checkpoint(self, checkpoint: State) -> None:
        self._agent.run.adopt(checkpoint)
        lightning_internals.take_over_restart(checkpoint)
