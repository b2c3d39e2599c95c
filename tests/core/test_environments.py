import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rl_lightning as rl
from tests import toys
from tests.helpers import assert_same, fit, saved, weights

COLLECT = {"learning_starts": 10**6, "buffer_size": 1000, "total_timesteps": 120, "eval_episodes": 0}


def assert_clean_transitions(agent, truncate):
    steps = agent.memory.latest(1000)
    steps = steps.take(steps.get("valid", slice(None)))
    assert (steps.next_observation == steps.observation + np.array([0, 1])).all()
    assert (steps.reward == 1).all()
    assert (steps.action_mask[:, 1] == steps.observation[:, 1] % 2).all()
    assert (steps.next_action_mask[:, 1] == steps.next_observation[:, 1] % 2).all()
    assert not steps["terminated" if truncate else "truncated"].any()
    assert set(steps.next_observation[steps.terminated | steps.truncated, 1]) == {2, 3, 4}
    assert 2 < agent.trainer.callback_metrics["train/return"] == agent.trainer.callback_metrics["train/length"] < 4


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_every_autoreset_mode_gives_clean_transitions(kind, mode, truncate):
    env = kind([functools.partial(toys.Count, truncate=truncate)] * 3, autoreset_mode=mode)
    assert_clean_transitions(fit(rl.DQN(env, **COLLECT)), truncate)
    assert not env.closed
    env.close()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_own_vector_environments_give_clean_transitions(mode):
    assert_clean_transitions(fit(rl.DQN(toys.Count, n_envs=3, vectorization_mode=mode, **COLLECT)), False)


def test_on_policy_agents_never_learn_from_an_ignored_action():
    agent, seen = rl.PPO(SyncVectorEnv([lambda: toys.Count(3)] * 2), n_steps=8, total_timesteps=64), []
    agent.learn_from = lambda batch: seen.extend(batch.observation[:, 1].tolist())
    assert fit(agent).trainer.callback_metrics["eval/return"] == 3
    assert (len(seen), set(seen)) == (64, {0, 1, 2})


@pytest.mark.parametrize(
    ("env", "mode"),
    [
        ("CartPole-v1", "async"),
        ("FrozenLake-v1", "sync"),
        ("Taxi-v4", "sync"),
        ("LunarLander-v3", "sync"),
        ("HalfCheetah-v5", "sync"),
    ],
)
def test_real_environments_are_restored_mid_episode(env, mode, caplog):
    pytest.importorskip({"LunarLander-v3": "Box2D", "HalfCheetah-v5": "mujoco"}.get(env, "gymnasium"))
    settings = {
        "n_envs": 2,
        "n_steps": 50,
        "total_timesteps": 600,
        "eval_episodes": 0,
        "env_kwargs": {"max_episode_steps": 130},
    }
    agent = rl.A2C(env, vectorization_mode=mode, **settings)
    path = saved(fit(agent, max_steps=3))
    assert_same(weights(fit(rl.load(path))), weights(fit(agent)))
    assert "not exactly" not in caplog.text


@pytest.mark.parametrize(
    "settings", [{"env": toys.Count}, {"env": "CartPole-v1", "vectorization_mode": "vector_entry_point"}]
)
def test_an_environment_that_cannot_be_restored_starts_anew_and_says_so(settings, caplog):
    path = saved(fit(rl.DQN(**settings, **COLLECT), max_steps=10))
    assert fit(rl.load(path, trust=True)).memory.latest(120).truncated[39]
    assert "1 environment(s) could not be restored" in caplog.text


def test_a_native_environment_with_a_state_dict_resumes_exactly():
    from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

    class Saving(CartPoleVectorEnv):
        def state_dict(self):
            return {
                "arrays": [a.copy() for a in (self.state, self.steps, self.prev_done)],
                "random": self.np_random.bit_generator.state,
            }

        def load_state_dict(self, state):
            self.state, self.steps, self.prev_done = map(np.array, state["arrays"])
            self.np_random.bit_generator.state = state["random"]

    agent = rl.A2C(Saving(4), total_timesteps=800, eval_episodes=0)
    path = saved(fit(agent, max_steps=20))
    assert_same(weights(fit(rl.load(path, env=Saving(4)))), weights(fit(agent)))


def test_evaluation_equals_a_hand_written_loop():
    agent, env, returns = rl.PPO("CartPole-v1"), gym.make("CartPole-v1"), []
    for seed in range(7, 20):
        (observation, _), done = env.reset(seed=seed), False
        returns.append(0)
        while not done:
            observation, reward, *ends, _ = env.step(agent.act(observation))
            returns[-1], done = returns[-1] + reward, any(ends)
    assert agent.evaluate(13, seed=7) == {"return": np.mean(returns), "length": np.mean(returns), "returns": returns}


def test_evaluation_has_its_own_settings_and_cannot_hang():
    assert rl.DQN(toys.Count, env_kwargs={"length": 2}, eval_env_kwargs={"length": 5}).evaluate(2)["return"] == 5
    assert rl.DQN(lambda: toys.Count(10**9), eval_max_steps=7).evaluate(2)["length"] == 7
    with pytest.raises(rl.SettingError, match="eval_env has"):
        fit(rl.DQN("CartPole-v1", eval_env="Acrobot-v1"))
