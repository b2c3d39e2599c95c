import functools
import importlib.util
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.cli import main
from rl_lightning.networks import GRU, Recurrent
from tests.helpers import assert_same, fit, saved, weights
from tests.teams import tasks

NETWORKS = {
    "plain": None,
    "gru": functools.partial(GRU, hidden_size=8),
    "window": functools.partial(Recurrent, history=3),
}
SETTINGS = {
    rl.MAPPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
    rl.QMIX: {"learning_starts": 20, "batch_size": 16, "buffer_size": 500},
}


def make(cls, env=tasks.Motley, **settings):
    L.seed_everything(0, verbose=False)
    shared = {"n_envs": 2, "total_timesteps": 96, "eval_episodes": 0, "net_arch": [8], "normalize_observations": True}
    return cls(env, **{**shared, **SETTINGS[cls], **settings})


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def episode(agent, env):
    """Plays as a user would, and yields each step's observations and actions."""
    observations, _ = env.reset(seed=3)
    while env.agents:
        observations = {name: observations[name] for name in env.agents}
        actions = agent.act(observations, episode_start=env.time == 0)
        yield observations, actions
        observations, *_ = env.step(actions)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("cls", SETTINGS)
def test_a_motley_team_trains_within_its_masks_and_resumes_exactly(cls, network):
    exploring = {
        "exploration": rl.CooperativeExploration(goal_timesteps=16, explorer_updates=2, repeat_probability=0.8)
    }
    settings = {"network": NETWORKS[network], **(exploring if cls is rl.QMIX else {"env_kwargs": {"continuous": True}})}
    agent = fit(make(cls, **settings))
    assert_same(weights(fit(make(cls, **settings), saved(fit(make(cls, **settings), max_steps=3)))), weights(agent))
    scores = agent.evaluate(2, deterministic=False)
    returns = {name: scores[f"agent_return/{name}"] for name in ("scout", "7", "twin", "late")}
    assert returns == {"scout": 6, "7": 3, "twin": 1.5, "late": 2}
    assert scores["return"] == scores["team_return_mean"] == 12.5 / 4


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("shared", [True, False])
def test_each_member_acts_alone_as_it_does_in_the_team(shared, network):
    agent = fit(
        make(
            rl.MAPPO,
            env_kwargs={"continuous": True},
            network=NETWORKS[network],
            share_parameters=shared,
            ortho_init=False,
        )
    )
    assert len(agent.team.roster.groups) == (2 if shared else 4)
    members, seen = {name: agent.policy.member(name) for name in tasks.Motley.possible_agents}, set()
    for observations, actions in episode(agent, tasks.Motley(continuous=True)):
        assert actions.keys() == observations.keys()
        for name, view in observations.items():
            own = members[name].act(view, episode_start=name not in seen)
            np.testing.assert_allclose(own, actions[name], atol=1e-5)
            seen.add(name)
    assert len(seen) == 4


def test_acting_in_numpy_agrees_with_torch():
    agent = fit(make(rl.QMIX, dueling=True))
    observation = agent.memory.latest(20).observation
    forward, _ = agent.policy._in_numpy()
    expected = agent.policy.outputs(dict(Batch(observation).to(torch.device("cpu")))).detach()
    assert_same(torch.from_numpy(forward(observation)), expected, 1e-5)


@pytest.mark.parametrize("ending", ["pt2", pytest.param("onnx", marks=needs("onnxruntime"))])
def test_each_agent_exports_alone(ending, capsys):
    agent = fit(make(rl.MAPPO, env_kwargs={"continuous": True}, ortho_init=False))
    options = ["export", "--trust", f"--ckpt_path={saved(agent)}", f"--output=policy.{ending}", "--overwrite"]
    main([*options, "--member=twin"])
    assert "It gives actions in Discrete(4)" in capsys.readouterr().out
    steps = [step for step in episode(agent, tasks.Motley(continuous=True)) if "twin" in step[0]]
    views = {key: np.stack([seen["twin"][key] for seen, _ in steps]) for key in ("action_mask", "observation")}
    inputs = [views[key] for key in agent.policy.member("twin").observations.leaves]
    if ending == "pt2":
        actions = torch.export.load("policy.pt2").module()(*map(torch.from_numpy, inputs))
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession("policy.onnx")
        (actions,) = session.run(None, dict(zip([each.name for each in session.get_inputs()], inputs, strict=True)))
    assert actions.tolist() == [taken["twin"] for _, taken in steps]
    assert list(rl.export(agent, "box.pt2", member=7)) == ["observation"]
    with pytest.raises(rl.SettingError, match="exported alone.*'scout', '7'"):
        rl.export(agent, "team.pt2")


