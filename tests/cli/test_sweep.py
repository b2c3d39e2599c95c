import csv
import os
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.trial import TrialState

import rl_lightning as rl
from rl_lightning.cli import main, sweep
from rl_lightning.cli.sweep.ledger import Ledger
from rl_lightning.cli.sweep.plan import Plan
from tests.helpers import ROOT, assert_same, finish, start, weights

FOLDER = Path("lightning_logs/sweeps/s")
TINY = """\
model:
  class_path: PPO
  init_args: {env: "tests.toys:toys/Guess-v0", total_timesteps: 256, epoch_timesteps: 32, n_steps: 32, batch_size: 32,
    n_epochs: 1, net_arch: [4], eval_episodes: 2}
"""
BASE = "sweep --config tiny.yaml --name s"


@pytest.fixture(autouse=True)
def tiny_config(seeded_and_in_a_scratch_folder, monkeypatch):
    Path("tiny.yaml").write_text(TINY)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def run(line):
    main(shlex.split(line))


def ledger(options):
    FOLDER.mkdir(parents=True, exist_ok=True)
    return Ledger(Plan(*sweep._parser().parse_known_args(shlex.split(f"{BASE} {options}")[1:])))


def last(folder):
    return rl.load(Path(folder, "checkpoints/last.ckpt"), trust=True)


def test_gpus_outweigh_a_configs_accelerator(capsys):
    plan = Plan(*sweep._parser().parse_known_args(["--config", "ppo/cartpole", "--gpus", "0", "1"]))
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *plan.options({}, 0), "--print_config"])
    assert "accelerator: gpu" in capsys.readouterr().out
    for options in ("--trainer.accelerator cpu", "--grid trainer.accelerator=cpu,gpu"):
        with pytest.raises(SystemExit, match="2"):
            run(f"{BASE} --gpus 0 {options}")
        assert "leave trainer.accelerator out" in capsys.readouterr().err


def test_a_grid_outlasts_a_failure_and_its_runs_are_those_of_fit(capsys):
    with pytest.raises(SystemExit, match="1"):
        run(f"{BASE} --seeds 3 --grid gamma=2,0.5 --jobs 2")
    output, error = capsys.readouterr()
    assert "gamma=2,seed=3: failed: gamma must be a number from 0 to 1" in output
    assert "1 of 2 trials failed" in error
    run("fit --config tiny.yaml --model.gamma 0.5 --seed_everything 3")
    assert_same(weights(last(FOLDER / "gamma=0.5,seed=3")), weights(last("lightning_logs/version_0")))
    log = (FOLDER / "gamma=0.5,seed=3/output.log").read_text()
    run(f"{BASE} --seeds 3 --grid gamma=0.5")
    assert (FOLDER / "gamma=0.5,seed=3/output.log").read_text() == log
    assert [row["runs"] for row in csv.DictReader((FOLDER / "report.csv").read_text().splitlines())] == ["1"]


def test_a_stopped_and_then_killed_sweep_goes_on_from_its_checkpoints():
    line, folder = f"{BASE} --model.env_kwargs.slow_while=slow", FOLDER / "seed=0"
    Path("slow").touch()
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        process = start("-m", "rl_lightning", *shlex.split(line))
        events, deadline = set(folder.glob("events.*")), time.monotonic() + 300
        while not (set(folder.glob("events.*")) - events and (folder / "checkpoints/last.ckpt").exists()):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        (child,) = psutil.Process(process.pid).children()
        os.kill(process.pid, number)
        assert ("The same command resumes" in finish(process, status)) == (number == signal.SIGINT)
    assert 0 < last(folder).num_timesteps < 256
    trial = (own := ledger("--model.env_kwargs.slow_while=slow")).claim()  # it stops the run that outlived its sweep
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    own.close(trial, TrialState.FAIL)
    Path("slow").unlink()
    run(line)
    run("fit --config tiny.yaml")
    assert (folder / "output.log").read_text().count("Going on from step") == 2
    assert_same(weights(last(folder)), weights(last("lightning_logs/version_0")))


def test_a_search_prunes_a_weak_trial_and_names_the_best(capsys):
    options = "--search learning_rate=1e-4:1e-2:log --n_trials 6 --model.env_kwargs.slow_while=tiny.yaml"
    options += " --storage sqlite:///elsewhere.db"
    earlier = ledger(options)
    for score in range(100, 105):
        trial = earlier.claim()
        for step in range(8):
            trial.report(score, step)
        earlier.close(trial, TrialState.COMPLETE, score)
    run(f"{BASE} {options}")
    output = capsys.readouterr().out
    assert "5 finished, 1 pruned" in output or "1 pruned, 5 finished" in output
    assert (
        f"Best: trial_4, with 104: --model.learning_rate={trial.user_attrs['point']['model.learning_rate']}" in output
    )
    assert 256 / 3 <= last(FOLDER / "trial_5").num_timesteps < 256
    assert optuna.load_study(study_name="s", storage="sqlite:///elsewhere.db").trials[5].state == TrialState.PRUNED


@pytest.mark.parametrize("options", ["--n_seeds 4 --grid gamma=0.1,0.2,0.3", "--search gamma=0:1 --n_trials 12"])
def test_commands_that_share_a_storage_take_each_trial_once(options):
    def work(own):
        taken = []
        while trial := own.claim():
            taken.append((trial.user_attrs["key"], (*trial.user_attrs["point"].values(), *trial.user_attrs["seeds"])))
            own.close(trial, TrialState.COMPLETE, 0.0)
        return taken

    with ThreadPoolExecutor() as pool:
        taken = [each for share in pool.map(work, [ledger(options) for _ in range(3)]) for each in share]
    assert [len(taken), *(len(set(column)) for column in zip(*taken, strict=True))] == [12] * 3


def test_a_silent_machines_trial_is_taken_up_with_its_settings():
    own = ledger("--search n_epochs=1:30 net_arch=[4],[4,4] gamma=0:1 --n_trials 1")
    trial = own.claim()
    assert trial.user_attrs["point"]["model.n_epochs"].isdigit()
    assert trial.user_attrs["point"]["model.net_arch"] in ("[4]", "[4,4]")
    trial.set_user_attr("owner", {"host": "another", "beat": time.time()})
    assert own.claim() is None
    trial.set_user_attr("owner", {"host": "another", "beat": time.time() - 601})
    again = own.claim().user_attrs
    assert (again["key"], again["point"]) == ("trial_0", trial.user_attrs["point"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grid lerning_rate=1,2", "Did you mean learning_rate"),
        ("--grid gamma", "such as model.gamma="),
        ("--grid seed_everything=1,2", "--n_seeds"),
        ("--search gamma=1:0", "LOW:HIGH"),
        ("--search learning_rate=0:1:log", "LOW above 0"),
        ("--n_trials 5", "--search"),
        ("--seeds one", "whole numbers"),
        ("--model.env Absent-v0", "Absent"),
        ("--name ../up", "letters"),
        ("--storage nosuchdb://me:secret@localhost/x", "me:***@"),
    ],
)
def test_mistakes_are_refused_before_any_run(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(f"{BASE} {options}")
    assert message in capsys.readouterr().err
    assert not FOLDER.exists()


def test_a_name_is_kept_for_its_settings():
    ledger("--n_seeds 2 --grid gamma=0.1")
    assert len(ledger("--n_seeds 3 --grid gamma=0.1,0.2").runs) == 6
    with pytest.raises(rl.SettingError, match="other settings"):
        ledger("--grid gamma=0.1 --model.n_epochs 2")
