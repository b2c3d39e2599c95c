"""Which of `init_from`'s settings come along on the command line, where the parser fills in every default."""

from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import fit, saved

SMALL = {"env": "CartPole-v1", "total_timesteps": 20, "buffer_size": 100, "eval_episodes": 0}
FIT = ["fit", "--config=new.yaml", "--trainer.accelerator=cpu"]


@pytest.fixture(autouse=True)
def start(seeded_and_in_a_scratch_folder):
    saved(fit(rl.DQN(**SMALL, net_arch=[4], normalize_observations=True, clip_obs=5.0)), "start.ckpt")


def write(top=(), **given):
    model = {"class_path": "DQN", "init_args": SMALL | {"init_from": "start.ckpt"} | given}
    Path("new.yaml").write_text(yaml.safe_dump({"model": model, **dict(top)}))


def clip_obs(*options):
    folder = f"run{len(list(Path().glob('run*')))}"
    main([*options, f"--run_folder={folder}"])
    return rl.load(f"{folder}/checkpoints/last.ckpt").clip_obs


@pytest.mark.parametrize(
    ("top", "given", "typed", "found"),
    [
        ({}, {}, [], 5),
        ({}, {}, ["--model.clip_obs=10"], 10),
        ({}, {"clip_obs": 10.0}, [], 10),
        ({"format_version": 1}, {"clip_obs": 10.0, "normalize_observations": False}, [], 5),
        ({"format_version": 1}, {"clip_obs": 10.0}, ["--model.clip_obs=10"], 10),
        ({"format_version": 1}, {"clip_obs": 7.0}, [], 7),
    ],
)
def test_a_given_setting_wins_and_the_runs_config_repeats_it(top, given, typed, found):
    write(top, **given)
    assert clip_obs(*FIT, *typed) == found
    assert clip_obs("fit", "--config=run0/config.yaml") == found


def test_a_printed_config_means_what_its_options_did(capsys):
    write()
    with pytest.raises(SystemExit):
        main([*FIT, "--print_config"])
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert clip_obs("fit", "--config=printed.yaml") == 5


def test_agents_also_work_in_a_users_own_lightning_cli(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    args = ["--model=rl_lightning.SAC", "--model.env=Pendulum-v1", "--model.critic_net_arch=[3]", "--model.tau=0.5"]
    agent = LightningCLI(rl.Agent, subclass_mode_model=True, run=False, args=args).model
    assert (agent.critic_net_arch, agent.tau, agent.hparams.gamma) == ([3], 0.5, 0.99)
