"""Refuses, before the first step, what an agent cannot do on a given Trainer and machine."""

import os
from pathlib import Path

import numpy as np
import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from rl_lightning.batch import Batch
from rl_lightning.core.loop.lightning_internals import saves_by_time
from rl_lightning.errors import SettingError
from rl_lightning.memory import Memory
from rl_lightning.networks import Policy

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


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
    if saves_by_time(trainer):
        raise SettingError(
            "Lightning ignores ModelCheckpoint's train_time_interval under manual optimisation. "
            "Use every_n_epochs, or every_n_train_steps, which counts rounds."
        )


def check_memories(memories: list[Memory], policy: Policy, n_envs: int, trainer: Trainer) -> None:
    """`check_memory` for those of an agent's memories that lie in RAM."""
    observation = policy.observations.zeros(n_envs, *filter(None, [policy.history]))
    action = policy.actions.random(n_envs, np.random.default_rng(0))
    step = Batch(observation=observation, action=action, reward_and_flags=np.zeros((n_envs, 2), np.float32))
    on_cpu = trainer.strategy.root_device.type == "cpu"
    in_ram = [memory for memory in memories if on_cpu or not getattr(memory, "on_device", False)]
    check_memory(sum(memory.nbytes(step) for memory in in_ram), trainer.num_devices)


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
