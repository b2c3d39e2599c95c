import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.imitation import LoanExpert
from tests import toys
from tests.helpers import assert_same, fit, saved, weights

SMALL = {"net_arch": [16], "eval_episodes": 0}
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (50, 2)).astype(np.float32)


@pytest.mark.parametrize(("step", "beta"), [(0, 1), (50_000, 0.75), (200_000, 0.5)])
def test_beta_falls_over_the_steps_after_the_warm_up(step, beta):
    agent = rl.DAgger("toys/Guess-v0", expert=toys.guess_expert, beta=[1, 0.5], total_timesteps=201_000)
    agent.num_timesteps = 1000 + step
    assert agent.current_beta == pytest.approx(beta)


@pytest.mark.parametrize("beta", [0, 0.3])
def test_the_label_is_the_experts_and_the_action_the_one_taken(beta):
    settings = {"beta": beta, "learning_starts": 100, "total_timesteps": 1100, "n_envs": 10, "learning_rate": 0}
    agent = rl.DAgger("toys/Guess-v0", expert=lambda observation: 1, **SMALL, **settings)
    agent.policy.network.layers[-1].bias.data = torch.tensor([100.0, 0])
    held = fit(agent).memory.latest(110)
    assert held.label.all()
    assert held.action[:100].all()
    assert held.action[100:].mean() == pytest.approx(beta, abs=0.05 * bool(beta))
    np.testing.assert_array_equal(held.reward, (2 * held.action - 1) * held.observation[:, 0])


def test_dagger_learns_loans_under_their_masks():
    settings = {"total_timesteps": 4000, "n_envs": 4, "learning_starts": 200, "learning_rate": [2e-2, 0]}
    strict = {"env_kwargs": {"strict": True}, "normalize_observations": True}
    agent = fit(rl.DAgger("rl_lightning/Loan-v0", expert=LoanExpert, **SMALL, **settings, **strict))
    assert rl.load(saved(agent)).evaluate(200)["success"] > 0.93


def test_an_expert_gets_raw_observations_and_its_mask():
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2,), np.float64)]))

    def expert(observation, action_mask):
        assert space.contains(observation)
        return 2 + action_mask.argmax()

    env = functools.partial(toys.Strict, space, spaces.Discrete(4, start=2), masked=True)
    held = fit(rl.DAgger(env, expert=expert, **SMALL, learning_starts=10, total_timesteps=20)).memory.latest(20)
    np.testing.assert_array_equal(held.label, held.action_mask.argmax(1))
    with pytest.raises(rl.SettingError, match="expert's action 2 is masked out"):
        fit(rl.DAgger(env, expert=lambda observation: 2))


def test_a_recurrent_checkpoint_is_an_expert_also_across_a_resume():
    network = {"class_path": "rl_lightning.networks.Recurrent", "init_args": {"history": 3, "hidden_size": 8}}
    teacher = fit(rl.SAC("Pendulum-v1", network=network, **SMALL, total_timesteps=1))
    settings = {"expert": saved(teacher, "teacher.ckpt"), "learning_starts": 5, "total_timesteps": 30, **SMALL}
    agent = rl.DAgger("Pendulum-v1", env_kwargs={"max_episode_steps": 12}, **settings)
    path = saved(fit(agent, max_steps=8))
    held = fit(agent).memory.latest(30)
    labels = [teacher.act(observation, episode_start=t % 12 == 0) for t, observation in enumerate(held.observation)]
    np.testing.assert_allclose(2 * held.label, labels, atol=1e-6)
    assert_same(weights(fit(rl.load(path))), weights(agent))


class Untouchable(toys.Guess):
    def step(self, action):
        raise AssertionError


