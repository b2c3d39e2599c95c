"""`return` is the task's own, whatever wraps it."""

import copy
import functools
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import rl_lightning as rl
from rl_lightning.cli import main
from tests import odd, toys
from tests.helpers import fit, saved

SHORT = {"n_steps": 12, "total_timesteps": 72, "eval_episodes": 2}
SIX = functools.partial(toys.Count, length=6)


class Tenfold(gym.RewardWrapper):
    def reward(self, reward):
        return 10 * reward


class Shaped(gym.Wrapper):
    """Reads and writes the task's attributes through `env`, and looks ahead in copies of it."""

    def step(self, action):
        for ahead in (copy.copy(self.env), copy.deepcopy(self.env), pickle.loads(pickle.dumps(self.env))):
            ahead.step(action)
        self.env.shaped = isinstance(self.env, toys.Count) and self.env.length
        observation, reward, *rest = self.env.step(action)
        return observation, 10 * reward * (self.unwrapped.shaped == 6), *rest


class Lives(gym.Wrapper):
    """Ends an episode every other step while the game goes on, and gives a tenfold reward."""

    over = True

    def reset(self, **kwargs):
        if self.over:
            self.last = self.env.reset(**kwargs)
        return self.last

    def step(self, action):
        observation, reward, self.over, truncated, info = self.env.step(action)
        self.last = observation, info
        return observation, 10 * reward, self.over or observation[1] % 2 == 0, truncated, info


def scores(agent):
    logged = agent.trainer.callback_metrics
    return [float(logged[f"{kind}/{name}"]) for kind in ("train", "eval") for name in ("return", "wrapped_return")]


@pytest.mark.parametrize("wrapper", [Tenfold, Shaped, Lives])
@pytest.mark.parametrize("mode", ["sync", "async", "Sync SameStep", "Sync NextStep", "Sync Disabled", "listed"])
def test_both_returns_are_logged_in_every_mode(mode, wrapper):
    env = {"env": SIX, "wrappers": [wrapper]} if mode == "listed" else odd.in_mode(mode, lambda: wrapper(SIX()), 1)
    agent = fit(rl.A2C(**env, **SHORT))
    assert scores(agent) == [6, 60, 6, 60]
    assert agent.evaluate(2) == {"return": 6, "length": 6, "wrapped_return": 60, "returns": [6, 6]}


def test_steps_that_the_task_takes_by_itself_are_not_counted():
    class Settling(toys.Count):
        def reset(self, **kwargs):
            super().reset(**kwargs)
            return self.step(0)[::4]

    assert rl.A2C(Settling, env_kwargs={"length": 6}, wrappers=[Tenfold]).evaluate(1)["return"] == 5


@pytest.mark.parametrize("cut", [None, 3])
def test_each_evaluated_game_starts_from_its_seed_though_a_wrapper_keeps_games_going(cut):
    agents = [rl.A2C(Reseeded, wrappers=[Lives], eval_n_envs=n, eval_max_steps=cut) for n in (1, 2, 6)]
    lengths = [min(2 + seed % 3, cut or 9) for seed in range(6)]
    assert [agent.evaluate(6)["returns"] for agent in agents] == [lengths] * 3


class Reseeded(toys.Count):
    def reset(self, *, seed=None, options=None):
        self.length = 9 if seed is None else None
        return super().reset(seed=seed)


def test_a_resume_in_a_later_life_is_not_called_exact(caplog):
    def make():
        return gym.wrappers.TransformObservation(Lives(SIX()), np.zeros_like, toys.Count.observation_space)

    fit(rl.load(saved(fit(rl.A2C(make, **SHORT | {"n_steps": 3}), max_steps=1)), env=make))
    assert "could not be restored" in caplog.text
    assert rl.check_env(make).exact_resume is False


def test_a_ready_evaluation_vector_reports_success_at_a_wrappers_time_limit(caplog):
    env = SyncVectorEnv([lambda: Tenfold(gym.wrappers.TimeLimit(odd.Broken("step", 4, {"is_success": True}), 3))])
    assert rl.A2C(odd.Tidy, eval_env=env).evaluate(2)["success"] == 1
    assert not caplog.text