def test_a_truncation_keeps_the_last_state_and_who_would_have_played_on():
    steps = fit(make(rl.QMIX, n_envs=1)).memory.read(np.arange(6))
    assert steps.observation["alive"].tolist() == [[1, 1, 1, 0]] * 2 + [[1, 1, 1, 1]] + [[1, 1, 0, 1]] * 3
    assert (steps.truncated.tolist(), steps.terminated.any()) == ([False] * 5 + [True], False)
    assert (steps.next_observation["state"][5], steps.next_observation["alive"][5].tolist()) == (6, [1, 1, 0, 1])


def test_statistics_count_only_the_living():
    agent = fit(make(rl.MAPPO, tasks.Sacrifice, share_parameters=False))
    first, second = (step.steps[0].standardizer.get_extra_state()[0].item() for step in agent.policy.preprocess.steps)
    assert (first, second) == (32, 96)


class Listed(gym.Env):
    """A flag and a reward for each agent. The first is done after one step, and the second after three."""

    observation_space, action_space = spaces.Tuple([spaces.Discrete(4)] * 2), spaces.Tuple([spaces.Discrete(2)] * 2)

    def __init__(self, reward=(1.0, 2.0), cut=False):
        self.reward, self.cut = reward, cut

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (0, 0), {"action_mask": np.array([[0, 1], [1, 0]])}

    def step(self, action):
        assert action[1] == 0
        self.time += 1
        last, info = self.time == 3, {"action_mask": np.array([[0, 0], [1, 0]])}
        return [self.time] * 2, self.reward, [True, last and not self.cut], last and self.cut, info


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(("rule", "expected"), [(None, {"team_return_sum": 9}), ("mean", {"team_return_mean": 4.5})])
def test_lists_of_rewards_and_flags(rule, expected, cut):
    agent = fit(make(rl.QMIX, Listed, env_kwargs={"cut": cut}, team_reward=rule, n_envs=1))
    own = {"agent_return/agent_0": 3, "agent_return/agent_1": 6, "return": sum(expected.values()), "length": 3}
    assert agent.evaluate(1) == {**own, **expected, "returns": [own["return"]]}
    steps = agent.memory.read(np.arange(3))
    assert steps.observation["alive"].tolist() == [[1, 1], [0, 1], [0, 1]]
    assert (steps.terminated[2], steps.truncated[2]) == (not cut, cut)


@pytest.mark.parametrize("reward", [[1.0], [1.0, 2.0, 3.0], [1.0, None], {"x": 1.0}, "12"])
def test_a_reward_that_fits_no_team_is_refused(reward):
    with pytest.raises(rl.TrainingError, match="as its reward, in step 1 .* one for each of its agents"):
        fit(make(rl.MAPPO, Listed, env_kwargs={"reward": reward}))


def test_act_takes_each_form_and_refuses_what_it_cannot_read():
    agent = make(rl.MAPPO, Listed)
    masks = {"agent_0": [0, 1], "agent_1": [1, 0]}
    assert agent.act((2, 3), action_mask=masks) == agent.act([2, 3], action_mask=[[0, 1], [1, 0]]) == (1, 0)
    assert agent.act({"agent_1": 3}, action_mask=masks) == {"agent_1": 0}
    assert agent.act({0: 1, 1: 1}, action_mask={0: {"action_mask": [0, 1]}, 1: {}})[0] == 1  # infos
    assert agent.act({0: [1, 2, 3]}, action_mask={0: [[0, 1]] * 3})[0].tolist() == [1, 1, 1]
    for observation, message in (
        ({"agent_2": 0}, "no agent 'agent_2'"),
        ({"agent_0": 9}, "agent_0: The observation.*outside"),
        ({"agent_0": 1, "agent_1": [1, 2]}, "batches of one size"),
        ((1, 2, 3), "an observation for each of"),
    ):
        with pytest.raises(rl.SettingError, match=message):
            agent.act(observation)


