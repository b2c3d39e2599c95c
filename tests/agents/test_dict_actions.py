"""Dict and Tuple actions, also with discrete and continuous entries together."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.networks import GaussianHead, nesting
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.heads import head_for
from tests import toys
from tests.helpers import fit, saved

HYBRID = spaces.Dict(gear=spaces.Discrete(3, start=-1), pedal=spaces.Box(0, 10, (2,)))
SPACES = [
    HYBRID,
    spaces.Tuple([spaces.Box(-1, 1, ()), spaces.MultiDiscrete([2, 4], start=[3, 0]), spaces.Discrete(2)]),
    spaces.Dict(a=spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Box(0, np.inf, (1,))]), b=spaces.Discrete(2)),
    spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)]),
    spaces.Dict(x=spaces.Box(-3, 3, (2,), np.int16), y=spaces.Box(1, 2, (1, 2), np.float64)),
]
AGENTS = {name: {"n_steps": 6} for name in ("PPO", "A2C", "REINFORCE")} | {
    "BC": {"expert_episodes": 2, "batch_size": 4}
}


class Checked(gym.Env):
    """Refuses an action outside its space, or one that its mask forbids. The mask is nested as the action is."""

    observation_space = toys.BOX

    def __init__(self, space, masked=False):
        self.action_space, self.masked = copy.deepcopy(space), masked

    def _mask(self, key, leaf):
        if not isinstance(leaf, spaces.Discrete):
            return None
        return (np.arange(leaf.n) == self.np_random.integers(leaf.n)).astype(np.int8)

    def _look(self):
        self.mask = nesting.nest(self.action_space, self._mask)
        return self.np_random.uniform(-1, 1, 1), {"action_mask": self.mask} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._look()

    def step(self, action):
        assert self.action_space.contains(action), action
        for path, leaf in nesting.walk(self.action_space) if self.masked else ():
            mask = nesting.entry(self.mask, path)
            assert mask is None or mask[nesting.entry(action, path) - leaf.start]
        observation, info = self._look()
        return observation, 1.0, False, self.np_random.random() < 0.2, info


def trained(name, space, masked=False, **settings):
    def make():
        return Checked(space, masked)

    teacher = {"expert": rl.PPO(make)} if name == "BC" else {}
    common = {"n_envs": 2, "total_timesteps": 36, "net_arch": [8], "eval_episodes": 2}
    return fit(getattr(rl, name)(make, **common, **AGENTS[name], **teacher, **settings))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("name", AGENTS)
def test_they_train_reload_and_take_only_legal_actions(name, space, masked):
    masked = masked and actions_of(space).choices is not None
    agent, env = rl.load(saved(trained(name, space, masked))), Checked(space, masked)
    observation, info = env.reset(seed=0)
    for i in range(20):
        action = agent.act(observation, action_mask=info.get("action_mask"), deterministic=i % 2)
        observation, *_, info = env.step(action)
    assert gym.vector.utils.batch_space(space, 3).contains(agent.act(np.zeros((3, 1))))


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3", "DDPG", "QLearning"])
def test_other_agents_refuse_them_by_name(name):
    with pytest.raises(rl.SettingError, match=f"{name} cannot take actions in Dict"):
        getattr(rl, name)(lambda: Checked(HYBRID))


def test_log_probability_and_entropy_are_the_sums_of_the_parts():
    head = head_for(actions := actions_of(HYBRID), GaussianHead)
    outputs = torch.tensor([[0.0, math.log(3), 99.0, 0.5, -1.0]])
    action = torch.tensor(actions.from_env([{"gear": 0, "pedal": [7.5, 5]}], "It"))
    mask = torch.tensor(actions.convert_mask({"gear": [1, 1, 0]}, 1))
    log_prob, entropy = head.log_prob_and_entropy(outputs, action, mask)
    assert action.tolist() == [[1, 0.5, 0]]
    assert log_prob.item() == pytest.approx(math.log(0.75) - 0.5 - math.log(2 * math.pi))
    choosing = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert entropy.item() == pytest.approx(choosing + math.log(2 * math.pi * math.e))


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_conversion_is_its_own_inverse(space):
    actions, space = actions_of(space), copy.deepcopy(space)
    space.seed(0)
    given = [space.sample() for _ in range(5)]
    back = nesting.flatten(actions.to_env(actions.from_env(given, "It")))
    for key, column in back.items():
        np.testing.assert_allclose(column, [nesting.flatten(each)[key] for each in given], atol=1e-5)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"gears": [1, 1, 1]}, "'gears'"),
        ({"pedal": [1, 1]}, "'pedal'"),
        ({"gear": [1]}, "needs 3"),
        ([0] * 3, "no legal"),
    ],
)
def test_a_wrong_mask_is_refused(mask, message):
    with pytest.raises(rl.SettingError, match=message):
        rl.PPO(lambda: Checked(HYBRID)).act([0], action_mask=mask)


def test_a_batch_of_masks_may_be_a_list_or_hold_arrays():
    agent, rows = rl.PPO(lambda: Checked(HYBRID)), np.eye(3)[[2, 0]]
    for mask in (rows, {"gear": rows}, [{"gear": row, "pedal": None} for row in rows]):
        assert agent.act([[0], [0]], action_mask=mask)["gear"].tolist() == [1, -1]


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
@pytest.mark.parametrize("space", SPACES[:3], ids=str)
def test_an_export_gives_each_entry_under_its_name(space, ending):
    runtime = pytest.importorskip("onnxruntime") if ending == "onnx" else None
    agent, observation = trained("PPO", space, masked=True), np.float32([[0.3], [-1]])
    actions, path = agent.policy.actions, f"policy.{ending}"
    mask = np.concatenate([actions.join_mask(Checked(space, True).reset(seed=i)[1]["action_mask"]) for i in (1, 2)])
    assert list(rl.export(agent, path)) == ["observation", "action_mask"]
    if runtime:
        session = runtime.InferenceSession(path)
        outputs = session.run(None, {"observation": observation, "action_mask": mask})
        found = {
            each.name.removeprefix("action/"): out for each, out in zip(session.get_outputs(), outputs, strict=True)
        }
    else:
        found = torch.export.load(path).module()(torch.tensor(observation), torch.tensor(mask))
    expected = nesting.flatten(agent.act(observation, action_mask=mask))
    assert list(found) == list(expected)
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], atol=1e-5)


def steering(observation):
    return {"gear": int(np.sign(observation[0])), "pedal": np.float32([5 + 4 * observation[0], 2])}


@pytest.mark.parametrize("store", ["shown.npz", "minari:toys/shown-v0"])
@pytest.mark.parametrize("continuous_loss", ["mse", "nll"])
def test_a_clone_learns_both_entries_from_stored_demonstrations(store, continuous_loss, monkeypatch, tmp_path):
    shown = rl.record(steering, make := lambda: Checked(HYBRID), episodes=100)
    if store.endswith("npz"):
        shown.save(store)
    else:
        pytest.importorskip("minari")
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        shown.to_minari(store.removeprefix("minari:"), make())
    settings = {"net_arch": [32], "learning_rate": [2e-2, 0], "continuous_loss": continuous_loss, "eval_episodes": 0}
    clone = fit(rl.BC(make, demonstrations=store, batch_size=32, **settings), max_epochs=20)
    started = rl.PPO(make, init_from=saved(clone))
    for agent, x in ((agent, x) for agent in (clone, started) for x in (-0.7, 0.4)):
        action, wanted = agent.act([x]), steering([x])
        assert (action["gear"], *action["pedal"]) == pytest.approx((wanted["gear"], *wanted["pedal"]), abs=0.3)


def test_keys_in_another_order_are_another_space():
    first, second = (spaces.Dict([(key, spaces.Discrete(2)) for key in keys]) for keys in ("ab", "ba"))
    with pytest.raises(rl.SettingError, match="evaluation environment has"):
        rl.PPO(lambda: Checked(first), eval_env=lambda: Checked(second)).evaluate()
