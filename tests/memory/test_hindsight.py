import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.envs import TerminateWhen
from rl_lightning.functional import clip_return, td_target
from tests.helpers import fit

KEYS = ("observation", "achieved_goal", "desired_goal")


class Line(gym.Env):
    """Its compute_terminated gives one answer for a whole batch, as those of Gymnasium-Robotics do."""

    observation_space = spaces.Dict({key: spaces.Box(-1e6, 1e6, (1,)) for key in KEYS})
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, ends=False):
        self.ends = ends

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.ends and bool((achieved_goal == desired_goal).all())


def seen(achieved, goal, mark):
    columns = np.broadcast_arrays(mark, achieved, goal)
    return {key: np.array(column, np.float32).reshape(-1, 1) for key, column in zip(KEYS, columns, strict=True)}


def holding(achieved, goal=9, env=None, terminated=False, **settings):
    """A memory with one episode. Each observation is marked with its time."""
    memory = rl.ReplayMemory(**{"hindsight": True, "n_sampled_goal": "always", **settings})
    memory.reserve(10)
    memory.use_goals_of(env or Line())
    for t in range(len(achieved) - 1):
        last = np.array([t == len(achieved) - 2])
        step = Batch(observation=seen(achieved[t], goal, t), next_observation=seen(achieved[t + 1], goal, t + 1))
        reward = np.float32([(achieved[t + 1] == goal) - 1])
        flags = {"terminated": last & terminated, "truncated": last & (not terminated)}
        memory.add(Batch(step, action=np.zeros((1, 1)), reward=reward, **flags))
    return memory


def outcomes(memory, n=400):
    """Each (time, goal, reward, terminated) that is drawn, and how often."""
    batch = memory.sample(n, np.random.default_rng(0), gamma=0.5)
    np.testing.assert_array_equal(batch.observation["desired_goal"], batch.next_observation["desired_goal"])
    columns = batch.observation["observation"], batch.observation["desired_goal"], batch.reward, batch.terminated
    rows, counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)
    return dict(zip(map(tuple, rows.tolist()), counts, strict=True))


@pytest.mark.parametrize("ends", [False, True])
def test_final_takes_the_last_state_and_the_memory_keeps_the_real_goal(ends):
    memory = holding([0, 1, 2, 3], env=Line(ends), goal_selection_strategy="final")
    assert set(outcomes(memory)) == {(0, 3, -1, 0), (1, 3, -1, 0), (2, 3, 0, ends)}
    assert memory.latest(3).observation["desired_goal"].ravel().tolist() == [9, 9, 9]
    assert memory.latest(3).reward.tolist() == [-1, -1, -1]


def test_future_takes_this_outcome_or_a_later_one():
    drawn = outcomes(holding([0, 1, 2, 3]), 6000)
    assert {row[:3] for row in drawn} == {(0, 1, 0), (0, 2, -1), (0, 3, -1), (1, 2, 0), (1, 3, -1), (2, 3, 0)}
    assert drawn[1, 2, 0, 0] / drawn[1, 3, -1, 0] == pytest.approx(1, abs=0.12)


def test_episode_takes_any_state_but_the_first():
    drawn = outcomes(holding([0, 1, 2, 3], goal_selection_strategy="episode"))
    assert {row[:2] for row in drawn} == {(t, goal) for t in range(3) for goal in (1, 2, 3)}


def test_a_goal_that_was_passed_earlier_pays_there_too():
    assert [row[2] for row in outcomes(holding([0, 1, 2, 1], goal_selection_strategy="final"))] == [0, -1, 0]


def test_k_of_k_plus_one_are_relabelled():
    drawn = outcomes(holding([0, 1, 2, 3], n_sampled_goal=4), 5000)
    assert sum(count for row, count in drawn.items() if row[1] == 9) / 5000 == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("goal", "kept"), [(9, 1), (3, 0)])
def test_a_failure_stays_terminal_and_a_success_under_another_goal_does_not(goal, kept):
    memory = holding([0, 1, 2, 3], goal, Line(ends=True), terminated=True, goal_selection_strategy="episode")
    assert {row[1:] for row in outcomes(memory) if row[0] == 2} == {(1, -1, kept), (2, -1, kept), (3, 0, 1)}


@pytest.mark.parametrize(("condition", "flags"), [("success", [1, 0, 1]), ("success_at_limit", [0, 0, 1])])
def test_a_termination_rule_holds_for_replaced_goals(condition, flags):
    memory = holding([0, 1, 2, 1], env=TerminateWhen(Line(), condition), goal_selection_strategy="final")
    assert [row[3] for row in outcomes(memory)] == flags


