"""Refuses, before the first step, what an agent cannot do on a given Trainer and machine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, SpikeDetection, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from rl_lightning.batch import Batch
from rl_lightning.core.loop import lightning_internals
from rl_lightning.devices import CPU, free_bytes
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import is_url
from rl_lightning.memory import Memory
from rl_lightning.networks import Policy
from rl_lightning.ranks import Ranks

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_MULTIPLICATIONS_THAT_REPAY_A_DEVICE = 2**23  # in a forward pass. Such an update takes one core about a millisecond.
_REFUSED = {
    LearningRateFinder: "Tuner.lr_find and LearningRateFinder judge a rate by the loss, which says little where the "
    "data follow the policy. Use rl-lightning sweep --search learning_rate=1e-5:1e-2:log.",
    BatchSizeFinder: "Tuner.scale_batch_size and BatchSizeFinder cannot resize an agent's batches. Set batch_size.",
    SpikeDetection: "SpikeDetection needs one loss for each batch of the Trainer, and a round has many. An agent stops "
    "by itself at a loss that is not finite, and max_grad_norm limits a spike.",
}


def check_trainer(trainer: Trainer) -> None:
    """Refuse Trainer settings that would be ignored, or would break the run."""
    if not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy) or "DeepSpeed" in str(trainer.strategy):
        raise SettingError(f'{type(trainer.strategy).__name__} is not supported. Use strategy="ddp".')
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    launched = cluster is None or cluster.creates_processes_externally or "MASTER_ADDR" in os.environ
    if trainer.num_nodes > 1 and not launched:
        raise SettingError(
            f"num_nodes is {trainer.num_nodes}, so the run would wait for other machines. Start it with torchrun or "
            "srun, or train here alone with --trainer.num_nodes 1."
        )
    if trainer.precision not in _PRECISIONS:
        raise SettingError(f"precision {trainer.precision!r} is not supported. Use one of {', '.join(_PRECISIONS)}.")
    if trainer.gradient_clip_val:
        raise SettingError("The Trainer's gradient_clip_val does not apply to agents. Set the agent's max_grad_norm.")
    if trainer.accumulate_grad_batches != 1:
        raise SettingError("The Trainer's accumulate_grad_batches does not apply to agents. Raise batch_size instead.")
    if repr(trainer.val_check_interval) != "1.0" or trainer.check_val_every_n_epoch is None:
        raise SettingError(
            "Evaluation is spaced in environment steps. Set the agent's epoch_timesteps, and leave the Trainer's "
            "val_check_interval and check_val_every_n_epoch."
        )
    if lightning_internals.saves_by_time(trainer):
        raise SettingError(
            "Lightning ignores ModelCheckpoint's train_time_interval under manual optimisation. "
            "Use every_n_epochs, or every_n_train_steps, which counts rounds."
        )


def check_callbacks(trainer: Trainer, chosen: Mapping[str, Any]) -> None:
    """Refuse those of Lightning's callbacks and loggers that would fail later, or do nothing. `chosen` are settings."""
    callbacks = vars(trainer)["callbacks"]
    for callback in list(callbacks):
        if advice := next((text for kind, text in _REFUSED.items() if isinstance(callback, kind)), None):
            if isinstance(callback, LearningRateFinder | BatchSizeFinder):
                callbacks.remove(callback)  # which the Tuner does only after a success
            raise SettingError(advice)
        if isinstance(callback, StochasticWeightAveraging):
            rates = set(lightning_internals.averaging_rates(callback))
            if chosen.get("lr_scheduler") is not None or [*rates] != [chosen.get("learning_rate")]:
                raise SettingError(
                    "StochasticWeightAveraging cannot change an agent's learning rate. Give swa_lrs and a constant "
                    "learning_rate the same value, or use EMAWeightAveraging."
                )
    savers = [each for each in trainer.checkpoint_callbacks if hasattr(each, "dirpath")]
    if any(is_url(getattr(each, "dirpath", None) or trainer.default_root_dir) for each in savers):
        refuse_log_model(trainer)


def refuse_log_model(trainer: Trainer) -> None:
    """For a run whose checkpoints are in a bucket, where Lightning's loggers would find none and say nothing."""
    for logger in filter(lightning_internals.logs_models, trainer.loggers):
        raise SettingError(f"{type(logger).__name__}'s log_model takes only local checkpoints. Leave it out.")


def advise_on_device(agent: nn.Module, rows: int, trainer: Trainer) -> None:
    """Say so if the CPU is likely to make an update of that many rows sooner than it could hand it to the device."""
    kind, weights = trainer.strategy.root_device.type, [each for each in agent.parameters() if each.requires_grad]
    convolves = any(weight.ndim > 3 for weight in weights)
    repays = convolves or rows * sum(weight.numel() for weight in weights) >= _MULTIPLICATIONS_THAT_REPAY_A_DEVICE
    if kind != "cpu" and trainer.is_global_zero and not repays:
        warn(
            f"{type(agent).__name__} has too little to compute here for {kind} to help. It is likely to be "
            'faster with Trainer(accelerator="cpu"), or --trainer.accelerator cpu.'
        )


def check_memories(
    memories: list[Memory], policy: Policy, n_envs: int, trainer: Trainer, in_tensors: bool, others: int = 2
) -> int:
    """`check_memory` for those in RAM. Returns the bytes of those on the device, which with `in_tensors` are all.

    A step has that many `others`, numbers besides its observations and its action.
    """
    observation = policy.observations.zeros(n_envs, *filter(None, [policy.history]))
    action = policy.actions.random(n_envs, np.random.default_rng(0))
    step = Batch(observation=observation, action=action, others=np.zeros((n_envs, others), np.float32))
    device, in_ram, on_device = trainer.strategy.root_device, 0, 0
    for memory in memories:
        nbytes = memory.nbytes(step.to(CPU) if in_tensors else step)
        if device.type != "cpu" and (in_tensors or memory.on_device):
            on_device += nbytes
        else:
            in_ram += nbytes
    check_memory(in_ram, trainer.num_devices)
    return on_device


def check_device_memory(nbytes: int, ranks: Ranks) -> None:
    """Refuse on all ranks, since their devices may differ in what is free. Every rank must call it."""
    if nbytes:
        free, device = min(ranks.gather((free_bytes(ranks.device), str(ranks.device))))
        if nbytes > free:
            raise SettingError(
                f"The memory would take {nbytes / 1e9:,.1f} GB when full, and {device} has {free / 1e9:,.1f} GB free. "
                "Lower buffer_size (for an on-policy agent, n_steps or n_envs), or do without on_device."
            )


def check_memory(nbytes: int, copies: int) -> None:
    """Refuse memories that would not fit once full. There are `copies` ranks on this machine."""
    limit = psutil.virtual_memory().total
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(file).is_file() and (text := Path(file).read_text().strip()).isdigit():
            limit = min(limit, int(text))
    if nbytes * copies > limit:
        raise SettingError(
            f"The memory would take {nbytes * copies / 1e9:,.1f} GB when full, and this machine has "
            f"{limit / 1e9:,.1f} GB of RAM. Lower buffer_size (for an on-policy agent, n_steps or n_envs)."
        )
