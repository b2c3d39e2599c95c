import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import named_leaves
from rl_lightning.cli import main
from rl_lightning.networks.observations import advance_window, start_window
from tests import toys
from tests.conformance.cases import make
from tests.helpers import fit, python, saved

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the extra onnx")

MIXED = spaces.Dict(a=spaces.Box(-5, 9, (2, 2), np.float64), b=spaces.Tuple([spaces.Discrete(3, start=4)]))
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
CHOICES = spaces.MultiDiscrete([4, 2, 3], start=[1, -1, 0])
CARRIED = functools.partial(rl.networks.LSTM, hidden_size=4, num_layers=2)
SHORT = {"total_timesteps": 128, "eval_episodes": 0}


def strict(cls, observation_space, action_space, masked=False, **settings):
    return cls(lambda: toys.Strict(observation_space, action_space, masked), **SHORT, **settings)


def recurrent(cell):
    return strict(
        rl.DQN, toys.BOX, spaces.Discrete(5), network=functools.partial(rl.networks.Recurrent, history=3, cell=cell)
    )


AGENTS = {
    "scaled": lambda: strict(rl.SAC, MIXED, spaces.Box(2, 5, (2, 1)), normalize_observations=True, net_arch=[8]),
    "image": lambda: strict(rl.DQN, IMAGE, spaces.Discrete(4, start=2), masked=True, dueling=True),
    "choices": lambda: strict(rl.PPO, spaces.Discrete(6), CHOICES, masked=True, n_steps=64),
    "gru": lambda: recurrent("gru"),
    "lstm": lambda: recurrent("lstm"),
    "carried": lambda: strict(rl.PPO, MIXED, CHOICES, masked=True, n_steps=64, n_epochs=1, network=CARRIED),
    "quantiles": lambda: strict(rl.QRDQN, toys.BOX, spaces.Discrete(4), n_quantiles=3, noisy=True, dueling=True),
    "renormed": lambda: strict(rl.CrossQ, MIXED, toys.BOX, net_arch=[8], use_sde=True),
    "table": lambda: strict(rl.QLearning, spaces.MultiDiscrete([9, 7], start=[-3, 0]), CHOICES, masked=True),
    "tiers": lambda: rl.MetaTeleporter("rl_lightning/Puzzle-v0", env_kwargs={"width": 6, "height": 5}, **SHORT),
}


def in_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, inputs)


def in_torch(path):
    module = torch.export.load(path).module()

    def run(inputs):
        outputs = module(*map(torch.from_numpy, inputs.values()))
        return [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


@pytest.mark.parametrize("name", AGENTS)
def test_exported_policies_take_the_actions_of_act(name):
    agent = fit(AGENTS[name]())
    names = list(rl.export(agent, "policy.onnx"))
    rl.export(agent, "policy.pt2")
    for n, run in (
        (1, in_onnx_runtime("policy.onnx")),
        (7, in_onnx_runtime("policy.onnx")),
        (1, in_torch("policy.pt2")),
        (7, in_torch("policy.pt2")),
    ):
        envs = gym.vector.SyncVectorEnv([agent.source.make] * n)
        (observation, info), carried, window = envs.reset(seed=0), {}, None
        for time in range(30 if name == "tiers" else 4):
            stored = agent.policy.observations.convert(observation)
            if agent.policy.history:
                stored = window = advance_window(window, stored) if time else start_window(stored, 3)
            inputs, mask = list(named_leaves(stored).values()), info.get("action_mask")
            inputs += [] if mask is None else [np.array([np.hstack(row) for row in mask], bool)]
            inputs += [carried.get("targets", np.full((n, 2), -1))] * (name == "tiers")
            inputs += [carried.get("state", np.zeros((n, 16), np.float32))] * (name == "carried")
            action, *rest = run(dict(zip(names, inputs, strict=True)))
            expected = agent.act(observation, action_mask=mask, episode_start=not time)
            np.testing.assert_allclose(action, expected, rtol=1e-5)
            assert (action.shape, action.dtype) == (expected.shape, expected.dtype)
            if name == "carried":
                np.testing.assert_allclose(rest[0], agent.policy.recall, atol=1e-5)
                carried["state"] = rest[0]
            elif rest:
                np.testing.assert_array_equal(rest[0], agent.policy.targets)
                carried["targets"] = rest[0]
            observation, *_, info = envs.step(expected)


def test_the_command_writes_a_file_that_runs_without_the_library(capsys):
    agent = fit(make("PPO"))
    main(["export", f"--ckpt_path={saved(agent)}", "--trust", "--output=my policy.pt2", "--action_mask=true"])
    assert "observation: float32 [batch, 2]\n  action_mask: bool [batch, 2]" in capsys.readouterr().out
    code = "import sys, torch; p = torch.export.load('my policy.pt2').module()\n"
    code += "print(p(torch.tensor([[1., 0], [-1, 0], [1, 0]]), torch.tensor([[1, 1], [1, 1], [1, 0]]) > 0).tolist(), "
    assert python("-c", code + "'rl_lightning' in sys.modules)").endswith("[1, 0, 0] False\n")


def test_refusals_lose_nothing():
    Path("kept.onnx").write_text("mine")
    for agent, output, options, message in (
        (make("PPO"), "kept.onnx", {}, "exists"),
        (make("PPO"), "policy.h5", {}, ".onnx or .pt2"),
        (make("SAC"), "policy.onnx", {"action_mask": True}, "discrete"),
        (make("BMPS"), "kept.onnx", {"overwrite": True}, "cannot be exported.* DAgger"),
    ):
        with pytest.raises(rl.SettingError, match=message):
            rl.export(agent, output, **options)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("kept.onnx", "mine")]