def test_several_steps_share_a_goal_and_stop_where_it_is_met():
    batch = holding([0, 1, 2, 3, 4], env=Line(ends=True), n_steps=3).sample(300, np.random.default_rng(0), gamma=0.5)
    first = batch.observation["observation"][:, 0] == 0
    columns = batch.observation["desired_goal"], batch.next_observation["observation"], batch.reward, batch.discount
    found = set(map(tuple, np.column_stack(columns)[first].tolist()))
    assert found == {(1, 1, 0, 0), (2, 2, -1, 0), (3, 3, -1.5, 0), (4, 3, -1.75, 0.125)}


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("seed", range(4))
def test_goals_never_cross_episodes_or_come_from_overwritten_slots(strategy, seed):
    """Achieved goals are 100 × episode + time, and episodes may outlast the ring."""
    rng, n = np.random.default_rng(seed), seed + 1
    settings = {"goal_selection_strategy": strategy, "n_sampled_goal": "always", "prioritized": seed == 3}
    memory = rl.ReplayMemory(hindsight=True, **settings)
    memory.reserve(7 * n, n)
    memory.use_goals_of(Line())
    now, episodes = 100 * np.arange(n), n
    for _ in range(80):
        ended, cut = rng.random(n) < 0.15, rng.random(n) < 0.05
        step = Batch(observation=seen(now, -1, 0), next_observation=seen(now + 1, -1, 0), action=np.zeros((n, 1)))
        memory.add(Batch(step, reward=-np.ones(n, np.float32), terminated=np.zeros(n, bool), truncated=ended))
        memory.cut(cut)
        now, episodes = np.where(ended | cut, 100 * (episodes + np.arange(n)), now + 1), episodes + n
        batch, held = (
            memory.sample(40, np.random.default_rng(1), 0.9),
            memory.latest(7).next_observation["achieved_goal"],
        )
        goal, outcome = batch.observation["desired_goal"], batch.next_observation["achieved_goal"]
        assert np.isin(goal, held).all()
        assert (goal // 100 == outcome // 100).all()
        assert strategy == "episode" or (goal >= outcome).all()
        assert strategy != "final" or not np.isin(goal + 1, held).any()
        restored = memory.fresh()
        restored.reserve(7 * n, n)
        restored.use_goals_of(Line())
        restored.load_state_dict(memory.state_dict())
        np.testing.assert_equal(restored.sample(40, np.random.default_rng(1), 0.9), batch)


@pytest.mark.parametrize(
    ("discount", "next_value", "bounds", "expected"),
    [(0.98, -10, None, -10.8), (0, -10, None, -1), (0.98, 5, (-1, 0), 0), (0.98, -60, (-1, 0), -50)],
)
def test_targets(discount, next_value, bounds, expected):
    target = td_target(*torch.tensor([[-1.0], [discount], [next_value]]))
    assert clip_return(target, bounds, gamma=0.98).item() == pytest.approx(expected)


BITS = {"env_kwargs": {"n_bits": 8}, "n_envs": 4, "eval_episodes": 0, "net_arch": [64], "batch_size": 64}


def test_hindsight_learns_bit_flipping_where_plain_replay_does_not():
    settings = {**BITS, "total_timesteps": 6000, "train_freq": 1, "learning_rate": 5e-3, "target_update_interval": 200}
    with_it, without = (
        fit(rl.DQN("rl_lightning/BitFlip-v0", **settings, gamma=0.8, memory={"hindsight": on})).evaluate(50)["success"]
        for on in (True, False)
    )
    assert with_it > 0.9 > 0.3 > without


@pytest.mark.parametrize(
    "settings",
    [
        {"vectorization_mode": "async"},
        {"network": {"class_path": "rl_lightning.networks.Recurrent", "init_args": {"history": 3}}},
        {"wrappers": [lambda env: gym.wrappers.FrameStackObservation(env, 2)]},
        {"env": gym.make_vec("rl_lightning/BitFlip-v0", 4, "sync", n_bits=8), "env_kwargs": None},
        {"memory": {"hindsight": True, "on_device": True}},
    ],
    ids=["async", "recurrent", "stacked", "next-step", "on-device"],
)
def test_rewards_follow_the_drawn_goals_in_any_arrangement(settings):
    common = {"env": "rl_lightning/BitFlip-v0", **BITS, "total_timesteps": 300, "memory": {"hindsight": True}}
    agent = fit(rl.DQN(**common | settings))
    after = (batch := agent.memory.sample(200, agent.rng, 0.9)).next_observation
    met = (after["achieved_goal"] == after["desired_goal"]).all(-1).reshape(200, -1)[:, -1]
    assert 30 < met.sum() < 150
    np.testing.assert_array_equal(batch.reward, met - 1.0)
    np.testing.assert_array_equal(batch.terminated, met)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", "Dict observation with achieved_goal"),
        (type("Bare", (Line,), {"compute_reward": None}), "needs compute_reward"),
    ],
)
def test_an_environment_without_goal_rules_is_refused(env, message):
    with pytest.raises(rl.SettingError, match=message):
        fit(rl.TD3(env, memory={"hindsight": True}))


def test_a_wrapper_that_changes_rewards_is_pointed_out(caplog):
    doubled = [lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward)]
    fit(rl.DQN("rl_lightning/BitFlip-v0", **BITS, wrappers=doubled, total_timesteps=16, memory={"hindsight": True}))
    assert "reward is -2, where compute_reward gives -1" in caplog.text
