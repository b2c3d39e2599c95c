"""Rewards that keep learning beside an agent with replay, and a frozen one in the wrong place."""

from functools import partial

import numpy as np
import pytest
import torch

import rl_lightning as rl
from tests import toys
from tests.helpers import fit, saved, weights
from tests.rewards.tasks import guess_model, small

SETTINGS = {"net_arch": [16], "gamma": 0.5, "learning_rate": 1e-2, "batch_size": 32, "train_freq": 4, "compile": False}


def imitator(cls, kind, reward=None, **settings):
    box = cls is not rl.DQN
    expert = toys.guess_box_expert if box else toys.guess_expert
    reward = kind(expert=expert, learning_rate=1e-2, batch_size=32, **reward or {})
    own = {"target_update_interval": 20} if cls is rl.DQN else {"ent_coef": "auto_0.1"} if cls is rl.SAC else {}
    return cls("toys/Guess-v0", env_kwargs={"continuous": box}, reward=reward, **SETTINGS | own | settings)


@pytest.mark.parametrize("cls", [rl.SAC, rl.TD3, rl.DQN])
@pytest.mark.parametrize("kind", [rl.GAIL, rl.AIRL])
def test_imitates_without_the_tasks_reward(cls, kind):
    result = fit(imitator(cls, kind, total_timesteps=1000)).evaluate(30)
    assert result["return"] > 0.6 * result["length"]


def test_a_fine_tuned_model_goes_on_learning_beside_replay():
    agent = imitator(rl.DQN, partial(rl.FineTunedReward, guess_model()), total_timesteps=600)
    before = weights(agent.reward_model)
    assert fit(agent).evaluate(30)["success"] >= 0.9
    assert any((value != before[name]).any() for name, value in weights(agent.reward_model).items() if value.ndim == 2)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_batch_has_the_rewards_of_the_present_discriminator(n_steps):
    shares, memory = {"env_weight": 0.25, "weight": 2, "absorbing": False}, rl.ReplayMemory(n_steps=n_steps)
    agent = fit(imitator(rl.DQN, rl.GAIL, shares, memory=memory, total_timesteps=200, n_envs=2))
    found = agent.for_learning(agent.memory.sample(64, np.random.default_rng(0), 0.5))
    steps = agent.memory.read(np.arange(200)).to(agent.device)
    with torch.no_grad():
        present = (0.25 * steps.env_reward + 2 * agent.reward.score(steps)).numpy()
    assert np.abs(present - steps.reward.numpy()).max() > 0.5
    agent.memory.field("reward")[:200] = present
    np.testing.assert_allclose(found.reward, agent.memory.sample(64, np.random.default_rng(0), 0.5).reward, atol=1e-4)


def test_fakes_can_be_limited_to_the_newest_steps():
    agent = fit(rl.DQN("toys/Guess-v0", n_envs=2, buffer_size=20, total_timesteps=56, eval_episodes=0))
    drawn = agent.memory.sample_steps(200, np.random.default_rng(0), newest=6)
    assert set(drawn.observation[:, 1]) == set(agent.memory.latest(3).observation[:, 1])


@pytest.mark.parametrize(
    "other", [{"env": "CartPole-v1"}, {"env": "toys/Guess-v0", "env_kwargs": {"continuous": True}}]
)
def test_a_frozen_reward_is_checked_against_the_environment_when_it_is_loaded(other):
    reward = rl.FrozenReward(
        saved(fit(small(env="toys/Guess-v0", expert=toys.guess_expert, encoder="none")), "model.ckpt")
    )
    with pytest.raises(rl.SettingError, match="model.ckpt has (observations|actions) .* but the environment has"):
        rl.PPO(reward=reward, **other)
    saved(fit(rl.PPO("toys/Guess-v0", reward=reward, n_steps=8, total_timesteps=8)))
    with pytest.raises(rl.SettingError, match="but env has"):
        fit(rl.load("agent.ckpt", total_timesteps=16, **other))
