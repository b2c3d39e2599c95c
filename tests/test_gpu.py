"""What only CUDA itself can show. `tests/standin` checks the same on every commit, as far as a CPU can."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import rl_lightning as rl
from rl_lightning.core.compiling import tracing
from rl_lightning.errors import SettingError
from tests.conformance.cases import make
from tests.conformance.test_precision import GPU
from tests.helpers import assert_same, fit, saved, weights
from tests.simulators import IsaacLab, ManiSkill

pytestmark = GPU
ON_GPU = {"accelerator": "gpu", "devices": 1}


@pytest.mark.parametrize("mode", [{"compile": False}, {"compile": True}, {"compile": True, "cuda_graphs": True}])
@pytest.mark.parametrize("env", ["Pendulum-v1", "rl_lightning/TensorPendulum-v0"])
def test_cuda_counts_the_waits_that_the_standin_does(env, mode):
    def watch(trainer, *args):
        torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 3 else "default")

    agent = rl.SAC(env, learning_starts=4, round_timesteps=8, **mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(agent, max_steps=4, callbacks=[LambdaCallback(on_train_batch_end=watch)], **ON_GPU)
    waits = [each for each in caught if "called a synchronizing CUDA operation" in str(each.message)]
    assert len(waits) == (1 if "Tensor" in env else 9), [f"{each.filename}:{each.lineno}" for each in waits]


def test_a_checkpoint_after_fit_resumes_exactly():
    path = saved(fit(make("SAC"), max_steps=20, **ON_GPU))
    assert_same(weights(fit(make("SAC", seed=1), path, **ON_GPU)), weights(fit(make("SAC"), **ON_GPU)))


def test_a_memory_must_fit_the_gpu_and_leaves_it_after_fit():
    with pytest.raises(SettingError, match="GB free"):
        fit(make("DQN", memory=rl.ReplayMemory(on_device=True), buffer_size=10**11), **ON_GPU)
    before = torch.cuda.memory_allocated()
    agent = fit(make("DQN", memory=rl.ReplayMemory(on_device=True), buffer_size=10**8), **ON_GPU)
    assert agent.finished
    assert torch.cuda.memory_allocated() - before < 10**9 < torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill])
def test_a_simulator_on_the_gpu_trains(kind):
    agent = fit(rl.A2C(kind(device="cuda"), n_steps=3, total_timesteps=18, eval_episodes=0), **ON_GPU)
    assert agent.run.episodes == 7


def test_eager_training_can_follow_a_failed_capture():
    weight = torch.zeros(3, device="cuda")
    with pytest.raises(RuntimeError):
        tracing._capture(lambda tensor: [tensor.add_(torch.rand_like(tensor)) * tensor.sum().item()], [weight])
    assert not weight.any()
    assert fit(make("SAC"), **ON_GPU).finished
