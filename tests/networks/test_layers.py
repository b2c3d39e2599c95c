"""Noisy layers, batch renormalisation, SimBa, and the heads whose deviation follows the state."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor
from torch.distributions import Normal

import rl_lightning as rl
from rl_lightning import networks
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.layers import Dueling, with_batch_statistics, with_noise
from tests import toys
from tests.helpers import assert_same

ACTIONS = actions_of(toys.BOX)


def test_a_noisy_layer_draws_anew_at_each_call_and_only_when_asked():
    layer, inputs = networks.NoisyLinear(16, 3), torch.ones(1, 16)
    assert (layer.weight_sigma == 0.125).all()
    assert layer.weight.abs().max() <= 0.25
    with with_noise(layer):
        outputs = torch.cat([layer(inputs) for _ in range(2000)])
    mean = nn.functional.linear(inputs, layer.weight, layer.bias)
    assert_same(layer(inputs), mean)
    assert_same(outputs.mean(0), mean[0], 0.04)
    scale = np.sqrt(2 / np.pi)  # E f(ε)², which is E|ε|
    assert outputs.var(0).tolist() == pytest.approx([0.125**2 * scale * (16 * scale + 1)] * 3, rel=0.2)


def test_dueling_centres_each_quantile_by_itself():
    layer = Dueling(1, 2, atoms=2)
    layer.bias.data = tensor([10.0, 20, 1, 2, 3, 8])
    assert layer(torch.zeros(1, 1)).tolist() == [[9, 17, 11, 23]]


def test_batch_renorm_starts_as_batch_norm():
    ours, inputs = networks.BatchRenorm(3, momentum=0.5, warmup_steps=1), 3 * torch.randn(8, 3) + 1
    with with_batch_statistics(ours):
        assert_same(ours(inputs), nn.BatchNorm1d(3, eps=1e-3)(inputs), 1e-5)
    assert_same(ours.running_mean, inputs.mean(0) / 2, 1e-6)
    assert_same(ours.running_var, (1 + inputs.var(0, correction=0)) / 2, 1e-6)


def test_once_warm_it_gives_the_running_statistics_result_up_to_its_limits():
    layer, inputs = networks.BatchRenorm(1, momentum=0.0, eps=1e-12, warmup_steps=0), tensor([[0.0], [4]])
    assert_same(layer(inputs), inputs, 1e-5)
    with with_batch_statistics(layer):
        assert_same(layer(inputs), inputs, 1e-5)
        assert layer(10 * inputs).flatten().tolist() == pytest.approx([5 - 3, 5 + 3])
    assert layer.steps == 2


def test_gsde_s_deviation_and_held_noise():
    head, outputs, rng = networks.SDEHead(ACTIONS), tensor([[0.1, 1, 2]], requires_grad=True), np.random.default_rng(0)
    head.read_features(2)
    head.log_std.data = tensor([[0.3], [0.2]]).log()
    log_prob, entropy = head.log_prob_and_entropy(outputs, tensor([[0.7]]))
    assert [log_prob.item(), entropy.item()] == pytest.approx(
        [Normal(0.1, 0.5).log_prob(tensor(0.7)).item(), Normal(0.1, 0.5).entropy().item()], abs=1e-5
    )
    assert not torch.autograd.grad(log_prob, outputs)[0][0, 1:].any()  # PPO leaves the features alone
    assert head.choose(np.repeat(outputs.detach().numpy(), 4000, 0), None, rng).std() == pytest.approx(0.5, rel=0.05)
    head.draws = np.array([[[1], [-2]]], np.float32)
    assert head.choose(outputs.detach().numpy(), None, rng).item() == pytest.approx(0.1 + 0.3 - 0.8)
    assert head.choose(outputs.detach().numpy(), None, None).item() == pytest.approx(0.1)


def test_sac_s_gsde_squashes_and_trains_the_features():
    head, outputs = networks.SquashedSDEHead(ACTIONS, np.log(0.5)), tensor([[0.1, 1]], requires_grad=True)
    head.read_features(1)
    action, log_prob = head.rsample(outputs)
    assert_same(log_prob, (Normal(0.1, 0.5).log_prob(action.atanh()) - (1 - action**2).log())[:, 0], 1e-3)
    assert torch.autograd.grad(log_prob, outputs)[0][0, 1] != 0


def test_a_state_dependent_deviation():
    head, outputs = networks.StateDependentGaussianHead(ACTIONS, log_std_init=-1), tensor([[0.0, 1], [0.5, -1]])
    normal = Normal(outputs[:, 0], tensor([0.0, -2]).exp())
    assert_same(
        head.log_prob_and_entropy(outputs, torch.ones(2, 1)), (normal.log_prob(torch.ones(2)), normal.entropy()), 1e-5
    )
    drawn = head.choose(np.tile(outputs.numpy(), (3000, 1)), None, np.random.default_rng(0)).reshape(-1, 2)
    assert drawn.std(0) == pytest.approx(normal.stddev.numpy(), rel=0.05)


def test_each_q_critic_has_simba_blocks_of_its_own_that_read_the_action():
    simba = partial(networks.SimBa, hidden_size=8, n_blocks=2)
    agent = rl.SAC("Pendulum-v1", network=simba, net_arch=[])
    block = (8 * 32 + 32) + (32 * 8 + 8) + 2 * 8
    assert sum(p.numel() for p in agent.policy.parameters()) == (3 * 8 + 8) + 2 * block + 2 * 8 + (8 * 2 + 2)
    assert sum(p.numel() for p in agent.critics.parameters()) == 2 * ((4 * 8 + 8) + 2 * block + 2 * 8 + (8 + 1))
    residual, inputs = agent.policy.network.features.encoder.blocks[1], torch.randn(2, 8)
    assert_same(residual(inputs), inputs + residual[3](residual[1](nn.functional.layer_norm(inputs, [8])).relu()), 1e-6)


def test_layer_norm_comes_before_every_activation_also_in_a_default_encoder():
    observations = spaces.Dict(image=spaces.Box(0, 255, (6, 6, 3), np.uint8), place=toys.BOX)
    agent = rl.PQN(lambda: toys.Strict(observations, spaces.Discrete(2)))
    kinds = [type(module) for module in agent.policy.network.modules()]
    assert [kinds[i - 1] for i, kind in enumerate(kinds) if kind is nn.ReLU] == [nn.LayerNorm] * 6


@pytest.mark.parametrize("settings", [{"use_sde": True}, {}])
def test_acting_in_numpy_agrees_with_torch(settings):
    policy, observations = rl.CrossQ("Pendulum-v1", net_arch=[8], **settings).policy, np.float32(np.random.rand(5, 3))
    with with_batch_statistics(policy), torch.no_grad():
        policy.outputs(5 * torch.randn(9, 3))
    with policy.acting():
        assert policy._shortcut is not None
        np.testing.assert_allclose(policy.act(observations), policy(tensor(observations)).detach(), atol=1e-5)
