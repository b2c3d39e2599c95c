import gymnasium as gym
import numpy as np
import pytest

import rl_lightning as rl
from tests.helpers import assert_same, fit, saved, weights
from tests.toys import Count, Strict

SMALL = {"net_arch": [8], "batch_size": 4, "eval_episodes": 0, "train_freq": 1}
FIFTY = {"env": Strict, "env_kwargs": {"length": 50}, "expert": lambda observation: [0.25], **SMALL}


def stored(agent):
    return agent.memory.latest(agent.memory.rows)


@pytest.mark.parametrize(("settings", "steps"), [({"learning_starts": 120}, 120), ({"warmup_episodes": 3}, 150)])
def test_the_expert_plays_the_warm_up_in_steps_or_episodes(settings, steps):
    agent = fit(rl.DDPG(**FIFTY, **settings, total_timesteps=170))
    assert (stored(agent).action.ravel() == 0.25).tolist() == [True] * steps + [False] * (170 - steps)
    assert agent.update_critics.count == 170 - steps


def test_the_warm_up_has_its_own_cap_and_resumes_exactly():
    def make():
        return rl.SAC(**FIFTY, warmup_episodes=3, warmup_max_steps=10, total_timesteps=130)

    first = make()
    path = saved(fit(first, max_steps=14))
    assert stored(fit(first)).truncated.nonzero()[0].tolist() == [9, 19, 29, 79, 129]
    assert_same(weights(fit(make(), path)), weights(first))


def test_max_episodes_ends_the_run_at_once():
    agent = fit(rl.TD3(**FIFTY, max_episodes=3, learning_starts=140, compile=False))
    assert agent.num_timesteps == 150
    assert fit(rl.load(saved(agent), trust=True, max_episodes=4, expert=FIFTY["expert"])).num_timesteps == 200


@pytest.mark.parametrize("algorithm", [rl.DDPG, rl.TD3, rl.SAC])
@pytest.mark.parametrize("n_envs", [1, 4])
def test_demonstrations_fill_the_memory_first(algorithm, n_envs):
    shown = rl.record(lambda observation: observation[:1], "Pendulum-v1", episodes=3, max_steps=7)
    agent = fit(algorithm("Pendulum-v1", **SMALL, n_envs=n_envs, demonstrations=shown, total_timesteps=8))
    held = stored(agent).take(slice(-8))
    assert len(held.reward) == -(-21 // n_envs) * n_envs
    assert set(held.reward) == set(shown.reward)
    np.testing.assert_allclose(2 * held.action[:, 0], held.observation[:, 0], atol=1e-6)  # its actions span ±2
    goes_on = ~held.truncated[:-n_envs]
    np.testing.assert_array_equal(held.next_observation[:-n_envs][goes_on], held.observation[n_envs:][goes_on])
    assert held.truncated[-n_envs:].all()


def test_dqn_learns_from_demonstrations_with_masks_and_needs_them_no_more_once_saved(tmp_path):
    rl.record(lambda observation: 0, Count, episodes=4).save("demos.npz")
    (tmp_path / "demos").mkdir()  # which makes "demos.npz" look like an import path
    ready = gym.vector.SyncVectorEnv([Count] * 2)
    agent = fit(rl.DQN(ready, **SMALL, demonstrations="demos.npz", learning_starts=0, total_timesteps=4))
    assert agent.update.count == 2
    np.testing.assert_array_equal(stored(agent).action_mask[:, 1], stored(agent).observation[:, 1] % 2)
    path = saved(agent)
    (tmp_path / "demos.npz").unlink()
    assert fit(rl.load(path, env=ready, total_timesteps=8)).update.count == 4


def test_hindsight_relabels_demonstrations():
    shown = rl.record(lambda observation: 0, "rl_lightning/BitFlip-v0", episodes=2)
    settings = {"memory": {"hindsight": True}, "demonstrations": shown, "total_timesteps": 1}
    agent = fit(rl.DQN("rl_lightning/BitFlip-v0", **SMALL, **settings))
    assert shown.reward.max() == -1
    assert (agent.memory.sample(200, agent.rng, 0.9).reward == 0).mean() > 0.3


NO_REWARDS = rl.Demonstrations(observation=np.zeros((2, 1)), action=[[0]], length=[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_starts": 101, "buffer_size": 100}, "warm-up would overflow.*101.*100"),
        ({"warmup_episodes": 3, "buffer_size": 100}, "warm-up would overflow"),
        ({"buffer_size": 120, "demonstrations": rl.record(lambda x: [0], Strict, episodes=5)}, "and demonstrations"),
        ({"demonstrations": NO_REWARDS}, "demonstrations have none"),
        ({"demonstrations": "absent.npz"}, "no demonstrations file"),
        ({"warmup_policy": "expert", "expert": None}, "needs an expert"),
        ({"expert": lambda observation: [0, 0]}, r"expert's action has shape \(2,\), and the environment's has \(1,\)"),
        ({"expert": lambda observation: None}, "expert's action must be finite numbers.*None"),
        ({"expert": "absent.ckpt"}, "no checkpoint file"),
        ({"expert": rl.DQN("CartPole-v1")}, "The expert has observations"),
    ],
)
def test_a_wrong_warm_up_is_refused(settings, message):
    with pytest.raises(rl.Error, match=message):
        fit(rl.DDPG(**FIFTY | settings))
