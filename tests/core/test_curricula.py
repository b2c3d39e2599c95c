"""Changes to the training environments reach every copy, and a resume makes them again."""

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import rl_lightning as rl
from tests import odd, toys
from tests.helpers import assert_same, fit, saved, weights

SHORT = {"n_steps": 4, "total_timesteps": 120, "eval_episodes": 1, "net_arch": [4]}
MODES = ["sync", "async", "Sync NextStep", "Async NextStep"]


class Ladder(gym.Env):
    """Observes and rewards its level, and starts each episode as high as the level then is."""

    observation_space, action_space = spaces.Box(-1e3, 1e3, (2,)), spaces.Discrete(2)

    def __init__(self):
        self.level, self.offsets, self.banned = 0, [0], None

    def climb(self, by=1):
        self.level += by
        return self.level

    def action_masks(self):
        return np.arange(2) != self.banned

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height, self.left = self.level + self.np_random.random(), 7
        return [self.level, self.height], {}

    def step(self, action):
        assert action != self.banned
        self.height, self.left = self.height + self.level * action + sum(self.offsets), self.left - 1
        return [self.level, self.height], self.level, not self.left, False, {"left": self.left}


class Climbing(L.Callback):
    def on_train_batch_end(self, trainer, agent, *args):
        agent.env_call("climb", by=2)
        agent.set_env_attr("offsets", [0.5, agent.num_timesteps / 100])
        agent.set_env_attr("banned", [None, 0, 1][agent.run.rounds % 3])


def wrapped():
    return gym.wrappers.TimeLimit(Ladder(), 99)


@pytest.mark.parametrize("mode", MODES)
def test_changes_reach_every_training_copy_and_no_other(mode):
    agent, answers = rl.A2C(**odd.in_mode(mode, wrapped), **SHORT), []
    agent.set_env_attr("level", 10)

    class Asking(L.Callback):
        def on_train_batch_end(self, trainer, agent, *args):
            assert (agent.memory.latest(1).reward <= 10 + len(answers)).all()
            answers.append((agent.env_call("climb"), agent.get_env_attr("level")))

        def on_env_step(self, trainer, agent, step):
            assert (step.next_observation[:, 0] == 10 + len(answers)).all()
            assert agent.num_timesteps or (step.observation[:, 0] == 10).all()

    fit(agent, callbacks=[Asking()], max_steps=5)
    assert answers == [([level] * 3, [level] * 3) for level in range(11, 16)]
    assert set(agent.get_env_attr("level")) == {15}
    assert agent.evaluate(1)["return"] == 0
    fit(agent, callbacks=[Asking()])
    assert answers[-1] == ([20] * 3, [20] * 3)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("rounds", [1, 2, 4, 7])
def test_a_resume_in_the_middle_of_a_changed_episode_is_exact(mode, rounds, caplog):
    def new():
        L.seed_everything(0, verbose=False)
        return rl.A2C(Ladder, n_envs=3, vectorization_mode=mode, **SHORT)

    unbroken = fit(new(), callbacks=[Climbing()])
    path = saved(fit(new(), callbacks=[Climbing()], max_steps=rounds))
    for resumed in (fit(rl.load(path, trust=True), callbacks=[Climbing()]), fit(new(), path, callbacks=[Climbing()])):
        assert_same(weights(resumed), weights(unbroken))
        assert resumed.get_env_attr("level") == [20]
    assert "not exactly" not in caplog.text


@pytest.mark.parametrize("mode", [*MODES[2:], "more copies"])
def test_changes_outlast_a_resume_that_starts_new_episodes(mode):
    def settings(n):
        return odd.in_mode(mode, Ladder) if mode in MODES else {"env": Ladder, "n_envs": n}

    path = saved(fit(rl.A2C(**settings(2), **SHORT), callbacks=[Climbing()], max_steps=3))
    resumed = rl.load(path, trust=True, **settings(3))
    resumed.env_call("climb", 100)
    assert (fit(resumed).memory.latest(1).next_observation[:, 0] == 106).all()


@pytest.mark.parametrize("name", ["level", "task_name", "_steps"])
def test_a_name_reaches_the_layer_that_holds_it(name):
    class Forwarding(gym.Wrapper):
        def __getattr__(self, name):
            return getattr(self.env, name)

    agent = rl.A2C(type("Named", (Ladder,), {name: 0}), wrappers=[Forwarding])
    (env,) = agent.run.open().env.envs
    agent.set_env_attr(name, 5)
    assert (agent.get_env_attr(name), getattr(env.unwrapped, name)) == ([5], 5)


