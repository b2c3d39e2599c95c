"""Bonuses for novelty: their values, where they enter, and where they never do."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import Batch
from tests import toys
from tests.helpers import fit
from tests.teams.tasks import GuessTogether

BRIEF = {"total_timesteps": 96, "net_arch": [8], "eval_episodes": 2, "compile": False}


class Chain(gym.Env):
    """Only the far end pays. One action of three leads on, one back to the start, and one stays."""

    observation_space, action_space = spaces.Discrete(12), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        self.place, self.time = (self.place + 1, 0, self.place)[(action + self.place) % 3], self.time + 1
        return self.place, float(self.place == 11), self.place == 11, self.time == 16, {}


def bonuses(part, space, rows, ends=(), valid=None):
    agent = rl.PPO(lambda: gym.wrappers.TransformObservation(Chain(), lambda x: x, space), curiosity=part)
    found = []
    for time, row in enumerate(rows):
        flags = {"terminated": np.array([time in ends]), "truncated": np.zeros(1, bool)}
        step = Batch(next_observation=np.array([row]), valid=np.array([valid is None or valid[time]]), **flags)
        found.append(agent.curiosity.on_step(step).bonus.item())
    return found


def test_counts_fall_with_each_visit_and_start_anew_with_each_episode():
    states = spaces.Discrete(3)
    assert bonuses(rl.EpisodicCounts(), states, [1, 1, 1, 1], ends=[2]) == pytest.approx([1, 0.707107, 0.577350, 1])
    assert bonuses(rl.EpisodicCounts(first_visit=True), states, [1, 2, 1, 1], ends=[2]) == [1, 1, 0, 1]
    assert bonuses(rl.EpisodicCounts(), states, [1, 1], valid=[False, True]) == [0, 1]  # a reset is no visit


def test_floats_are_counted_in_bins():
    first, rows = partial(rl.EpisodicCounts, first_visit=True), [[0.1], [0.9], [1.1], [-0.1]]
    assert bonuses(first(), spaces.Box(-8, 8, (1,)), rows) == [1, 0, 1, 1]
    assert bonuses(first(bin_width=2), spaces.Box(-np.inf, np.inf, (1,)), rows) == [1, 0, 0, 1]
    with pytest.raises(rl.SettingError, match="needs a bin_width"):
        rl.PPO("CartPole-v1", curiosity=first())


def test_a_transition_of_several_steps_gets_the_discounted_bonus_of_each():
    memory, bonus = rl.ReplayMemory(n_steps=3), rl.EpisodicCounts(weight=2)
    agent = fit(rl.DQN(Chain, memory=memory, curiosity=bonus, gamma=0.5, n_envs=2, batch_size=64, **BRIEF))
    drawn = agent.memory.sample(64, np.random.default_rng(0), 0.5)
    agent.memory.field("reward")[:] = agent.memory.field("bonus")  # so that the memory itself sums them
    summed = agent.memory.sample(64, np.random.default_rng(0), 0.5).reward
    np.testing.assert_allclose(agent.for_learning(drawn).reward, drawn.reward + 2 * summed, rtol=1e-5)


def test_the_distillation_error_is_small_only_where_the_agent_has_been():
    bonus = rl.RND(update_timesteps=8, learning_rate=3e-3)
    agent = fit(rl.DQN(Chain, curiosity=bonus, **BRIEF | {"total_timesteps": 1600}, learning_starts=1600))
    scores = agent.curiosity.score(Batch(next_observation=torch.arange(12)))
    assert scores[:2].max() < 0.05 * scores[9:].min()


def test_a_subclass_keeps_a_curiosity_of_its_own():
    class Own(rl.PPO):
        def build(self):
            super().build()
            self.curiosity = 0.5

    assert fit(Own(Chain, n_steps=32, **BRIEF)).curiosity == 0.5


AGENTS = {
    "PPO": partial(rl.PPO, n_steps=32, n_epochs=1, normalize_rewards=True),
    "PQN": partial(rl.PQN, batch_size=32),
    "recurrent DQN": partial(rl.DQN, network=rl.networks.GRU, learning_starts=32),
    "SAC with hindsight": partial(
        rl.SAC,
        env_kwargs={"continuous": True},
        wrappers=[toys.GuessGoal],
        memory=rl.ReplayMemory(hindsight=True),
        learning_starts=80,
    ),
    "QMIX": partial(rl.QMIX, wrappers=[GuessTogether], learning_starts=64),
    "MAPPO": partial(rl.MAPPO, wrappers=[GuessTogether], n_steps=32, n_epochs=1),
}


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("bonus", [rl.RND(weight=1e3, update_timesteps=16), rl.EpisodicCounts(weight=1e3)], ids=type)
def test_any_agent_learns_from_a_bonus_that_no_return_shows(name, bonus, monkeypatch):
    agent, largest = AGENTS[name]("toys/Guess-v0", curiosity=bonus, **BRIEF), []
    learn = agent.for_learning
    monkeypatch.setattr(agent, "for_learning", lambda batch: largest.append((x := learn(batch)).reward.max()) or x)
    metrics = fit(agent).trainer.callback_metrics
    assert max(largest) > 30
    assert metrics["train/bonus"] > 0
    assert np.abs(agent.memory.field("reward")).max() <= 2
    assert all(abs(metrics[f"{kind}/return"]) <= 2 * metrics[f"{kind}/length"] for kind in ("train", "eval"))


@pytest.mark.parametrize(
    ("bonus", "solved"),
    [(None, 0), (rl.EpisodicCounts(weight=0.05, first_visit=True), 1), (rl.RND(weight=[1, 0], update_timesteps=32), 1)],
    ids=["none", "counts", "RND"],
)
def test_a_bonus_leads_to_a_reward_that_chance_does_not_find(bonus, solved):
    settings = {"n_envs": 8, "n_steps": 32, "n_epochs": 2, "batch_size": 128, "learning_rate": 5e-3, "gamma": 0.9}
    agent = fit(rl.PPO(Chain, curiosity=bonus, total_timesteps=12_000, ent_coef=0.01, net_arch=[32], **settings))
    assert agent.evaluate(1)["return"] == solved
