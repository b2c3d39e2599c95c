import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import rl_lightning as rl
from rl_lightning import networks
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.moments import Standardizer
from rl_lightning.networks.preprocessing import Pixels
from tests import toys
from tests.helpers import assert_same, fit, saved, weights

PLANE = spaces.Box(-1, 1, (2,))


def test_gaussian_heads_agree_with_torch_distributions():
    outputs, action = torch.randn(5, 4) / 2, torch.randn(5, 2)
    normal = distributions.Normal(outputs[:, :2], np.exp(-0.5))
    found = networks.GaussianHead(actions_of(PLANE), -0.5).log_prob_and_entropy(outputs[:, :2], action)
    assert_same(found, (normal.log_prob(action).sum(1), normal.entropy().sum(1)), 1e-5)
    action, log_prob = networks.SquashedGaussianHead(actions_of(PLANE)).rsample(outputs)
    normal = distributions.Normal(outputs[:, :2], outputs[:, 2:].exp())
    assert_same(
        log_prob,
        distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(action).sum(1),
        1e-3,
    )


def test_categorical_samples_and_probabilities_respect_mask_and_padding():
    actions = actions_of(spaces.MultiDiscrete([3, 2]))
    head, mask = networks.CategoricalHead(actions), actions.convert_mask(([1, 0, 1], [1, 1]), 1)
    outputs = torch.tensor([[1.0, 99, 3, 1, 1, 99]]).log()
    log_prob, entropy = head.log_prob_and_entropy(outputs, torch.tensor([[2, 0]]), torch.tensor(mask))
    assert (log_prob.exp().item(), entropy.item()) == pytest.approx((0.375, 0.562335 + 0.693147))
    draws = head.choose(outputs.numpy().repeat(20_000, 0), mask, np.random.default_rng(0))
    assert np.bincount(draws[:, 0]) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert draws[:, 1].max() == 1


def test_running_moments_equal_those_of_all_the_data():
    data, standardizer = np.random.default_rng(0).normal(1000, 3, (90, 2)), Standardizer((2,))
    for part in np.split(data, [1, 40]):
        standardizer.update(part)
    assert standardizer(torch.tensor(data)).numpy() == pytest.approx((data - data.mean(0)) / data.std(0), abs=1e-4)


def test_both_channel_orders_give_the_same_planes():
    image = torch.randint(0, 256, (2, 3, 8, 9), dtype=torch.uint8)
    assert_same(Pixels((8, 9, 3), False)(image.movedim(1, -1)), image / 255)
    assert_same(Pixels((3, 8, 9), False)(image), image / 255)


@pytest.mark.parametrize(
    ("cls", "action_space", "settings"),
    [(rl.DQN, spaces.Discrete(4, start=2), {"dueling": True}), (rl.PPO, spaces.Box(2, 5, (2,)), {"n_steps": 32})],
)
def test_numpy_torch_and_exported_policies_act_alike(cls, action_space, settings):
    space = spaces.Dict(
        a=spaces.Box(-5, 9, (2, 2)), b=spaces.MultiDiscrete([3, 4], start=[1, -1]), c=spaces.MultiBinary(2)
    )
    agent = fit(
        cls(lambda: toys.Strict(space, action_space), total_timesteps=128, normalize_observations=True, **settings)
    )
    raw = [space.sample() for _ in range(30)]
    expected, batch = agent.act(raw), agent.policy.observations.convert_checked(raw)[0]
    with agent.policy.acting():
        assert agent.policy._shortcut is not None
        np.testing.assert_allclose(agent.act(raw), expected, rtol=1e-5)
    tensors = {key: torch.tensor(array) for key, array in batch.items()}
    np.testing.assert_allclose(
        torch.export.export(agent.policy, (tensors,)).module()(tensors).detach(), expected, rtol=1e-5
    )


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [(rl.PPO, {"n_steps": 32, "n_epochs": 4}), (rl.DQN, {"target_update_interval": 50, "train_freq": 1})],
)
def test_recurrent_agents_remember(cls, settings, cell):
    network = functools.partial(networks.Recurrent, history=3, cell=cell, hidden_size=16)
    agent = fit(
        cls(toys.Recall, network=network, net_arch=[], n_envs=4, total_timesteps=1600, learning_rate=1e-2, **settings)
    )
    assert agent.evaluate(20)["return"] == 1
    agent = rl.load(saved(agent), trust=True)
    for signs in ([1, -1], [-1, 1]):
        agent.act(np.array(signs)[:, None], episode_start=True)
        agent.act(np.zeros((2, 1)))
        assert agent.act(np.zeros((2, 1))).tolist() == [sign > 0 for sign in signs]
    with pytest.raises(rl.SettingError, match="episode_start"):
        agent.act(np.zeros(1))


class Noisy(nn.Sequential):
    def __init__(self, observation_space, width=8):
        super().__init__(nn.Linear(observation_space.shape[0], width), nn.BatchNorm1d(width), nn.Dropout(0.5))


@pytest.mark.parametrize("network", [Noisy, functools.partial(networks.Recurrent, history=2, hidden_size=4)])
@pytest.mark.parametrize("shared", [False, True])
def test_own_and_recurrent_encoders_act_steadily_and_resume_exactly(network, shared):
    def make():
        torch.manual_seed(0)
        settings = {"net_arch": [8], "total_timesteps": 40, "learning_starts": 10, "batch_size": 8, "eval_episodes": 0}
        return rl.SAC("Pendulum-v1", network=network, share_features_extractor=shared, **settings)

    agent = fit(make())
    assert (agent.critics.features is agent.policy.network.features) == shared
    assert agent.act(np.ones(3), episode_start=True) == agent.act(np.ones(3), episode_start=True)
    path = saved(fit(make(), max_steps=25))
    assert_same(weights(fit(make(), path)), weights(agent))


def test_each_key_and_the_critic_get_their_own_settings():
    space = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), np.uint8), state=PLANE)
    agent = rl.A2C(
        lambda: toys.Strict(space),
        network=functools.partial(networks.PerKey, encoders={"state": functools.partial(networks.MLP, net_arch=[5])}),
        critic_network=networks.MLP,
        critic_net_arch=[7],
        critic_optimizer=torch.optim.SGD,
        critic_learning_rate=0.01,
        critic_lr_scheduler=functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
        total_timesteps=15,
    )
    assert [type(encoder) for encoder in agent.policy.network.features.encoder.encoders] == [networks.CNN, networks.MLP]
    assert (agent.policy.network.features.width, agent.critic.layers[0].out_features) == (128 + 5, 7)
    optimizers = fit(agent).trainer.optimizers
    assert [(type(o).__name__, o.param_groups[0]["lr"]) for o in optimizers] == [("RMSprop", 7e-4), ("SGD", 0.01 / 8)]
