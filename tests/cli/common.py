"""A run of 400 steps in four epochs, for the commands that resume it."""

import shlex

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import weights

TINY = shlex.split(
    "fit --model DQN --model.env CartPole-v1 --model.total_timesteps 400 --model.epoch_timesteps 100 "
    "--model.net_arch [8] --model.eval_episodes 2 --model.compile false --trainer.accelerator cpu"
)
LAST = "run/checkpoints/last.ckpt"


def tiny(*options, folder="run"):
    main([*TINY, *([f"--run_folder={folder}"] if folder else []), *options])


def final(folder="run"):
    return weights(rl.load(f"{folder}/checkpoints/last.ckpt"))


def unbroken(*options):
    tiny(*options, folder="unbroken")
    return final("unbroken")
