import math
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.networks import Recurrent
from tests import toys
from tests.helpers import assert_same, fit, saved, weights
from tests.rewards.tasks import DOOR, GUESS, PICK, guess_model, leave, small, stay

FAST = {"n_envs": 4, "net_arch": [16], "learning_rate": 1e-2, "eval_episodes": 0}
SHOWN = {"expert": toys.guess_expert, "expert_episodes": 30}


def ppo(reward, env=GUESS, **settings):
    return rl.PPO(env, reward=reward, **{**FAST, "n_steps": 16, "n_epochs": 2, "total_timesteps": 640, **settings})


def share_right(agent):
    result = agent.evaluate(10)
    return result["return"] / result["length"]


def stored(agent):
    steps = agent.memory.latest(agent.memory.rows)
    return steps, (2 * steps.action - 1) * steps.observation[:, 0]  # with what Guess paid


def taught(cls, continuous):
    shape = {"transform": "d", "weight": 10} if continuous else {"transform": "logit"}
    reward = rl.FrozenReward(guess_model(continuous), env_weight=0, **shape)
    own = {"n_steps": 8} if issubclass(cls, rl.A2C) else {"batch_size": 32, "buffer_size": 1000, "learning_rate": 5e-3}
    if continuous:  # the peak is narrow, and an actor that outruns its critic saturates past it
        own |= {"net_arch": [32, 32], "learning_starts": 320, "gradient_steps": 4}
        own |= {"learning_rate": 3e-4, "critic_learning_rate": 1e-2}
    kwargs = {"continuous": continuous}
    return fit(cls(GUESS, env_kwargs=kwargs, reward=reward, gamma=0.0, total_timesteps=640, **FAST | own))


@pytest.mark.parametrize("cls", [rl.DQN, rl.A2C, rl.REINFORCE])
def test_a_frozen_reward_alone_teaches_discrete_actions(cls):
    assert share_right(taught(cls, continuous=False)) == 1


@pytest.mark.parametrize("cls", [rl.SAC, rl.TD3, rl.DDPG])
def test_a_frozen_reward_alone_teaches_continuous_actions(cls):
    assert taught(cls, continuous=True).act([[1, 0], [-1, 0]]).ravel() == pytest.approx([0.5, 0.5], abs=0.1)


def test_stored_rewards_follow_the_formula_and_the_two_rewards_are_logged_apart():
    model = guess_model()
    reward = rl.FrozenReward(model, weight=0.5, env_weight=2)
    agent = rl.DQN(GUESS, reward=reward, total_timesteps=16, train_freq=4, learning_starts=0, **FAST)
    steps, paid = stored(fit(agent.train()))
    learned, logged = np.log(model.score(steps.observation, steps.action).clip(1e-7)), agent.trainer.callback_metrics
    np.testing.assert_allclose(steps.reward, 2 * paid + 0.5 * learned, atol=1e-5)
    assert (logged["train/learned_reward"], logged["train/env_reward"]) == pytest.approx((learned.mean(), paid.mean()))
    assert_same(agent.reward_model.state_dict(), model.policy.state_dict())
    optimised = {id(p) for optimizer in agent.trainer.optimizers for p in optimizer.param_groups[0]["params"]}
    assert optimised == set(map(id, agent.policy.parameters()))


def test_demonstrations_without_rewards_fill_a_memory_only_if_none_are_needed():
    def make(**settings):
        reward = rl.FrozenReward(model, transform="d", **settings)
        return rl.DQN(PICK, reward=reward, demonstrations="env", total_timesteps=16, **FAST)

    model = fit(small(encoder="none", total_timesteps=32))
    steps = fit(make(env_weight=0)).memory.latest(1000)
    assert len(steps.reward) == 120 + 16
    np.testing.assert_allclose(steps.reward, model.score(steps.observation, steps.action), atol=1e-6)
    with pytest.raises(rl.SettingError, match="have none"):
        fit(make())


def test_centring_starts_with_the_fourth_rollout_and_looks_back_over_ten():
    means, shifts = [], []

    def note(trainer, agent, *args):
        steps, paid = stored(agent)
        learned = np.log(guess_model().score(steps.observation, steps.action).clip(1e-7))
        means.append(learned.mean())
        shifts.append((paid + learned - steps.reward).mean())

    fit(
        ppo(rl.FrozenReward(guess_model()), total_timesteps=12 * 64),
        callbacks=[LambdaCallback(on_train_batch_end=note)],
    )
    assert shifts == pytest.approx([0] * 3 + [np.mean(means[max(i - 10, 0) : i]) for i in range(4, 13)], abs=1e-4)


