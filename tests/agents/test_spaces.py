import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_lightning as rl
from tests import toys
from tests.helpers import fit, saved

REPLAY = {"learning_starts": 8, "batch_size": 4, "buffer_size": 50, "train_freq": 2}
SETTINGS = dict.fromkeys(("DQN", "SAC", "DDPG", "TD3"), REPLAY) | {
    name: {"n_steps": 6} for name in ("PPO", "A2C", "REINFORCE")
}
CONTINUOUS = ("SAC", "DDPG", "TD3")
LOPSIDED = spaces.Box(np.array([[0.1, -30]]), np.array([[0.7, -10]]), dtype=np.float64)
OBSERVATIONS = [
    spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    spaces.Box(0, 5, (), np.int32),
    spaces.Box(0, 255, (36, 36, 3), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]),
    spaces.Dict({"a.b": spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Box(0, 1, (1,), bool)]), "c": toys.BOX}),
    spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9, (2,), np.uint16)]),
]
CHOICES = [spaces.Discrete(4, start=-1), spaces.MultiDiscrete([4, 2], np.int32, start=[1, -2])]
ACTIONS = [
    *CHOICES,
    spaces.MultiBinary([2, 2]),
    LOPSIDED,
    spaces.Box(-3, 3, (), np.int16),
    spaces.Box(-1, 1, (2,), np.float16),
]


def make(name, *args, **kwargs):
    common = {"n_envs": 2, "total_timesteps": 36, "net_arch": [8], "eval_episodes": 1, "normalize_observations": True}
    return getattr(rl, name)(lambda: toys.Strict(*args, **kwargs), **common, **SETTINGS[name])


def takes(name, space):
    return isinstance(space, getattr(rl, name).action_spaces)


@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
@pytest.mark.parametrize("name", ["DQN", "PPO", "SAC"])
def test_observation_spaces_train_and_reload(name, space):
    agent = fit(make(name, space, toys.BOX if name in CONTINUOUS else spaces.Discrete(2)))
    loaded, observation = rl.load(saved(agent)), space.sample()
    assert loaded.observation_space == space
    assert loaded.act(observation) == agent.act(observation)
    assert len(loaded.act(gym.vector.utils.batch_space(space, 3).sample())) == 3


@pytest.mark.parametrize("space", ACTIONS, ids=str)
@pytest.mark.parametrize("name", SETTINGS)
def test_action_spaces_train_or_are_refused_by_name(name, space):
    if takes(name, space):
        assert space.contains(rl.load(saved(fit(make(name, toys.BOX, space)))).act([0.5], deterministic=False))
    else:
        with pytest.raises(rl.SettingError, match=f"{name} cannot take actions in {type(space).__name__}"):
            make(name, toys.BOX, space)


@pytest.mark.parametrize(("name", "space"), [(n, s) for n in SETTINGS for s in CHOICES if takes(n, s)], ids=str)
def test_no_illegal_action_is_ever_taken(name, space):
    agent, env = fit(make(name, toys.BOX, space, masked=True)), toys.Strict(toys.BOX, space, masked=True, length=99)
    observation, info = env.reset(seed=0)
    for i in range(30):
        observation, *_, info = env.step(agent.act(observation, action_mask=info["action_mask"], deterministic=i % 2))
    assert env.time == 30


def test_unsupported_observations_are_refused():
    with pytest.raises(rl.SettingError, match="PPO: Text observations .*'mission'"):
        make("PPO", spaces.Dict(mission=spaces.Text(5)))


@pytest.mark.parametrize("name", ["PPO", *CONTINUOUS])
def test_actions_reach_both_ends_and_memory_has_one_scale(name):
    agent = fit(make(name, toys.BOX, LOPSIDED))
    for bias, bound in ((-50, LOPSIDED.low), (50, LOPSIDED.high)):
        agent.policy.network.layers[-1].bias.data.fill_(bias)
        assert agent.act([0.0]) == pytest.approx(bound)
    unbounded = spaces.Box(0, np.inf, (1,))
    if name == "PPO":
        assert fit(make(name, toys.BOX, unbounded)).act([0.0]) >= 0
    else:
        assert np.abs(agent.memory.latest(25).action).max() <= 1
        with pytest.raises(rl.SettingError, match=f"{name} needs finite"):
            make(name, toys.BOX, unbounded)


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [([1, 2], None, r"shape \(2,\)"), ([np.nan], None, "not finite"), ([0], [0, 0], "no legal"), ([0], [1], "needs 2")],
)
def test_act_refuses_bad_input(observation, mask, message):
    with pytest.raises(rl.SettingError, match=message):
        make("DQN", toys.BOX, spaces.Discrete(2)).act(observation, action_mask=mask)
