import functools

import lightning as L
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.exploration.cooperative import Goal
from rl_lightning.functional import greedy_value, masked_mean, monotonic_mix, standardize
from rl_lightning.networks import GRU, Recurrent
from rl_lightning.networks.mixers import SumMixer
from tests.helpers import assert_same, fit, weights
from tests.teams import tasks

UNIFORM = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0, "memory": rl.ReplayMemory()}
SMALL = {"net_arch": [32], "eval_episodes": 0, "compile": False, "learning_rate": [1e-2, 1e-4]}
REPLAY = {**SMALL, "learning_starts": 200, "train_freq": 1, "target_update_interval": 100}
ROLLOUT = {**SMALL, "n_steps": 16, "batch_size": 64, "n_epochs": 4}


def train(cls, env, steps, **settings):
    L.seed_everything(0, verbose=False)
    return fit(cls(env, total_timesteps=steps, **{**(REPLAY if cls is rl.QMIX else ROLLOUT), **settings}))


def team_values(agent, view):
    """The team's value of each joint action of two agents who both see `view`."""
    raw = {"agents": {"a": view, "b": view}, "state": view, "alive": [1, 1]}
    observation = Batch(agent.policy.observations.convert(raw)).map(lambda x: torch.from_numpy(x)[None])
    first, second = agent.policy.outputs(dict(observation))[0].detach()
    return (first[:, None] + second).numpy()


def test_the_mixing_network_and_the_sum():
    q, first = torch.tensor([[1.0, 2.0]]), torch.tensor([[[1.0, -2.0], [-1.0, 0.5]]])
    mixed = monotonic_mix(q, first, torch.tensor([[0.0, -4.0]]), torch.tensor([[-1.0, 2.0]]), torch.tensor([0.5]))
    assert mixed.item() == pytest.approx(2.235759)
    assert SumMixer()(q, None).item() == 3


@pytest.mark.parametrize("seed", range(5))
def test_the_agents_own_best_actions_are_the_teams_best(seed):
    torch.manual_seed(seed)
    agent = rl.QMIX(tasks.TwoStep)
    for parameter in agent.mixer.parameters():
        torch.nn.init.normal_(parameter)
    own = torch.randn(2, 4)
    joint = torch.cartesian_prod(*own).requires_grad_()
    raw = Batch(agent.policy.observations.zeros(16), state=np.full(16, seed % 3), alive=np.ones((16, 2), np.int8))
    total = agent.mixer(joint, agent.policy.preprocess(dict(raw.to(torch.device("cpu")))))
    assert (torch.autograd.grad(total.sum(), joint)[0] >= 0).all()
    assert total[4 * own[0].argmax() + own[1].argmax()] == total.max()


def test_each_agents_next_action_is_its_best_legal_one_online():
    online, target = torch.tensor([[[5.0, 9.0, 1.0]]]), torch.tensor([[[2.0, 7.0, 4.0]]])
    assert greedy_value(target, torch.tensor([[[True, False, True]]]), online).item() == 2


def test_only_the_living_enter_means():
    values, alive = torch.tensor([1.0, 3.0, 100.0]), torch.tensor([1.0, 1.0, 0.0])
    assert masked_mean(values, alive).item() == 2
    assert_same(standardize(values, alive)[:2], standardize(values[:2]), 1e-6)


def test_the_two_step_game_needs_the_mixer():
    vdn, qmix = (train(rl.QMIX, tasks.TwoStep, 4000, mixer=mixer, **UNIFORM) for mixer in ("sum", "qmix"))
    np.testing.assert_allclose(team_values(vdn, 2), [[-1.5, 2.5], [2.5, 6.5]], atol=0.35)
    assert [agent.evaluate(1)["return"] for agent in (vdn, qmix)] == [7, 8]


def test_a_sum_cannot_represent_the_matrix_game():
    agent = train(rl.QMIX, tasks.Matrix, 8000, mixer="sum", batch_size=512, train_freq=4, **UNIFORM)
    values = team_values(agent, [0.0])
    np.testing.assert_allclose([values[0, 0], values[1, 2]], [-56 / 9, -32 / 9], atol=0.4)
    assert agent.evaluate(1)["return"] == 0


def test_ippo_with_one_agent_is_ppo():
    shared = {"n_envs": 2, "ent_coef": 0.01, "normalize_rewards": True, "normalize_observations": True}
    ppo, ippo = (
        train(rl.PPO, "toys/Guess-v0", 256, **shared),
        train(rl.MAPPO, "toys/Guess-v0", 256, local_critic=True, **shared),
    )
    assert_same(list(ippo.parameters()), list(ppo.parameters()), 1e-4)