def test_airl_reward_and_no_value_after_the_end():
    agent = rl.PPO(PICK, reward=rl.AIRL(), net_arch=[])
    with torch.no_grad():
        for parameter in agent.parameters():
            parameter.zero_()  # so that π is 0.25
        agent.reward.g[-1].bias.fill_(1.0)
        agent.reward.h[0].weight[0, :2] = torch.tensor([0.5, 2.0])
        agent.reward.h[-1].weight[0, 0] = 1.0
        bits, ended = torch.eye(4), torch.tensor([False, True])
        steps = Batch(observation=bits[[0, 0]], action=torch.tensor([0, 0]), next_observation=bits[[1, 1]])
        scores = agent.reward.score(Batch(steps, terminated=ended))
    assert scores.tolist() == pytest.approx([3.866294, 0.5 + math.log(4)], abs=1e-6)


@pytest.mark.parametrize("kind", ["GAIL", "AIRL", "FineTunedReward"])
def test_online_rewards_imitate_and_resume_exactly_from_the_checkpoint_alone(kind):
    def make():
        L.seed_everything(0, verbose=False)
        model = {"model": guess_model()} if kind == "FineTunedReward" else {}
        own = {"learning_rate": 1e-2, "n_epochs": 2, "buffer_size": 100, "demonstrations": "shown.npz"}
        return ppo(getattr(rl, kind)(**model, **own), gamma=0.5)

    rl.record(toys.guess_expert, GUESS, episodes=30).save("shown.npz")
    agent, path = fit(make()), saved(fit(make(), max_steps=4))
    assert share_right(agent) == 1
    assert_same(weights(fit(rl.load(path))), weights(agent))
    Path("shown.npz").unlink()
    assert rl.load(saved(agent)).evaluate(3) == agent.evaluate(3)
    with pytest.raises(rl.SettingError, match="no demonstrations file"):
        fit(rl.load(path))


@pytest.mark.parametrize(("expert", "length"), [(stay, 10), (leave, 1)])
@pytest.mark.parametrize(("cls", "transform"), [(rl.GAIL, "d"), (rl.GAIL, "log_d"), (rl.AIRL, "logit")])
def test_the_expert_and_not_the_sign_decides_when_to_end(cls, transform, expert, length):
    reward = cls(expert=expert, transform=transform, n_epochs=1)
    assert fit(ppo(reward, DOOR, gamma=0.9)).evaluate(1)["length"] == length


def test_without_an_absorbing_state_the_sign_decides_and_the_user_is_warned(caplog):
    reward = rl.GAIL(expert=leave, transform="d", n_epochs=1, absorbing=False)
    assert fit(ppo(reward, DOOR, gamma=0.9)).evaluate(1)["length"] == 10
    assert "rewards prolonging" in caplog.text
    fit(rl.DQN(GUESS, reward=rl.FrozenReward(guess_model(), env_weight=0), total_timesteps=4, **FAST))
    assert "rewards ending" in caplog.text


def test_passes_policy_delay_buffer_and_clipping():
    own = {"n_epochs": 3, "batch_size": 32, "policy_delay": 4, "buffer_size": 150, "max_grad_value": 1e-3}
    agent = ppo(rl.AIRL(adversarial_loss="wasserstein", **own, **SHOWN), total_timesteps=8 * 64)
    largest = []

    def note(trainer, agent, optimizer):
        if optimizer is trainer.optimizers[1]:
            largest.append(max(p.grad.abs().max().item() for p in agent.reward_model.parameters()))

    fit(agent, callbacks=[LambdaCallback(on_before_optimizer_step=note)])
    assert (agent.update.count, agent.reward.update.count) == (2 * 2, 8 * 3 * 2)
    assert len(agent.reward.state_dict()["latest"]["action"]) == 150
    assert max(p.abs().max().item() for p in agent.reward_model.parameters()) == pytest.approx(0.1)
    assert max(p.grad.abs().max().item() for p in agent.reward_model.parameters()) <= 1.001e-3 < max(largest)


def test_fine_tuning_leaves_the_encoder_and_init_from_leaves_the_named_model():
    model = fit(small(rl.MultiLevelGAN, total_timesteps=64, encoder_timesteps=32))
    agent = fit(ppo(rl.FineTunedReward(model, combination="product"), PICK, total_timesteps=64))
    assert_same(agent.reward_model.encoder.state_dict(), model.policy.encoder.state_dict())
    with pytest.raises(AssertionError):
        assert_same(agent.reward_model.state_dict(), model.policy.state_dict())
    started = ppo(rl.FrozenReward(model), PICK, init_from=saved(agent))
    assert_same(started.reward_model.state_dict(), model.policy.state_dict())
    with pytest.raises(rl.CheckpointError, match="init_from"):
        rl.load(saved(agent), reward=rl.FineTunedReward("other.ckpt"))


