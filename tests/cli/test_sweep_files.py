"""What a sweep does about the files that its options name."""

import csv
import shlex
from pathlib import Path

import pytest
import yaml
from optuna.trial import TrialState

import rl_lightning as rl
from rl_lightning.cli import commands, config_files, sweep
from rl_lightning.cli.sweep import scheduler
from rl_lightning.cli.sweep.ledger import Ledger
from rl_lightning.cli.sweep.plan import Plan
from tests.cli.test_sweep import FOLDER, TINY, last, run, tiny_config  # noqa: F401
from tests.helpers import assert_same, weights


def plan(options):
    return Plan(*sweep._parser().parse_known_args(shlex.split(options)))


def finish_all(options):
    """The keys of the trials that the command would run, which count as finished from here on."""
    own = Ledger(plan(options))
    trials = list(iter(own.claim, None))
    for trial in trials:
        own.close(trial, TrialState.COMPLETE, 0.0)
    return [trial.user_attrs["key"] for trial in trials]


def write(gamma=0.5):
    Path("parts").mkdir(exist_ok=True)
    model = f"{{class_path: DQN, init_args: {{env: CartPole-v1, gamma: {gamma}, optimizer: adam.yaml}}}}"
    Path("parts/model.yaml").write_text(model)
    Path("parts/adam.yaml").write_text(f"{{class_path: torch.optim.AdamW, init_args: {{weight_decay: {gamma}}}}}")
    Path("trainer.cfg").write_text(f"max_epochs: {int(10 * gamma)}")
    Path("a.yaml").write_text("model: parts/model.yaml\ntrainer: {default_root_dir: runs}")


def settings_of(options):
    found = {}

    class Reader(commands.CLI):
        def fit(self):
            found.update(self.options)

    commands.run("fit", options, Reader)
    return found


@pytest.mark.parametrize(
    ("options", "point"),
    [
        ("--config a.yaml", {}),
        ("--grid config=a.yaml,tiny.yaml", {"config": "a.yaml"}),
        ("--search config=a.yaml,tiny.yaml", {"config": "a.yaml"}),
        ("--model parts/model.yaml --trainer trainer.cfg", {}),
        ("--config tiny.yaml --grid optimizer=parts/adam.yaml", {"model.optimizer": "parts/adam.yaml"}),
        ("--model '{class_path: DQN, init_args: {env: CartPole-v1, optimizer: parts/adam.yaml}}'", {}),
    ],
)
def test_a_run_gets_what_the_files_held_at_the_start_and_an_edit_never_mixes(options, point):
    write()
    own, options = plan(options), f"{options} {'--n_trials 2' * ('search' in options)}"
    wanted, before = settings_of(own.options(point, 0)), finish_all(options)
    assert wanted["model"]["init_args"]["optimizer"]["init_args"]["weight_decay"] == 0.5
    assert finish_all(options) == []
    write(gamma=0.9)
    assert len(finish_all(options)) == (1 if own.grid else len(before))
    for name in ("a.yaml", "trainer.cfg", "parts/model.yaml", "parts/adam.yaml"):
        Path(name).unlink()
    assert settings_of(own.options(point, 0, copies=True)) == wanted


def test_a_copy_keeps_each_value_as_it_was():
    Path("odd.yaml").write_text("model: {init_args: {env_kwargs: {a: '3e-4', b: 3e-4, c: .inf, 1: 🚀, d: 'null'}}}")
    copy = Path(plan("--config odd.yaml").options({}, 0, copies=True)[1].removeprefix("--config="))
    assert (copy.parent.name, config_files.read(copy)) == ("configs", config_files.read(Path("odd.yaml")))


def test_a_named_sweep_refuses_an_edited_prerequisite_and_leaves_data_alone():
    Path("first.yaml").write_text(TINY)
    Path("data.json").write_text('{"class_path": 1}')
    options = "--name s --config tiny.yaml --model.init_from preset:first.yaml --model.env_kwargs.map data.json"
    finish_all(options)
    Path("data.json").write_text('{"class_path": 2}')
    assert finish_all(options) == []
    assert "--model.env_kwargs.map=data.json" in plan(options).options({}, 0, copies=True)
    Path("first.yaml").write_text(TINY.replace("256", "512"))
    with pytest.raises(rl.SettingError, match="config files has changed"):
        finish_all(options)
    Path("first.yaml").write_text(TINY.replace("n_epochs: 1", "init_from: 'preset:first.yaml'"))
    with pytest.raises(rl.SettingError, match="first.yaml needs itself"):
        plan(options)


@pytest.mark.parametrize("name", ["", "--name s"])
def test_a_grid_of_configs_grows_and_an_edited_one_is_a_new_value(name, caplog):
    Path("new.yaml").write_text(f"{TINY}threads: 2\ntrainer: {{default_root_dir: elsewhere}}")
    assert finish_all(f"{name} --grid config=tiny.yaml") == ["config=tiny.yaml,seed=0"]
    options = f"{name} --grid config=new.yaml,tiny.yaml"
    assert finish_all(options) == ["config=new.yaml,seed=0"]
    assert ["--threads=1" in plan(options).options(point, 0) for point in plan(options).points()] == [False, True]
    Path("tiny.yaml").write_text(TINY.replace("256", "512"))
    (key,) = finish_all(options)
    assert key.startswith("config=tiny.yaml+")
    assert "tiny.yaml has changed" in caplog.text
    Path("tiny.yaml").write_text(f"# A comment is no change.\n{TINY}")
    assert finish_all(options) == []


def test_runs_share_one_prerequisite_and_need_none_of_the_users_files(monkeypatch):
    Path("first.yaml").write_text(TINY.replace("256", "64"))
    options = "--config tiny.yaml --model.init_from preset:first.yaml"
    run(f"fit {options} --model.gamma 0.5 --seed_everything 3 --run_folder r")

    def ledger_and_then_no_files(own):
        Path("first.yaml").unlink()
        Path("tiny.yaml").write_text("broken: [")
        return Ledger(own)

    monkeypatch.setattr(scheduler, "Ledger", ledger_and_then_no_files)
    run(f"sweep --name s {options} --grid gamma=0.5,0.6 --seeds 3 --jobs 2")
    (first,) = FOLDER.glob("**/first/*/seed=3")
    assert len(list(first.glob("events.*"))) == 1
    starts = {config_files.read(path)["model"]["init_args"]["init_from"] for path in FOLDER.glob("*/config.yaml")}
    assert starts == {str(first.absolute() / "checkpoints/best.ckpt")}
    assert_same(weights(last(FOLDER / "gamma=0.5,seed=3")), weights(last("r")))
    run(f"report {FOLDER}")
    assert [row["most_steps"] for row in csv.DictReader(Path("report.csv").read_text().splitlines())] == ["256"] * 2


@pytest.mark.parametrize("options", ["--trainer.default_root_dir memory://bucket", "--config remote.yaml"])
def test_a_root_at_a_url_is_refused_before_anything_is_written(options, capsys):
    Path("remote.yaml").write_text(yaml.safe_dump({"trainer": {"default_root_dir": "memory://bucket"}}))
    with pytest.raises(SystemExit, match="2"):
        run(f"sweep --config tiny.yaml {options}")
    assert "local or mounted folder" in capsys.readouterr().err
    assert not [path for path in Path().iterdir() if path.is_dir()]
