"""The callback that takes the measures at the right moments, and hands them to the loggers."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import lightning.pytorch as pl
import torch
from torch import Tensor

from rl_lightning.batch import Batch
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.diagnostics import board, measures
from rl_lightning.core.loop import lightning_internals, statistics
from rl_lightning.core.loop.dataset import Round
from rl_lightning.core.update.updater import Updater
from rl_lightning.devices import download
from rl_lightning.errors import warn
from rl_lightning.memory import Memory
from rl_lightning.networks import Head, NetworkPolicy
from rl_lightning.networks.carrying_policy import CarryingPolicy
from rl_lightning.networks.policy import in_evaluation_mode

# Measures are left out while they have taken more than these shares of training's time, and some seconds on top.
_SHARE_WITHIN_EPOCHS, _SHARE_AFTER_EPOCHS, _FREE_SECONDS = 0.004, 0.007, 0.02
_RECENT_STEPS = 2048  # whose actions are looked at
Measured = dict[str, Tensor | None]


class Diagnostics(pl.Callback):
    """Logs what explains a run, from rank 0. Every `fit` that has a logger gets one, unless it is given one.

    It changes no result. If a measure fails, as it may on a network that the library does not know, training goes on.
    """

    def __init__(self, measure: bool = True, histograms: bool = True) -> None:
        """
        Args:
            measure: Try the networks on recent data, for scalars such as `train/std` and `train/dead_units`.
            histograms: Write histograms of actions, advantages and weights to TensorBoard after each epoch.
        """
        self.measure, self.histograms = measure, histograms
        self._failed: set[str] = set()

    @classmethod
    def join(cls, trainer: pl.Trainer) -> None:
        """Put one first among the Trainer's callbacks, so that the others can monitor what it logs."""
        callbacks = vars(trainer)["callbacks"]
        if trainer.loggers and not any(isinstance(each, cls) for each in callbacks):
            callbacks.insert(0, cls())

    def setup(self, trainer: pl.Trainer, agent: Any, stage: str) -> None:
        self._active = stage == "fit" and trainer.is_global_zero and bool(trainer.loggers)
        self._has_looked_closely = self._measures_epoch = False
        for logger in agent.boards if self._active else ():
            lightning_internals.drop_placeholder_metric(logger)

    def on_train_start(self, trainer: pl.Trainer, agent: Any) -> None:
        self._first_step = agent.num_timesteps
        self._spent, self._laid_out = 0.0, set[str]()
        if self._active:
            given = {key: value for key, value in (agent.run.config or {}).items() if key != "command"}
            seed = {"seed_everything": int(os.environ["PL_GLOBAL_SEED"])} if "PL_GLOBAL_SEED" in os.environ else {}
            model = {"class_path": type(agent).__name__, "init_args": dict(agent.hparams)}
            for logger in agent.boards:
                with self._guarded("The settings"):
                    board.write_settings(logger, {"model": model} | seed | given, agent.num_timesteps)

    def _can_afford(self, agent: Any, share: float) -> bool:
        seconds = agent.run.statistics.seconds
        return self._spent <= _FREE_SECONDS + share * (seconds["rounds"] + seconds["evaluating"] + seconds["saving"])

    @contextmanager
    def _charged(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._spent += time.thread_time() - start

    def on_train_batch_end(self, trainer: pl.Trainer, agent: Any, outputs: Any, batch: Round, index: int) -> None:
        if not self._active or agent.run.statistics.flushed_at != agent.num_timesteps:
            return
        self._measures_epoch = trainer.should_stop or (
            trainer.is_last_batch and self._can_afford(agent, _SHARE_AFTER_EPOCHS)
        )
        # A run that fails within its first epoch should leave the costlier measures too.
        closely = self._measures_epoch or (batch.latest is not None and not self._has_looked_closely)
        self._has_looked_closely |= batch.latest is not None
        latest = batch.latest if isinstance(batch.latest, Batch) else Batch()
        if closely or self._can_afford(agent, _SHARE_WITHIN_EPOCHS):
            with self._charged():
                if self.measure:
                    self._write(trainer, agent, self._measures(agent, latest, closely))
                if self.histograms and self._measures_epoch and agent.boards:
                    with self._guarded("Histograms"):
                        self._write_histograms(agent, latest)

    def on_validation_start(self, trainer: pl.Trainer, agent: Any) -> None:
        self._evaluating_since = time.perf_counter()

    def on_validation_end(self, trainer: pl.Trainer, agent: Any) -> None:
        gathered = agent.run.statistics
        gathered.seconds["evaluating"] += time.perf_counter() - self._evaluating_since
        starts, gathered.evaluated = [each.start for each in gathered.evaluated if each.start is not None], []
        if self._measures_epoch and self.measure:
            measured: Measured = {}
            with self._charged(), self._guarded("Predicted values"):
                measured = _value_and_return(agent, Batch.join(starts)) if starts else {}
            if "eval/return" in trainer.callback_metrics:
                measured["eval/reward_threshold"] = _reward_threshold(agent.eval_source().env)
            self._write(trainer, agent, measured)

    def on_train_epoch_start(self, trainer: pl.Trainer, agent: Any) -> None:
        if self._measures_epoch:  # whose checkpoints have been saved only now
            with self._charged():
                self._sum_up(trainer, agent)

    def on_train_end(self, trainer: pl.Trainer, agent: Any) -> None:
        if self._active and self._first_step < agent.num_timesteps:
            self._sum_up(trainer, agent)

    def _sum_up(self, trainer: pl.Trainer, agent: Any) -> None:
        statistics.write(trainer, agent.run.statistics.time_spent(), agent.num_timesteps)
        if not (logged := set(trainer.callback_metrics)) <= self._laid_out:
            self._laid_out |= logged
            for logger in agent.boards:
                board.write_layout(logger, self._laid_out, agent.num_timesteps)

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # such as from a user's own network, head or batch
            if what not in self._failed:
                self._failed.add(what)
                warn(f"{what} cannot be logged, because of {error!r:.200}. Training goes on.")

    def _measures(self, agent: Any, batch: Batch, closely: bool) -> Measured:
        measured: Measured = {}
        with self._guarded("Statistics of the training data"):
            measured |= _of_data(agent, batch, closely)
        if isinstance(agent.policy, NetworkPolicy) and any(isinstance(field, Tensor) for field in batch.values()):
            with self._guarded("Statistics of the networks"):
                measured |= _of_networks(agent, batch, closely)
        return measured

    def _write(self, trainer: pl.Trainer, agent: Any, measured: Measured) -> None:
        found = {name: value for name, value in measured.items() if value is not None}
        numbers = zip(found, map(float, download(list(found.values()))), strict=True)
        if scalars := {name: number for name, number in numbers if number == number}:
            statistics.write(trainer, scalars, agent.num_timesteps)

    def _write_histograms(self, agent: Any, batch: Batch) -> None:
        tensors = {"train/actions": _recent_actions(agent), "train/advantages": batch.get("advantage")}
        for name, weight in agent.named_parameters():
            if weight.requires_grad and weight.ndim > 1:
                tensors[f"weights/{name.removesuffix('.weight')}"] = weight.detach()
        found = {name: tensor.float() for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
        arrays = dict(zip(found, (each.numpy() for each in download(list(found.values()))), strict=True))
        for logger in agent.boards:
            board.write_histograms(logger, arrays, agent.num_timesteps)


@contextmanager
def _unnoticed(agent: Any) -> Iterator[None]:
    """Let networks run without moving their statistics, or any random stream."""
    with torch.no_grad(), in_evaluation_mode(agent), isolated_randomness(agent.device):
        yield


def _recent_actions(agent: Any) -> Tensor | None:
    memory = getattr(agent, "memory", None)
    if not (isinstance(memory, Memory) and memory.count):
        return None
    return torch.as_tensor(memory.latest_actions(max(_RECENT_STEPS // agent.n_envs, 1)))


def _of_data(agent: Any, batch: Batch, closely: bool) -> Measured:
    measured: Measured = {}
    if "value" in batch and "value_target" in batch and getattr(agent, "critic", None) is not None:
        measured["train/explained_variance"] = measures.explained_variance(batch.value, batch.value_target)
    learners = [each for each in agent.device_readers() if isinstance(each, Updater) and each.td_errors]
    for updater in learners:
        name = "train/td_error" if len(learners) == 1 else f"train/td_error/{updater.name}"
        measured[name] = torch.cat([each.flatten() for each in updater.td_errors]).float().abs().mean()
    if (action := _recent_actions(agent)) is not None:
        measured["train/actions_at_bounds"] = measures.share_at_bounds(action, agent.policy.actions)
    if closely and agent.steps_environments:
        measured["train/longest_running_episode"] = torch.tensor(int(agent.run.collector.lengths.max()))
    return measured


def _of_networks(agent: Any, batch: Batch, closely: bool) -> Measured:
    policy, steps = agent.policy, measures.some_steps(batch)
    if not closely:
        if type(policy.head).action_std is Head.action_std:
            return {}
        with _unnoticed(agent):
            return {"train/std": _mean(policy.head.action_std(policy.outputs(steps.observation)))}
    with _unnoticed(agent):
        with measures.watching_units(policy.network) as dead:
            outputs = policy.outputs(steps.observation)
        measured = {"train/std": _mean(policy.head.action_std(outputs)), "train/dead_units/policy": _share(dead)}
        measured["train/input_scale"] = measures.input_scale(policy.preprocess(steps.observation))
        critic = measures.critic_of(agent, policy) if type(policy) in (NetworkPolicy, CarryingPolicy) else None
        if critic is not None and critic is not policy.network:
            with measures.watching_units(critic) as dead:
                measures.predicted_values(critic, policy, steps)
            measured["train/dead_units/critic"] = _share(dead)
    return measured


def _value_and_return(agent: Any, starts: Batch) -> Measured:
    """For the first states of evaluation's episodes. A network that carries a state takes no single steps."""
    policy = agent.policy
    critic = measures.critic_of(agent, policy) if type(policy) is NetworkPolicy else None
    if critic is None or critic.features.state_size:
        return {}
    followed = torch.tensor(starts.pop("discounted_return").mean())
    with _unnoticed(agent):
        predicted = measures.predicted_values(critic, policy, starts.to(agent.device)).mean()
    return {"value/predicted": predicted / agent._value_units.reward_scale, "value/discounted_return": followed}


def _reward_threshold(env: Any) -> Tensor | None:
    spec = gym.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None
    return None if spec is None or spec.reward_threshold is None else torch.tensor(spec.reward_threshold)


def _mean(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.mean()


def _share(flags: list[Tensor]) -> Tensor | None:
    """In the layer that has the most, since one dead layer is enough to cut the rest off."""
    return torch.stack([each.float().mean() for each in flags]).max() if flags else None
