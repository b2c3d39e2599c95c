"""Every conformance agent on the stand-in."""

import functools

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import rl_lightning as rl
from tests import helpers
from tests.conformance.cases import BUDGET, CASES, having, make, sampled
from tests.helpers import assert_same, saved, weights
from tests.standin.device import DEVICE, hardware
from tests.standin.training import fit, on_device

SHORT = {"total_timesteps": BUDGET // 2, "epoch_timesteps": BUDGET // 4}
short = functools.partial(make, **SHORT)


@pytest.mark.parametrize("name", sampled(CASES))
def test_it_trains_resumes_and_moves_without_float64(name, monkeypatch):
    monkeypatch.setattr(hardware, "has_float64", False)
    unbroken = fit(short(name))
    path = saved(fit(short(name), max_epochs=1))  # after `fit`, when the agent is on the CPU again
    assert_same(weights(fit(short(name, seed=1), path)), weights(unbroken))

    there = rl.load(saved(unbroken, "end.ckpt"), device=DEVICE, trust=True)
    assert all(tensor.device == DEVICE for tensor in there.parameters())
    assert there.evaluate(2)["returns"] == pytest.approx(unbroken.evaluate(2)["returns"], abs=1e-4)
    helpers.trainer(**on_device()).test(there, verbose=False)

    back = helpers.fit(rl.load(path, trust=True), max_steps=there.run.rounds - 1)
    assert fit(back).finished


@pytest.mark.parametrize("name", sampled(CASES))
def test_it_runs_and_resumes_as_one_of_two_ranks(name):
    saver = ModelCheckpoint("saved", save_top_k=-1, filename="{epoch}")
    unbroken = fit(short(name), ranks=2, callbacks=[saver])
    assert unbroken.finished
    assert_same(weights(fit(short(name, seed=1), "saved/epoch=0.ckpt", ranks=2)), weights(unbroken))


@pytest.mark.parametrize("name", sampled(having("has_gradients")))
def test_its_graphs_stay_on_the_device_and_agree_with_eager(name):
    compiled = fit(short(name, compile=True))
    assert all(updater.compiled for updater in compiled.updaters)
    assert_same(weights(compiled), weights(fit(short(name, compile=False))), 1e-3)
