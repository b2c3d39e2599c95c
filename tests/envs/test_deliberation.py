import gymnasium as gym
import numpy as np
import pytest

import rl_lightning as rl
from rl_lightning.envs import BanditEnv, CostGridEnv, MouselabEnv, SearchEnv, StoppingEnv
from rl_lightning.envs.deliberation.tree import PRESETS


def test_nodes_are_in_depth_first_order():
    env = MouselabEnv("312-const", render_mode="ansi")
    assert env.problem.parent.tolist() == [-1, 0, 1, 2, 2, 0, 5, 6, 6, 0, 9, 10, 10]
    env.reset(options={"belief": {3: -5, 5: 10}})
    assert env.render().splitlines()[:6] == [
        "0: start",
        "├─ 1: ?",
        "│  └─ 2: ?",
        "│     ├─ 3: -5",
        "│     └─ 4: ?",
        "├─ 5: 10",
    ]


@pytest.mark.parametrize("preset", PRESETS)
def test_clicks_masks_and_texts(preset):
    env, rng = MouselabEnv(preset, cost=0.5), np.random.default_rng(0)
    observation, info = env.reset(seed=1)
    stop = env.action_space.n - 1
    for count, click in enumerate(order := rng.permutation(stop - 1)[:9] + 1, 1):
        observation, reward, terminated, _, info = env.step(click)
        assert (reward, terminated) == (-0.5, False)
        assert env.observation_space.contains(observation)
        assert set(np.flatnonzero(info["action_mask"] == 0)) == {0, *order[:count]}
        assert env.decode(env.encode()) == env.revealed
    np.testing.assert_equal(env.step(order[0])[:4], (observation, -0.5, False, False))
    assert env.step(stop)[2]


@pytest.mark.parametrize("env", [MouselabEnv(), SearchEnv()])
def test_masked_actions_end_in_truncation_and_unknown_ones_in_an_error(env):
    masked = env.reset(seed=0)[1]["action_mask"].argmin()
    assert [env.step(masked)[3] for _ in range(100)] == [False] * 99 + [True]
    with pytest.raises(rl.SettingError, match="from 0 to"):
        env.step(-1)


def test_a_reset_to_a_belief_keeps_it_draws_the_rest_and_is_not_remembered():
    env, drawn = MouselabEnv("skew"), []
    for seed in range(2000):
        env.reset(seed=seed, options={"belief": "0 7 _ _ _ 12 _ _ _ _"})
        env.step(4)
        assert (env.revealed[1], env.revealed[5]) == (7, 12)
        drawn.append(env.revealed[4])
    assert [drawn.count(value) / 2000 for value in (-3, 0, 7)] == pytest.approx([0.2, 0.5, 0.3], abs=0.03)
    assert not env.reset()[0].any()


def test_episodes_start_from_a_pool():
    env = MouselabEnv("small", start_beliefs=[{1: -1}, "0 _ _ _ -2 _ _"])
    assert {env.encode(env.reset(seed=seed)[0]) for seed in range(20)} == {"0 -1 _ _ _ _ _", "0 _ _ _ -2 _ _"}


def test_the_true_payoff_has_the_stop_value_as_its_mean():
    env, paid = MouselabEnv("skew", true_payoff=True), []
    for seed in range(3000):
        env.reset(seed=seed, options={"belief": {1: 7, 4: -3}})
        paid.append(env.step(10)[1])
    assert set(paid) == {7 + (a + b) / 2 for a in (-10, 2, 12) for b in (-10, 2, 12)}  # both leaves tie
    assert np.mean(paid) == pytest.approx(8.5, abs=0.3)


@pytest.mark.parametrize(("env", "limit"), [(StoppingEnv(), 29), (BanditEnv(2), 25)])
def test_sampling_ends_at_the_limit_and_every_sample_costs(env, limit):
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(limit)]
    assert [step[1] for step in steps] == [-0.01] * limit
    assert steps[-1][4]["action_mask"].nonzero()[0].tolist() == [env.action_space.n - 1]
    assert env.problem.belief(env.encode()).tolist() == steps[-1][0].tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "312const"}, "Did you mean 312-const"),
        ({"branching": [2]}, "both branching and priors"),
        ({"branching": [2, 2], "priors": [[(1, 1)]]}, "for each depth"),
        ({"branching": [2], "priors": [[(1, 0.5), (2, 0.4)]]}, "sum to 0.9"),
        ({"branching": [2], "priors": [[1, 2]]}, "pairs"),
        ({"branching": [9] * 9, "priors": [[(1, 1)]] * 9}, "nodes"),
        ({"cost": -1}, "at least 0"),
    ],
)
def test_bad_trees(settings, message):
    with pytest.raises(rl.SettingError, match=message):
        gym.make("rl_lightning/Mouselab-v0", **settings)


def test_the_benchmark_grid():
    env = CostGridEnv(cheap_border=True)
    assert env.reset(seed=0)[0].tolist() == [2, 2]
    first = env.costs.copy()
    assert (env.goal, first.shape) == ((11, 11), (14, 14))
    assert [env.step(0)[1] for _ in range(3)] == [-first[1, 2], -1, -1]
    assert env.state == (0, 2)
    env.reset()
    assert (env.costs != first)[1:-1, 1:-1].all()


def test_search_masks_stopping_until_there_is_a_plan():
    env = SearchEnv(env_kwargs={"costs": [[1, 5, 1]]}, max_frontier=2)
    assert env.reset()[1]["action_mask"].tolist() == [1, 0, 0]
    assert env.step(2)[1:3] == (-0.01, False)
    observation, reward, *_, info = env.step(0)
    assert (observation["frontier"][0].tolist(), reward, info["action_mask"].tolist()) == ([-5, 1], -0.01, [1, 0, 0])
    assert env.step(0)[4]["action_mask"].tolist() == [0, 0, 1]
    assert env.step(2)[1:3] == (-4, True)


def test_search_expands_no_state_twice_and_truncates_in_a_sealed_maze():
    env = SearchEnv(env_kwargs={"costs": [[1, 1, None, 1], [1, 1, None, 1]]})
    env.reset()
    assert [env.step(0)[2:4] for _ in range(4)] == [(False, False)] * 3 + [(False, True)]
