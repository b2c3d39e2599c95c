import functools

import numpy as np
import pytest
import torch
import torch._inductor.config
from gymnasium import spaces
from torch import nn, optim

import rl_lightning as rl
from rl_lightning.core.update import updater
from rl_lightning.core.update.update_rules import RULES
from tests import toys
from tests.conformance.cases import make
from tests.helpers import assert_same, fit, saved, weights


@pytest.mark.parametrize(
    "build",
    [
        optim.Adam,
        functools.partial(optim.Adam, weight_decay=0.1, amsgrad=True),
        functools.partial(optim.AdamW, weight_decay=0.3),
        optim.RAdam,
        functools.partial(optim.RAdam, weight_decay=0.3, decoupled_weight_decay=True),
        optim.RMSprop,
        functools.partial(optim.RMSprop, momentum=0.5, centered=True, weight_decay=0.1),
    ],
)
def test_rules_equal_torch_optimizers(build):
    theirs, ours = (build([nn.Parameter(torch.ones(5))], lr=0.1) for _ in range(2))
    rule, expected = RULES[type(ours)](ours, ours.param_groups[0]), theirs.param_groups[0]["params"][0]
    for gradient in torch.randn(8, 5):
        expected.grad = gradient
        theirs.step()
        rule.step += 1
        rule.apply(rule.parameters[0].data, gradient, rule.moments[0], torch.tensor(rule.numbers()).unbind())
    rule.write_back()
    assert_same(rule.parameters[0], expected, 1e-5)
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"], 1e-5)


class Branching(nn.Flatten):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Flatten):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1e-6 * self.calls


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"optimizer": optim.SGD}, "optimiser is SGD"),
        ({"network": Branching()}, "tracing or compiling failed"),
        ({"network": Counting()}, "Python value that changes"),
        ({}, "no C.. compiler"),
    ],
)
def test_auto_falls_back_in_one_line_and_true_fails(settings, reason, monkeypatch, caplog):
    monkeypatch.setattr(updater, "UPDATES_THAT_REPAY_COMPILING", 10)
    with torch._inductor.config.patch({} if settings else {"cpp.cxx": (None, "no-such-compiler")}):
        assert fit(make("PPO", **settings)).update.compiled is None
        assert [record.message.count("\n") for record in caplog.records if record.name == "rl_lightning"] == [0]
        with pytest.raises(rl.SettingError, match=reason):
            fit(make("PPO", compile=True, **settings))


def test_auto_follows_the_plan_and_a_resume_keeps_its_choice(monkeypatch):
    assert fit(make("DQN")).update.compiled is None
    monkeypatch.setattr(updater, "UPDATES_THAT_REPAY_COMPILING", 50)
    path = saved(fit(make("DQN"), max_steps=40))
    assert fit(rl.load(path)).update.compiled is not None  # though only 24 updates are left


@pytest.mark.native
def test_own_network_with_a_scheduler_and_bf16_compiles():
    network = nn.Sequential(nn.Linear(2, 16), nn.LayerNorm(16), nn.GELU())
    settings = {"network": network, "optimizer": optim.AdamW, "learning_rate": 1e-3, "total_timesteps": 64}
    settings["lr_scheduler"] = functools.partial(optim.lr_scheduler.OneCycleLR, max_lr=1e-3, total_steps=11)
    eager, compiled = (
        fit(make("DQN", compile=mode, memory=None, **settings), precision="bf16-mixed") for mode in (False, True)
    )
    assert_same(weights(compiled), weights(eager), 5e-3)
    assert (
        compiled.trainer.optimizers[0].param_groups[0]["lr"] == eager.trainer.optimizers[0].param_groups[0]["lr"] < 1e-4
    )


def test_images_dictionaries_masks_and_a_short_last_minibatch_compile():
    def trained(mode):
        torch.manual_seed(0)
        observations = spaces.Dict(image=spaces.Box(0, 255, (5, 5, 3), np.uint8), place=spaces.Discrete(3))
        kwargs = {"observation_space": observations, "action_space": spaces.MultiDiscrete([4, 2]), "masked": True}
        settings = {"n_steps": 12, "batch_size": 8, "n_epochs": 1, "net_arch": [], "share_features_extractor": True}
        return fit(rl.PPO(toys.Strict, env_kwargs=kwargs, total_timesteps=36, compile=mode, **settings))

    assert_same(weights(trained(True)), weights(trained(False)), 1e-4)


def window(cell):
    return functools.partial(rl.networks.Recurrent, history=2, hidden_size=4, cell=cell)


@pytest.mark.parametrize(
    "network",
    [
        nn.BatchNorm1d(2),
        nn.Sequential(nn.Unflatten(1, (1, 1, 2)), nn.BatchNorm2d(1), nn.Flatten()),
        window("gru"),
        window("lstm"),
    ],
    ids=["BatchNorm1d", "BatchNorm2d", "GRU", "LSTM"],
)
def test_torch_s_batch_norm_and_recurrent_layers_compile(network):
    eager, compiled = (fit(make("DQN", network=network, compile=mode, total_timesteps=64)) for mode in (False, True))
    assert_same(weights(compiled), weights(eager), 1e-4)