def test_vector_wrappers_and_monitors_inside_workers_are_seen_through(caplog):
    scaled = gym.wrappers.vector.TransformReward(SyncVectorEnv([SIX]), lambda rewards: 10 * rewards)
    assert scores(fit(rl.A2C(scaled, eval_env=lambda: Tenfold(SIX()), **SHORT))) == [6, 60, 6, 60]
    counted = AsyncVectorEnv([lambda: Tenfold(gym.wrappers.RecordEpisodeStatistics(SIX()))])
    assert scores(fit(rl.A2C(counted, **SHORT))) == [6, 60, 6, 60]
    assert not caplog.text
    hidden = AsyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(Tenfold(SIX()))])
    assert fit(rl.A2C(hidden, **SHORT)).evaluate(1)["return"] == 6
    assert "not the task's own" in caplog.text
    counted.close()
    hidden.close()


def test_a_cut_episode_has_the_tasks_return():
    assert rl.A2C(SIX, wrappers=[Tenfold], eval_max_steps=4).evaluate(1)["return"] == 4
    limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=3)
    assert rl.A2C(SIX, wrappers=[Tenfold, limit]).evaluate(12)["returns"] == [3] * 12
    warm = {"learning_starts": 99, "warmup_max_steps": 2, "total_timesteps": 20, "eval_episodes": 0, "buffer_size": 99}
    assert fit(rl.DQN(SIX, wrappers=[Tenfold], **warm)).trainer.callback_metrics["train/return"] == 2


def test_an_id_or_a_class_names_the_task_and_so_does_the_first_reward_that_is_a_number():
    class Task(Tenfold):
        metadata = {"render_modes": []}  # Gymnasium 1.3 cannot make a wrapper class without it

        def __init__(self):
            super().__init__(SIX())

    gym.register("toys/Tenfold-v0", Task)
    for env in (Task, "toys/Tenfold-v0", lambda: gym.make("toys/Tenfold-v0")):
        assert rl.A2C(env).evaluate(1) == {"return": 60, "length": 6, "returns": [60]}
    several = functools.partial(toys.Strict, action_space=gym.spaces.Discrete(2), reward=np.ones(2))
    assert rl.A2C(several, wrappers=[lambda env: gym.wrappers.TransformReward(env, sum)]).evaluate(1)["return"] == 10


def test_it_is_what_stable_baselines3s_monitor_reports():
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    agent, env = rl.PPO("Pendulum-v1", wrappers=[gym.wrappers.NormalizeReward]), gym.make("Pendulum-v1")
    env = gym.wrappers.NormalizeReward(monitor.Monitor(env))
    observation, info = env.reset(seed=0)
    while "episode" not in info:
        observation, *_, info = env.step(agent.act(observation))
    assert agent.evaluate(1)["return"] == pytest.approx(info["episode"]["r"])


def test_eval_wrappers_replace_wrappers():
    limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=2)
    for given, length in ((None, 2), ([], 6), ([Tenfold], 6)):
        agent = fit(rl.A2C(SIX, wrappers=[limit], eval_wrappers=given, **SHORT))
        assert rl.load(saved(agent), trust=True).evaluate(1)["length"] == length
        assert agent.trainer.callback_metrics["train/length"] == 2
    with pytest.raises(rl.CheckpointError, match="Tenfold"):
        rl.load("agent.ckpt", env="CartPole-v1", wrappers=[])


def as_format_1(path, change=lambda callbacks: None):
    checkpoint = torch.load(path)
    checkpoint["rl_lightning"]["format_version"] = 1
    del checkpoint["rl_lightning"]["best_was_wrapped"], checkpoint["rl_lightning"]["finds_channels"]
    change(checkpoint["callbacks"])
    torch.save(checkpoint, path)


@pytest.mark.parametrize(("wrapper", "resets"), [("Tenfold", True), ("Unchanged", False)])
def test_resuming_format_1_resets_the_commands_best_score_where_the_returns_differ(wrapper, resets, caplog):
    env = ["--model.env={class_path: tests.toys.Count}", "--model.env_kwargs.length=6", "--model.eval_episodes=1"]
    options = ["fit", "--model=A2C", *env, f"--model.wrappers=[{__name__}.{wrapper}]", "--run_folder=run", "--trust"]
    main([*options, "--model.total_timesteps=10"])
    as_format_1("run/checkpoints/last.ckpt", lambda callbacks: callbacks["RunFolder"].update(best_score=60.0))
    for steps in (20, 30):
        main([*options, f"--model.total_timesteps={steps}"])
    assert caplog.text.count("The best score is reset") == resets
    assert rl.load("run/checkpoints/best.ckpt", trust=True).num_timesteps == (30 if resets else 10)
    assert Path("run/checkpoints/best-wrapped-10.ckpt").exists() == resets


