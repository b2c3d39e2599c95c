import codecs
import os
import shlex
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser, Namespace
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from rl_lightning import settings
from rl_lightning.cli import main
from rl_lightning.cli.parser import algorithms
from rl_lightning.cli.presets import presets
from rl_lightning.parts import import_path
from tests import tiny_multiwoz
from tests.conformance.cases import make
from tests.helpers import ROOT, assert_same, finish, fit, python, saved, start, weights

RUN = Path("lightning_logs/version_0")
LAST, BEST = RUN / "checkpoints/last.ckpt", RUN / "checkpoints/best.ckpt"
TINY = """\
model:
  class_path: DQN
  init_args:
    env: CartPole-v1
    total_timesteps: 400
    epoch_timesteps: 100
    learning_rate: 0.0003
    net_arch: [8]
    eval_episodes: 2
"""


@pytest.fixture(autouse=True)
def tiny_config(seeded_and_in_a_scratch_folder):
    Path("tiny.yaml").write_text(TINY)


def run(line):
    main(shlex.split(line))


def last(version):
    return weights(rl.load(f"lightning_logs/version_{version}/checkpoints/last.ckpt"))


def test_help_and_list_import_no_torch():
    output = python(
        "-c", "import sys; from rl_lightning.cli import main; main([]); main(['list']); print('torch' in sys.modules)"
    )
    assert "ppo/cartpole " in output
    assert output.endswith("False\n")


def test_a_run_writes_its_folder_and_its_config_repeats_it(capsys):
    with warnings.catch_warnings(record=True) as caught:
        run(
            "fit --config tiny.yaml --seed_everything 3 --model.memory.n_steps 2 --model.optimizer AdamW "
            "--trainer.accelerator cpu"
        )
    assert [str(w.message) for w in caught if w.category is not DeprecationWarning] == []
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("400/400", "steps/s", "left", "eval/return", str(BEST), "tensorboard --logdir")
    )
    assert [event.step for event in EventAccumulator(str(RUN)).Reload().Scalars("eval/return")] == [100, 200, 300, 400]
    held = ["memory" in torch.load(file)["rl_lightning"]["training"]["ranks"][0]["parts"] for file in (LAST, BEST)]
    assert held == [True, False]
    run(f"fit --config {RUN}/config.yaml")
    assert_same(last(1), last(0))
    run(f"test --ckpt_path {BEST} --episodes 5")
    assert f"{rl.load(BEST).evaluate(5)['return']:.2f}" in capsys.readouterr().out.splitlines()[-2]
    assert not Path("lightning_logs/version_2").exists()


def test_resume_keeps_folder_and_best_score_and_typed_options_win():
    run("fit --config tiny.yaml")
    checkpoint = torch.load(LAST)
    checkpoint["callbacks"]["RunFolder"]["best_score"] = 1e9
    torch.save(checkpoint, LAST)
    best = BEST.read_bytes()
    run(f"fit --model.total_timesteps 6e2 --ckpt_path {LAST} --model.learning_rate 0.01")
    assert (rl.load(LAST).num_timesteps, BEST.read_bytes()) == (600, best)
    assert torch.load(LAST)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01
    assert yaml.safe_load((RUN / "config.yaml").read_text())["model"]["init_args"]["total_timesteps"] == 600
    run(f"fit --ckpt_path {BEST} --model.total_timesteps 500")  # an earlier point must not overwrite the later one
    assert (rl.load(LAST).num_timesteps, last(1)["_extra_state"]) == (600, 500)


@pytest.mark.parametrize("limit", ["max_steps 9", "max_epochs 1", "max_time 00:00:00:01"])
def test_the_printed_command_goes_on_after_a_limit(limit, capsys):
    budget = "1e7 --model.compile false" if "time" in limit else "400"
    run(f"fit --config tiny.yaml --trainer.{limit} --model.total_timesteps {budget}")
    steps = rl.load(LAST).num_timesteps
    run(capsys.readouterr().out.partition("rl-lightning ")[2].splitlines()[0])
    assert rl.load(LAST).num_timesteps > steps