@pytest.mark.parametrize("batch_size", [4, "episode"])
def test_an_epoch_of_cloning_is_one_shuffled_pass_without_a_step(batch_size):
    lengths = [3, 5, 1, 3]
    shown = rl.Demonstrations(observation=np.arange(32.0).reshape(16, 2), action=np.zeros(12), length=lengths)
    agent, batches = rl.BC(Untouchable, demonstrations=shown, batch_size=batch_size, **SMALL), []
    loss = agent.update.loss
    agent.update.loss = lambda batch: batches.append(batch) or loss(batch)
    fit(agent, max_epochs=3)
    rows = [(b.observation[:, 0] / 2)[b.get("weight", torch.ones(4)) > 0].long().tolist() for b in batches]
    passes = [rows[i : i + len(rows) // 3] for i in range(0, len(rows), len(rows) // 3)]
    episodes = [[0, 1, 2], [4, 5, 6, 7, 8], [10], [12, 13, 14]]
    assert agent.num_timesteps == 36
    assert passes[0] != passes[1] != passes[2]
    for each in passes:
        assert sorted(np.concatenate(each)) == list(np.concatenate(episodes))
        assert batch_size == 4 or sorted(each) == episodes
    assert fit(rl.load(saved(agent), demonstrations=shown, trust=True), max_epochs=5).num_timesteps == 60


def test_a_bare_trainer_clones_for_a_hundred_epochs():
    agent = fit(rl.BC("toys/Guess-v0", expert=toys.guess_expert, expert_episodes=2, **SMALL))
    assert (agent.trainer.current_epoch, agent.update.count) == (100, 100)


def test_the_gaussian_loss_finds_the_experts_noise():
    rng = np.random.default_rng(0)
    observation = rng.uniform(-1, 1, (1001, 2))
    shown = rl.Demonstrations(observation=observation, action=rng.normal(observation[:-1, :1] / 2, 0.1), length=[1000])
    settings = {"env_kwargs": {"continuous": True}, "continuous_loss": "nll", "learning_rate": [3e-2, 0], **SMALL}
    agent = fit(rl.BC("toys/Guess-v0", demonstrations=shown, **settings), max_epochs=40)
    assert agent.policy.head.log_std.exp().item() == pytest.approx(0.1, rel=0.1)
    np.testing.assert_allclose(agent.act(OBSERVATIONS), OBSERVATIONS[:, :1] / 2, atol=0.06)


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [
        *[(each, kind) for each in (rl.PPO, rl.A2C, rl.REINFORCE) for kind in (None, "mse", "nll")],
        *[(each, kind) for each in (rl.DDPG, rl.TD3, rl.SAC) for kind in ("mse", "nll")],
        (rl.DQN, None),
    ],
)
def test_any_agent_starts_by_acting_as_the_clone_does(algorithm, kind):
    task = {"env": "toys/Guess-v0", "env_kwargs": {"continuous": bool(kind)}}
    settings = {"expert": toys.guess_box_expert if kind else toys.guess_expert, "continuous_loss": kind or "mse"}
    clone = rl.BC(**task, **settings, **SMALL, expert_episodes=9, normalize_observations=True, clip_obs=1)
    agent = algorithm(**task, init_from=saved(fit(clone, max_epochs=9)), total_timesteps=1)
    np.testing.assert_allclose(agent.act(OBSERVATIONS), clone.act(OBSERVATIONS), atol=1e-6)
    with pytest.raises(rl.CheckpointError, match="activation relu, not elu"):
        algorithm(**task, init_from="agent.ckpt", activation="elu")
    np.testing.assert_array_equal(rl.load(saved(fit(agent, max_steps=0))).act(OBSERVATIONS), agent.act(OBSERVATIONS))


@pytest.mark.parametrize("compile", [False, True])
def test_each_tensor_can_be_clipped_by_itself(compile):
    """RMSprop with a huge epsilon is plain gradient descent, at a rate of learning_rate / eps."""
    descent = {"optimizer": functools.partial(torch.optim.RMSprop, eps=1e6), "learning_rate": 1e9, "compile": compile}
    clipping = {"max_grad_norm": 1e-3, "clip_each_tensor": True}
    agent = rl.BC("toys/Guess-v0", expert=toys.guess_expert, expert_episodes=2, **SMALL, **descent, **clipping)
    before = weights(agent)
    moved = [(p - before[name]).norm().item() for name, p in fit(agent, max_epochs=1).named_parameters()]
    assert moved == pytest.approx([1] * 4, rel=0.01)


def test_evaluation_can_trace_actions():
    agent = rl.DDPG("Pendulum-v1", eval_max_steps=5, **SMALL)
    first = agent.evaluate(episodes=2, seed=3, trace=True)["actions"][1]
    assert first.shape == (5, 1)
    np.testing.assert_allclose(first[0], agent.act(gym.make("Pendulum-v1").reset(seed=4)[0]), atol=1e-6)


def test_training_and_evaluation_can_be_watched(capsys):
    settings = {"expert": LoanExpert, "learning_starts": 4, "total_timesteps": 8, "net_arch": [4]}
    agent = fit(rl.DAgger("rl_lightning/Loan-v0", env_kwargs={"render_mode": "human"}, eval_episodes=0, **settings))
    assert capsys.readouterr().out.count("legal:") > 8
    agent.evaluate(1)
    assert "Eligible (credit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.DAgger("CartPole-v1"), "needs an expert"),
        (lambda: rl.DAgger("rl_lightning/BitFlip-v0", expert=len, memory={"hindsight": True}), "cannot use hindsight"),
        (lambda: rl.DAgger("CartPole-v1", expert=len, beta=2), "beta must be"),
        (lambda: rl.BC("CartPole-v1"), "needs demonstrations, or an expert"),
        (lambda: rl.BC("CartPole-v1", expert="rl_lightning.imitation.LoanExpret"), "Did you mean LoanExpert"),
        (lambda: rl.BC("CartPole-v1", batch_size="episodes"), "batch_size must be"),
    ],
)
def test_wrong_settings(make, message):
    with pytest.raises(rl.SettingError, match=message):
        fit(make())
