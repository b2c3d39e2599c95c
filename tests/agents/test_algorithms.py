import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.memory import Batch
from tests import toys
from tests.conformance.cases import make
from tests.helpers import fit

ONE = spaces.Discrete(1)
REPLAY = {"learning_starts": 10, "batch_size": 32, "tau": 0.2}
SETTINGS = {
    "DQN": {**REPLAY, "train_freq": 1, "target_update_interval": 1, "memory": rl.ReplayMemory(n_steps=2)},
    "SAC": {**REPLAY, "ent_coef": 0},
    "DDPG": REPLAY,
    "TD3": REPLAY,
    "PPO": {"n_steps": 8, "n_epochs": 5},
    "A2C": {"n_steps": 2},
    "REINFORCE": {"n_steps": 2},
}


@pytest.mark.parametrize(("terminate", "expected"), [(False, 2), (True, 1)])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_time_limit_bootstraps_and_a_termination_does_not(name, terminate, expected):
    env = lambda: toys.Strict(ONE, ONE if name == "DQN" else toys.BOX, length=1, terminate=terminate)  # noqa: E731
    settings = {"gamma": 0.5, "net_arch": [8], "learning_rate": [0.05, 0], "total_timesteps": 300, "eval_episodes": 0}
    agent, observation = fit(getattr(rl, name)(env, **settings, **SETTINGS[name])), torch.ones(1, 1)
    if hasattr(agent, "critics"):
        value = agent.critics(observation, torch.tensor(agent.act([0])))
    else:
        value = getattr(agent, "critic", agent.policy.network)(observation)
    assert value.mean().item() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_ppos_first_probability_ratio_of_each_rollout_is_one(precision):
    agent, gaps = make("PPO", n_steps=16), []
    learn = agent.learn_from

    def checked(batch):
        with torch.no_grad():
            gaps.append((agent.assess(batch)[0] - batch.log_prob).abs().max().item())
        assert len(gaps) * 32 == agent.num_timesteps  # nothing was collected ahead
        learn(batch)

    agent.learn_from = checked
    fit(agent, precision=precision)
    assert gaps == [0] * 8


@pytest.mark.parametrize(
    ("double", "mask", "value"),
    [(False, None, 9), (True, None, 4), (False, [True, False], 4), (True, [False, True], 9)],
)
def test_dqn_target(double, mask, value):
    agent = rl.DQN(lambda: toys.Strict(ONE, spaces.Discrete(2)), net_arch=[], double=double)
    for network, q in ((agent.policy.network, [1.0, 0]), (agent.q_target, [4.0, 9])):
        network.layers[0].weight.data.zero_()
        network.layers[0].bias.data = torch.tensor(q)
    zero, half = torch.zeros(1, dtype=torch.long), torch.tensor([0.5])
    batch = Batch(observation=zero, next_observation=zero, action=zero, reward=half, discount=half)
    batch.update({} if mask is None else {"next_action_mask": torch.tensor([mask])})
    assert agent.loss(batch)["td_error"].item() == 0.5 + 0.5 * value - 1


def test_target_updates_count_steps_and_policy_delay_counts_updates():
    dqn, times = make("DQN", target_update_interval=100, gradient_steps=3), []
    dqn.update_target = lambda *args, **kwargs: times.append(dqn.num_timesteps)
    assert fit(dqn).update.count == 3 * (256 - 24) // 4
    assert times == [100, 200]
    td3 = fit(make("TD3", gradient_steps=-1, policy_delay=4))
    assert (td3.update_critics.count, td3.update_actor.count) == (232, 58)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("name", ["DQN", "SAC", "DDPG", "TD3"])
def test_memory_options_reach_every_off_policy_agent(name, prioritized):
    memory = fit(make(name, memory=rl.ReplayMemory(n_steps=3, prioritized=prioritized, on_device=True))).memory
    batch = memory.sample(200, np.random.default_rng(0), gamma=0.5)
    assert 0.125 in batch.discount
    assert (len(set(batch.get("weight", [1]))) > 20) == prioritized


@pytest.mark.parametrize(("goal", "rises"), [(5, True), (-5, False)])
def test_sac_temperature_moves_towards_the_target_entropy(goal, rises):
    assert (fit(make("SAC", target_entropy=goal)).log_temperature.exp() > 0.1) == rises


def test_reinforce_learns_from_whole_episodes_once():
    agent, seen = (
        rl.REINFORCE(lambda: toys.Count(length=3), n_steps=2, gamma=0.5, baseline=False, total_timesteps=6),
        [],
    )
    agent.learn_from = lambda batch: seen.extend(zip(batch.observation.tolist(), batch.advantage.tolist(), strict=True))
    fit(agent)
    assert [episode for (episode, _), _ in seen] == [1, 1, 2, 2]
    assert all(value == [1.75, 1.5, 1][int(step)] for (_, step), value in seen)


def test_noise_processes():
    rng, noise = np.random.default_rng(0), rl.OrnsteinUhlenbeckNoise(sigma=0.3, theta=0.5, dt=1)
    assert rl.GaussianNoise([1, 0]).sample((9000, 1), rng, 0.75).std() == pytest.approx(0.25, rel=0.03)
    *_, before, after = (noise.sample((9000, 1), rng, 0).ravel() for _ in range(20))
    assert (after.std(), np.corrcoef(before, after)[0, 1]) == pytest.approx((0.3 / 0.75**0.5, 0.5), rel=0.05)
    noise.reset(np.ones(9000, bool))
    assert noise.sample((9000, 1), rng, 0).std() == pytest.approx(0.3, rel=0.03)


def test_epsilon_random_actions_anneal():
    agent = make("DDPG", action_noise=rl.GaussianNoise(0), exploration_fraction=0.5, exploration_final_eps=0.2)
    observation = np.zeros((4000, 2), np.float32)
    for agent.num_timesteps, epsilon in ((0, 1), (64, 0.6), (200, 0.2)):
        assert (agent.explore(observation, None) != agent.act(observation)).mean() == pytest.approx(epsilon, abs=0.03)
