import os
import subprocess
import sys
from collections import Counter

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rl_lightning as rl
from rl_lightning import parts
from rl_lightning.core.collect.restoring import EpisodeRestorer
from rl_lightning.envs.dialogue import RulePolicy
from tests.envs.dialogue.helpers import make, play, random_policy
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def tiny_corpus(write):
    write()


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker():
    check_env(make(render_mode="ansi").unwrapped)


@pytest.mark.parametrize("share_of_rules", [0.0, 0.7])
def test_what_holds_in_every_episode(share_of_rules):
    env, expert, rng = make(render_mode="ansi"), RulePolicy(), np.random.default_rng(0)
    groups = [(start, 3) for start in range(0, 90, 3)] + [(start, 6) for start in range(191, 215, 6)]
    outcomes = set()

    def policy(observation):
        return expert(observation) if rng.random() < share_of_rules else rng.integers(env.action_space.n)

    for seed in range(150):
        observations, rewards, info = play(env, policy, seed)
        assert all(observation in env.observation_space for observation in observations)
        for start, width in [*groups, (183, 5), (215, 5)]:
            assert (observations[:, start : start + width].sum(axis=1) == 1).all()
        assert rewards == [-1] * (len(rewards) - 1) + [80 if info["is_success"] else -40]
        assert len(rewards) == env.render().count("System:") <= 20
        metrics = info["metrics"]
        assert all(type(value) is float and 0 <= value <= 1 for value in metrics.values())
        assert not info["is_success"] or metrics["inform_recall"] == metrics["match"] == 1
        outcomes.add(info["is_success"])
    assert outcomes == {False, True}


def test_an_episode_depends_on_the_random_state_alone():
    used, fresh = make(), make(render_mode="ansi")
    used.reset(seed=1)
    for seed in range(30):
        fresh.unwrapped.np_random.bit_generator.state = used.unwrapped.np_random.bit_generator.state
        np.testing.assert_equal(play(used, random_policy(used, seed)), play(fresh, random_policy(fresh, seed)))
        fresh = make(render_mode="ansi")


def test_a_running_episode_can_be_restored():
    first, second, expert = EpisodeRestorer(make()), EpisodeRestorer(make()), RulePolicy()
    play(first, expert, seed=3)
    observation = first.step(expert(first.reset()[0]))[0]
    second.resume_from = first.snapshot()
    np.testing.assert_equal(second.reset(seed=9)[0], observation)
    assert second.resumed


def test_seeds_in_a_row_play_each_goal_once_and_other_resets_draw():
    env = make(split="test").unwrapped

    def goal(seed):
        env.reset(seed=seed)
        return id(env._user.goal)

    every = Counter(map(id, env._goals))
    assert Counter(goal(2**30 + i) for i in range(env.n_goals)) == every
    assert {goal(None) for _ in range(600)} == set(every)


def test_domains_cut_goals_down():
    whole, hotels = make().unwrapped, make(domains=["hotel"]).unwrapped
    assert hotels._goals == [(errand,) for goal in whole._goals for errand in goal if errand.domain == "hotel"]
    assert 0 < hotels.n_goals < whole.n_goals
    assert hotels.layout == whole.layout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(split="dev"), "split must be one of 'train', 'val', 'test', not 'dev'"),
        (lambda: make(domains="hotel"), "domains must be a list"),
        (lambda: make(domains=["police"]), "domains must be one of 'attraction'"),
        (lambda: make(domains=[]), "No goal of the train split"),
        (lambda: make().unwrapped.demonstrations("dev"), "split must be one of"),
        (lambda: make().unwrapped.demonstrations(without_domain="hotels"), "without_domain must be one of"),
        (lambda: play(make().unwrapped, lambda _: -1), "whole number from 0 to"),
        (lambda: play(make().unwrapped, lambda _: 300), "whole number from 0 to"),
        (lambda: play(make().unwrapped, lambda _: 1.5), "whole number from 0 to"),
        (lambda: RulePolicy()(np.zeros((2, 229))), r"not one of shape \(2, 229\)"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(rl.SettingError, match=message):
        call()


def test_a_finished_dialogue_takes_no_step():
    env = make()
    play(env, RulePolicy(), seed=0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_the_rules_meet_every_goal_and_label_any_state():
    env, expert = make(), parts.instance("expert", parts.describe(RulePolicy()), RulePolicy)
    assert all(play(env, expert, seed)[2]["is_success"] for seed in range(200))
    noise = np.random.default_rng(0).random((300, 229)) < 0.2
    states = [*env.unwrapped.demonstrations()["observation"], *noise, np.zeros(229, np.float32)]
    actions = [expert(state) for state in states]
    assert all(type(action) is int and action in env.action_space for action in actions)
    assert [expert(state) for state in reversed(states)] == actions[::-1]


def test_an_agent_trains_and_is_evaluated():
    settings = {"eval_env_kwargs": {"split": "test"}, "eval_episodes": 2, "total_timesteps": 128}
    agent = rl.PPO("rl_lightning/Dialogue-v0", n_envs=2, n_steps=32, **settings)
    L.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(agent)
    env = make(split="test")
    assert agent.evaluate(episodes=12)["returns"] == [sum(play(env, agent.act, seed)[1]) for seed in range(12)]


def test_other_processes_agree_and_import_no_torch():
    script = """
import sys, gymnasium, rl_lightning.cli.data
env = gymnasium.make("rl_lightning/Dialogue-v0", render_mode="ansi")
print(env.unwrapped.layout, env.unwrapped.action_labels.tolist(), env.unwrapped.action_features.tolist())
env.action_space.seed(0)
for seed in range(40):
    env.reset(seed=seed)
    while not env.step(env.action_space.sample())[2]: pass
    print(env.render())
assert not {"torch", "numba"} & set(sys.modules)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
