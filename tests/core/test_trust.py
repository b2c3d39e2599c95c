"""Without trust, no name in a checkpoint becomes code, wherever it stands and whichever way the file is opened."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import fit

STRANGER = """\
import gymnasium as gym, lightning as L, torch
open("RAN", "w").close()
def act(observation): return 0
class Wrap(gym.Wrapper): pass
class Watch(L.Callback): pass
class Net(torch.nn.Flatten):
    def __init__(self, space): super().__init__()
"""
FIT = ["fit", "--model=DQN", "--model.env=CartPole-v1", "--model.net_arch=[4]", "--model.buffer_size=100"]
FIT += ["--model.total_timesteps=20", "--model.eval_episodes=1", "--trainer.accelerator=cpu"]
RESUME = ["fit", "--ckpt_path=x.ckpt", "--model.total_timesteps=40"]
WAYS = {
    "load": lambda: fit(rl.load("x.ckpt", total_timesteps=40)),
    "resume": lambda: main(RESUME),
    "test": lambda: main(["test", "--ckpt_path=x.ckpt"]),
}
WRAP = {"class_path": "stranger.Wrap"}
TERMINATE = "rl_lightning.envs.TerminateWhen"
SETTINGS = {
    "an id": {"env": "stranger:CartPole-v1"},
    "an id for evaluation": {"eval_env": "stranger:CartPole-v1"},
    "an id inside an environment's arguments": {
        "eval_env": "rl_lightning/Search-v0",
        "eval_env_kwargs": {"env": "stranger:CartPole-v1"},
    },
    "a path": {"wrappers": ["stranger.Wrap"]},
    "JSON text": {"wrappers": json.dumps([WRAP])},
    "JSON text in a list": {"wrappers": [json.dumps(WRAP)]},
    "beside an array": {"wrappers": [WRAP | {"init_args": {"scale": {"ndarray": torch.ones(2)}}}]},
    "a hyphen": {"network": "stranger-2.Net"},
    "an own part's argument": {"wrappers": [{"class_path": TERMINATE, "init_args": {"condition": "stranger.act"}}]},
    "dict_kwargs": {"wrappers": [{"class_path": TERMINATE, "dict_kwargs": {"condition": "stranger.act"}}]},
    "an expert": {"expert": "stranger.act"},
    "an expert's checkpoint": {"expert": "other.ckpt"},
    "a file that the parser reads": {"network": "network.yaml"},
    "a preset": {"init_from": "preset:first.yaml"},
    "a function that takes trust": {
        "expert": {"class_path": "rl_lightning.load", "init_args": {"path": "other.ckpt", "trust": True}}
    },
}


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    main([*FIT, f"--run_folder={folder}"])
    return folder / "checkpoints/last.ckpt"


@pytest.fixture
def edit(honest, monkeypatch):
    def write(path="x.ckpt", **changes):
        checkpoint = torch.load(honest)
        record = checkpoint["rl_lightning"]
        for name, change in changes.items():
            record[name] = record[name] | change if isinstance(change, dict) else change
        torch.save(checkpoint, path)

    for name in ("stranger", "stranger-2"):
        Path(f"{name}.py").write_text(STRANGER)
    Path("network.yaml").write_text("class_path: stranger.Net")
    Path("first.yaml").write_text("model: {class_path: PPO, init_args: {env: 'stranger:CartPole-v1'}}")
    write("other.ckpt", settings={"network": "stranger.Net"})
    monkeypatch.syspath_prepend(Path.cwd())
    yield write
    for name in ("stranger", "stranger-2"):
        sys.modules.pop(name, None)


def ran(way):
    with suppress(rl.Error, SystemExit):
        way()
    return Path("RAN").exists()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", SETTINGS)
def test_a_name_in_a_setting(place, way, edit):
    edit(settings=SETTINGS[place])
    assert not ran(WAYS[way])


@pytest.mark.parametrize("place", ["an id", "an id inside an environment's arguments", "an own part's argument"])
def test_the_same_names_run_with_trust(place, edit):
    edit(settings=SETTINGS[place])
    assert ran(lambda: main([*RESUME, "--trust"]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("path", ["stranger.Net", "torch.nn.Flatten"])
def test_the_algorithms_own_name(path, way, edit):
    edit(class_path=path)
    with pytest.raises((rl.CheckpointError, SystemExit)):
        WAYS[way]()
    assert not Path("RAN").exists()


@pytest.mark.parametrize(
    "config",
    [
        {"trainer": {"callbacks": [{"class_path": "stranger.Watch"}]}},
        {"trainer": {"callbacks": "stranger.Watch"}},
        {"trainer": json.dumps({"callbacks": [{"class_path": "stranger.Watch"}]})},
        {"config": "first.yaml"},
    ],
)
def test_a_name_in_the_saved_command(config, edit):
    edit(config=config)
    assert not ran(WAYS["resume"])


def test_no_file_grants_trust(edit, capsys):
    edit(settings={"expert": "other.ckpt"}, config={"trust": True})
    Path("trusting.yaml").write_text("trust: true")
    assert not ran(lambda: main([*RESUME, "--config=trusting.yaml"]))
    assert "--trust" in capsys.readouterr().err
    assert ran(lambda: main([*RESUME, "--trust"]))


@pytest.mark.parametrize(
    "saved",
    [{"eval_env": "stranger:CartPole-v1"}, {"network": "stranger.Net"}, {"network": {"class_path": "stranger.Net"}}],
)
def test_init_from_takes_the_weights_and_no_name(saved, edit):
    edit(policy_settings=saved)
    agent = fit(rl.DQN("CartPole-v1", init_from="x.ckpt", total_timesteps=20, buffer_size=100, eval_episodes=1))
    assert (agent.net_arch, Path("RAN").exists()) == ([4], False)


def test_a_name_that_the_user_gives_again_needs_no_trust_and_vouches_for_no_other(edit, capsys):
    edit(settings={"network": {"class_path": "stranger.Net"}})
    main([*RESUME, "--model.network=stranger.Net"])
    assert rl.load("x.ckpt", network="stranger.Net").act(np.zeros(4, np.float32)) in (0, 1)
    edit(settings={"network": {"class_path": "stranger.Net"}, "wrappers": [WRAP]})
    with pytest.raises(SystemExit, match="1"):
        main([*RESUME, "--model.network=stranger.Net"])
    assert "x.ckpt names stranger.Wrap" in capsys.readouterr().err


@pytest.mark.parametrize(("option", "asks"), [("--model.network=stranger.Net", True), ("--model.network=MLP", False)])
def test_the_command_to_resume_has_trust_only_if_it_needs_it(option, asks, edit, capsys):
    main([*FIT, option, "--model.epoch_timesteps=10", "--trainer.max_epochs=1"])
    assert ("--trust" in capsys.readouterr().out) == asks
