"""How hindsight calls an environment's `compute_reward`."""

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.memory import infos
from rl_lightning.memory.hindsight import Goals
from tests import odd
from tests.helpers import assert_same, fit, saved, weights

SHORT = {"memory": {"hindsight": True}, "total_timesteps": 120, "learning_starts": 30, "buffer_size": 200}
SHORT |= {"net_arch": [4], "eval_episodes": 0, "batch_size": 64}


class Effort(gym.Env):
    """A walk whose reward is 1 at the goal, less an effort that only the reused info tells. Reset sets `prize`."""

    observation_space = spaces.Dict({key: spaces.Box(-99, 99, (1,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(3)
    info, scale = {}, 1

    def _look(self):
        return {"achieved_goal": [self.place], "desired_goal": [3]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time, self.prize = 0, 0, 1.0
        self.info.clear()
        return self._look(), self.info

    def step(self, action):
        self.place, self.time = self.place + action - 1, self.time + 1
        self.info.update(effort=0.25 * action or 0, handle=object())
        reward = self.compute_reward(np.array([self.place]), np.array([3]), self.info)
        return self._look(), reward, False, self.time == 6, self.info

    def effort(self, info):
        return info["effort"]

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.scale * self.prize * (achieved_goal == desired_goal).all(-1) - self.effort(info)


READINGS = {
    "index": Effort.effort,
    "get": lambda self, info: info.get("effort", 0),
    "in": lambda self, info: info["effort"] if "effort" in info else 0,  # noqa: SIM401
    "unpacked": lambda self, info: {"effort": 0, **info}["effort"],
    "either": lambda self, info: info["effort"] if isinstance(info, dict) else np.array([i["effort"] for i in info]),
}


def assert_true_rewards(agent, prize=1):
    batch = agent.memory.sample(300, agent.rng, 0.9)
    met = (batch.next_observation["achieved_goal"] == batch.next_observation["desired_goal"])[:, 0]
    assert 30 < met.sum() < 270
    np.testing.assert_allclose(batch.reward, prize * met - 0.25 * batch.action)


@pytest.mark.parametrize("mode", ["sync", "async", "Sync NextStep"])
@pytest.mark.parametrize("reading", READINGS)
def test_the_rule_gets_each_steps_own_info_on_an_environment_that_was_reset(reading, mode, caplog):
    env = type("Reading", (Effort,), {"effort": READINGS[reading]})
    assert_true_rewards(fit(rl.DQN(**odd.in_mode(mode, env), **SHORT)))
    assert not caplog.text


def test_the_infos_resume():
    agent = rl.DQN(Effort, **SHORT)
    path = saved(fit(agent, max_steps=15))
    assert_same(weights(fit(rl.load(path, trust=True))), weights(fit(agent)))


def test_the_rules_follow_a_curriculum():
    class Raising(L.Callback):
        def on_train_batch_end(self, trainer, agent, *args):
            agent.set_env_attr("scale", 5)

    settings = SHORT | {"memory": {"hindsight": True, "n_sampled_goal": "always"}}
    agent = fit(rl.DQN(Effort, **settings), callbacks=[Raising()], max_steps=15)
    assert_true_rewards(agent, 5)
    assert_true_rewards(fit(rl.load(saved(agent), trust=True)), 5)


def test_steps_without_an_info_keep_their_goal(caplog):
    shown = rl.record(lambda observation: 2, Effort, episodes=5)
    agent = fit(rl.DQN(Effort, demonstrations=shown, **SHORT))
    assert_true_rewards(agent)
    assert caplog.text.count("keep their goal") == 1


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda info: info.get("handle", 0) and 0, r"info\['handle'\]"),
        (lambda info: info["truncated"] + info["x"], "'x'"),
    ],
)
def test_a_rule_that_needs_what_was_not_kept_is_refused(read, message):
    env = type("Needy", (Effort,), {"effort": lambda self, info: 0 if info is self.info else read(info)})
    with pytest.raises(rl.SettingError, match=message):
        fit(rl.DQN(env, **SHORT))


def test_an_info_comes_back_as_it_was():
    info = {
        "a": np.float32(0.1),
        "b": {1: (2, None), "c": ["x\n", np.nan]},
        "d": np.eye(2, dtype=bool),
        "e": np.ones((0, 2)),
    }
    texts = infos.load(infos.save(np.array([infos.encode(info), "", infos.encode({})], object)))
    assert repr(dict(infos.StoredInfo(texts[0], True))) == repr(info | {"truncated": True})
    assert texts[1:].tolist() == ["", "[]"]


@pytest.mark.parametrize(
    ("rule", "batched"),
    [
        (lambda a, b: -np.abs(a - b).sum(-1), True),
        (lambda a, b: -np.abs(a - b).sum(), False),
        (lambda a, b: -float(np.abs(a - b).item()), False),
        (lambda a, b: -np.abs(a - b[0]).sum(-1), False),
    ],
)
def test_batches_are_used_only_where_they_agree_with_single_calls(rule, batched):
    calls, env = [], Effort()
    env.compute_reward = lambda a, b, info: calls.append(a.shape) or rule(a, b)
    goals, rng = Goals(env), np.random.default_rng(0)
    goals.reward(*np.zeros((2, 300, 1)), np.zeros(300, bool))  # which proves nothing
    for _ in range(3):
        calls.clear()
        achieved, desired = rng.random((2, 200, 1))
        assert goals.reward(achieved, desired, np.zeros(200, bool)) == pytest.approx(-np.abs(achieved - desired)[:, 0])
    assert calls == ([(200, 1)] if batched else [(1,)] * 200)


def test_a_rule_may_take_batches_alone():
    env = Effort()
    env.compute_reward = lambda achieved, desired, info: -np.linalg.norm(achieved - desired, axis=1)
    assert Goals(env).reward(np.ones((2, 1)), np.zeros((2, 1)), np.zeros(2, bool)).tolist() == [-1, -1]


def test_the_pen_tasks_rewards_are_those_of_single_calls():
    pytest.importorskip("gymnasium_robotics")
    env, rng = gym.make("HandManipulatePenRotateDense-v1"), np.random.default_rng(0)
    achieved, desired = np.array([env.reset(seed=seed)[0]["desired_goal"] for seed in range(8)])[
        rng.integers(8, size=(2, 64))
    ]
    single = [env.unwrapped.compute_reward(*pair, {}) for pair in zip(achieved.copy(), desired, strict=True)]
    assert Goals(env).reward(achieved, desired, np.zeros(64, bool)) == pytest.approx(single, abs=1e-5)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    "mode",
    [{}, {"discrete_obs_space": True}, {"image_obs_space": True}, {"image_obs_space": True, "channel_first": False}],
)
def test_stable_baselines3s_bit_flipping_trains_in_every_mode(mode, continuous, caplog):
    env = pytest.importorskip("stable_baselines3.common.envs").BitFlippingEnv
    settings = SHORT | {"total_timesteps": 40, "batch_size": 8, "eval_episodes": 2}
    agent = fit(
        (rl.SAC if continuous else rl.DQN)(env, env_kwargs={"n_bits": 3, "continuous": continuous, **mode}, **settings)
    )
    after = (batch := agent.memory.sample(100, agent.rng, 0.9)).next_observation
    met = (after["achieved_goal"] == after["desired_goal"]).reshape(100, -1).all(1)
    assert met.any()
    np.testing.assert_array_equal(batch.reward, met - 1.0)
    assert not caplog.text
