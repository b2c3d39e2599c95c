"""The same command, given again: beside the first one, with `+=`, with an edited config, or by SLURM."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import rl_lightning as rl
from rl_lightning.cli import locks, main
from rl_lightning.cli.folders import Folder
from rl_lightning.core.loop import lifecycle
from tests import toys
from tests.cli.common import LAST, TINY, final, tiny, unbroken
from tests.conformance.cases import make
from tests.helpers import assert_same, finish, fit, saved, start, trainer, weights

SKIP = json.dumps({"class_path": "gymnasium.wrappers.MaxAndSkipObservation", "init_args": {"skip": 2}})


def config():
    return yaml.safe_load(Path("run/config.yaml").read_text(encoding="utf-8"))


def test_a_second_command_is_told_who_holds_the_folder_and_a_kill_frees_it(capsys, monkeypatch):
    monkeypatch.setattr(locks, "GRACE_SECONDS", 0)
    endless = ["--run_folder=run", "--model.total_timesteps=1e7", "--model.vectorization_mode=async"]
    holder = start("-m", "rl_lightning", *TINY, *endless)
    assert any(line.startswith("300/") for line in iter(holder.stdout.readline, ""))
    for second in ([*TINY, *endless], ["fit", "--ckpt_path", LAST]):
        with pytest.raises(SystemExit, match="1"):
            main(second)
        assert f"run is in use by process {holder.pid} on " in capsys.readouterr().err
    holder.kill()
    finish(holder, -signal.SIGKILL)
    Path("run/checkpoints/.last.ckpt.0.partial").touch()
    steps = rl.load(LAST).num_timesteps + 8
    tiny(f"--model.total_timesteps={steps}")
    assert rl.load(LAST).num_timesteps == steps
    assert not list(Path("run").rglob(".*"))


def test_what_the_last_holder_saved_at_the_last_moment_is_not_lost(monkeypatch, capsys):
    tiny("--trainer.max_epochs=1")

    def after_the_old_job(folder, resumes):
        monkeypatch.setattr(Folder, "open", opening)
        tiny("--trainer.max_epochs=3")
        opening(folder, resumes)

    opening = Folder.open
    monkeypatch.setattr(Folder, "open", after_the_old_job)
    tiny("--trainer.max_epochs=-1")
    assert "Going on from step 300" in capsys.readouterr().out


@pytest.mark.parametrize("older_file", [False, True])
def test_plus_equals_adds_its_entry_once(older_file):
    Path("more.yaml").write_text("trainer: {callbacks+: [LearningRateMonitor]}")
    options = ["--config=more.yaml", f"--model.wrappers+={SKIP}", "--model.net_arch+=4"]
    options += ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=eval/return"]
    for epochs in (1, 2, -1):
        tiny(*options, f"--trainer.callbacks.patience={epochs + 9}", f"--trainer.max_epochs={epochs}")
        if older_file:
            checkpoint = torch.load(LAST)
            del checkpoint["rl_lightning"]["config"]["command"]
            torch.save(checkpoint, LAST)
    assert [each["init_args"].get("patience") for each in config()["trainer"]["callbacks"]] == [None, 8]
    assert_same(final(), unbroken(f"--model.wrappers=[{SKIP}]", "--model.net_arch=[8,4]"))


def test_plus_equals_still_adds_to_what_was_given_otherwise(capsys):
    tiny(f"--model.wrappers=[{SKIP}]", "--trainer.max_epochs=1")
    for epochs in (2, 3):
        main(["fit", "--ckpt_path", LAST, f"--model.wrappers+={SKIP}", f"--trainer.max_epochs={epochs}"])
        assert len(config()["model"]["init_args"]["wrappers"]) == 2
        assert ("Changed" in capsys.readouterr().out) == (epochs == 2)


def edited(trainer=None, **settings):
    usual = {"env": "CartPole-v1", "total_timesteps": 200, "epoch_timesteps": 100, "eval_episodes": 2, "net_arch": [8]}
    model = {"class_path": "DQN", "init_args": usual | settings}
    Path("c.yaml").write_text(yaml.safe_dump({"model": model, "trainer": trainer or {}}))
    main(["fit", "--config=c.yaml", "--run_folder=run"])


def test_a_deleted_line_is_reported_and_an_unchanged_config_is_not(capsys):
    lines = {"gamma": 0.5, "memory": {"n_steps": 2}, "trainer": {"log_every_n_steps": 7}}
    edited(**lines)
    edited(**lines, total_timesteps=300)
    assert "leaves out" not in capsys.readouterr().out
    edited(total_timesteps=400, memory={"prioritized": False})
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "leaves out" in line)
    assert all(text in line for text in ("gamma 0.5 (not 0.99)", "memory.n_steps 2 (not 1)", "log_every_n_steps 7"))
    assert line.count("(not ") == 3
    assert rl.load(LAST).gamma == 0.5
    main(["fit", "--ckpt_path", LAST, "--model.total_timesteps=500"])
    assert "leaves out" not in capsys.readouterr().out


def test_a_finished_folder_says_what_it_does_not_use(capsys):
    edited()
    before = Path(LAST).read_bytes()
    edited({"log_every_n_steps": 7})
    assert "no effect: trainer.log_every_n_steps None to 7" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        edited(gamma=0.5)
    assert "Nothing is trained with gamma 0.99 to 0.5" in capsys.readouterr().err
    assert Path(LAST).read_bytes() == before
    main(["fit", "--ckpt_path", saved(fit(make("DDPG")))])  # whose parts the parser spells out
    assert capsys.readouterr().out.startswith("The budget is spent")


SHORT = {"max_episode_steps": 5}


@pytest.mark.parametrize(
    ("first", "then", "reset"),
    [
        ({}, {"env_kwargs": SHORT}, True),
        ({}, {"eval_env_kwargs": SHORT}, True),
        ({}, {"eval_max_steps": 5}, True),
        ({"eval_env": "CartPole-v1"}, {"env_kwargs": SHORT}, False),
        ({}, {"gamma": 0.5}, False),
    ],
)
def test_another_task_resets_the_best_score_and_keeps_the_earlier_file(first, then, reset, caplog):
    edited(**first)
    best = Path("run/checkpoints/best.ckpt").read_bytes()
    edited(**first, **then, total_timesteps=300)
    assert ("reached on another task" in caplog.text) == reset
    assert (torch.load(LAST)["callbacks"]["RunFolder"]["best_score"] == 5) == reset
    assert [path.read_bytes() for path in Path("run/checkpoints").glob("best-*")] == [best] * reset


def test_another_task_resets_lightnings_callbacks_too():
    def callbacks():
        return [ModelCheckpoint(".", monitor="eval/return", mode="max"), EarlyStopping("eval/return", 0, 9, mode="max")]

    path = saved(fit(make("PPO", env="CartPole-v1"), callbacks=callbacks(), max_epochs=1))
    fit(make("PPO", env="CartPole-v1", env_kwargs=SHORT), path, callbacks=(watching := callbacks()))
    assert (watching[0].best_model_score, watching[1].best_score) == (5, 5)


def test_another_monitor_keeps_the_earlier_best():
    tiny("--trainer.max_epochs=1")
    best = Path("run/checkpoints/best.ckpt").read_bytes()
    tiny("--trainer.max_epochs=2", "--monitor=eval/length")
    assert Path("run/checkpoints/best-eval_return-100.ckpt").read_bytes() == best


def test_a_drawn_seed_is_kept(monkeypatch):
    for drawn, epochs in ((5, 1), (6, -1)):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(drawn))
        tiny("--seed_everything=true", f"--trainer.max_epochs={epochs}")
    assert (config()["seed_everything"], final()["_extra_state"]) == (5, 400)


def test_an_overshot_budget_is_said_once(caplog):
    for _ in range(2):
        tiny("--model.total_timesteps=250", "--model.train_freq=100")
    assert caplog.text.count("300 steps, 50 more than its budget") == 1
    tiny("--model.total_timesteps=400")
    assert caplog.text.count("more than its budget") == 1


def test_a_prerequisite_is_trained_once_and_only_for_sound_settings(capsys):
    model = {"class_path": "DQN", "init_args": {"env": "CartPole-v1", "total_timesteps": 50, "net_arch": [8]}}
    Path("first.yaml").write_text(yaml.safe_dump({"model": model}))
    needs = "--model.init_from=preset:first.yaml"
    for wrong in ("model.gamma=2", "model.env=CartPol-v1", "trainer.gradient_clip_val=1", "monitor=eval/retrun"):
        with pytest.raises(SystemExit, match="2"):
            tiny(needs, f"--{wrong}", folder=None)
    assert os.listdir() == ["first.yaml"]
    tiny(needs, "--trainer.max_epochs=1", folder=None)
    tiny(needs, "--trainer.max_epochs=-1", "--ckpt_path=lightning_logs/version_1/checkpoints/last.ckpt", folder=None)
    output = capsys.readouterr().out
    assert (output.count("First training"), "Changed" in output, "leaves out" in output) == (1, False, False)
    assert final("lightning_logs/version_1")["_extra_state"] == 400


@pytest.fixture
def job(monkeypatch):
    """A SLURM job, whose scontrol only writes down its arguments. Its notice comes at step 152."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setattr(sys, "argv", ["pytest"])
    variables = {
        "NTASKS": 1,
        "NTASKS_PER_NODE": 1,
        "JOB_NAME": "job",
        "JOB_ID": 7,
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    notices, end_round = [], rl.DQN.end_round

    def noticed(agent):
        if notices and agent.num_timesteps >= 152:
            signal.raise_signal(notices.pop())
        end_round(agent)

    monkeypatch.setattr(rl.DQN, "end_round", noticed)
    return notices


@pytest.mark.parametrize("folder", ["run", None])
def test_slurms_notice_saves_into_the_runs_folder_and_the_requeued_job_resumes(folder, job, monkeypatch, capsys):
    job.append(signal.SIGUSR1)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        tiny(folder=folder)
    place = folder or "lightning_logs/version_0"
    assert (Path("scontrol.log").read_text(), final(place)["_extra_state"]) == ("requeue 7\n", 152)
    assert not list(Path().rglob("hpc_*"))
    tiny("--seed_everything=1", folder=None)  # another command of the same job
    assert "Going on" not in capsys.readouterr().out
    tiny(folder=folder)
    assert "Going on from step 152" in capsys.readouterr().out
    assert_same(final(place), unbroken())


def test_a_preempted_job_resumes_and_the_same_command_in_one_allocation_does_not(job, monkeypatch):
    for _ in range(2):
        job.append(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            tiny(folder=None)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    tiny(folder=None)
    assert [final(folder)["_extra_state"] for folder in sorted(Path("lightning_logs").glob("version_*"))] == [152, 400]
    assert not Path("scontrol.log").exists()


def test_from_python_only_the_requeued_job_resumes(job, monkeypatch):
    whole = weights(fit(make("DQN")))
    lifecycle._finished.clear()
    job.append(signal.SIGUSR1)
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "5")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    with pytest.raises(SystemExit):
        fit(make("DQN"))
    assert Path("scontrol.log").read_text() == "requeue 5_2\n"
    starts = []
    note = LambdaCallback(on_train_start=lambda _, agent: starts.append(agent.num_timesteps))
    for task, seed in (("3", 0), ("2", 1), ("2", 0), ("2", 0)):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        lifecycle._finished.clear()  # as in a new process
        agent = fit(make("DQN", seed), callbacks=[note])
        if not seed:
            assert_same(weights(agent), whole)
    assert starts == [0, 0, 152, 0]


def test_runs_that_differ_only_inside_a_lambda_are_told_apart_by_their_order(job):
    def script(notice):
        lifecycle._finished.clear()
        for end in (0.1, 0.2):
            job.extend([signal.SIGUSR1] * (notice and end == 0.2))
            fit(make("DQN", env=lambda end=end: toys.Guess(end=end)), callbacks=[note])

    starts = []
    note = LambdaCallback(on_train_start=lambda _, agent: starts.append(agent.num_timesteps))
    with pytest.raises(SystemExit):
        script(notice=True)
    script(notice=False)
    assert starts == [0, 0, 0, 152]


def test_settings_need_not_be_json(job):
    assert fit(make("PPO", env=lambda table: toys.Guess(), env_kwargs={"table": {(0, 1): 1.0}})).finished


def test_a_stray_hpc_checkpoint_is_loaded_only_on_request(job, capsys):
    stray = fit(make("DQN", env="CartPole-v1", net_arch=[8]), max_steps=3)
    saved(stray, "hpc_ckpt_1.ckpt")
    tiny()
    assert "Going on" not in capsys.readouterr().out
    assert torch.load(LAST)["global_step"] == 100
    main(["test", "--ckpt_path", LAST])
    assert "after 400 steps" in capsys.readouterr().out
    fresh = make("DQN", seed=5, env="CartPole-v1", net_arch=[8])
    trainer().test(fresh, verbose=False)
    assert fresh.num_timesteps == 0
    trainer().test(fresh, ckpt_path="hpc", verbose=False)
    assert_same(weights(fresh), weights(stray))


def test_a_requeue_that_fails_is_said_and_the_run_is_saved(job, caplog):
    Path("bin/scontrol").write_text("#!/bin/sh\necho Access denied >&2; exit 1\n")
    job.append(signal.SIGUSR1)
    with pytest.raises(SystemExit):
        tiny()
    assert "could not requeue job 7: Access denied" in caplog.text
    assert final()["_extra_state"] == 152