def test_a_native_vector_is_changed_as_a_whole():
    agent = rl.A2C("CartPole-v1", vectorization_mode="vector_entry_point", n_envs=2, **SHORT)
    agent.set_env_attr("gravity", 1.0)
    env = rl.load(saved(fit(agent, max_steps=1))).run.open().env
    assert (type(env), env.gravity) == (CartPoleVectorEnv, 1.0)


def test_a_checkpoint_keeps_only_the_settings_that_still_matter():
    class Setting(L.Callback):
        def on_env_step(self, trainer, agent, step):
            agent.set_env_attr("level", agent.num_timesteps)

    agent = fit(rl.A2C(Ladder, **SHORT), callbacks=[Setting()])
    commands = torch.load(saved(agent))["rl_lightning"]["training"]["ranks"][0]["commands"]
    assert [command[2] for command in commands] == [(117,), (118,), (119,)]


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize(
    ("give", "message"),
    [
        (lambda agent: agent.set_env_attr("levl", 1), "has the attribute levl"),
        (lambda agent: agent.env_call("clim"), "has the method clim"),
        (lambda agent: agent.env_call("reset"), "Only the agent may reset"),
        (lambda agent: agent.env_call("__init__"), "not the name"),
        (lambda agent: agent.set_env_attr("level", lambda: 1), "cannot hold the values for level"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_the_run_goes_on(give, message, running):
    agent = rl.A2C(Ladder, vectorization_mode="async", **SHORT)
    if running:
        agent.run.open()
    with pytest.raises(rl.SettingError, match=message):
        give(agent)
    assert fit(agent).finished


def test_an_agent_that_steps_no_environment_refuses_changes():
    with pytest.raises(rl.SettingError, match="BC steps no training environment"):
        rl.BC(Ladder).set_env_attr("level", 1)


def test_a_checkpoint_cannot_call_special_methods():
    agent = rl.A2C("CartPole-v1", **SHORT)
    agent.set_env_attr("gravity", 1.0)
    checkpoint = torch.load(path := saved(fit(agent)))
    checkpoint["rl_lightning"]["training"]["ranks"][0]["commands"] = [("call", "__init__", (), {}, 1)]
    torch.save(checkpoint, path)
    with pytest.raises(rl.SettingError, match="not the name"):
        rl.load(path)


class Watching(L.Callback):
    def __init__(self):
        self.steps = []

    def on_env_step(self, trainer, agent, step):
        self.steps.append(rl.batch.Batch(step, reward=step.reward.copy()))
        step.reward[:] = np.nan


@pytest.mark.parametrize("mode", MODES)
def test_a_callback_sees_a_copy_of_every_step_with_its_info(mode):
    settings = {"total_timesteps": 60, "buffer_size": 60, "eval_episodes": 0, "round_timesteps": 30}
    agent = fit(rl.DQN(**odd.in_mode(mode, Ladder), **settings), callbacks=[watching := Watching()])
    stored = agent.memory.latest(20)
    for name in ("observation", "action", "reward", "next_observation", "terminated"):
        np.testing.assert_array_equal(np.concatenate([step[name] for step in watching.steps]), stored[name])
    assert [step.info for step in watching.steps[:7]] == [[{"left": left}] * 3 for left in range(6, -1, -1)]


def test_compiled_rules_give_way_to_a_watching_callback():
    agent = fit(rl.QLearning("rl_lightning/Pass-v0", total_timesteps=300, eval_episodes=0), callbacks=[w := Watching()])
    assert len(w.steps) == agent.num_timesteps


def test_hooks_fire_in_the_documented_order():
    calls, names = [], ["on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_env_step"]
    names += ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
    hooks = {name: lambda self, trainer, agent, *_, n=name: calls.append((n, agent.num_timesteps)) for name in names}
    settings = {"n_steps": 1, "round_timesteps": 2, "total_timesteps": 4, "eval_episodes": 1}
    fit(rl.A2C(toys.Guess, **settings), callbacks=[type("Noting", (L.Callback,), hooks)()])
    rounds = [
        [("on_env_step", t), ("on_train_batch_start", t + 1), ("on_env_step", t + 1), ("on_train_batch_end", t + 2)]
        for t in (0, 2)
    ]
    ends = [("on_validation_end", 4), ("on_train_epoch_end", 4)]
    assert calls == [("on_train_start", 0), ("on_train_epoch_start", 0), *rounds[0], *rounds[1], *ends]