def test_help_explains_an_algorithm_briefly(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["rl"])  # whose length indents the usage
    with pytest.raises(SystemExit):
        run("fit --model.help PPO")
    output = capsys.readouterr().out
    assert all(text in output for text in ("Passes over each rollout", "total_timesteps", "critic_net_arch"))
    assert output.count("\n") < 330


@pytest.mark.parametrize("cls", [*algorithms(), rl.GAIL, rl.FineTunedReward], ids=lambda cls: cls.__name__)
def test_the_parser_offers_exactly_a_classs_settings_each_with_its_default_and_help(cls):
    parser = ArgumentParser()
    parser.add_class_arguments(cls)
    offered = {action.dest: action for action in parser._actions if not action.dest.endswith("help")}
    defaults = Namespace(**{name: action.default for name, action in offered.items()}).as_dict()
    assert defaults == settings.defaults(cls)
    assert {name for name, action in offered.items() if not action.help} <= {"env"}


def test_a_checkpoint_from_python_resumes_by_command():
    run(f"fit --ckpt_path {saved(fit(make('DDPG'), max_steps=20))} --trainer.accelerator cpu")
    assert_same(last(0), weights(fit(make("DDPG"))))


@pytest.mark.parametrize(
    ("number", "extra"), [(signal.SIGINT, "--model.vectorization_mode=async"), (signal.SIGTERM, "--trainer.devices=2")]
)
def test_a_signal_to_the_process_group_saves_and_prints_the_command(number, extra):
    options = [
        "--config=tiny.yaml",
        "--model.total_timesteps=1e7",
        "--model.compile=false",
        "--trainer.accelerator=cpu",
    ]
    process = start("-m", "rl_lightning", "fit", *options, extra, start_new_session=True)
    assert any("steps/s" in line for line in iter(process.stdout.readline, ""))
    os.killpg(process.pid, number)
    output = finish(process, status=128 + number)
    assert f"rl-lightning fit --ckpt_path {LAST}" in output
    assert "Traceback" not in output
    steps = rl.load(LAST).num_timesteps
    assert f"step {steps:,}" in output
    run(f"fit --ckpt_path {LAST} --model.total_timesteps {steps + 8} --trainer.devices 1")
    assert (rl.load(LAST).num_timesteps, os.listdir("lightning_logs")) == (steps + 8, ["version_0"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fitt", "Did you mean fit"),
        ("fit", "--config"),
        ("fit ppo/cartpole", "--config ppo/cartpole"),
        ("fit --config ppo/cartpol", "Did you mean ppo/cartpole"),
        ("fit --config tiny.yaml --model.lerning_rate 1", "Did you mean learning_rate"),
        ("fit --config tiny.yaml --model.gamma 2", "from 0 to 1"),
        ("fit --config tiny.yaml --model.batch_size many", "many"),
        ("fit --config tiny.yaml --model.buffer_size 1e11", "GB"),
        ("fit --config tiny.yaml --trainer.precision 7", "7"),
        ("fit --model PP0 --model.env CartPole-v1", "PP0"),
        ("fit --model PPO", "needs an environment"),
        ("fit --model TD3 --model.env CartPole-v1", "TD3 cannot take actions in Discrete"),
        ("fit --config tiny.yaml --model.optimizer AdamW --model.optimizer.lr 1e-3", "learning_rate"),
        ("fit --config td3/pendulum --model.action_noise.sigma 0.3", "named first"),
        ("fit --config tiny.yaml --seed_everything -1", "seed_everything"),
        ("fit --config tiny.yaml --monitor eval/retrun", "eval/return"),
        ("test", "--ckpt_path"),
        ("test --ckpt_path tiny.yaml", "not a checkpoint"),
    ],
)
def test_mistakes_get_one_short_line_and_leave_nothing(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        run(line)
    error = capsys.readouterr().err
    assert stop.value.code in (1, 2)
    assert message in error
    assert error.count("\n") == 1
    assert len(error) < 450
    assert os.listdir() == ["tiny.yaml"]


def test_files_as_people_save_them(capsys):
    loose = TINY.replace("400", "4e2").replace("100", "1_00").replace("0.0003", "3e-4").replace("\n", "\r\n")
    printed = set()
    for data in (
        TINY.encode(),
        codecs.BOM_UTF8 + loose.encode(),
        loose.encode("utf-16"),
        f"# café\n{TINY}".encode("cp1252"),
    ):
        Path("my file.yaml").write_bytes(data)
        with pytest.raises(SystemExit):
            run("fit --config 'my file.yaml' --print_config")
        printed.add(capsys.readouterr().out)
    assert len(printed) == 1
    assert "total_timesteps: 400" in printed.pop()
    Path("twice.yaml").write_text(TINY + "    env: Acrobot-v1\n")
    with pytest.raises(SystemExit):
        run("fit --config twice.yaml")
    assert "line 10: env is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("learning_rate", "lerning_rate", 7, "Did you mean learning_rate"),
        ("model:", "modle:", 1, "Did you mean model"),
        ("init_args", "init_arg", 3, "Did you mean init_args"),
        ("DQN", "DQM", 2, "Did you mean DQN"),
        ("400", "100,000", 5, "100,000"),
        ("400", "4.5", 5, "4.5"),
        ("0.0003", "-3e-4", 7, "at least 0"),
        ("[8]", "[8", 9, "begins in line 8"),
        ("CartPole-v1", "CartPol-v1", 4, "CartPole"),
        ("eval_episodes: 2", "init_from: preset:ppo/cartpol", 9, "Did you mean ppo/cartpole"),
        ("eval_episodes: 2", "memory:\n      prioritised: true", 10, "Did you mean prioritized"),
        ("eval_episodes: 2", "eval_episodes: 2\ntrainer:\n  max_epoch: 2", 11, "Did you mean max_epochs"),
        ("    eval_episodes", "\teval_episodes", 9, "not tabs"),
    ],
)
def test_a_mistake_in_a_file_gets_its_line_and_cause(old, new, line, message, capsys):
    Path("tiny.yaml").write_text(TINY.replace(old, new))
    with pytest.raises(SystemExit, match="2"):
        run("fit --config tiny.yaml")
    error = capsys.readouterr().err
    assert f"tiny.yaml, line {line}: " in error
    assert message in error


