"""Simulators that return tensors and reset within the step. `tests/standin` runs these on its device too."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.core.collect.tensor_collector import TensorCollector
from rl_lightning.errors import SettingError, TrainingError
from tests import helpers
from tests.helpers import assert_same, saved, weights
from tests.simulators import SEEN, Brax, IsaacLab, ManiSkill


class LikeGymnasium(ManiSkill):
    """With NumPy's rewards and flags, last observations as objects, and a success that is no batch."""

    def step(self, actions):
        seen, *rest, info = super().step(actions)
        (reward, ended, cut), last = (each.numpy(force=True) for each in rest), np.full(self.num_envs, None)
        for i in (ended | cut).nonzero()[0]:
            last[i] = info["final_observation"][i]
        return seen, reward, ended, cut, {"final_obs": last, "success": torch.tensor(0.5)}


def in_an_observation_wrapper(**given):
    return gym.wrappers.TransformObservation(IsaacLab(compute_final_obs=True, **given), dict, None)


# Each, and whether it gives the last observation of an episode.
KINDS = {
    "IsaacLab": (IsaacLab, False),
    "IsaacLab with final_obs": (functools.partial(IsaacLab, compute_final_obs=True), True),
    "IsaacLab in gym.make's wrapper": (lambda **given: gym.wrappers.OrderEnforcing(IsaacLab(**given)), False),
    "ManiSkill": (ManiSkill, True),
    "Brax": (Brax, False),
    "like Gymnasium": (LikeGymnasium, True),
    "in an observation wrapper": (in_an_observation_wrapper, False),
}
SMALL = {"net_arch": [8], "eval_episodes": 0}


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def fit():
    return helpers.fit


def sac(env, **settings):
    return rl.SAC(env, **{**SMALL, "total_timesteps": 18, "batch_size": 4, "learning_starts": 0, **settings})


@pytest.mark.parametrize("learning_starts", [0, 100], ids=["in torch", "in NumPy"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_transition_is_the_true_one(kind, learning_starts, device, fit, caplog):
    make, gives_last = KINDS[kind]
    agent = fit(sac(make(device=device), learning_starts=learning_starts))
    steps = agent.memory.latest(6).map(lambda array: array.reshape(6, 3, -1).squeeze())
    time = np.array([[0, 1, 0, 1, 0, 1], *[[0, 1, 2, 0, 1, 2]] * 2]).T
    assert (steps.observation == np.stack([time, np.broadcast_to([0, 1, 2], time.shape)], -1)).all()
    assert (steps.terminated == (time == 1) & [True, False, False]).all()
    assert (steps.truncated == (time == 2)).all()
    assert steps.reward == pytest.approx(-((steps.action - 0.5) ** 2), abs=1e-6)
    done = steps.terminated | steps.truncated
    assert (steps.next_observation[..., 0] == time + (gives_last | ~done)).all()
    assert caplog.text.count("gives no last observation") == (not gives_last)
    assert agent.run.episodes == 7


def test_a_finite_horizon_ends_the_return(device, fit, caplog):
    steps = fit(sac(IsaacLab(device=device, is_finite_horizon=True))).memory.latest(6)
    assert steps.terminated.sum() == 7
    assert "last observation" not in caplog.text


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill, Brax])
def test_ppo_learns_through_the_tensor_collector(kind, device, fit, monkeypatch):
    monkeypatch.setattr(TensorCollector, "step", None)
    settings = {"n_steps": 4, "batch_size": 128, "n_epochs": 2, "learning_rate": 0.02, "gamma": 0, "eval_episodes": 3}
    settings |= {"net_arch": [], "total_timesteps": 2048, "log_std_init": -1.5, "normalize_observations": True}
    agent = rl.PPO(kind(32, device), eval_env=kind(3, device), **settings)
    assert agent.evaluate(3)["return"] < -0.6
    scores = fit(agent).evaluate(3)
    assert (scores["return"] > -0.15, scores["length"]) == (True, pytest.approx(8 / 3))
    assert scores.get("success") == (pytest.approx(1 / 3) if kind is ManiSkill else None)
    assert ("train/success" in agent.trainer.callback_metrics) == (kind is ManiSkill)


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkill, Brax])
def test_a_function_of_num_envs_makes_one_and_a_resume_starts_new_episodes(kind, device, fit, caplog):
    settings = {"vectorization_mode": "vector_entry_point", "n_envs": 3, "eval_episodes": 2}
    path = saved(fit(sac(kind, env_kwargs={"device": device}, **settings), max_steps=1))
    agent = fit(rl.load(path, trust=True))
    assert "3 environment(s) could not be restored" in caplog.text
    assert agent.memory.latest(6).truncated[:3].all()
    assert agent.last_evaluation["length"] == 2.5


