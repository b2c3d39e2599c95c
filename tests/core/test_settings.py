import functools
import sys
from datetime import timedelta
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
import torch

import rl_lightning as rl
from tests.helpers import fit, saved


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1, not 1.5"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"total_timesteps": 10.5}, "total_timesteps"),
        ({"learning_rate": [1, 2, 3]}, r"\[start, end\]"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"net_arch": {"pi": [4]}}, "net_arch must be a list"),
        ({"lerning_rate": 1}, "Did you mean learning_rate"),
        ({"env": "CartPol-v1"}, "CartPole"),
        ({"env": gym.make("CartPole-v1")}, "lambda"),
        ({"env_kwargs": {"wind": 1}}, "wind"),
        ({"network": torch.nn.Linear(9, 9)}, r"fails on a batch .*\[2, 4\]"),
        ({"optimizer": functools.partial(torch.optim.Adam, lr=0.5)}, "set learning_rate"),
        ({"optimizer": functools.partial(torch.optim.Adam, lr=1e-3)}, "set learning_rate"),
        ({"env": "my.Task"}, "class_path"),
        ({"memory": {"n_steps": 0}}, "n_steps"),
        ({"buffer_size": 10**11}, r"would take [\d,.]+ GB"),
        ({"init_from": "absent.ckpt"}, "no checkpoint file"),
        ({"cuda_graphs": True}, "CUDA device"),
    ],
)
def test_wrong_settings_are_refused_before_a_folder_is_made(settings, message):
    with pytest.raises(rl.Error, match=message):
        L.Trainer(accelerator="cpu").fit(rl.DQN(**{"env": "CartPole-v1", **settings}))
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_clip_val": 1}, "max_grad_norm"),
        ({"val_check_interval": 5}, "epoch_timesteps"),
        ({"precision": "64-true"}, "bf16-mixed"),
        ({"callbacks": [L.pytorch.callbacks.ModelCheckpoint(train_time_interval=timedelta(1))]}, "every_n_epochs"),
    ],
)
def test_trainer_settings_that_would_not_work_are_refused(options, message):
    with pytest.raises(rl.SettingError, match=message):
        fit(rl.DQN("CartPole-v1"), **options)


def test_counts_may_be_written_as_floats_and_defaults_are_recorded():
    agent = rl.TD3("Pendulum-v1", total_timesteps=1e5)
    assert repr(agent.total_timesteps) == "100000"
    assert (agent.hparams.learning_rate, agent.hparams.policy_delay, agent.hparams.env) == (1e-3, 2, "Pendulum-v1")


def test_what_a_subclass_passes_on_is_checked_and_survives_loading():
    class Own(rl.DQN):
        def __init__(self, env, discount=0.5, **kwargs):
            kwargs.setdefault("batch_size", 7)
            super().__init__(env, gamma=discount, learning_rate=[1e-3, 0], activation=torch.nn.Tanh, **kwargs)

    agent = fit(Own("CartPole-v1", total_timesteps=120))
    loaded = Own.load_from_checkpoint(saved(agent))
    assert (loaded.gamma, loaded.batch_size, loaded.activation) == (0.5, 7, "tanh")
    assert agent.trainer.optimizers[0].param_groups[0]["lr"] == 0
    with pytest.raises(rl.SettingError, match="gamma"):
        Own("CartPole-v1", discount=2)


def test_habits_from_other_libraries_get_advice():
    with pytest.raises(rl.SettingError, match="Trainer"):
        rl.PPO("CartPole-v1").learn(1000)
    with pytest.warns(UserWarning, match="normalize_observations"):
        rl.PPO("CartPole-v1", wrappers=[gym.wrappers.NormalizeObservation])


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(rl.SettingError, match=r'pip install "\.\[minigrid\]"'):
        rl.PPO("MiniGrid-Absent-v0")
