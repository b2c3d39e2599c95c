import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision

from tests.conformance.cases import having, make, sampled
from tests.helpers import assert_same, fit, saved, weights

pytestmark = pytest.mark.parametrize("name", sampled(having("has_gradients")))
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


def mixed(kind, device, **scaling):
    if kind == "bf16":
        return {"precision": "bf16-mixed", "accelerator": device, "devices": 1}
    scaler = torch.amp.GradScaler(device, **{"init_scale": 256, **scaling})
    return {"plugins": [MixedPrecision("16-mixed", device, scaler)], "accelerator": device, "devices": 1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["bf16", "16"])
def test_every_weight_trains_and_no_stale_copy_is_used(name, kind, device):
    agent = make(name, round_timesteps=64)
    before, kinds = weights(agent), set()

    def compare(layer, inputs, output):
        kinds.add(output.dtype)
        if getattr(layer, "noisy", False):
            return
        with torch.no_grad(), torch.autocast(device, enabled=False):
            fresh = torch.nn.functional.linear(*(t.to(output.dtype) for t in (inputs[0], layer.weight, layer.bias)))
        assert_same(output.detach(), fresh)

    first = next(each for each in agent.policy.network.layers.modules() if isinstance(each, torch.nn.Linear))
    first.register_forward_hook(compare)
    seen = []
    for updater in agent.updaters:
        updater.loss = lambda *args, loss=updater.loss, **values: seen.append(loss(*args, **values)) or seen[-1]
    fit(agent, **mixed(kind, device))
    assert kinds == {torch.float32, torch.bfloat16 if kind == "bf16" else torch.float16}  # acting, and learning
    assert {t.dtype for out in seen for t in (out.values() if isinstance(out, dict) else [out])} == {torch.float32}
    assert [n for n, p in agent.named_parameters() if p.requires_grad and torch.equal(p.cpu(), before[n])] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_grad_norm", [0.01, 1e6])
def test_clipping_follows_unscaling(name, max_grad_norm, device):
    def first_norm(**options):
        agent, norms = make(name, max_grad_norm=max_grad_norm, total_timesteps=32), []

        def watch(optimizer, *args):
            norms.append(float(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]).norm()))

        fit(
            agent,
            callbacks=[LambdaCallback(on_train_start=lambda t, _: t.optimizers[0].register_step_pre_hook(watch))],
            **options,
        )
        return norms[0]

    plain = first_norm(accelerator=device, devices=1)
    assert 0 < plain <= max_grad_norm * 1.001
    assert first_norm(**mixed("16", device)) == pytest.approx(plain, rel=0.05)


def test_overflow_lowers_the_scale_and_resume_stays_exact(name):
    unbroken = fit(make(name), **mixed("16", "cpu", init_scale=2.0**22))
    assert unbroken.trainer.precision_plugin.scaler.get_scale() < 2.0**22
    assert all(parameter.isfinite().all() for parameter in unbroken.parameters())
    path = saved(fit(make(name), max_steps=10, **mixed("16", "cpu", init_scale=2.0**22)))
    assert_same(weights(fit(make(name), path, **mixed("16", "cpu"))), weights(unbroken))
