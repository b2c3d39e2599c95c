import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.envs.grid import DX, DY
from rl_lightning.exploration.bins import StateVariables
from rl_lightning.exploration.cooperative import quickest_ways
from rl_lightning.exploration.navigator import Trial
from rl_lightning.exploration.steps import Steps
from rl_lightning.networks.observations import Observations
from tests.helpers import assert_same, fit, saved, weights
from tests.teams.tasks import FAR_CORNER


@pytest.mark.parametrize("task", ["Pass", "SecretRoom", "PushBox"])
def test_each_agent_slips_by_itself_into_one_of_its_other_moves(task):
    env, moves = gym.make(f"rl_lightning/{task}-v0", slip=0.3), []
    env.reset(seed=0)
    for _ in range(3000):
        before, _ = env.reset()
        moves.append((env.step([1, 3])[0] - before)[:4].reshape(2, 2))
    made = (np.array(moves)[:, :, None] == np.stack([DX, DY], 1)).all(-1)
    np.testing.assert_allclose(made.mean(0), [[0.1, 0.7, 0.1, 0.1], [0.1, 0.1, 0.1, 0.7]], atol=0.03)
    assert (made[:, 0, 1] & made[:, 1, 3]).mean() == pytest.approx(0.49, abs=0.03)


def test_the_seed_decides_the_slips():
    def path(seed):
        env = rl.envs.PassEnv(slip=0.5)
        env.reset(seed=seed)
        return [env.step([3, 1])[0].tolist() for _ in range(10)]

    assert path(1) == path(1) != path(2)


def make(steps=120_000, **settings):
    L.seed_everything(0, verbose=False)
    return rl.CMAE(FAR_CORNER, total_timesteps=steps, eval_episodes=0, repeat_probability=0.8, **settings)


def test_routes_solve_a_task_with_slips_that_tables_alone_do_not():
    steered, plain = (fit(make(follow_routes=each)).evaluate(50)["success"] for each in (True, False))
    assert steered > 0.9
    assert plain < 0.5


def test_a_run_with_routes_resumes_exactly_and_its_policy_exports():
    agent = fit(make())
    assert_same(weights(fit(make(), saved(fit(make(), max_steps=150)))), weights(agent))
    agent.policy.route = agent.navigator.best  # even if the tables have overtaken it
    assert agent.evaluate(20)["success"] > 0.9
    states = np.random.default_rng(0).integers(12, size=(500, 4))
    masks = np.random.default_rng(1).random((500, 2, 4)).argsort(-1) > 0
    rl.export(loaded := rl.load(saved(agent), trust=True), "policy.pt2", action_mask=True)
    exported = torch.export.load("policy.pt2").module()(torch.from_numpy(states), torch.from_numpy(masks).flatten(1))
    np.testing.assert_equal(exported.numpy(), loaded.act(states, action_mask=masks))
    np.testing.assert_equal(loaded.act(states), agent.act(states))


def test_routes_also_work_through_the_collector():
    assert fit(make(n_envs=4, steps=100_000)).evaluate(50)["success"] > 0.9


@pytest.mark.parametrize("env", ["rl_lightning/Pass-v0", "FrozenLake-v1"])
def test_routes_stay_off_without_chance_and_where_actions_do_not_explain_the_changes(env):
    agent = fit(rl.CMAE(env, total_timesteps=12_000, eval_episodes=0))
    assert agent.navigator.next_look > 12_000
    assert not agent.navigator.active


def test_bins_follow_bounds_whole_numbers_or_the_range_seen():
    box = gym.spaces.Box(np.float32([0, -np.inf]), np.float32([1, np.inf]))
    variables = StateVariables(
        Observations(gym.spaces.Dict(state=gym.spaces.Tuple([box, gym.spaces.Discrete(99)]))), "state"
    )
    seen = np.float32([[0, 10, 0], [0.1, 14, 5]])
    cells = variables.fit(seen, 4, None).cells(np.float32([[0, 10, 0], [0.26, 11.5, 1], [1, 14, 98], [1, 30.5, 7]]))
    assert (cells - cells[0]).tolist() == [[0, 0, 0], [1, 1, 1], [3, 3, 98], [3, 20, 7]]
    fine = variables.fit(np.float32([[0.9, 0, 0]]), 4, [1e-4, 1, 1]).cells(
        np.float32([[0.90005, 0, 0], [0.90025, 0, 0]])
    )
    assert fine[1, 0] - fine[0, 0] == 2  # though thousands of bins lie between them and the lower bound


def test_the_quickest_ways_end_at_an_episodes_first_arrival():
    arrives = np.array([[1, 0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0, 0, 1]], bool).T
    ends = np.array([[0, 1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0]], bool).T
    ways = quickest_ways(arrives, ends, 3, np.random.default_rng(0))
    assert [way.tolist() for way in ways] == [[13, 15], [4, 6, 8], [0]]


def test_a_route_from_init_from_lasts_only_while_it_succeeds():
    source = fit(make(40_000))
    source.policy.route = source.navigator.best
    path = saved(source)
    assert fit(make(500, init_from=path)).evaluate(20)["success"] > 0.8
    hopeless = fit(make(5000, init_from=path, env_kwargs={"max_episode_steps": 5}))
    other = fit(rl.QLearning(FAR_CORNER, total_timesteps=100, init_from=path))
    assert len(hopeless.policy.route.states) == len(other.policy.route.states) == 0


def test_a_trial_prefers_return_to_speed_and_leaves_out_episodes_that_were_cut_off():
    def trial(time, reward, terminated):
        steps = Steps.zeros(len(time), 1, 1)
        steps.time[:], steps.reward[:], steps.terminated[:] = time, reward, terminated
        (tried := Trial()).add(steps)
        return tried.score

    assert trial([0, 1, 2, 0], [0, 0, 10, -5], [0, 0, 1, 0]) == (10, -3) > trial([0, 1], [-2, 10], [0, 1])
