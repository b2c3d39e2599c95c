"""Whatever an environment's habits, the library stores what happened, or says what is wrong."""

import copy
import functools
import random
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import rl_lightning as rl
from rl_lightning.batch import Batch
from tests import odd, toys
from tests.helpers import assert_same, fit, python, saved, weights

MODES = ["sync", "async", "Sync SameStep", "Sync NextStep", "Sync Disabled"]
SHORT = {"n_steps": 10, "total_timesteps": 60, "eval_episodes": 0}


def fresh(cls, *args, **settings):
    return lambda: cls(*args, **copy.deepcopy(settings))  # the spaces hold a random stream


def collected(mode, make):
    """Steps with random actions, the episodes that they finished, and an evaluation's scores."""
    torch.manual_seed(0)
    agent = rl.A2C(**odd.in_mode(mode, make), net_arch=[4])
    collector, rng, actions = agent.run.open(), np.random.default_rng(0), agent.policy.actions
    steps = [collector.step(actions.random(3, rng, collector.action_mask)) for _ in range(25)]
    agent.run.close(keep=False)
    scores = agent.evaluate(4)
    collector.env.close()
    return dict(Batch.join(steps)), collector.finished, scores


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(24))
def test_odd_habits_change_no_transition_and_no_score(seed, mode):
    settings = odd.draw(seed)
    found = collected(mode, fresh(odd.Odd, seed, **settings))
    truth = collected(mode, fresh(odd.Tidy, **settings))
    np.testing.assert_equal(found, truth)
    np.testing.assert_equal(truth, collected("sync", fresh(odd.Tidy, **settings)) if "Next" not in mode else truth)
    assert len(truth[1]) > 5
    assert all(each.metrics == {"cost": 0.9 * each.success} for each in truth[1])


@pytest.mark.parametrize("seed", range(24))
def test_recordings_equal_a_hand_written_loop(seed):
    settings = odd.draw(seed)
    agent = rl.A2C(fresh(odd.Tidy, **settings), net_arch=[4])
    recorded = rl.record(agent, fresh(odd.Odd, seed, **settings), episodes=3, seed=5)
    env, flat = fresh(odd.Tidy, **settings)(), rl.networks.nesting.flatten
    for i, episode in enumerate(recorded):
        observation, info = env.reset(seed=5 + i)
        for time, reward in enumerate(episode.reward):
            action = agent.act(observation, action_mask=info.get("action_mask"))
            observation, expected, *ends, info = env.step(action)
            assert reward == expected
            for stored, true in ((episode.action, action), (episode.observation, observation)):
                for key, value in flat(true).items():
                    assert flat(stored)[key][time + (true is observation)] == pytest.approx(value, abs=1e-6)
        assert any(ends)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("seed", range(6))
def test_odd_environments_resume_exactly(seed, mode, caplog):
    make = fresh(odd.Odd, seed, **odd.draw(seed))
    agent = rl.A2C(make, n_envs=2, vectorization_mode=mode, net_arch=[4], **SHORT)
    path = saved(fit(agent, max_steps=1))
    assert_same(weights(fit(rl.load(path, env=make))), weights(fit(agent)))
    assert "not exactly" not in caplog.text


@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep", "Disabled"])
def test_a_ready_async_vector_neither_rounds_its_info_nor_raises(autoreset):
    class Cluttered(odd.Odd):
        def __init__(self):
            super().__init__(3, reuses=False, masked=True)
            self.forms = [np.asarray, float, bool]
            vars(self).pop("action_masks", None)

        def _spoil(self, *result):
            return copy.deepcopy(super()._spoil(*result))

    mode = f"Async {autoreset}"
    np.testing.assert_equal(collected(mode, Cluttered), collected(mode, fresh(odd.Tidy, masked=True)))


