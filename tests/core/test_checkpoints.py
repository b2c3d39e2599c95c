import copy
import errno
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import rl_lightning as rl
from tests import toys
from tests.conformance.cases import make
from tests.helpers import assert_same, fit, saved, weights

STEP_LR = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=20, gamma=0.5)


def test_overrides_take_effect_on_resume():
    path = saved(fit(make("DQN", learning_rate=1e-2, lr_scheduler=STEP_LR)))
    optimizer = functools.partial(torch.optim.Adam, weight_decay=0.1)
    agent = fit(rl.load(path, total_timesteps=300, learning_rate=1e-3, optimizer=optimizer))
    group = agent.trainer.optimizers[0].param_groups[0]
    assert (agent.num_timesteps, agent.update.count, group["weight_decay"]) == (300, 69, 0.1)
    assert group["lr"] == pytest.approx(1e-3 / 8)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"net_arch": [5]}, "do not fit"),
        ({"buffer_size": 500}, "buffer_size"),
        ({"n_envs": 4}, "n_envs"),
        ({"init_from": "other.ckpt"}, "only one"),
        ({"device": "cuda:99"}, "not available"),
        ({"optimizer": torch.optim.SGD}, "optimizer Adam"),
        ({"env": "CartPole-v1"}, "observations"),
    ],
)
def test_overrides_that_cannot_work_are_refused(override, message):
    path = saved(fit(make("DQN"), max_steps=10))
    with pytest.raises(rl.Error, match=message):
        fit(rl.load(path, **override))


def test_another_algorithm_is_refused_on_resume_and_taken_by_init_from(caplog):
    source = fit(make("REINFORCE", baseline=False))
    with pytest.raises(rl.CheckpointError, match="holds a REINFORCE, not a PPO"):
        fit(make("PPO"), saved(source))
    assert_same(make("PPO", init_from="agent.ckpt").policy.state_dict(), source.policy.state_dict())
    assert "fit critic" in caplog.text


def test_without_its_memory_a_run_refills_before_learning(caplog):
    agent = fit(make("DQN", save_memory=False), max_steps=32)
    resumed = fit(rl.load(saved(agent)))
    assert "holds no memory" in caplog.text
    assert resumed.update.count == (256 - 2 * 24) // 4


def test_weights_only_checkpoints_act_but_do_not_resume():
    agent = fit(make("PPO"), max_steps=2)
    agent.trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert_same(weights(rl.load("weights.ckpt")), weights(agent))
    with pytest.raises(rl.CheckpointError, match="init_from"):
        fit(make("PPO"), "weights.ckpt")


def test_what_a_file_cannot_hold_is_asked_for_only_when_needed():
    path = saved(fit(make("PPO", env=lambda: toys.Guess())))
    assert rl.load(path).act([1, 0]) in (0, 1)
    with pytest.raises(rl.SettingError, match=r"env=\.\.\."):
        rl.load(path).evaluate()
    assert len(rl.load(path, env=toys.Guess).evaluate(2)["returns"]) == 2


def test_numpy_rates_are_saved_and_an_agent_can_be_copied_during_fit():
    copies = []
    scheduler = functools.partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda i: np.cos(i / 100))
    copier = LambdaCallback(on_train_epoch_end=lambda _, agent: copies.append(copy.deepcopy(agent)))
    agent = fit(make("DQN", learning_rate=1e-3, lr_scheduler=scheduler), callbacks=[copier])
    assert [each.num_timesteps for each in copies] == [96, 192, 256]
    assert_same(weights(rl.load(saved(agent))), weights(copies[-1]))


def test_arrays_among_settings_survive():
    path = saved(fit(make("PPO", env=toys.Guess, env_kwargs={"end": np.array(0.5)})))
    assert rl.load(path, trust=True).hparams.env_kwargs == {"end": np.array(0.5)}


@pytest.mark.parametrize(
    "change",
    [
        {"env": "stranger:Task-v0"},
        {"wrappers": ["stranger.wrap"]},
        {"network": {"class_path": "stranger.Net"}},
        {"optimizer": {"class_path": "torch.load"}},
        {"network": {"class_path": "rl_lightning.core.store.checkpoints.Path"}},
        {"network": {"class_path": "rl_lightning.networks.Recurrent", "init_args": {"encoder": "stranger.Net"}}},
    ],
)
def test_load_imports_nothing_foreign_without_trust(change, monkeypatch):
    Path("stranger.py").write_text("")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(saved(fit(make("PPO"), max_steps=1)))
    checkpoint["rl_lightning"]["settings"].update(change)
    torch.save(checkpoint, "changed.ckpt")
    with pytest.raises(rl.CheckpointError, match="trust=True"):
        rl.load("changed.ckpt")
    assert "stranger" not in sys.modules


def test_bad_files_are_named():
    path = Path(saved(fit(make("PPO"), max_steps=1)))
    Path("cut.ckpt").write_bytes(path.read_bytes()[:5000])
    torch.save({"state_dict": {}}, "other.ckpt")
    torch.save({"rl_lightning": {"format_version": 99}}, "newer.ckpt")
    for name, message in {
        "cut": "cut short",
        "other": "not a checkpoint",
        "newer": "format 99",
        "absent": "no checkpoint",
    }.items():
        with pytest.raises(rl.CheckpointError, match=message):
            rl.load(f"{name}.ckpt")


def test_a_full_disk_leaves_the_old_file(monkeypatch):
    agent = fit(make("PPO"), max_steps=1)
    before = Path(saved(agent)).read_bytes()

    def fail(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(rl.CheckpointError, match="No space left"):
        saved(agent)
    assert [file.read_bytes() for file in Path().iterdir()] == [before]


@pytest.mark.parametrize("what", ["observation", "reward", "loss"])
def test_a_non_finite_value_is_named_and_the_last_checkpoint_stays(what):
    faulty = {} if what == "loss" else {"env": "toys/Faulty-v0", "env_kwargs": {"what": what, "after": 60}}
    agent = make("DQN", **faulty, eval_episodes=0)
    if what == "loss":
        agent.update.loss = lambda batch: {k: v / (agent.num_timesteps < 120) for k, v in agent.loss(batch).items()}
    with pytest.raises(rl.TrainingError, match=f"At step 120: .*{what}"):
        fit(agent, callbacks=[ModelCheckpoint(".", filename="good")])
    assert rl.load("good.ckpt").num_timesteps == 96


@pytest.mark.parametrize("name", ["DQN", "PPO", "CMAE"])
def test_save_works_before_during_and_after_fit_and_after_loading(name):
    unbroken = weights(fit(make(name)))
    agent = make(name)
    agent.save("new/before.ckpt")

    def during(trainer, agent, *args):
        if trainer.global_step == 4:
            agent.save("during.ckpt")

    fit(agent, max_steps=6, callbacks=[LambdaCallback(on_train_batch_end=during)]).save("after.ckpt")
    assert_same(weights(rl.load("new/before.ckpt", trust=True)), weights(make(name)))
    rl.load("after.ckpt", trust=True).save("after.ckpt")
    for path in ("during.ckpt", "after.ckpt"):
        assert_same(weights(fit(make(name, seed=1), path)), unbroken)
    assert fit(make(name), "new/before.ckpt").finished


def test_the_calls_of_stable_baselines3_are_answered_with_this_librarys():
    agent = make("PPO")
    with pytest.raises(rl.SettingError, match=r"agent\.act\(observation\)"):
        agent.predict([0, 0], deterministic=True)
    with pytest.raises(rl.SettingError, match=r"Trainer\(\)\.fit\(agent\)"):
        agent.learn(1000)
