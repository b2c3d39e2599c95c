"""Environments of other packages train, evaluate and resume from the command line, and need no code of the user's."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import assert_same, fit, python, weights

NATIVE = "--model.vectorization_mode=vector_entry_point"
# Each package's task, further options, and whether it resumes exactly.
TASKS = {
    "highway_env": ("highway-fast-v0", ["--model.env_kwargs={config: {vehicles_count: 3}}"], True),
    "popgym": ("popgym-RepeatPreviousEasy-v0", ["--model.network=Recurrent"], True),
    "minatar": ("MinAtar/Breakout-v1", ["--model.network=CNN"], False),
    "envpool": ("envpool/CartPole-v1", [], False),
    "dm_control": ("dm_control/cartpole-balance-v0", ["--model.env_kwargs={max_episode_steps: 12}"], True),
    "ale_py": ("ALE/Pong-v5", [NATIVE], False),
}


@pytest.mark.parametrize("package", TASKS)
def test_it_trains_evaluates_and_resumes(package, capsys, caplog):
    pytest.importorskip(package)
    env, more, exact = TASKS[package]
    sizes = {"n_envs": 2, "total_timesteps": 80, "epoch_timesteps": 40, "eval_episodes": 2, "eval_max_steps": 8}
    options = ["fit", "--model=A2C", f"--model.env={env}", *more, *(f"--model.{k}={v}" for k, v in sizes.items())]
    main([*options, "--run_folder=whole"])
    main([*options, "--run_folder=broken", "--trainer.max_epochs=1"])
    main(["fit", "--ckpt_path=broken/checkpoints/last.ckpt", "--trainer.max_epochs=-1"])
    main(["test", "--ckpt_path=broken/checkpoints/best.ckpt"])
    assert "eval/return" in capsys.readouterr().out.rpartition("2 episodes from seed 0")[2]
    whole, broken = (rl.load(f"{name}/checkpoints/last.ckpt") for name in ("whole", "broken"))
    assert broken.num_timesteps == 80
    if exact:
        assert_same(weights(broken), weights(whole))
        assert "not exactly" not in caplog.text


def test_their_ids_need_no_import():
    ids = [env for package, (env, *_) in TASKS.items() if pytest.importorskip(package) and package != "ale_py"]
    assert (
        python("-c", f"import rl_lightning as rl\nfor env in {ids}: print(rl.A2C(env).action_space, 'made')").count(
            "made"
        )
        == 5
    )


def test_a_pools_episodes_follow_from_their_seeds():
    envpool = pytest.importorskip("envpool")
    agent = rl.A2C("envpool/Pendulum-v1", eval_n_envs=2)
    returns = agent.evaluate(6, seed=3)["returns"]
    assert agent.evaluate(3, seed=6)["returns"] == pytest.approx(returns[3:], rel=1e-3)
    assert len(set(returns)) == 6
    ready = fit(rl.A2C(envpool.make_gymnasium("CartPole-v1", num_envs=2, max_episode_steps=5), total_timesteps=40))
    assert ready.evaluate(3)["returns"] == [5] * 3
    with pytest.raises(rl.SettingError, match="Leave batch_size out"):
        fit(rl.A2C(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)))
    for env, message in (("envpool:CartPole-v1", "write envpool/CartPole-v1"), ("envpool/Cartpol-v1", "mean CartPole")):
        with pytest.raises(rl.SettingError, match=message):
            rl.A2C(env)


@pytest.mark.parametrize(
    ("package", "env", "kwargs"),
    [("ale_py", "ALE/Asterix-v5", {}), ("envpool", "envpool/Asterix-v5", {"reward_clip": True})],
)
def test_atari_vectors_report_the_games_own_score(package, env, kwargs):
    pytest.importorskip(package)
    agent = rl.A2C(
        env, env_kwargs=kwargs | {"episodic_life": True}, vectorization_mode="vector_entry_point", net_arch=[]
    )
    scores = agent.evaluate(1, deterministic=False)
    assert scores["return"] == 50 * scores["wrapped_return"] > 0
    assert scores["length"] > 150  # three lives


def test_a_ready_ale_vector_is_copied_for_evaluation(caplog):
    gym.register_envs(pytest.importorskip("ale_py"))
    agent = fit(rl.A2C(gym.make_vec("ALE/Pong-v5", 2), total_timesteps=10, eval_episodes=1, eval_max_steps=3))
    assert agent.last_evaluation["length"] == 3
    assert "not the task's own" in caplog.text


class Needy(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def __init__(self, length: int, reward: float, start: int = 0):
        self.length, self.reward, self.start = length, reward, start

    def reset(self, *, seed=None, options=None):
        self.time = self.start
        return self.time, {}

    def step(self, action):
        self.time += 1
        return self.time, self.reward, self.time == self.length, False, {}


def needy(length, reward):
    return Needy(length, reward)


@pytest.mark.parametrize(
    ("env", "kwargs", "typed"),
    [
        ({"class_path": f"{__name__}.Needy"}, {"length": 3, "reward": 2}, []),
        ({"class_path": f"{__name__}.Needy", "init_args": {"length": 3}}, {"reward": 2}, []),
        ({"class_path": f"{__name__}.Needy"}, {"reward": 2}, ["--model.env.length=3"]),
        ({"class_path": f"{__name__}.Needy"}, None, ["--model.env.length=3", "--model.env.init_args.reward=2"]),
        ({"class_path": f"{__name__}.needy"}, {"length": 3, "reward": 2}, []),
    ],
)
def test_a_class_or_function_takes_its_arguments_from_either_place(env, kwargs, typed, capsys):
    settings = {"env": env, "env_kwargs": kwargs, "eval_env": None, "total_timesteps": 10}
    Path("run.yaml").write_text(json.dumps({"model": {"class_path": "A2C", "init_args": settings}}))
    main(["fit", "--config=run.yaml", *typed, "--run_folder=run"])
    main(["fit", "--config=run/config.yaml", "--run_folder=again"])
    main(["test", "--ckpt_path=again/checkpoints/last.ckpt", "--trust"])
    assert capsys.readouterr().out.count("eval/return 6.00") == 4
    with pytest.raises(SystemExit):
        main(["test", "--ckpt_path=again/checkpoints/last.ckpt"])
    assert "trust" in capsys.readouterr().err


def test_a_missing_argument_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--model=A2C", f"--model.env={{class_path: {__name__}.Needy}}", "--model.env_kwargs.length=3"])
    assert "'reward'" in capsys.readouterr().err


@pytest.mark.parametrize("wrapper", ["SelectKey", "ImgObsWrapper", "FilterObservation"])
def test_minari_data_with_text_fits_an_environment_that_selects_entries(wrapper, monkeypatch, tmp_path, caplog):
    minari, minigrid = pytest.importorskip("minari"), pytest.importorskip("minigrid")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("MiniGrid-Empty-5x5-v0")
    seen = [env.reset(seed=0)[0], *(env.step(1)[0] for _ in range(3))]
    columns = {key: np.array([each[key] for each in seen]) for key in ("direction", "image")} | {"mission": ["go"] * 4}
    ends = {"terminations": [False] * 3, "truncations": [False, False, True]}
    episode = minari.data_collector.EpisodeBuffer(
        observations=columns, actions=np.ones(3, int), rewards=[0] * 3, **ends
    )
    space = gym.spaces.Dict({**env.observation_space, "mission": gym.spaces.Text(9)})
    minari.create_dataset_from_buffers(
        "grid/turn-v0", [episode], observation_space=space, action_space=env.action_space
    )
    wrappers = {
        "SelectKey": lambda env: rl.envs.SelectKey(env, "image"),
        "ImgObsWrapper": minigrid.wrappers.ImgObsWrapper,
        "FilterObservation": lambda env: gym.wrappers.FilterObservation(env, ["image"]),
    }
    settings = {"env": "MiniGrid-Empty-5x5-v0", "demonstrations": "minari:grid/turn-v0", "eval_episodes": 0}
    read = fit(rl.BC(wrappers=[wrappers[wrapper]], **settings), max_epochs=1).transitions.observation
    np.testing.assert_array_equal(read["image"] if isinstance(read, dict) else read, columns["image"])
    assert "without the observation's mission" in caplog.text
    whole_view = lambda env: minigrid.wrappers.ViewSizeWrapper(env, 7)  # noqa: E731
    with pytest.raises(rl.SettingError, match="has the keys"):
        fit(rl.BC(wrappers=[whole_view, wrappers[wrapper]], **settings))
