import pytest
import torch

from rl_lightning.core.compiling.kernel import Kernel
from tests.conformance.cases import having, make, sampled
from tests.conformance.test_precision import GPU
from tests.helpers import assert_same, fit, saved, weights

NATIVE = ("DQN", "PPO", "SAC")
NAMES = [pytest.param(name, marks=pytest.mark.native) for name in NATIVE]
NAMES += sampled([name for name in having("has_gradients") if name not in NATIVE])
pytestmark = pytest.mark.parametrize("name", NAMES)


def test_compiled_agrees_with_eager_and_compiles_once_under_a_schedule(name, monkeypatch):
    builds, build = [], Kernel._build
    monkeypatch.setattr(Kernel, "_build", lambda self, *args: builds.append(self._subject) or build(self, *args))
    eager, compiled = fit(make(name, compile=False)), fit(make(name, compile=True))
    assert builds.count("the loss") == len(compiled.updaters)
    assert len(builds) <= len(compiled.updaters) + 1  # for a rollout's values, or a tensor environment
    assert_same(weights(compiled), weights(eager), 1e-3)
    # Within a mode a resume is exact, and a checkpoint moves to the other mode.
    path = saved(fit(make(name, compile=True), max_steps=10))
    assert_same(weights(fit(make(name, compile=True), path)), weights(compiled))
    assert_same(weights(fit(make(name, compile=False), path)), weights(eager), 1e-3)
    assert_same(weights(fit(make(name, compile=True), saved(fit(make(name), max_steps=10)))), weights(eager), 1e-3)


@pytest.mark.parametrize(
    "options", [pytest.param({key: True}, marks=GPU, id=key) for key in ("compile", "cuda_graphs")]
)
def test_compiled_agrees_with_eager_on_a_gpu(name, options):
    eager, compiled = (fit(make(name, **each), accelerator="gpu", devices=1) for each in ({"compile": False}, options))
    assert all(updater.compiled for updater in compiled.updaters)
    assert torch.cuda.is_initialized()
    assert_same(weights(compiled), weights(eager), 1e-2)
