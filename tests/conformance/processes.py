"""Run as a program: trains every case in a process of its own, or in two, and saves each rank's outcome."""

import gc
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.batch import named_leaves
from tests import toys
from tests.conformance.cases import CASES, make
from tests.helpers import trainer, weights
from tests.replaying import replay_kernels

STOP_AFTER_ROUNDS = 5
MIXED_ON_TWO_RANKS = ("DQN", "PPO", "SAC", "BC", "GAIL", "Teleporter", "CMAE", "BMPS")  # one of each kind
COMPILED_ON_TWO_RANKS = ("TD3", "PPO")  # the first as native code


class Witness(L.Callback):
    """Notes the first observations. With `stop`, it sends the last rank alone a SIGTERM in the middle of an epoch."""

    def __init__(self, stop=False):
        self.stop, self.first = stop, None

    def on_train_start(self, trainer, agent):
        collector = agent.run.open()
        first = collector.observation
        if isinstance(agent, rl.BMPS):  # in these two, what differs is hidden
            first = agent._instances[1][:2]
        elif isinstance(agent, rl.LearnedSearch):
            first = np.array([env.unwrapped.searched.costs for env in collector.env.envs])
        self.first = torch.tensor(np.hstack([leaf.reshape(2, -1) for leaf in named_leaves(first).values()]))

    def on_train_batch_start(self, trainer, agent, *args):
        if self.stop and trainer.global_step + 1 == STOP_AFTER_ROUNDS and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)


def uneven_episodes(case):
    """Settings under which rank 1 never ends a training episode of the toy task."""
    end = 0.5 if os.environ.get("LOCAL_RANK", "0") == "0" else 0.0
    return {
        "env": lambda end=end, **kwargs: toys.Guess(end=end, **kwargs),
        "eval_env": lambda **kwargs: gym.make("toys/Guess-v0", **kwargs),
        "eval_env_kwargs": case.settings.get("env_kwargs", {}),
    }


def main(folder, devices, accelerator, phase):
    def run(name, label, ckpt_path=None, precision="32-true", **settings):
        agent, witness = make(name, seed=int(ckpt_path is not None), **settings), Witness(label == "stopped")
        saver = L.pytorch.callbacks.ModelCheckpoint(folder / f"{name}-{label}", monitor="eval/return", mode="max")
        strategy = "ddp" if devices > 1 else "auto"
        fitter = trainer(
            default_root_dir=folder,
            devices=devices,
            strategy=strategy,
            accelerator=accelerator,
            callbacks=[witness, saver],
            precision=precision,
        )
        status = None
        try:
            fitter.fit(agent, ckpt_path=ckpt_path)
        except SystemExit as stop:
            status = stop.code
        compiled = [updater.compiled is not None for updater in getattr(agent, "updaters", [])]
        outcome = {"weights": weights(agent), "first": witness.first, "status": status, "compiled": compiled}
        torch.save({**outcome, "rounds": fitter.global_step}, folder / f"{name}-{label}-{fitter.global_rank}.pt")

    for name, case in CASES.items():
        if phase == "first":
            run(name, "unbroken")
            run(name, "stopped")
        elif phase == "second":
            run(name, "resumed", next((folder / f"{name}-stopped").glob("interrupted-*.ckpt")))
        if phase == "second" and devices > 1:
            if case.plays_toy_task:
                run(name, "uneven", **uneven_episodes(case))
            if name in MIXED_ON_TWO_RANKS:
                run(name, "bf16", precision="bf16-mixed")
            if name in COMPILED_ON_TWO_RANKS:
                with pytest.MonkeyPatch.context() as monkeypatch:
                    if name != COMPILED_ON_TWO_RANKS[0]:
                        replay_kernels(monkeypatch)
                    run(name, "compiled", compile=True)


if __name__ == "__main__":
    gc.freeze()
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4])
