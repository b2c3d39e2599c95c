import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch

from rl_lightning.batch import map_leaves

ROOT = Path(__file__).parents[1]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def trainer(**options):
    saves = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in options.get("callbacks", []))
    return L.Trainer(**{**QUIET, "enable_checkpointing": saves, **options})


def fit(agent, ckpt_path=None, **options):
    trainer(**options).fit(agent, ckpt_path=ckpt_path)
    return agent


def saved(agent, path="agent.ckpt"):
    agent.trainer.save_checkpoint(path, weights_only=False)
    return path


def weights(agent):
    return map_leaves(lambda tensor: tensor.detach().cpu().clone(), agent.state_dict())


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


def start(*args, **options):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, **options.pop("env", {})}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def python(*args, status=0, **options):
    return finish(start(*args, **options), status)
