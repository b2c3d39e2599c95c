"""What a log says about a policy, where the answer is known."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import rl_lightning as rl
from rl_lightning import functional as F
from rl_lightning.core.estimates.importance import importance_sampling
from tests import toys
from tests.helpers import fit
from tests.offline.logs import SMALL, frame, guesses


def test_the_losses_have_their_known_values():
    tensor = torch.tensor
    assert F.expectile_loss(tensor([2.0, -1.0]), 0.7) == pytest.approx(1.55)
    candidates = torch.linspace(0, 10, 101)
    assert min(candidates, key=lambda v: F.expectile_loss(tensor([0.0, 10.0]) - v, 0.7)) == pytest.approx(7)
    assert F.advantage_weights(tensor([0.5, 2.0, 1e4]), 3).tolist() == pytest.approx([4.481689, 100, 100])
    (value := F.normalized_value(q := tensor([10.0, -30.0], requires_grad=True), 2.5)).backward()
    assert (-value.item(), q.grad.tolist()) == (1.25, [0.125 / 2] * 2)
    q = tensor([[1.0, 0, 0]])
    assert [F.conservative_loss(q, tensor([a])).item() for a in (0, 1)] == pytest.approx([0.551445, 1.551445])
    assert F.conservative_loss(q, tensor([1]), tensor([[False, True, True]])) == pytest.approx(math.log(2))


def two_steps(episodes=200):
    """A reward of 1, and then actions that pay 2 and 0."""
    second = np.arange(episodes) % 2
    rows = [(i, t, second[i], 2 - 2 * second[i] if t else 1, t, 0.5) for i in range(episodes) for t in (0, 1)]
    return pd.DataFrame(rows, columns=["episode", "obs", "action", "reward", "terminated", "action_probability"])


def test_fitted_q_evaluation_of_a_policy_that_samples():
    agent = rl.BC(demonstrations=(log := two_steps()), gamma=0.9)
    with torch.no_grad():
        agent.policy.network.layers[-1].weight.zero_()
        agent.policy.network.layers[-1].bias.copy_(torch.tensor([0.25, 0.75]).log())
    scores = rl.evaluate_offline(agent, log, deterministic=False, updates=600)
    assert scores["value"] == pytest.approx(1.45, abs=0.01)
    assert scores["value_low"] <= scores["value"] <= scores["value_high"]
    exact = {"logged_value": 1.9, "logged_return": 2, "accuracy": 0.5, "log_likelihood": math.log(0.25 * 0.75) / 2}
    assert {name: scores[name] for name in exact} == pytest.approx(exact)
    assert scores["uncovered"] == 0
    best = rl.evaluate_offline(
        lambda observation: "A", log.assign(action=log.action.map({0: "a", 1: "b"})), gamma=0.9, updates=600
    )
    assert (best["value"], best["importance_value"]) == pytest.approx((2.8, 2.8), abs=0.01)
    assert best["effective_episodes"] == pytest.approx(100)


def test_importance_sampling_weighs_each_step_by_the_ratios_so_far():
    ratio, reward, length = np.array([2, 0.5, 1.0]), np.array([1, 4, 7.0]), np.array([2, 1])
    assert importance_sampling(ratio, reward, length, 0.5) == pytest.approx(((2 + 7) / 3 + 0.5 * 4 / 2, 2))


def test_values_go_on_where_episodes_are_cut_and_so_does_the_logs_own():
    rows = {
        "episode": np.arange(300) // 3,
        "obs": 0,
        "action": np.arange(300) // 3 % 2,
        "reward": 1.0,
        "propensity": 0.5,
    }
    scores = rl.evaluate_offline(lambda observation: 1, pd.DataFrame(rows), gamma=0.9, updates=600)
    assert (scores["value"], scores["logged_value"], scores["logged_return"]) == pytest.approx((10, 10, 3), rel=0.03)
    assert "importance_value" not in scores  # which would stop at the cuts


def test_the_interval_follows_the_noise_of_the_log():
    def interval(episodes):
        reward = np.random.default_rng(episodes).normal(size=episodes)
        log = {"observation": np.zeros((episodes, 1)), "action": np.zeros(episodes, int), "reward": reward}
        scores = rl.evaluate_offline(lambda observation: 0, log | {"terminated": np.ones(episodes)}, updates=400)
        assert scores["value_low"] < reward.mean() < scores["value_high"]
        return scores["value_high"] - scores["value_low"]

    assert interval(20) > 3 * interval(5000)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_policy_that_leaves_the_log_is_warned_of(continuous, caplog):
    expert, kwargs = toys.guess_box_expert if continuous else toys.guess_expert, {"continuous": continuous}
    log = rl.record(expert, "toys/Guess-v0", env_kwargs=kwargs, episodes=60)
    judge = partial(
        rl.evaluate_offline, demonstrations=log, updates=0, action_type="continuous" if continuous else None
    )
    assert judge(expert)["uncovered"] == 0
    assert not caplog.messages
    assert judge(lambda observation: expert(-observation))["uncovered"] == 1
    assert "leaves what the log covers: 100%" in caplog.text


def test_box_actions_are_valued_by_their_rewards():
    log, judge = guesses(continuous=True, episodes=150), partial(rl.evaluate_offline, gamma=0, updates=500)
    values = [judge(lambda observation, k=k: k * observation[:1], log)["value"] for k in (0.8, -0.5)]
    assert values == pytest.approx([0.8, -0.5], abs=0.1)


@pytest.mark.parametrize("network", [rl.networks.GRU, partial(rl.networks.Recurrent, history=3)])
def test_an_agent_that_remembers_is_followed_through_each_episode(network):
    agent = rl.PPO("toys/Guess-v0", network=network, ortho_init=False)
    log = rl.record(agent, "toys/Guess-v0", episodes=30)
    assert rl.evaluate_offline(agent, log, updates=0)["accuracy"] == 1
    assert rl.recommend(agent, frame(log)).recommended_action.tolist() == log.action.tolist()


def test_images_are_seen_through_the_policys_encoder():
    log = rl.record(lambda observation: 1, toys.Pictures, episodes=6, epsilon=1)
    agent = fit(rl.CQL(demonstrations=log, **SMALL | {"batch_size": 2}, total_updates=2, epoch_timesteps=4))
    assert agent.observation_space == toys.Pictures.observation_space
    assert math.isfinite(agent.last_evaluation["value"])