def test_counts_in_exponent_form_and_typed_mistakes(capsys):
    Path("tiny.yaml").write_text(TINY.replace("[8]", "[1e1]") + "seed_everything: 1e3\ntrainer: {max_steps: 1e5}\n")
    run("fit --config tiny.yaml --trainer.max_epochs 1e1")
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    found = [
        config["seed_everything"],
        *map(config["trainer"].get, ("max_steps", "max_epochs")),
        rl.load(LAST).net_arch,
    ]
    assert repr(found) == "[1000, 100000, 10, [10]]"
    with pytest.raises(SystemExit):
        run("fit --config tiny.yaml --model.learning_rate -1")
    assert "line" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model PPO --env CartPole-v1", "Did you mean --model.env?"),
        ("--config tiny.yaml --max_epochs 1", "Did you mean --trainer.max_epochs?"),
        ("--config tiny.yaml --model.policy_kwargs.net_arch [8]", "Give net_arch"),
        ("--config tiny.yaml --model.n_steps 3", "ReplayMemory(n_steps="),
        ("--model ppo", "error: There is no algorithm 'ppo'. Did you mean PPO?"),
        ("--model PPO --model.env Boat-v0", "write MODULE:Boat-v0"),
    ],
)
def test_a_setting_in_the_wrong_place_is_pointed_to_the_right_one(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(f"fit {options}")
    assert message in capsys.readouterr().err


def test_a_resume_lists_its_changes_and_test_plays_as_training_evaluated(capsys):
    run("fit --config tiny.yaml --trainer.max_epochs 1 --model.eval_deterministic false --model.memory.n_steps 2")
    run(f"fit --ckpt_path {LAST} --trainer.max_epochs 2")
    assert "Changed" not in capsys.readouterr().out
    run(f"fit --ckpt_path {LAST} --trainer.max_epochs 3 --model.gamma 0.5")
    assert "Changed from here on: gamma 0.99 to 0.5.\n" in capsys.readouterr().out
    reports = []
    for option in ("", "--deterministic false", "--deterministic true"):
        run(f"test --ckpt_path {LAST} --episodes 20 {option}")
        reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1] != reports[2]