def test_vdn_with_one_agent_has_the_errors_of_double_dqn():
    vdn, dqn = (
        train(rl.QMIX, "toys/Guess-v0", 400, mixer="sum", gamma=0.9),
        rl.DQN("toys/Guess-v0", net_arch=[32], double=True),
    )
    for ours, theirs in ((vdn.policy.network, dqn.policy.network), (vdn.q_target, dqn.q_target)):
        theirs.layers.load_state_dict(ours.layers[0].state_dict())
    batch = vdn.for_learning(vdn.memory.sample(64, np.random.default_rng(0), 0.9))
    plain = Batch(batch, **{name: batch[name]["state"] for name in ("observation", "next_observation")})
    assert_same(vdn.loss(batch)["td_error"], dqn.loss(plain)["td_error"], 1e-6)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(rl.MAPPO, {}), (rl.MAPPO, {"local_critic": True}), (rl.QMIX, {}), (rl.QMIX, {"share_parameters": False})],
)
def test_a_dead_agent_is_credited_with_what_the_team_earns_later(cls, settings):
    assert train(cls, tasks.Sacrifice, 2000, **settings).evaluate(30)["return"] == 1


@pytest.mark.parametrize("cls", [rl.MAPPO, rl.QMIX])
@pytest.mark.parametrize(
    "network", [functools.partial(GRU, hidden_size=16), functools.partial(Recurrent, history=3, hidden_size=16)]
)
def test_each_agent_remembers_its_own_past(cls, network):
    length = {"sequence_length": 4} if network.func is GRU else {}
    assert train(cls, tasks.Recall, 3000, network=network, **length).evaluate(30)["return"] == 1


def test_a_dead_agents_slot_changes_no_loss():
    for cls, values in ((rl.QMIX, {}), (rl.MAPPO, {"clip_range": 0.2, "clip_range_vf": 0.0, "ent_coef": 0.1})):
        agent = train(cls, tasks.Sacrifice, 256)
        batch = next(agent.burst_batches() if cls is rl.QMIX else agent.experience())
        before, dead = agent.loss(batch, **values)["loss"], batch.observation["alive"][:, 0] == 0
        assert dead.any()
        batch.observation["agents/a"][dead] = 5.0
        batch.action[dead, 0] = 1 - batch.action[dead, 0]
        assert_same(agent.loss(batch, **values)["loss"], before)
        agent.run.close(keep=False)


def test_cooperative_exploration_finds_a_reward_in_a_continuous_state_where_epsilon_does_not():
    part = rl.CooperativeExploration(bin_width=0.1, goal_timesteps=160, explorer_updates=30, ways=2)
    settings = {"train_freq": 8, "normalize_observations": True, "exploration_final_eps": 0.5}
    led, alone = (train(rl.QMIX, tasks.Corridors, 6400, exploration=each, **settings) for each in (part, None))
    assert led.memory.field("reward").sum() >= 5
    assert alone.memory.field("reward").sum() == 0
    assert led.exploration.selection.wins[2] == 0  # the variable that never changes


def test_a_rare_end_of_the_episode_is_only_about_half_of_the_goals():
    L.seed_everything(0, verbose=False)
    part = rl.CooperativeExploration(bin_width=0.5, restricted_spaces=[[0]])
    agent = rl.QMIX(tasks.CorridorsWithPit, exploration=part, n_envs=1)
    agent.collect(40)
    goals = [agent.exploration._choose_goal(offer=True)[0] for _ in range(100)]
    agent.run.close(keep=False)
    in_pit = [goal.holds(np.array([[-1.0, -1, 0]]))[0] for goal in goals]
    assert 35 < sum(in_pit) < 65
    assert [goal.ends_after for goal in goals] == [1 if each else None for each in in_pit]


@pytest.mark.parametrize("ends_after", [None, 4])
def test_the_policy_takes_over_only_on_the_way_to_a_goal_that_ends_the_episode(ends_after):
    agent = rl.QMIX(tasks.Corridors, exploration=rl.CooperativeExploration(), n_envs=64, learning_starts=0)
    agent.exploration.goal = Goal(np.array([0]), np.zeros(1), np.ones(1), np.array([7]), 100, ends_after)
    agent.exploration.head.choose = lambda outputs, *_: np.zeros((64, 2), np.int64)
    agent.explore = lambda *_: np.ones((64, 2), np.int64)
    agent.collect(8)
    by_policy = agent.memory.latest(8).action[:, 0].reshape(8, 64)
    agent.run.close(keep=False)
    assert (np.diff(by_policy, axis=0) >= 0).all()
    assert set(8 - by_policy.sum(0)) == ({1, 2, 3, 4} if ends_after else {8})


def test_the_mixers_target_follows_it():
    agent = train(rl.QMIX, tasks.TwoStep, 400)
    before = weights(agent.mixer_target)
    agent.collect(100 // agent.n_envs + 1)
    agent.run.close(keep=False)
    assert_same(weights(agent.mixer_target), weights(agent.mixer))
    with pytest.raises(AssertionError):
        assert_same(before, weights(agent.mixer))
