"""What a run reports: gathered cheaply as it goes, and written a few times in each epoch."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from rl_lightning.core.collect import Episode
from rl_lightning.core.loop import lightning_internals


def episode_sums(episodes: list[Episode]) -> list[float]:
    """What the means are made from, starting with the number of episodes."""
    rows = [
        (1, e.total_reward, e.length, bool(e.success), e.success is not None, e.received, e.wrapped_reward is not None)
        for e in episodes
    ]
    return [sum(column) for column in zip(*rows, strict=True)] or [0] * 7


def _means(sums: np.ndarray) -> dict[str, float]:
    count, total_reward, length, successes, reported, received, wrapped = sums.tolist()
    means = {"return": total_reward, "length": length, **({"success": successes} if reported else {})}
    means |= {"wrapped_return": received} if wrapped else {}
    return {name: total / count for name, total in means.items()} if count else {}


class Statistics:
    """Means of the values recorded since the last `flush`."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict([0.0, 0].copy)  # a total and a count
        self.evaluated: list[Episode] = []  # this rank's episodes of the latest evaluation
        self.start(0)

    def start(self, timesteps: int) -> None:
        self.episode_sums = np.array(episode_sums([]), np.float64)  # of all ranks
        self.flushed_at = timesteps
        self._started = self._flush_time = time.perf_counter()
        self.seconds = dict.fromkeys(("rounds", "collecting", "evaluating", "saving"), 0.0)  # rounds include collecting

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Add the time within to `seconds`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - start

    def time_spent(self) -> dict[str, float]:
        """The seconds of each activity since `start`, as scalars."""
        seconds = dict(self.seconds)
        seconds["updating"] = max(seconds.pop("rounds") - seconds["collecting"], 0)
        return {f"time/{activity}_seconds": total for activity, total in seconds.items()}

    def record(self, name: str, value: float, count: int = 1) -> None:
        """Add a value, or the sum of `count` of them, to the mean that is logged under `name`."""
        entry = self._sums[name]
        entry[0] += value
        entry[1] += count

    def flush(self, timesteps: int, episodes: list[Episode]) -> dict[str, float]:
        """The scalars to write. `episodes` are this rank's."""
        for episode in episodes:
            for name, value in episode.metrics.items():
                if name not in ("return", "length", "wrapped_return") and (
                    name != "success" or episode.success is None
                ):
                    self.record(f"train/{name}", value)
        scalars = {f"train/{name}": value for name, value in _means(self.episode_sums).items()}
        scalars |= {name: float(total / count) for name, (total, count) in self._sums.items() if count}
        now = time.perf_counter()
        scalars["time/steps_per_second"] = (timesteps - self.flushed_at) / (now - self._flush_time)
        scalars["time/elapsed_seconds"] = now - self._started
        self.episode_sums[:] = 0
        self._sums.clear()
        episodes.clear()
        self.flushed_at, self._flush_time = timesteps, now
        return scalars


def write(trainer: Trainer, scalars: dict[str, float], step: int) -> None:
    """Send scalars to monitors and loggers. `self.log` costs half a millisecond a call, and plots against batches."""
    trainer.callback_metrics.update(zip(scalars, torch.tensor(list(scalars.values())), strict=True))
    trainer.progress_bar_metrics.update(
        {key: scalars[key] for key in scalars if key.endswith(("/return", "eval/value"))}
    )
    for logger in trainer.loggers:
        if trainer.is_global_zero and lightning_internals.writes_plain_events(logger):
            _write_one_event(logger, scalars, step)
        else:
            logger.log_metrics(scalars, step=step)


def _write_one_event(logger: Any, scalars: dict[str, float], step: int) -> None:
    """`log_metrics` writes an event for each scalar, which slows the quickest runs by several percent."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
    lightning_internals.events_of(logger).add_summary(Summary(value=values), step)


def name_algorithm(trainer: Trainer, name: str) -> None:
    """Put the name into hparams.yaml, by which `report` tells runs from Python apart."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.hparams["algorithm"] = name
        elif isinstance(logger, CSVLogger):
            logger.log_hyperparams({"algorithm": name})