def test_own_code_needs_trust_when_a_checkpoint_names_it(capsys):
    run("fit --config tiny.yaml --model.env tests.toys:toys/Guess-v0")
    with pytest.raises(SystemExit):
        run(f"test --ckpt_path {LAST}")
    assert "--trust" in capsys.readouterr().err
    run(f"test --ckpt_path {LAST} --trust")
    assert "eval/success" in capsys.readouterr().out


def start_briefly(name):
    """Train a preset for a few steps, and return its checkpoint."""
    cls = import_path(yaml.safe_load(presets()[name].read_text())["model"]["class_path"])
    short = {"total_timesteps": 16, "eval_episodes": 1, "n_steps": 16, "learning_starts": 8, "train_freq": 8}
    short |= {"expert_episodes": 2} if cls is rl.BC or "expert_episodes" in presets()[name].read_text() else {}
    short |= {"encoder_timesteps": 0} if "gan/" in name else {"eval_max_steps": 5}
    short |= {"n_instances": 8, "rescoring_instances": 8}
    options = [f"--model.{key} {value}" for key, value in short.items() if key in settings.parameters(cls.__mro__)]
    run(f"fit --config {name} --trainer.default_root_dir {name} {' '.join(options)}")
    return str(name / LAST)


@pytest.mark.parametrize("name", presets())
def test_every_preset_starts_and_opens_without_trust(name, tmp_path, monkeypatch):
    for task, module in {
        "lunarlander": "Box2D",
        "minigrid": "minigrid",
        "doorkey": "minigrid",
        "keycorridor": "minigrid",
        "pong": "ale_py",
        "halfcheetah": "mujoco",
    }.items():
        if task in name:
            pytest.importorskip(module)
    if "dialogue" in name:
        monkeypatch.setenv("RL_LIGHTNING_DATA", str(tmp_path))
        tiny_multiwoz.write(tmp_path)
    monkeypatch.setattr("rl_lightning.cli.commands.CLI._train_first", lambda cli, preset: start_briefly(preset))
    assert rl.load(start_briefly(name)).num_timesteps >= 16


def test_the_wheel_runs_a_preset_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    python("-m", "zipfile", "-e", next(tmp_path.glob("*.whl")), "site")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in python(
        "-c", "from rl_lightning.cli.presets import find; print(find('ppo/cartpole'))", env=env
    )
    assert "Score" in python(
        "-m", "rl_lightning", "fit", "--config=ppo/cartpole", "--model.total_timesteps=256", env=env
    )
    assert Path("site/rl_lightning/py.typed").exists()


@pytest.mark.parametrize("cls", [*algorithms(), rl.GAIL], ids=lambda cls: cls.__name__)
def test_every_list_among_the_settings_takes_plus_equals(cls):
    parser = ArgumentParser()
    parser.add_class_arguments(cls)
    lists = {name for name, each in settings.parameters(cls.__mro__).items() if "list[" in str(each.parameter)}
    assert lists
    assert {f"--{name}+" for name in lists} <= parser._option_string_actions.keys()