def test_agents_who_share_an_observation_act_on_it_by_name_too():
    agent, state = make(rl.QMIX, tasks.Corridors), np.array([0.3, 0.1, 0.0])
    assert list(agent.act({"agent_0": state, "agent_1": state}).values()) == agent.act(state).tolist()
    with pytest.raises(rl.SettingError, match="share one observation"):
        agent.act({"agent_0": state, "agent_1": -state})


def broken(change):
    class Broken(tasks.Recall):
        def step(self, actions):
            result = list(super().step(actions))
            change(result)
            return tuple(result)

    return Broken


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (broken(lambda result: result.pop()), "step must return observations, rewards, terminations"),
        (broken(lambda result: result[0].pop("b")), "no observation for \\['b'\\]"),
        (broken(lambda result: result[1].pop("b")), "no reward for \\['b'\\]"),
        (broken(lambda result: result[1].update(c=1)), "'c', which is not among possible_agents"),
        (broken(lambda result: result[0].update(a=[1, 2])), "at key 'agents/a'"),
    ],
)
def test_a_faulty_parallel_environment_is_refused(env, message):
    with pytest.raises(rl.TrainingError, match=message):
        fit(make(rl.MAPPO, env))


def test_a_wrong_state_and_a_wrapper_for_one_reward_are_named():
    with pytest.raises(rl.TrainingError, match=r"from state\(\), which does not fit Box"):
        fit(make(rl.MAPPO, type("Wide", (tasks.Motley,), {"state": lambda self: np.zeros(3)})))
    for env in (tasks.Recall, Listed):
        with pytest.raises(rl.TrainingError, match="a wrapper's error .* an entry for each agent"):
            fit(make(rl.MAPPO, env, wrappers=[gym.wrappers.RecordEpisodeStatistics]))
    with pytest.raises(TypeError, match="has no len"):  # the environment's own fault
        fit(make(rl.MAPPO, broken(lambda result: len(0)), wrappers=[gym.Wrapper]))


def test_what_a_team_cannot_use_is_refused():
    with pytest.raises(rl.SettingError, match="QMIX needs Discrete actions, and 7 has Box"):
        make(rl.QMIX, env_kwargs={"continuous": True})
    with pytest.raises(rl.SettingError, match="Give its class"):
        make(rl.MAPPO, tasks.Recall())
    with pytest.raises(rl.SettingError, match="merged the agents' observations"):
        make(rl.MAPPO, tasks.Recall, wrappers=[gym.wrappers.FlattenObservation])
    with pytest.raises(rl.SettingError, match="single environments"):
        make(rl.MAPPO, gym.vector.SyncVectorEnv([Listed] * 2))
    with pytest.raises(rl.TrainingError, match="MAPPO and QMIX take one for each agent"):
        fit(rl.PPO(Listed))


def test_a_curriculum_reaches_the_users_environment_in_a_worker_process():
    agent = make(rl.MAPPO, vectorization_mode="async")
    agent.set_env_attr("difficulty", 3)
    seen = []
    fit(
        agent,
        callbacks=[
            L.pytorch.callbacks.LambdaCallback(
                on_train_epoch_end=lambda *_: seen.extend(agent.get_env_attr("difficulty"))
            )
        ],
    )
    assert seen == [3, 3]


def test_check_plays_a_team_as_one():
    report = rl.check_env("tests.teams.tasks.Motley", env_kwargs={"continuous": True}, seconds=1, verbose=False)
    assert (report.problems, report.agents, report.exact_resume) == ([], ["MAPPO"], True)
    assert rl.check_env(Listed, seconds=1, verbose=False).agents == ["MAPPO", "QMIX"]


def test_a_checkpoint_must_be_trusted_to_import_a_users_environment():
    path = saved(fit(make(rl.MAPPO, "tests.teams.tasks.Recall")))
    with pytest.raises(rl.CheckpointError, match="trust"):
        rl.load(path).evaluate(1)
    assert rl.load(path, trust=True).evaluate(1)["length"] == 3


