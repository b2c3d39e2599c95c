"""Runs that a launcher starts, and starts again with the same command."""

import os
import shlex
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml

import rl_lightning as rl
from rl_lightning.cli import main
from rl_lightning.cli.folders import Folder
from tests.helpers import assert_same, finish, start, weights

TINY = shlex.split(
    "fit --model DQN --model.env tests.toys:toys/Guess-v0 --model.total_timesteps 400 --model.epoch_timesteps 200 "
    "--model.net_arch [8] --model.eval_episodes 2 --trainer.accelerator cpu"
)
LAST = "run/checkpoints/last.ckpt"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def under_torchrun(*options):
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [start(*launch, f"--node-rank={node}", "-m", "rl_lightning", *options) for node in (0, 1)]


def under_srun(*options):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "test", "SLURM_LOCALID": "0", "SLURM_NODELIST": "127.0.0.1"}
    job |= {"MASTER_PORT": str(free_port())}
    return [start("-m", "rl_lightning", *options, env=job | {"SLURM_PROCID": n, "SLURM_NODEID": n}) for n in "01"]


def test_two_nodes_train_and_one_goes_on_and_says_what_was_not_restored(caplog, capsys):
    options = [*TINY, "--trainer.num_nodes=2", "--run_folder=run"]
    outputs = [finish(node) for node in under_torchrun(*options, "--trainer.max_epochs=1")]
    assert "Trained for 200 steps" in outputs[0]
    outputs = [finish(node) for node in under_srun(*options, "--trainer.max_epochs=-1")]
    assert all(text in outputs[0] for text in ("Going on from step 200", "Trained for 400 steps"))
    assert "not exactly" not in outputs[0]
    assert [path.name for path in Path().iterdir()] == ["run"]
    first, second = torch.load(LAST)["rl_lightning"]["training"]["ranks"]
    assert first["rng"] != second["rng"]
    with pytest.raises(SystemExit, match="2"):
        main([*TINY, "--run_folder=run", "--model.total_timesteps=500"])
    assert "--trainer.num_nodes 1" in capsys.readouterr().err
    main([*TINY, "--run_folder=run", "--model.total_timesteps=500", "--trainer.num_nodes=1"])
    assert "had 2 rank(s) and has 1, so the memory, episodes and random streams of 1 were not restored" in caplog.text
    assert rl.load(LAST, trust=True).num_timesteps == 500


def test_a_launcher_with_other_numbers_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(SystemExit, match="2"):
        main(TINY)
    assert "started 4 processes, and the Trainer expects 1" in capsys.readouterr().err


def test_a_run_folder_goes_on_with_its_run_and_its_prerequisite(capsys):
    first = {"env": "rl_lightning/Loan-v0", "expert": {"class_path": "rl_lightning.imitation.LoanExpert"}}
    model = {"class_path": "BC", "init_args": first | {"net_arch": [5], "expert_episodes": 3, "total_timesteps": 128}}
    Path("clone.yaml").write_text(yaml.safe_dump({"model": model}))
    options = shlex.split("fit --config ppo/loan --model.init_from preset:clone.yaml --model.total_timesteps 2000")
    main([*options, "--run_folder=whole"])
    for limit in (1, -1, -1):
        main([*options, "--run_folder=run", f"--trainer.max_steps={limit}"])
    assert "The budget is spent after 2,048" in capsys.readouterr().out.splitlines()[-1]
    assert_same(weights(rl.load(LAST)), weights(rl.load(LAST.replace("run", "whole"))))
    assert "run_folder" not in yaml.safe_load(Path("run/config.yaml").read_text())


def test_a_run_folder_loses_nothing_and_trusts_only_what_is_named_again(capsys):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main([*TINY, "--run_folder=mine"])
    assert [(path.name, path.read_text()) for path in Path("mine").iterdir()] == [("config.yaml", "mine")]
    main([*TINY, "--run_folder=run"])
    with pytest.raises(SystemExit, match="1"):
        main(["fit", "--run_folder=run"])
    assert "--trust" in capsys.readouterr().err
    best = Path("run/checkpoints/best.ckpt").read_bytes()
    Path(LAST).unlink()
    main([*TINY, "--run_folder=run", "--seed_everything=1"])
    assert [path.read_bytes() for path in Path("run/checkpoints").glob("best-*.ckpt")] == [best]


class Overtaken(gym.Wrapper):
    """While a new job's ranks start, the old job saves for the last time: the file `later.ckpt` takes its place."""

    def __init__(self, env):
        super().__init__(env)
        if os.path.exists("later.ckpt"):
            Path(f"looked{os.environ['SLURM_PROCID']}").touch()
            while len(list(Path().glob("looked*"))) < 2:
                time.sleep(0.05)
            with suppress(FileNotFoundError):
                os.replace("later.ckpt", LAST)


def test_a_launchers_ranks_are_refused_together_and_start_again_together():
    options = [*TINY, "--run_folder=run", f"--model.wrappers=[{__name__}.Overtaken]"]
    main([*options, "--trainer.max_steps=10"])
    shutil.copy(LAST, "earlier.ckpt")
    main([*options, "--trainer.max_steps=20"])
    options += ["--trainer.num_nodes=2", "--trainer.max_steps=-1"]
    holder = Folder("run")
    holder.open()
    assert all(f"in use by process {os.getpid()}" in finish(node, 1, 120) for node in under_srun(*options))
    holder.close()
    os.replace(LAST, "later.ckpt")
    os.replace("earlier.ckpt", LAST)
    outputs = [finish(node, timeout=120) for node in under_srun(*options)]
    assert all(text in outputs[0] for text in ("Going on from step 80 ", "Trained for 40"))
