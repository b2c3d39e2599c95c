"""The losses of QRDQN, PQN, TQC, CrossQ and discrete SAC on known numbers, and exploration by noise."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor

import rl_lightning as rl
from rl_lightning import functional as fn
from rl_lightning.batch import Batch
from rl_lightning.networks import BatchRenorm
from tests import tensor_toys, toys
from tests.conformance.cases import make
from tests.helpers import assert_same, fit, saved, weights


def constant(layers, outputs):
    layers[-1].weight.data.zero_()
    layers[-1].bias.data = tensor(outputs, dtype=torch.float32).flatten()


def choosing(n):
    return lambda: toys.Strict(action_space=spaces.Discrete(n))


def transition(action, **others):
    seen = torch.zeros(1, 1)
    fields = {"reward": torch.ones(1), "discount": tensor([0.5]), "action": tensor([action])}
    return Batch(observation=seen, next_observation=seen, **fields, **others)


@pytest.mark.parametrize(
    ("double", "legal", "targets"),
    [(False, [1, 1, 1], [1, 6]), (False, [0, 1, 1], [3, 3]), (True, [1, 1, 1], [1.5, 2])],
)
def test_qrdqn_s_target_is_all_quantiles_of_the_one_best_legal_action(double, legal, targets):
    agent = rl.QRDQN(choosing(3), n_quantiles=2, double=double)
    constant(agent.policy.network.layers, [[0, 1], [0, 0], [5, 5]])
    constant(agent.q_target.layers, [[0, 10], [4, 4], [1, 2]])
    loss = agent.loss(transition(0, next_action_mask=tensor([legal]) > 0))["loss"]
    assert loss == fn.quantile_huber_loss(tensor([[0.0, 1]]), tensor([targets]).float())
    assert agent.act([0.0]) == 2


def test_tqc_drops_the_highest_atoms_of_its_target_and_none_for_its_actor():
    agent = rl.TQC(toys.Strict, n_quantiles=3, top_quantiles_to_drop_per_net=1, ent_coef=0, net_arch=[])
    for critics in (agent.critics, agent.critics_target):
        for critic, atoms in zip(critics.critics, ([1, 2, 3], [4, 5, 9]), strict=True):
            constant(critic, atoms)
    losses = fn.quantile_huber_loss(tensor([[[1.0, 2, 3]], [[4, 5, 9]]]), tensor([[1.5, 2, 2.5, 3]]))
    assert_same(agent.critic_loss(transition([0.0]))["loss"], losses.mean() / 3, 1e-6)
    assert agent.actor_loss(transition([0.0]))["loss"] == -4


def test_crossq_normalises_both_observations_as_one_batch_and_only_in_a_network_s_own_update():
    agent, seen = rl.CrossQ(toys.Strict, net_arch=[4], batch_norm_momentum=1.0), []
    own, actors = agent.critics.critics[0][0], agent.policy.network.layers[0]
    own.register_forward_hook(lambda layer, inputs, outputs: seen.append(outputs[:, 0].tolist()))
    batch = Batch(observation=tensor([[0.0], [2]]), next_observation=tensor([[4.0], [6]]), action=torch.zeros(2, 1))
    agent.critic_loss(Batch(batch, reward=torch.zeros(2), discount=torch.ones(2)))
    assert seen == [pytest.approx(np.array([-3, -1, 1, 3]) / math.sqrt(5.001))]
    assert (own.running_mean[0], actors.running_mean[0]) == (3, 0)
    agent.actor_loss(batch)
    assert (own.running_mean[0], actors.running_mean[0]) == (3, 1)
    assert not agent.targets


def test_crossq_s_defaults():
    agent = fit(make("CrossQ", optimizer=None, total_timesteps=60))
    assert (agent.update_critics.count, agent.update_actor.count) == (9, 3)
    assert agent.trainer.optimizers[0].defaults["betas"] == (0.5, 0.999)
    critic = rl.CrossQ("Pendulum-v1").critics.critics[0]
    assert [len(layer.weight) for layer in critic if isinstance(layer, BatchRenorm)] == [4, 1024, 1024]


def test_discrete_sac_sums_over_the_legal_actions():
    agent, legal = rl.SAC(choosing(3), ent_coef="auto_0.5", net_arch=[]), tensor([[True, True, False]])
    constant(agent.policy.network.layers, np.log([0.25, 0.75, 9]))
    for critics in (agent.critics, agent.critics_target):
        constant(critics.critics[0], [1, 5, 99])
        constant(critics.critics[1], [3, 2, 99])
    batch = transition(1, action_mask=legal, next_action_mask=legal)
    target, outputs = 1 + 0.5 * 2.031168, agent.actor_loss(batch)
    assert agent.critic_loss(batch)["loss"].item() == pytest.approx(((5 - target) ** 2 + (2 - target) ** 2) / 2)
    assert outputs["loss"].item() == pytest.approx(-2.031168)
    (gradient,) = torch.autograd.grad(outputs["loss"], agent.log_temperature)
    assert gradient.item() == pytest.approx(0.562335 - 0.89 * math.log(2), abs=1e-5)


def test_pqn_bootstraps_at_a_time_limit_from_the_best_legal_action():
    agent = rl.PQN(toys.Count, env_kwargs={"length": 2, "truncate": True}, n_steps=3, gamma=0.5, q_lambda=0.5)
    constant(agent.policy.network.layers, [4, 8])  # the second is legal after odd steps
    (rollout,) = agent.experience()
    assert rollout.value_target.tolist() == [1 + 0.5 * (0.5 * 3 + 0.5 * 8), 3, 5]


@pytest.mark.parametrize("env", ["toys/Guess-v0", tensor_toys.ID])
def test_noisy_layers_explore_without_epsilon_and_evaluation_uses_their_means(env):
    agent = make("DQN", env=env, noisy=True, learning_starts=0, exploration_initial_eps=0, exploration_final_eps=0)
    constant(agent.policy.network.layers, [0, 0.01, 0])
    agent.updaters[0].start()
    agent.collect(40)
    assert 0.2 < np.asarray(agent.memory.latest(40).action).mean() < 0.8
    assert not agent.act(np.zeros((50, 2))).any()


@pytest.mark.parametrize(("freq", "changes"), [(-1, [4, 8]), (3, [3, 6, 9])])
def test_gsde_keeps_each_environment_s_noise_until_it_is_due(freq, changes):
    still = spaces.Box(1, 1, (1,))
    agent = rl.PPO(lambda: toys.Strict(still), n_envs=2, n_steps=12, use_sde=True, sde_sample_freq=freq)
    for _ in range(3):
        agent.collect(4)
    actions = agent.memory.latest(12).action.reshape(12, 2)
    assert (np.diff(actions, axis=0).any(1).nonzero()[0] + 1).tolist() == changes
    assert (actions[:, 0] != actions[:, 1]).all()
    assert agent.act([1.0], deterministic=False) != agent.act([1.0], deterministic=False)


def test_ppo_learns_with_gsde_and_resumes_within_a_draw():
    def agent():
        return make("PPO", env_kwargs={"continuous": True}, use_sde=True, sde_sample_freq=5, log_std_init=-1.5)

    unbroken = fit(agent())
    assert unbroken.evaluate(20)["success"] > 0.9
    assert_same(weights(fit(agent(), saved(fit(agent(), max_steps=3)))), weights(unbroken))


@pytest.mark.parametrize("settings", [{"use_sde": True}, {"state_dependent_std": True}])
def test_a_cloned_policy_starts_either_kind_of_deviation(settings):
    cloned = fit(make("DAgger", total_timesteps=40))
    agent = make("A2C", init_from=saved(cloned), **settings)
    np.testing.assert_allclose(agent.act([[1, 0.5]]), cloned.act([[1, 0.5]]), 1e-6)


@pytest.mark.parametrize(
    ("cls", "env", "settings"),
    [
        (rl.CrossQ, toys.Strict, {"net_arch": [4], "critic_net_arch": [6], "use_sde": True}),
        (rl.QRDQN, choosing(2), {"n_quantiles": 3, "noisy": True, "layer_norm": True}),
        (rl.PPO, toys.Strict, {"state_dependent_std": True, "log_std_init": -3, "n_steps": 4}),
    ],
)
def test_init_from_needs_none_of_the_settings_that_shaped_the_networks(cls, env, settings):
    source = fit(cls(env, total_timesteps=4, eval_episodes=0, **settings))
    assert_same(weights(cls(env, init_from=saved(source))), weights(source) | {"_extra_state": tensor(0)})


def test_a_plain_dqn_starts_a_noisy_one_whose_subclass_trains_the_noise():
    class Own(rl.DQN):
        def loss(self, batch):
            return {"loss": self.policy.outputs(batch.observation).square().mean(), "td_error": batch.reward}

    source = fit(make("DQN", total_timesteps=8))
    agent = Own("toys/Guess-v0", init_from=saved(source), noisy=True, total_timesteps=8, learning_starts=0)
    assert_same(agent.policy.outputs(torch.ones(1, 2)), source.policy.outputs(torch.ones(1, 2)))
    assert (fit(agent).policy.network.layers[-1].weight_sigma != 0.125).any()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("PPO", {"use_sde": True}, "needs Box actions"),
        ("PPO", {"state_dependent_std": True}, "needs continuous actions"),
        ("DiscreteSAC", {"use_sde": True}, "need Box actions"),
        ("SAC", {"sde_sample_freq": 4}, "with use_sde"),
        ("SAC", {"log_std_init": -2}, "needs use_sde"),
        ("SAC", {"network": rl.networks.SimBa, "share_features_extractor": True}, "read the action too"),
        ("TQC", {"top_quantiles_to_drop_per_net": 3}, "below n_quantiles"),
        ("TQC", {"env_kwargs": {}}, "cannot take actions in Discrete"),
        ("CrossQ", {"tau": 0.1}, "no setting 'tau'"),
    ],
)
def test_refusals(name, settings, message):
    with pytest.raises(rl.SettingError, match=message):
        make(name, **settings)
