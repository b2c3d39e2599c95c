import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import rl_lightning as rl
from tests.tensor_toys import Corridor, TensorGuess

TWINS = {"rl_lightning/TensorCartPole-v0": "CartPole-v1", "rl_lightning/TensorPendulum-v0": "Pendulum-v1"}


@pytest.mark.parametrize("name", TWINS)
def test_each_step_is_gymnasiums(name):
    ours, theirs, endings = gym.make(name), gym.make(TWINS[name]), []
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.spec.max_episode_steps == theirs.spec.max_episode_steps
    ours.action_space.seed(0)
    for seed in range(12):
        seen, _ = ours.reset(seed=seed)
        theirs.reset()
        ended = False
        while not ended:
            theirs.unwrapped.state = ours.unwrapped.state[0].double().numpy()  # chaos would amplify float32's rounding
            action = ours.action_space.sample()
            if "Pendulum" in name:
                action *= 1.5  # past its bounds too
            elif seed == 0:
                action = int(seen @ [0.1, 0.5, 10, 2] > 0)  # which balances until the time limit
            elif seed == 1:
                action = int(seen @ [0, 0, 10, 2] > 0.5)  # which drives off the track
            (seen, *outcome, _), (expected, *right, _) = ours.step(action), theirs.step(action)
            np.testing.assert_allclose(seen, expected, rtol=1e-5, atol=1e-5)
            assert outcome == pytest.approx(right, abs=1e-4)
            ended = any(outcome[1:])
        endings.append((*outcome[1:], abs(seen[0]) > 2.4))
    cart_pole = {(False, True, False), (True, False, True), (True, False, False)}
    assert set(endings) == (cart_pole if "CartPole" in name else {(False, True, False)})


@pytest.mark.parametrize("name", TWINS)
def test_first_states_are_spread_as_gymnasiums(name):
    theirs = gym.make(TWINS[name]).unwrapped
    expected = np.array([(theirs.reset(seed=seed), theirs.state)[1] for seed in range(4000)])
    found = gym.make(name).unwrapped.initial(4000, torch.device("cpu")).numpy()
    quantiles = [np.quantile(each, np.linspace(0, 1, 11), 0) / expected.max(0) for each in (found, expected)]
    np.testing.assert_allclose(*quantiles, atol=0.07)


@pytest.mark.parametrize("name", TWINS)
def test_draws_what_gymnasium_draws(name):
    pytest.importorskip("pygame")
    ours, theirs = (gym.make(each, render_mode="rgb_array") for each in (name, TWINS[name]))
    ours.reset(seed=0), theirs.reset()
    theirs.unwrapped.state = ours.unwrapped.state[0].double().numpy()
    assert (ours.render() == theirs.render()).all()


@pytest.mark.parametrize("env", [*TWINS, TensorGuess, Corridor])
def test_is_an_ordinary_environment_too(env):
    before = torch.get_rng_state()
    if env is not Corridor:  # in which the checker would take illegal actions
        check_env(gym.make(env).unwrapped if env in TWINS else env(), skip_render_check=True)
    assert torch.equal(torch.get_rng_state(), before)
    report = rl.check_env(env)
    assert report.ok
    assert report.exact_resume


@pytest.mark.parametrize("env", [*TWINS, Corridor])
def test_an_evaluation_plays_the_episodes_of_single_environments(env):
    agent = rl.PPO(env)
    single, returns = gym.make(env) if env in TWINS else env(), []
    for seed in range(7, 12):
        (seen, info), total, ended = single.reset(seed=seed), 0.0, False
        while not ended:
            seen, reward, terminated, truncated, info = single.step(
                agent.act(seen, action_mask=info.get("action_mask"))
            )
            total, ended = total + reward, terminated or truncated
        returns.append(total)
    assert agent.evaluate(5, seed=7)["returns"] == pytest.approx(returns, rel=1e-3)
