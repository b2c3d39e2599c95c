"""Runs that are broken on purpose. `tools/benchmark hints` requires silence on many more presets."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from lightning.pytorch.loggers import CSVLogger

import rl_lightning as rl
from rl_lightning.cli import main
from rl_lightning.cli.diagnose.causes import hints_for
from rl_lightning.cli.diagnose.history import History
from tests.helpers import fit

RUN = "lightning_logs/version_0"


class InMillimetres(gym.ObservationWrapper):
    def observation(self, observation):
        return 1000 * observation


class InCents(gym.RewardWrapper):
    def reward(self, reward):
        return 100 * reward


class Reversed(CartPoleEnv):
    """Success is to last 20 steps, but each one costs."""

    def reset(self, **options):
        self.steps = 0
        return super().reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        self.steps += 1
        return observation, -reward, terminated, truncated, {"is_success": self.steps >= 20}


class Endless(gym.Wrapper):
    def step(self, action):
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, False, False, info


def wrapped(*classes):
    limit = {"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 20}}
    return json.dumps([limit if each is gym.wrappers.TimeLimit else f"{__name__}.{each.__name__}" for each in classes])


ROLLOUTS = {"n_envs": 4, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "total_timesteps": 4096}
QUICK = ROLLOUTS | {"learning_rate": 3e-3}
UNSTABLE = {"learning_rate": 0.1, "target_update_interval": 1, "train_freq": 2, "gamma": 0.999, "total_timesteps": 1500}
# By cause: the algorithm, the environment, the settings, and what the advice must name.
BROKEN = {
    "no reward": ("PPO", "MountainCar-v0", ROLLOUTS, "--model.curiosity RND"),
    "entropy collapsed": ("PPO", "CartPole-v1", ROLLOUTS | {"learning_rate": 0.01, "ent_coef": -3}, "--model.ent_coef"),
    "values diverging": (
        "DQN",
        "CartPole-v1",
        UNSTABLE | {"wrappers": wrapped(Endless, gym.wrappers.TimeLimit)},
        "--model.learning_rate",
    ),
    "inputs badly scaled": (
        "PPO",
        "Pendulum-v1",
        ROLLOUTS | {"wrappers": wrapped(InMillimetres)},
        "--model.normalize_observations true",
    ),
    "rewards badly scaled": (
        "PPO",
        "Pendulum-v1",
        ROLLOUTS | {"wrappers": wrapped(InCents)},
        "--model.normalize_rewards true",
    ),
    "no updates": ("DQN", "CartPole-v1", {"learning_starts": 500, "total_timesteps": 300}, "--model.learning_starts"),
    "reward misleads": ("PPO", f"{__name__}.Reversed", QUICK, "the reward's sign"),
    "entropy bonus too large": ("PPO", "CartPole-v1", ROLLOUTS | {"ent_coef": 50}, "lower --model.ent_coef"),
    "updates too small": ("PPO", "CartPole-v1", ROLLOUTS | {"learning_rate": 1e-6}, "higher --model.learning_rate"),
    "episodes never end": ("PPO", "Pendulum-v1", ROLLOUTS | {"wrappers": wrapped(Endless)}, "max_episode_steps"),
    "dead units": (
        "PPO",
        "Pendulum-v1",
        ROLLOUTS | {"learning_rate": 1e-5, "critic_learning_rate": 3, "total_timesteps": 8192},
        "--model.layer_norm",
    ),
    "updates too large": (
        "PPO",
        "Pendulum-v1",
        ROLLOUTS | {"learning_rate": 0.05, "batch_size": 32},
        "--model.target_kl",
    ),
    "still improving": (
        "PPO",
        "CartPole-v1",
        ROLLOUTS | {"learning_rate": 1e-3, "total_timesteps": 8192},
        "--model.total_timesteps 16384",
    ),
}


@pytest.mark.filterwarnings("ignore:.*already returned terminated")
@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_run_ends_with_its_cause_and_diagnose_says_the_same(cause, capsys):
    algorithm, env, chosen, setting = BROKEN[cause]
    chosen = {"env": env, "compile": False, "eval_episodes": 2} | chosen
    main(["fit", f"--model={algorithm}", *(f"--model.{name}={value}" for name, value in chosen.items())])
    at_the_end = capsys.readouterr().out.partition("Hints:\n")[2]
    hint = rl.diagnose(RUN)[0]
    assert hint.cause == cause
    assert setting in hint.advice
    assert setting in " ".join(at_the_end.split())
    main(["diagnose", f"{RUN}/checkpoints/last.ckpt"])
    assert capsys.readouterr().out.endswith(f".\n{at_the_end}")


@pytest.mark.parametrize("preset", ["q-learning/cliffwalking", "bc/loan"])
def test_a_healthy_preset_gets_no_hint(preset, capsys):
    main(["fit", "--config", preset, "--model.compile=false"])
    assert "Hints" not in capsys.readouterr().out
    assert rl.diagnose(RUN) == []


def history(settings=None, **curves):
    points = {
        name.replace("_", "/", 1): [(1000 * (i + 1), y) for i, y in enumerate(each)] for name, each in curves.items()
    }
    chosen = {"total_timesteps": 40_000, "gamma": 0.99, "ent_coef": 0.0, **(settings or {})}
    return History(points, {"model": {"class_path": "PPO", "init_args": chosen}})


TIME = np.linspace(0, 1, 40)
LEARNED, LENGTHS = np.minimum(400 * TIME, 100), np.full(40, 100)


@pytest.mark.parametrize(
    ("run", "causes"),
    [
        (history(train_return=100 * TIME), ["still improving"]),
        (history({"total_timesteps": 10**6}, train_return=100 * TIME), []),
        (history(train_return=100 * TIME, eval_return=LEARNED), []),
        (history(train_return=100 * TIME, train_success=2 * TIME.clip(max=0.5)), []),
        (history(train_return=0 * TIME, train_success=np.arange(40) == 35), ["no reward"]),
        (history(train_return=LEARNED, train_entropy=0.7 * (TIME < 0.2)), []),
        (
            history(train_return=LEARNED, train_entropy=0.7 * (TIME < 0.2), train_success=0.3 * TIME),
            ["entropy collapsed"],
        ),
        (history(train_return=np.full(40, 500)), []),
        (history(train_return=9 + 0 * TIME, train_approx_kl=90 * (TIME == 0)), ["updates too large"]),
        (history(train_return=0 * TIME), ["no reward"]),
        (history({"reward": "GAIL"}, train_return=0 * TIME), []),
        (history(train_return=LEARNED, train_length=LENGTHS, train_q=300 * TIME), []),
        (history(train_return=LEARNED, train_length=LENGTHS, train_q=-3000 * TIME), ["values diverging"]),
        (history({"gamma": 1}, train_return=LEARNED, train_q=10 ** (6 * TIME)), ["values diverging"]),
        (history(train_return=LEARNED, train_input_scale=1e-3 + 0 * TIME), ["inputs badly scaled"]),
        (history(train_return=LEARNED, train_input_scale=60 + 0 * TIME), []),
        (history(train_input_scale=[60], **{"train_dead_units/policy": [0.85]}), ["inputs badly scaled"]),
        (history(train_return=LEARNED, loss_value=1e5 + TIME, train_explained_variance=TIME), []),
        (history(loss_value=1e5 + TIME, train_explained_variance=0 * TIME), ["rewards badly scaled"]),
        (history(train_return=np.append(20, 10 + 3 * TIME[1:] ** 3)), []),
    ],
)
def test_rules_tell_a_fault_from_what_looks_like_one(run, causes):
    assert [hint.cause for hint in hints_for(run)] == causes


def test_a_setting_that_is_already_on_is_not_advised():
    advice = [hints_for(history({"target_kl": each}, train_approx_kl=1 + TIME))[0].advice for each in (None, 0.03)]
    assert ["target_kl" in each for each in advice] == [True, False]


def test_a_policy_that_became_worse_is_pointed_to_its_best_checkpoint():
    falling = -200 - 300 * TIME
    assert "best.ckpt" in history(train_return=falling, eval_return=falling, time_updating_seconds=TIME).all_clear()


def test_noise_around_a_level_is_seldom_taken_for_progress():
    rng = np.random.default_rng(0)
    assert sum(bool(hints_for(history(train_return=LEARNED + rng.normal(0, 10, 40)))) for _ in range(200)) <= 4


def test_a_run_from_python_is_read_from_its_csv_file_without_torch():
    agent = rl.A2C("Pendulum-v1", wrappers=[InMillimetres], total_timesteps=10, eval_episodes=0)
    fit(agent, logger=CSVLogger("."))
    script = "import sys; from rl_lightning.cli import main; main(['diagnose']); assert 'torch' not in sys.modules"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "A2C on Pendulum-v1, 10 steps" in said
    assert "badly scaled" in said


def test_a_folder_without_a_run_is_refused():
    Path("empty").mkdir()
    with pytest.raises(rl.SettingError, match="holds no run"):
        rl.diagnose("empty")
