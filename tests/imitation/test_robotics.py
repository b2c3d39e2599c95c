import numpy as np
import pytest

import rl_lightning as rl
from rl_lightning.imitation import FetchPickAndPlaceExpert, FetchPushExpert, FetchReachExpert
from tests.helpers import assert_same, fit, saved, weights

pytest.importorskip("gymnasium_robotics", reason="needs the extra robotics")
SMALL = {"net_arch": [16], "batch_size": 16, "eval_episodes": 0}


def test_the_reach_expert_moves_by_ten_times_the_offset():
    action = FetchReachExpert()({"observation": np.ones(10), "desired_goal": 1 + np.array([0.02, -0.2, 0])})
    np.testing.assert_allclose(action, [0.2, -1, 0, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("expert", "env"),
    [
        (FetchReachExpert, "FetchReach-v4"),
        (FetchPushExpert, "FetchPush-v4"),
        (FetchPickAndPlaceExpert, "FetchPickAndPlace-v4"),
    ],
)
def test_the_experts_succeed(expert, env):
    shown = rl.record(expert, env, episodes=6)
    assert shown.success.all()
    assert (shown.length == 50).all()
    assert not shown.terminated.any()


@pytest.mark.parametrize("algorithm", [rl.DDPG, rl.TD3, rl.SAC])
def test_hindsight_on_fetch_resumes_exactly_in_the_middle_of_an_episode(algorithm):
    agent = algorithm("FetchPush-v4", **SMALL, memory={"hindsight": True}, learning_starts=60, total_timesteps=90)
    path = saved(fit(agent, max_steps=70))
    assert_same(weights(fit(rl.load(path))), weights(fit(agent)))
    assert (agent.memory.sample(100, agent.rng, 0.9).reward == 0).mean() > 0.5


def test_a_maze_pays_ones_reports_success_and_ends_at_replaced_goals():
    task = {"env_kwargs": {"continuing_task": False, "max_episode_steps": 30}, "memory": {"hindsight": True}}
    agent = fit(rl.TD3("PointMaze_UMaze-v3", **SMALL, **task, total_timesteps=120))
    batch = agent.memory.sample(100, agent.rng, 0.9)
    assert set(batch.reward) == {0, 1}
    np.testing.assert_array_equal(batch.terminated, batch.reward == 1)
    assert "success" in agent.evaluate(1)


@pytest.mark.parametrize(("env", "bound"), [("MountainCarContinuous-v0", 1), ("InvertedPendulum-v5", 3)])
def test_a_clone_acts_in_the_environments_scale(env, bound):
    settings = {"expert": lambda observation: [0.8 * bound], "total_timesteps": 200, "learning_starts": 16}
    agent = fit(rl.DAgger(env, **SMALL, **settings, learning_rate=2e-2))
    assert agent.evaluate(1, trace=True)["actions"][0][0] == pytest.approx(0.8 * bound, rel=0.05)