def test_init_from_takes_a_trained_discriminator():
    agent = fit(ppo(rl.GAIL(), PICK, total_timesteps=64))
    started = ppo(rl.GAIL(), PICK, init_from=saved(agent))
    assert_same(started.reward_model.state_dict(), agent.reward_model.state_dict())


def test_a_recurrent_policy_on_environments_that_reset_a_step_late():
    native = {"vectorization_mode": "vector_entry_point", "network": Recurrent, "total_timesteps": 256}
    agent = fit(ppo(rl.AIRL(expert=stay, expert_episodes=2, n_epochs=1, buffer_size=999), "CartPole-v1", **native))
    assert 200 < len(agent.reward.state_dict()["latest"]["action"]) < 256


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.DQN(GUESS, reward=rl.GAIL(**SHOWN, policy_delay=2)), "policy_delay counts rollouts"),
        (lambda: rl.DQN(GUESS, reward=rl.FrozenReward(guess_model(), center_window=5)), "different means"),
        (lambda: rl.DQN(GUESS, reward=rl.FrozenReward(guess_model()), memory={"hindsight": True}), "hindsight"),
        (lambda: rl.BC(GUESS, reward=rl.GAIL(), **SHOWN), "no effect"),
        (lambda: rl.DAgger(GUESS, reward=rl.GAIL(), expert=stay), "no effect"),
        (lambda: ppo(rl.GAIL()), "no demonstrations of its own"),
        (lambda: ppo(rl.GAIL(demonstrations="env", expert=stay)), "not both"),
        (lambda: ppo(rl.GAIL(transform="sqrt")), "log_d"),
        (lambda: ppo(rl.GAIL(weight=0)), "both 0"),
        (lambda: ppo(rl.GAIL(lerning_rate=1)), "Did you mean learning_rate"),
        (lambda: ppo(rl.GAIL(center_window=5)), "would cancel"),
        (lambda: ppo(rl.FrozenReward()), "needs a model"),
        (lambda: ppo("model.ckpt"), "FrozenReward"),
        (lambda: ppo(rl.FrozenReward("absent.ckpt")), "no checkpoint file"),
        (lambda: ppo(rl.FrozenReward(saved(fit(ppo(None, total_timesteps=1))))), "holds a PPO"),
        (lambda: ppo(rl.FrozenReward(guess_model()), "CartPole-v1"), "reward model has observations"),
        (lambda: ppo(rl.FrozenReward(guess_model(), combination="das")), "one level"),
        (lambda: rl.REINFORCE(GUESS, baseline=False, critic_warmup_timesteps=9), "needs a critic"),
    ],
)
def test_unsound_pairings_and_wrong_settings_are_refused(make, message):
    with pytest.raises(rl.Error, match=message):
        fit(make())


def test_another_layout_is_refused():
    model = saved(fit(small(encoder="none", total_timesteps=32)), "model.ckpt")
    agent, other = saved(fit(ppo(None, PICK, total_timesteps=1))), {"env_kwargs": {"names": "abdc"}}
    for use in (
        lambda: ppo(rl.FrozenReward(model), PICK, **other),
        lambda: ppo(None, PICK, init_from=agent, **other),
        lambda: fit(ppo(None, PICK, **other), agent),
        lambda: fit(rl.load(agent, **other)),
        lambda: rl.load(agent, **other).evaluate(1),
        lambda: rl.record(agent, PICK, **other),
    ):
        with pytest.raises(rl.Error, match="at position 2 of its actions"):
            use()


@pytest.mark.parametrize("cls", [rl.PPO, rl.A2C])
def test_only_the_critic_learns_during_its_warm_up(cls):
    agent = cls(GUESS, n_steps=8, critic_warmup_timesteps=64, total_timesteps=96, **FAST)
    before = weights(agent)

    def changed():
        return {name.partition(".")[0] for name, p in agent.named_parameters() if not torch.equal(p, before[name])}

    fit(agent, max_steps=2)
    assert changed() == {"critic"}
    fit(agent)
    assert changed() == {"critic", "policy"}


def test_the_environments_demonstrations_become_episodes():
    agent = fit(rl.BC(PICK, demonstrations="env:val,episodes=5", total_timesteps=1, eval_episodes=0))
    read = agent.transitions.read(np.arange(15))
    with agent.source.sample() as env:
        for name, column in env.unwrapped.demonstrations("val", "5").items():
            np.testing.assert_array_equal(read[name], column)
