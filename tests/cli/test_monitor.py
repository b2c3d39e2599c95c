import subprocess
import sys

import optuna
import pytest

import rl_lightning as rl
from rl_lightning.cli import main
from rl_lightning.cli.report import comparison, folders, logs
from rl_lightning.cli.sweep import _parser, plan, studies

OPTIONS = (
    "--model=A2C --model.env=Pendulum-v1 --model.total_timesteps=200 --model.epoch_timesteps=40 "
    "--model.eval_episodes=2 --model.learning_rate=0.01 --model.eval_max_steps=20 --monitor=eval/return"
)
LOWEST = [*OPTIONS.split(), "--monitor_mode=min"]


def test_the_lowest_score_is_the_best_also_after_a_resume_and_in_a_report(capsys, caplog):
    main(["fit", *LOWEST, "--run_folder=runs/a", "--trainer.max_epochs=2"])
    main(["fit", "--ckpt_path=runs/a/checkpoints/last.ckpt", "--trainer.max_epochs=-1"])
    main(["fit", *LOWEST, "--run_folder=runs/b", "--model.gamma=0.5", "--seed_everything=3"])
    found = folders.run_folders(["runs"])
    curve = logs.curve_of(found[0], "eval/return")
    step, lowest = min(reversed(curve), key=lambda point: point[1])
    assert lowest < max(value for _, value in curve)
    assert rl.load("runs/a/checkpoints/best.ckpt").num_timesteps == step
    assert f"(eval/return {lowest:.2f} at step {step})" in capsys.readouterr().out
    groups = comparison.compare(found, None, None).groups
    assert groups[0].final.middle < groups[1].final.middle
    own = next(group for group in groups if group.runs[0].folder == found[0])
    assert (own.best.middle, own.reaching(lowest)[0], own.reaching(lowest - 1)[0]) == (pytest.approx(lowest), 1, 0)
    main(["fit", "--ckpt_path=runs/a/checkpoints/last.ckpt", "--monitor_mode=max", "--model.total_timesteps=240"])
    assert "The earlier best.ckpt is kept" in caplog.text
    assert rl.load("runs/a/checkpoints/best.ckpt").num_timesteps == 240


def test_a_search_then_minimises():
    _, study = studies.open_study(plan.Plan(*_parser().parse_known_args([*LOWEST, "--search", "model.gamma=0.5:0.9"])))
    assert study.direction == optuna.study.StudyDirection.MINIMIZE


def test_several_ranks_can_monitor_what_only_the_first_logs():
    options = [*OPTIONS.split(), "--monitor=value/predicted", "--trainer.devices=2", "--trainer.accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "rl_lightning", "fit", *options, "--run_folder=run"], check=True, timeout=180)
    assert rl.load("run/checkpoints/best.ckpt").num_timesteps > 0
