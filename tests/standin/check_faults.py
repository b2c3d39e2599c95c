"""What can go wrong on a device alone, and the stand-in's own rules."""

import copy
import functools
import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import rl_lightning as rl
from rl_lightning import devices
from rl_lightning.batch import Batch
from rl_lightning.core.compiling import tracing
from rl_lightning.errors import SettingError, TrainingError
from rl_lightning.ranks import Ranks
from tests import helpers, tensor_toys
from tests.conformance.cases import make
from tests.helpers import assert_same, saved, weights
from tests.standin.check_waits import rounds_of
from tests.standin.device import DEVICE, events, hardware
from tests.standin.training import fit


def kinds(log):
    return [kind for (kind, _), count in log.items() for _ in range(count)]


def test_the_standin_keeps_an_accelerators_rules(monkeypatch):
    here = torch.arange(3.0)
    there = here.to(DEVICE)
    for broken in (lambda: here + there, lambda: torch.cat([there, here]), lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            broken()
    for waiting in (there.cpu, there.nonzero, there.sum().item, lambda: there[there > 0], lambda: there[[0]]):
        with events() as log:
            waiting()
        assert "wait" in kinds(log)
    with events() as log:
        here.to(DEVICE, non_blocking=True)
        (there * torch.tensor(2.0)).sum()
    assert kinds(log) == ["wait"]  # since its memory is not pinned
    hosts = torch.get_rng_state()
    assert not torch.equal(torch.rand(3, device=DEVICE), torch.rand(3, device=DEVICE))
    assert torch.equal(torch.get_rng_state(), hosts)
    monkeypatch.setattr(hardware, "has_float64", False)
    with pytest.raises(TypeError, match="float64"):
        here.double().to(DEVICE)


@pytest.mark.parametrize("seed", range(5))
def test_any_tensors_go_there_and_back_in_one_message_each(seed):
    rng, types = np.random.default_rng(seed), [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.float64]
    made = [(3 * torch.rand(rng.integers(0, 4, rng.integers(4)).tolist())).to(each) for each in types * 3]
    tensors = [torch.rand(4, 3).t(), torch.rand(1, 5)[:, 2], *(made[i] for i in rng.permutation(len(made)))]
    expected = [tensor.clone() for tensor in tensors]
    with events() as log:
        there = devices.upload(tensors, DEVICE)
        torch._foreach_zero_(tensors)
        back = devices.download([*there, there[0].t(), there[0][:1, 1], there[0][0, :1].expand(3)])
    assert_same(back, [*expected, expected[0].t(), expected[0][:1, 1], expected[0][0, :1].expand(3)])
    assert kinds(log) == ["upload", "wait"]


def test_a_change_of_one_field_does_not_spoil_the_gradient_through_another():
    batch, weight = Batch(a=np.ones(2), b=np.ones(2)).to(DEVICE), torch.ones(2, device=DEVICE, requires_grad=True)
    loss = (batch.a * weight).sum()
    batch.b *= 2
    assert torch.autograd.grad(loss, weight)[0].tolist() == [1, 1]


def test_a_checkpoint_after_fit_has_the_devices_random_state():
    agent = fit(make("SAC"), max_steps=20)
    at_the_end = hardware.get_rng_state()
    torch.rand(5, device=DEVICE)
    found, path = [], saved(agent)
    start = LambdaCallback(on_train_batch_start=lambda *_: found.append(hardware.get_rng_state()))
    fit(make("SAC", seed=3), path, max_steps=21, callbacks=[start])
    assert_same(found[0], at_the_end)


@pytest.mark.parametrize("fails", [False, True])
def test_capturing_a_graph_makes_no_update(fails, monkeypatch):
    @contextmanager
    def capture(graph, stream):
        if fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        yield

    stream = SimpleNamespace(wait_stream=lambda other: None)
    fakes = {"Stream": lambda: stream, "current_stream": lambda: stream, "CUDAGraph": object, "stream": nullcontext}
    for name, fake in {**fakes, "graph": capture}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    weight, random = torch.zeros(3, device=DEVICE), hardware.get_rng_state()
    with pytest.raises(RuntimeError, match="capturing") if fails else nullcontext():
        tracing._capture(lambda tensor: [tensor.add_(torch.rand_like(tensor))], [weight])
    assert not weight.any()
    assert_same(hardware.get_rng_state(), random)


class Wide(gym.ObservationWrapper):
    """Observations large enough to be kept as frames."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-9, 9, (300,))

    def observation(self, observation):
        return np.tile(observation, 150)


@pytest.mark.parametrize(
    "settings",
    [
        {"memory": rl.ReplayMemory(on_device=True)},
        {"memory": rl.ReplayMemory(on_device=True, n_steps=2), "wrappers": [Wide]},
        {"env": tensor_toys.ID},
        {"env": tensor_toys.ID, "memory": rl.ReplayMemory(n_steps=2, prioritized=True)},
    ],
)
def test_a_memory_must_fit_the_device_and_leaves_it_after_fit(settings, monkeypatch):
    def build(size=300_000):
        return make("TensorDQN", **{"env": "toys/Guess-v0", "buffer_size": size, "total_timesteps": 64, **settings})

    def allocated():
        gc.collect()
        return hardware.allocated()

    before, during = allocated(), []
    note = LambdaCallback(on_train_end=lambda *_: during.append(allocated()))
    agent = fit(build(), max_steps=10, callbacks=[note])
    assert allocated() - before < 10**6 < 4 * 10**6 < during[0] - before
    assert isinstance(agent.memory.latest(1).observation, np.ndarray)
    assert_same(weights(fit(agent)), weights(fit(build())))
    monkeypatch.setattr(hardware, "capacity", allocated() + 4 * 10**6)
    with pytest.raises(SettingError, match=r"standin:0 has 0.0 GB free. Lower buffer_size"):
        fit(build())
    assert fit(build(100)).finished


@pytest.mark.parametrize(
    ("name", "settings", "told"),
    [
        ("DQN", {}, True),
        ("Tabular", {}, True),
        ("BC", {"batch_size": "episode"}, True),
        ("TensorDQN", {}, False),
        ("SAC", {"net_arch": [256, 256], "batch_size": 256}, False),
    ],
)
def test_it_says_when_the_cpu_would_be_faster(name, settings, told, caplog):
    helpers.fit(make(name, **settings), max_steps=1)
    fit(make(name, **settings), max_steps=1)
    assert caplog.text.count('faster with Trainer(accelerator="cpu")') == told


class Own(nn.Module):
    def __init__(self, space, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(space.shape[0], width), nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, observation):
        return self.layers(observation).sin()


@pytest.mark.parametrize(("width", "waits"), [(8, 2), (600, 2 * 8 + 1)])
def test_a_small_network_of_ones_own_acts_in_ram_with_the_latest_weights(width, waits):
    class Checked(rl.A2C):
        def explore(self, observation, action_mask):
            if self.run.rounds < 2:
                there = self.policy(torch.from_numpy(observation).to(DEVICE)).numpy(force=True)
                assert self.act(observation) == pytest.approx(there, abs=1e-5)
            return super().explore(observation, action_mask)

    def between_rounds(trainer, agent, *args):
        agent.policy.network.layers[-1].bias.data += 0.3
        point = torch.ones(1, 2)
        if trainer.global_step == 1:
            assert agent.act(point.numpy()) == pytest.approx(agent.policy(point.to(DEVICE)).detach().cpu(), abs=1e-5)

    settings = {"network": lambda space: Own(space, width), "n_steps": 8, "round_timesteps": 8, "compile": False}
    agent = Checked("toys/Guess-v0", env_kwargs={"continuous": True}, **settings)
    agent.on_train_batch_end = lambda *_: between_rounds(agent.trainer, agent)
    assert [counts["wait"] for counts, _ in rounds_of(agent, counted=1)] == [waits]
    assert copy.deepcopy(agent.policy).act(np.ones(2)) == pytest.approx(agent.act(np.ones(2)))


@pytest.mark.parametrize("name", ["DQN", "SAC", "A2C"])
def test_a_broken_loss_is_refused_before_its_weights_act(name):
    agent, updates = make(name, round_timesteps=256), []
    (updater, *_), step = agent.updaters, agent.remember
    updater.loss = lambda *args, loss=updater.loss, **values: {
        key: value * np.nan for key, value in loss(*args, **values).items()
    }
    agent.remember = lambda taken: updates.append(updater.count) or step(taken)
    with pytest.raises(TrainingError, match="loss is nan, in update 1"):
        fit(agent)
    assert set(updates) == {0}


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_mixed_precision(name):
    plugin = MixedPrecision("bf16-mixed", DEVICE.type)
    agent, seen = make(name, total_timesteps=32), set()
    agent.policy.network.layers[0].register_forward_hook(lambda _, __, out: seen.add((out.dtype, out.is_cpu)))
    fit(agent, plugins=[plugin])
    assert {(torch.bfloat16, False), (torch.float32, True)} <= seen


def test_arrays_pass_between_ranks_through_the_device():
    found = []

    def exchange(trainer, agent):
        ranks = Ranks(0, 2, DEVICE)
        ranks.send(np.arange(3, dtype=np.uint8), 1)
        found.extend([ranks.receive(3, torch.uint8, 1).tolist(), ranks.total(np.array([0.5])).tolist()])

    fit(make("Tabular"), ranks=2, max_steps=1, callbacks=[LambdaCallback(on_train_start=exchange)])
    assert found == [[0, 1, 2], [1.0]]


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_policy_learns_what_it_does_on_the_cpu(cell):
    def build():
        return make("A2C", network=functools.partial(rl.networks.Recurrent, cell=cell, history=3), total_timesteps=32)

    assert_same(weights(fit(build())), weights(helpers.fit(build())), 1e-4)


class Counting(Own):
    def __init__(self, space):
        super().__init__(space)
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, observation):
        self.rows += len(observation) * (not self.training)
        return super().forward(observation)


class Placed(Own):
    def _apply(self, convert, *args):
        self.offset = convert(torch.ones(8))
        return super()._apply(convert, *args)

    def forward(self, observation):
        return super().forward(observation) + getattr(self, "offset", 1)


@pytest.mark.parametrize("network", [Placed, Counting])
def test_a_network_that_a_copy_cannot_stand_in_for_acts_on_the_device(network):
    there, here = (
        fitter(make("A2C", network=network, total_timesteps=32, eval_episodes=0)) for fitter in (fit, helpers.fit)
    )
    assert_same(weights(there), weights(here), 1e-4)


def test_weights_that_change_between_steps_act_at_once():
    class Alternating(rl.A2C):
        @torch.no_grad()
        def explore(self, observation, action_mask):
            self.policy.network.layers[-1].bias[0].fill_(99 if self.num_timesteps % 2 else -99)
            return super().explore(observation, action_mask)

    agent = fit(Alternating("toys/Guess-v0", n_steps=8, total_timesteps=8, eval_episodes=0))
    assert agent.memory.latest(8).action.tolist() == [1, 0] * 4