@pytest.mark.parametrize("reuses_observation", [False, True])
def test_a_ready_async_vector_that_would_lose_the_last_step_is_refused(reuses_observation):
    habits = next(seed for seed in range(99) if odd.Odd(seed).reuses == reuses_observation)
    env = AsyncVectorEnv([fresh(odd.Odd, habits)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(rl.SettingError, match="Odd reuses its observation or its info"):
        fit(rl.A2C(env, **SHORT))
    env.close()


PIXELS, CELL, CELLS, NESTED = odd.OBSERVATIONS[2:]
OBSERVATION_FAULTS = [
    (odd.OBSERVATIONS[0], 0.5, r"0\.5.*needs numbers \(3,\)"),
    (odd.OBSERVATIONS[0], np.zeros(1), r"needs numbers \(3,\)"),
    (odd.OBSERVATIONS[0], None, "None"),
    (odd.OBSERVATIONS[0], ["1", "2", "3"], "'1'"),
    (odd.OBSERVATIONS[0], [1, [2, 3], 4], r"\[2, 3\]"),
    (odd.OBSERVATIONS[0], [0, 1e39, 0], "non-finite observation, inf"),
    (PIXELS, np.full((2, 2), 0.5), "value 0.5.*cannot hold"),
    (PIXELS, np.full((2, 2), 300), "value 300.*cannot hold"),
    (PIXELS, np.zeros(4, np.uint8), r"needs numbers \(2, 2\)"),
    (CELL, 3, "3.*outside"),
    (CELL, np.int64(-3), "-3.*outside"),
    (CELL, 1.7, "value 1.7"),
    (CELLS, np.array([3, 0]), r"\[3, 0\].*outside"),
    (CELLS, np.array([0, -1]), "outside"),
    (NESTED, {"a": [0, 0]}, r"keys \['a'\].*keys \['a', 'b'\]"),
    (NESTED, {"a": [0, 0], "b": (0,)}, "at key 'b'.*tuple of 2"),
    (NESTED, {"a": [0, 0], "b": (0, [0, 2])}, "at key 'b/1'.*outside"),
]
FAULTS = [
    *[
        (m, 0, value, {"observation_space": s}, text)
        for s, value, text in OBSERVATION_FAULTS
        for m in ("reset", "step")
    ],
    ("step", 1, None, {}, "reward None.*one number"),
    ("step", 1, np.ones(2), {}, r"reward array\(\[1., 1.\]\)"),
    ("step", 1, "1", {}, "reward '1'"),
    ("step", 1, np.nan, {}, "non-finite reward, nan"),
    ("step", 2, 0.5, {}, "0.5 as terminated"),
    ("step", 3, {"a": False}, {}, "as truncated"),
    ("step", 4, [1], {}, "as its info"),
    ("step", None, lambda result: (*result[:3], {}), {}, "in place of 5 values.*old Gym"),
    ("reset", None, lambda result: result[0], {}, "in place of 2 values.*old Gym"),
    ("step", 4, {"action_mask": [1, 0, 0, 0]}, {}, "first reset gave none.*action_masks"),
    ("step", 4, {}, {"masked": True}, "no action mask.*every step"),
    ("step", 4, {"action_mask": [0, 0, 0, 0]}, {"masked": True}, "no legal action"),
    ("step", 4, {"action_mask": [0, 1]}, {"masked": True}, "2 entries.*needs 4"),
    ("step", 4, {"action_mask": [0, 1, 2, 3]}, {"masked": True}, "1 for each legal action"),
    ("reset", 1, {"action_mask": [0, -np.inf, 0, 0]}, {"masked": True}, "1 for each legal action"),
]


@pytest.mark.parametrize("mode", ["sync", "async", "Sync NextStep", "evaluation", "record"])
@pytest.mark.parametrize(("method", "place", "value", "settings", "message"), FAULTS)
def test_a_fault_is_refused_with_its_environment_step_and_value(method, place, value, settings, message, mode, recwarn):
    make = fresh(odd.Broken, method, place, value, **settings)
    agent = rl.A2C(**odd.in_mode("sync" if mode in ("evaluation", "record") else mode, make, 1), net_arch=[4], **SHORT)
    ways = {"evaluation": agent.evaluate, "record": lambda: rl.record(agent, make)}
    with pytest.raises(rl.TrainingError, match=message) as caught:
        ways.get(mode, lambda: list(agent.run.cycles(10)))()
    agent.run.close(keep=False)
    when = "in the reset of Broken" if method == "reset" else "in step 3 of an episode of Broken"
    assert f"{'evaluation' if mode in ways else 'training'} environment 0 gave" in str(caught.value)
    assert when in str(caught.value)
    assert not [each for each in recwarn if "Traceback" in str(each.message)]


class OldGym(gym.Env):
    observation_space, action_space = toys.BOX, spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), 0.0, False, {}


@pytest.mark.parametrize("reset", [OldGym.reset, lambda self: np.zeros(1), lambda self, **_: np.zeros(1)])
def test_the_old_interface_is_named_beneath_gymnasiums_wrappers(reset):
    wrappers = [functools.partial(gym.wrappers.TimeLimit, max_episode_steps=5), gym.wrappers.FlattenObservation]
    with pytest.raises(rl.TrainingError, match="environment 0 gave.*Old.*written for the old Gym"):
        fit(rl.A2C(type("Old", (OldGym,), {"reset": reset}), wrappers=wrappers, **SHORT))


def test_an_environments_own_error_stays_as_it_is():
    class Mistaken(OldGym):
        def step(self, action):
            _, _ = 1, 2, 3

    with pytest.raises(ValueError, match="^too many values"):
        fit(rl.A2C(Mistaken, **SHORT))


class Native(VectorEnv):
    """Counts in one array, edits its actions, and resets within the step."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(3)

    def __init__(self, num_envs=2, **replaced):
        self.num_envs, self.replaced, self.count = num_envs, replaced, np.zeros((num_envs, 1), np.float32)

    def action_masks(self):
        return np.arange(3) != self.count

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, {}

    def step(self, actions):
        assert (actions != self.count[:, 0]).all()
        reward, actions[:] = actions[:, None] + 0.5, 0
        self.count += 1
        ended = self.count[:, 0] == 3
        info, self.count[ended] = {"final_obs": self.count.copy(), "_final_obs": ended}, 0
        return (
            *(
                {"observation": self.count, "reward": reward, "ended": ended, "cut": ended * 0, "info": info}
                | self.replaced
            ).values(),
        )


def test_a_native_vector_is_copied_from_and_its_masks_hold():
    settings = {"learning_starts": 99, "total_timesteps": 24, "buffer_size": 24, "n_envs": 2}
    steps = fit(rl.DQN(Native, vectorization_mode="vector_entry_point", **settings)).memory.latest(12)
    assert steps.observation[::2, 0].tolist() == [0, 1, 2] * 4
    assert (steps.next_observation == steps.observation + 1).all()
    assert (steps.reward == steps.action + 0.5).all()
    assert (steps.action_mask == (np.arange(3) != steps.observation)).all()


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"observation": np.zeros((1, 1))}, r"needs numbers \(2, 1\)"),
        ({"reward": 1.0}, "the reward 1.0"),
        ({"ended": np.array([0, 2])}, "as terminated"),
        ({"info": {}}, "no info.*final_obs"),
    ],
)
def test_a_native_vectors_faults_are_refused(replaced, message):
    with pytest.raises(rl.TrainingError, match=f"training environment, a vector of 2, gave.*{message}.*of Native"):
        fit(rl.A2C(Native(**replaced), **SHORT))


def test_a_native_vectors_info_may_be_flat_and_hold_what_all_share():
    ended = np.ones(2, bool)
    info = {"final_obs": np.zeros((2, 1)), "is_success": [True, False], "goal": [1, 2, 3]}
    collector = rl.A2C(Native(ended=ended, info=info)).run.open()
    collector.keep_info()
    collector.step(np.ones(2, int))
    assert [each.success for each in collector.finished] == [True, False]
    assert collector.infos[1] == {"is_success": False, "goal": [1, 2, 3]}


def test_a_reward_gives_an_undeclared_same_step_reset_away(caplog):
    with pytest.raises(rl.TrainingError, match="a reward in the step after.*SAME_STEP"):
        fit(rl.A2C(type("Silent", (Native,), {"metadata": {}})(info={}), **SHORT))
    assert "taken to reset in the step after" in caplog.text


def test_a_vector_that_does_not_declare_its_same_step_resets_is_refused():
    with pytest.raises(rl.TrainingError, match="final_obs.*AutoresetMode.SAME_STEP"):
        fit(rl.A2C(type("Silent", (Native,), {"metadata": {}})(), **SHORT))


def test_a_ready_vector_is_left_as_it_was():
    env = SyncVectorEnv([toys.Guess] * 2)
    before = list(env.envs), set(vars(env))
    fit(rl.A2C(env, **SHORT))
    assert (env.envs, set(vars(env))) == before


def test_the_same_instance_is_refused():
    one = toys.Guess()
    for make in (lambda: one, lambda: gym.wrappers.TimeLimit(one, 5)):
        with pytest.raises(rl.SettingError, match="returned the same Guess again"):
            fit(rl.A2C(make, **SHORT))
    with pytest.raises(rl.SettingError, match="the same environment twice"):
        fit(rl.A2C(SyncVectorEnv([lambda: one] * 2), **SHORT))


class Global(gym.Env):
    """Draws from the three global streams, and once as it is made."""

    observation_space, action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(2)

    def __init__(self):
        self.layout_draw = np.random.random()

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        seen = [self.layout_draw, random.random(), np.random.random(), torch.rand(()).item()]
        return seen, seen[1], seen[2] < 0.1, False, {}


def test_workers_have_global_streams_of_their_own_which_resume(caplog):
    agent = rl.A2C(Global, n_envs=3, vectorization_mode="async", **SHORT | {"total_timesteps": 90})
    path = saved(fit(agent, max_steps=1))
    seen = agent.memory.latest(10).observation
    assert len(np.unique(seen[:, 1:])) == seen[:, 1:].size
    assert len(np.unique(seen[:, 0])) == 3
    assert_same(weights(fit(rl.load(path, trust=True))), weights(fit(agent)))
    assert "not exactly" not in caplog.text


def test_ids_that_were_registered_at_run_time_reach_spawned_processes():
    script = """
        import multiprocessing, gymnasium as gym, rl_lightning as rl
        from tests import toys
        from tests.helpers import trainer
        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            gym.register("Late-v0", lambda: toys.Guess(end=0.5))
            settings = {"n_steps": 5, "total_timesteps": 20, "eval_episodes": 1}
            for name in ("Short-v0", "CartPole-v1"):
                gym.register(name, "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=2)
            for env in ("Late-v0", lambda: gym.make("Short-v0"), "CartPole-v1"):
                trainer().fit(agent := rl.A2C(env, vectorization_mode="async", **settings))
                print("steps", agent.num_timesteps)
            print("length", agent.trainer.callback_metrics["train/length"].item())
            trainer(strategy="ddp_spawn", devices=1).fit(agent := rl.A2C("Late-v0", **settings))
            print("steps", agent.num_timesteps)
    """
    Path("late.py").write_text(textwrap.dedent(script))
    output = python("late.py")
    assert (output.count("steps 20"), output.count("length 2.0")) == (4, 1)


class Licensed(toys.Guess):
    """Only so many can be open, or with `at_reset` started."""

    open = most = steps = 0

    def __init__(self, licences, at_reset=False):
        super().__init__()
        self.licences, self.held = licences, False
        if not at_reset:
            self._take()

    def _take(self):
        if not self.held and Licensed.open == self.licences:
            raise OSError("no licence left")
        Licensed.open, self.held = Licensed.open + (not self.held), True
        Licensed.most = max(Licensed.most, Licensed.open)

    def reset(self, **kwargs):
        self._take()
        return super().reset(**kwargs)

    def step(self, action):
        Licensed.steps += 1
        return super().step(action)

    def close(self):
        Licensed.open, self.held = Licensed.open - self.held, False


@pytest.mark.parametrize("at_reset", [False, True])
@pytest.mark.parametrize("licences", [1, 3])
def test_a_simulator_without_room_for_evaluation_fails_before_the_first_step(licences, at_reset):
    Licensed.steps = 0
    with pytest.raises(rl.SettingError, match="could not start 10 more.*no licence left.*eval_n_envs"):
        fit(rl.A2C(Licensed, env_kwargs={"licences": licences, "at_reset": at_reset}, total_timesteps=20))
    assert (Licensed.steps, Licensed.open) == (0, 0)


def test_eval_n_envs_bounds_the_copies_and_changes_no_score():
    Licensed.most = 0
    agent = fit(rl.A2C(Licensed, env_kwargs={"licences": 3}, eval_n_envs=2, total_timesteps=20))
    assert Licensed.most == 3
    roomy = rl.load(saved(agent), trust=True, env_kwargs={"licences": 99}, eval_n_envs=None)
    assert (roomy.evaluate(7), Licensed.most) == (agent.evaluate(7), 7)
    assert len(rl.record(agent, Licensed, env_kwargs={"licences": 1}, eval_n_envs=1)) == 10
    with pytest.raises(rl.SettingError, match="Only 2 of 10 copies.*eval_n_envs"):
        rl.record(agent, Licensed, env_kwargs={"licences": 2})


class Unrepeatable(odd.Tidy):
    """Its masks come from a stream that no checkpoint holds, and an illegal action raises."""

    def __init__(self, by_method, **settings):
        super().__init__(masked=True, **settings)
        self.by_method = by_method

    def action_masks(self):
        return np.concatenate(self.masks)

    def _look(self):
        self.np_random = np.random.default_rng()
        observation, info = super()._look()
        return observation, {} if self.by_method else info

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, False, {} if self.by_method else {"action_mask": self.action_masks()}


@pytest.mark.parametrize("by_method", [False, True])
@pytest.mark.parametrize("space", [odd.ACTIONS[0], odd.ACTIONS[1], odd.ACTIONS[3]], ids=str)
def test_masks_hold_while_an_episode_is_restored(space, by_method, caplog):
    make = fresh(Unrepeatable, by_method, action_space=space)
    path = saved(fit(rl.A2C(make, **SHORT), max_steps=3))
    assert fit(rl.load(path, env=make)).num_timesteps == 60
    assert "could not be restored" in caplog.text