@pytest.mark.parametrize(
    ("model", "env", "rule"),
    [
        pytest.param("MAPPO", "mpe2.simple_speaker_listener_v4", "mean", marks=needs("mpe2")),
        pytest.param("QMIX", "Foraging-2s-8x8-2p-2f-coop-v3", "sum", marks=needs("lbforaging")),
    ],
)
def test_other_packages_tasks_by_name(model, env, rule, capsys):
    main(["fit", f"--model={model}", f"--model.env={env}", "--model.total_timesteps=1024", "--model.eval_episodes=2"])
    assert f"the team's is their {rule}" in capsys.readouterr().out
    path = Path("lightning_logs/version_0/checkpoints/last.ckpt")
    main(["test", f"--ckpt_path={path}"])
    assert f"eval/team_return_{rule}" in capsys.readouterr().out


def test_a_state_is_read_without_a_state_space():
    class Stated(tasks.Recall):
        def state(self):
            return [self.time, *self.signs.values()]

    assert fit(make(rl.QMIX, Stated, n_envs=1)).memory.read(np.arange(3)).observation["state"][:, 0].tolist() == [
        0,
        1,
        2,
    ]
    assert "state" not in make(rl.QMIX, Stated, use_state=False).policy.observations.leaves


def test_a_truncation_without_observations_is_not_taken_for_a_termination():
    class Blind(tasks.Motley):
        def step(self, actions):
            observations, *others = super().step(actions)
            return observations if self.agents else {}, *others

    with pytest.raises(rl.TrainingError, match="at a truncation too"):
        fit(make(rl.MAPPO, Blind))


def test_an_episodes_last_step_keeps_the_true_state_and_observations():
    steps = fit(make(rl.QMIX, tasks.TwoStep, n_envs=1)).memory.latest(20)
    last = steps.take(steps.terminated)
    assert (last.next_observation["state"] > 0).all()
    assert (last.next_observation["agents/b"] == last.next_observation["state"]).all()


def test_a_state_that_needs_living_agents_may_fail_only_after_a_termination():
    def state(self):
        return np.stack([np.zeros(1) for _ in self.agents])[0]

    assert fit(make(rl.MAPPO, type("Ends", (tasks.Recall,), {"state": state}))).finished
    with pytest.raises(rl.TrainingError, match="from state.*at which an episode was cut"):
        fit(make(rl.MAPPO, type("Cut", (tasks.Motley,), {"state": state})))


def test_a_flag_and_a_success_for_the_whole_team_are_read():
    def change(result):
        result[2]["__all__"] = result[4]["is_success"] = True

    scores = make(rl.MAPPO, broken(change)).evaluate(1)
    assert (scores["length"], scores["success"]) == (1, 1)


def test_changing_one_setting_of_the_memory_keeps_its_three_steps():
    options = ["--model.env=tests.teams.tasks.Recall", "--model.total_timesteps=16", "--model.memory.prioritized=true"]
    main(["fit", "--model=QMIX", *options])
    memory = rl.load("lightning_logs/version_0/checkpoints/last.ckpt").memory
    assert (memory.n_steps, memory.prioritized, rl.QMIX(tasks.Recall).memory.n_steps) == (3, True, 3)


@needs("mpe2")
def test_a_pettingzoo_module_may_be_given_itself():
    from mpe2 import simple_spread_v4

    agent = fit(make(rl.MAPPO, simple_spread_v4, env_kwargs={"continuous_actions": True, "N": 2}))
    assert rl.load(saved(agent)).evaluate(1)["length"] == 25


def test_bins_take_a_width_for_each_variable():
    options = ["--model.exploration=rl_lightning.CooperativeExploration", "--model.exploration.bin_width=[0.1,0.2,1]"]
    main(["fit", "--model=QMIX", "--model.env=tests.teams.tasks.Corridors", "--model.total_timesteps=16", *options])
    assert rl.load("lightning_logs/version_0/checkpoints/last.ckpt").exploration.bin_width == [0.1, 0.2, 1]
    for widths, message in (([0.1, 0.2], "each of the 3 variables"), ([0.1, 0, 1], "above 0")):
        with pytest.raises(rl.SettingError, match=message):
            rl.QMIX(tasks.Corridors, exploration=rl.CooperativeExploration(bin_width=widths))
