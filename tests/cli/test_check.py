"""`check_env`, and `rl-lightning check`."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.cli import main
from tests import odd, toys
from tests.core.test_boundary import Global, Licensed
from tests.helpers import fit, saved
from tests.memory.test_goal_rules import Effort

GRADIENT = ["PPO", "A2C", "REINFORCE"]


@pytest.mark.parametrize(
    ("env", "agents"),
    [
        ("CartPole-v1", [*GRADIENT, "DQN", "QRDQN", "PQN", "SAC", "BC", "DAgger"]),
        (gym.make("Pendulum-v1"), [*GRADIENT, "SAC", "TQC", "CrossQ", "TD3", "DDPG", "BC", "DAgger"]),
        ("FrozenLake-v1", [*GRADIENT, "DQN", "QRDQN", "PQN", "SAC", "BC", "DAgger", "QLearning", "CMAE"]),
        (lambda: odd.Tidy(action_space=odd.ACTIONS[3], masked=True), [*GRADIENT, "BC"]),
    ],
)
def test_a_sound_environment_passes_and_names_its_agents(env, agents, capsys):
    before = np.random.get_state()[1].copy()
    report = rl.check_env(env)
    assert (report.ok, report.exact_resume, report.agents) == (True, True, agents)
    assert "Does step" not in str(report)
    assert f"{report.steps_per_second:,.0f} steps per second" in capsys.readouterr().out
    assert (np.random.get_state()[1] == before).all()


class Deaf(gym.ActionWrapper):
    def action(self, action):
        return 0 * action


class Frozen(gym.ObservationWrapper):
    def observation(self, observation):
        return 0 * observation


ONE = toys.Guess()


@pytest.mark.parametrize(
    ("env", "problem"),
    [
        (lambda: odd.Broken("step", 1, None), "reward None, in step 3"),
        (lambda: odd.Broken("step", None, lambda result: 1 / 0), "ZeroDivisionError.*test_check.py"),
        (lambda: ONE, "the same Guess"),
        (lambda: Licensed(4), "eval_n_envs"),
        (lambda: toys.Strict(spaces.Text(3)), "Text observations"),
        ("Nothing-v0", "Cannot make"),
    ],
)
def test_what_would_stop_a_run_is_a_problem(env, problem):
    report = rl.check_env(env, verbose=False)
    assert not report.ok
    assert re.search(problem, str(report).partition("Problem: ")[2])


@pytest.mark.parametrize(
    ("env", "settings", "note"),
    [
        (toys.Count, {"env_kwargs": {"length": 10**9}, "seconds": 0.2}, "No episode ended"),
        (lambda: odd.Broken("step", 0, [0, 500, 0]), {}, "leaves the bounds.*\n.*reaches 500"),
        ("Pendulum-v1", {"wrappers": [Deaf]}, "Does step use its action"),
        ("Pendulum-v1", {"wrappers": [Frozen]}, "never changed within an episode"),
        (lambda: toys.Strict(reward=0), {}, "earned no reward"),
        ("Pendulum-v1", {"wrappers": [gym.wrappers.NormalizeReward]}, "Wrappers change the rewards"),
        ("Pendulum-v1", {"wrappers": [gym.wrappers.NormalizeObservation]}, "normalize_observations=True instead"),
        (lambda: toys.Strict(spaces.Dict(action_mask=spaces.MultiBinary(2))), {}, "masks nothing"),
    ],
)
def test_what_would_mislead_is_a_note(env, settings, note):
    report = rl.check_env(env, verbose=False, **settings)
    assert report.ok
    assert re.search(note, "\n".join(report.notes))


@pytest.mark.parametrize(
    ("env", "mode"),
    [
        (toys.Guess, "sync"),
        (toys.Count, "sync"),
        (Global, "sync"),
        ("CartPole-v1", "vector_entry_point"),
        ("rl_lightning/Puzzle-v0", "vector_entry_point"),
    ],
)
def test_its_verdict_on_resuming_is_what_a_run_finds(env, mode, caplog):
    verdict = rl.check_env(env, vectorization_mode=mode).exact_resume
    path = saved(fit(rl.A2C(env, vectorization_mode=mode, total_timesteps=100, eval_episodes=0), max_steps=13))
    fit(rl.load(path, trust=True))
    assert verdict == ("not exactly" not in caplog.text)


def test_hindsight_is_tried_with_each_steps_info(caplog):
    assert "Hindsight: possible" in rl.check_env(Effort).facts
    assert not caplog.text
    needy = type("Needy", (Effort,), {"effort": lambda self, info: 0 if info is self.info else info["absent"]})
    assert any("'absent'" in note for note in rl.check_env(needy).notes)


def test_the_command_takes_ids_classes_and_configs_and_its_status_tells(capsys):
    limit = "[{class_path: gymnasium.wrappers.TimeLimit, init_args: {max_episode_steps: 4}}]"
    main(["check", "tests.toys.Count", "--env_kwargs={length: 9}", f"--wrappers={limit}"])
    assert "return 4, length 4" in capsys.readouterr().out
    main(["check", "--config=dqn/bitflip-her"])
    assert "Hindsight: possible" in capsys.readouterr().out
    for options, status in (
        (["toys/Faulty-v0", "--env_kwargs={what: reward, after: 3}"], 1),
        ([], 2),
        (["x", "--wrappers=3"], 2),
    ):
        with pytest.raises(SystemExit, match=str(status)):
            main(["check", *options])
    assert "non-finite reward" in capsys.readouterr().out