class Unchanged(gym.RewardWrapper):
    def reward(self, reward):
        return reward


def test_resuming_format_1_resets_lightnings_callbacks():
    def train(steps, path=None):
        best = ModelCheckpoint("kept", monitor="eval/return", mode="max")
        stop = EarlyStopping("eval/return", mode="max", patience=99)
        agent = rl.A2C(SIX, wrappers=[Tenfold], **SHORT | {"total_timesteps": steps})
        return saved(fit(agent, path, callbacks=[best, stop])), best, stop

    def inflate(callbacks):
        best, stop = sorted(callbacks.values(), key=len, reverse=True)[:2]
        score = stop["best_score"] = torch.tensor(60.0)
        best.update(best_model_score=score, kth_value=score, best_k_models={best["best_model_path"]: score})

    path, earlier, _ = train(24)
    as_format_1(path, inflate)
    _, best, stop = train(48, path)
    assert (best.best_model_score, stop.best_score) == (6, 6)
    assert len({path for path in (earlier.best_model_path, best.best_model_path) if Path(path).exists()}) == 2


LENGTH = "--model.env_kwargs.length"
LIMIT = "{class_path: gymnasium.wrappers.TimeLimit, init_args: {max_episode_steps: 2}}"


@pytest.mark.parametrize(
    ("trained", "typed", "length"),
    [
        (["--model.eval_env_kwargs.length=5"], [], 5),
        (["--model.eval_env_kwargs.length=5"], [f"{LENGTH}=7"], 7),
        (["--model.eval_env_kwargs.length=5"], [f"{LENGTH}=3"], 3),
        (["--model.eval_env_kwargs.length=5"], ["--model.env_kwargs={length: 3}"], 3),
        (["--model.eval_env_kwargs.length=5"], ["--config=seven.yaml"], 7),
        (["--model.eval_env_kwargs.length=5"], ["--model.env_kwargs.truncate=true"], 5),
        (["--model.eval_env_kwargs.length=5"], [f"{LENGTH}=7", "--model.eval_env_kwargs.length=5"], 5),
        (["--model.eval_env=toys/Count-v0"], [], 4),
        (["--model.eval_env=toys/Count-v0"], [f"{LENGTH}=2"], 2),
        (["--model.eval_env=toys/Count-v0"], ["--model.env={class_path: tests.toys.Count}"], 3),
        (["--model.eval_wrappers=[]"], [f"--model.wrappers=[{LIMIT}]"], 2),
    ],
)
def test_what_is_typed_counts_in_test(trained, typed, length, capsys):
    if "toys/Count-v0" not in gym.registry:
        gym.register("toys/Count-v0", toys.Count, kwargs={"length": 4})
    Path("seven.yaml").write_text("model: {init_args: {env_kwargs: {length: 7}}}")
    env = ["--model.env={class_path: tests.toys.Count}", f"{LENGTH}=3", "--model.total_timesteps=10"]
    main(["fit", "--model=A2C", *env, *trained, "--run_folder=run"])
    main(["test", "--ckpt_path=run/checkpoints/best.ckpt", "--trust", *typed])
    assert f"eval/length  {length}.00" in capsys.readouterr().out


def test_an_environment_that_had_to_be_given_again_leaves_the_saved_eval_env(capsys):
    path = saved(fit(rl.A2C(lambda: toys.Count(3), eval_env=SIX, **SHORT)))
    main(["test", f"--ckpt_path={path}", "--trust", "--model.env={class_path: tests.toys.Count}"])
    assert "eval/length  6.00" in capsys.readouterr().out


def test_load_says_when_evaluation_keeps_a_saved_value(caplog):
    path = saved(fit(rl.A2C(toys.Count, env_kwargs={"length": 3}, eval_env_kwargs={"length": 5}, **SHORT)))
    assert rl.load(path, trust=True, env_kwargs={"length": 7}).evaluate(1)["length"] == 5
    assert "Evaluation keeps length" in caplog.text


def test_predict_reports_the_tasks_return_and_records_the_wrapped_rewards(capsys):
    path = saved(fit(rl.A2C(SIX, wrappers=[Tenfold], **SHORT)))
    main(["predict", f"--ckpt_path={path}", "--trust", "--episodes=1"])
    assert "(return 6.00)" in capsys.readouterr().out
    assert rl.Demonstrations.load("demonstrations.npz").reward.sum() == 60