def test_one_with_a_state_dict_resumes_exactly(device, fit):
    class Saved(ManiSkill):
        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen.copy_(state["seen"])

    def build():
        torch.manual_seed(0)
        return sac(Saved(device=device))

    path = saved(fit(build(), max_steps=1))
    assert_same(weights(fit(build(), path)), weights(fit(build())))


def test_masks_are_obeyed(device, fit):
    class Masked(ManiSkill):
        single_action_space = gym.spaces.Discrete(3)

        def _with_mask(self, *result):
            return *result[:-1], result[-1] | {"action_mask": self.seen[:, :1] == torch.arange(3, device=device)}

        def reset(self, **options):
            return self._with_mask(*super().reset(**options))

        def step(self, actions):
            return self._with_mask(*super().step(actions[:, None].float()))

    steps = fit(rl.DQN(Masked(device=device), total_timesteps=18, learning_starts=6, **SMALL)).memory.latest(6)
    assert (steps.action == steps.observation[:, 0]).all()
    assert steps.next_action_mask[steps.truncated].all()


def test_commands_reach_it_and_a_check_plays_it(device):
    agent = sac(env := Brax(device=device))
    agent.env_call("seed", 7)
    assert env.seeded == 7
    report = rl.check_env(IsaacLab(device=device), verbose=False)
    assert (report.exact_resume, len(report.problems)) == (False, 1)
    assert "Pass eval_env, or eval_episodes=0" in report.problems[0]


def test_what_would_be_misread_is_refused(device, fit):
    class Bare(IsaacLab):  # as ManiSkill's is without its vector wrapper
        is_vector_env = False

    class Broken(ManiSkill):
        def step(self, actions):
            seen, reward, *rest = super().step(actions)
            return seen, reward / 0, *rest

    (manual := ManiSkill(device=device)).auto_reset = False
    for env, message in [
        (Bare(device=device), "ManiSkillVectorEnv"),
        (lambda: IsaacLab(1, device), "no single environment"),
        (lambda: Brax(device=device), "vector_entry_point"),
        (manual, "auto_reset=True"),
    ]:
        with pytest.raises(SettingError, match=message):
            sac(env)
    with pytest.raises(SettingError, match="very environment"):
        fit(sac(env := Brax(device=device), eval_env=env, eval_episodes=1))
    with pytest.raises(TrainingError, match="non-finite reward"):
        fit(sac(Broken(device=device)))
    (other := Brax(device=device)).step = lambda action: (*Brax.step(other, action)[:3], {})
    with pytest.raises(TrainingError, match="truncation"):
        fit(sac(other))


def test_its_spaces_are_those_of_the_outermost_layer_that_has_them(device):
    middle = gym.Wrapper(IsaacLab(device=device))
    middle.single_action_space = gym.spaces.Box(-0.1, 0.1, (1,))
    agent = sac(gym.Wrapper(middle))
    assert (agent.action_space, agent.observation_space) == (middle.single_action_space, SEEN)
    assert copy.deepcopy(agent).source.env is agent.source.env
    own = ManiSkill(device=device)
    own.single_observation_space = gym.spaces.Dict(policy=SEEN, goal=SEEN, extra=gym.spaces.Dict())
    assert sac(own).observation_space == gym.spaces.Dict(policy=SEEN, goal=SEEN)
