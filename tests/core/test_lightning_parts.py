"""One test for each row of the table in docs/trainer.md."""

import os
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from rl_lightning.cli import main
from tests.cli.common import LAST, TINY, final, tiny, unbroken
from tests.conformance.cases import make
from tests.helpers import assert_same, finish, fit, python, start, trainer, weights

TWO_RANKS = ["-m", "rl_lightning", *TINY, "--trainer.devices=2"]


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    monitors = ["--trainer.callbacks=[LearningRateMonitor,DeviceStatsMonitor]", "--trainer.log_every_n_steps=5"]
    finish(start(*TWO_RANKS, *monitors, f"--run_folder={folder}/run", cwd=folder))
    return folder


@pytest.mark.xdist_group("under_ddp")
def test_monitors_log_under_ddp_and_only_rank_0_writes(under_ddp):
    tags = EventAccumulator(str(under_ddp / "run")).Reload().Tags()["scalars"]
    assert "lr-Adam" in tags
    assert any("cpu_percent" in tag for tag in tags)
    assert (os.listdir(under_ddp), len(list(under_ddp.rglob("events.*")))) == (["run"], 1)


class StopsOnce(L.Callback):
    """Sends the command's own process a SIGTERM, as a queue would."""

    def on_train_batch_start(self, trainer, agent, *args):
        if trainer.is_global_zero and trainer.global_step == 20 and not os.path.exists("stopped"):
            Path("stopped").touch()
            os.kill(os.getppid(), signal.SIGTERM)


@pytest.mark.xdist_group("under_ddp")
def test_forked_ranks_stop_and_spawned_ones_resume_and_end_as_ddp_does(under_ddp):
    command = [*TWO_RANKS, f"--trainer.callbacks={__name__}.StopsOnce", "--run_folder=run"]
    output = python(*command, "--trainer.strategy=ddp_fork", status=143)
    assert ("Stopped at step" in output, "Traceback" in output) == (True, False)
    output, best = python(*command, "--trainer.strategy=ddp_spawn"), torch.load(LAST)["callbacks"]["RunFolder"]
    assert f"(eval/return {best['best_score']:.2f} at step {best['best_step']})" in output
    assert output.count("Trained for 400 steps") == 1
    assert_same(final(), final(under_ddp / "run"))


def test_forked_ranks_give_the_librarys_errors_in_one_line():
    faulty = ["--model.env=tests.toys:toys/Faulty-v0", '--model.env_kwargs={"what": "reward", "after": 30}']
    output = python(*TWO_RANKS, "--trainer.strategy=ddp_fork", *faulty, status=1)
    assert ("rl-lightning: error: At step" in output, "Traceback" in output) == (True, False)


AVERAGERS = {"ema": lambda: callbacks.EMAWeightAveraging(decay=0.9), "equal": callbacks.WeightAveraging}


@pytest.mark.parametrize("kind", AVERAGERS)
@pytest.mark.parametrize("name", ["PPO", "SAC", "CMAE"])
def test_averaged_weights_are_saved_with_the_runs_counters_and_resume_exactly(name, kind, caplog):
    saver = callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = fit(make(name), callbacks=[AVERAGERS[kind](), saver])
    assert_same(weights(rl.load("epoch=2.ckpt", trust=True)), weights(whole))
    assert_same(weights(fit(make(name), "epoch=0.ckpt", callbacks=[AVERAGERS[kind]()])), weights(whole))
    assert "not exactly" not in caplog.text
    fit(rl.load("epoch=0.ckpt", trust=True), max_epochs=2)
    assert "it has the averaged weights" in caplog.text


def test_the_moving_average_is_that_of_the_weights_after_each_round():
    rounds = []
    note = callbacks.LambdaCallback(on_train_batch_end=lambda _, agent, *rest: rounds.append(first_weight(agent)))
    agent = fit(make("PPO"), callbacks=[AVERAGERS["ema"](), note])
    average = rounds[0]
    for weight in rounds[1:]:
        average = 0.9 * average + 0.1 * weight
    assert_same(first_weight(agent), average, 1e-6)
    assert_same(rounds[-1], first_weight(fit(make("PPO"))))


def first_weight(agent):
    return next(agent.policy.parameters()).detach().clone()


def test_a_command_with_a_moving_average_resumes_exactly():
    options = ["--trainer.callbacks=EMAWeightAveraging", "--model.normalize_observations=true"]
    tiny(*options, "--trainer.max_epochs=1")
    main(["fit", "--ckpt_path", LAST, "--trainer.max_epochs=-1"])
    assert_same(final(), unbroken(*options))


def test_stochastic_weight_averaging_works_at_the_agents_own_rate_and_is_refused_at_another():
    starts = []
    note = callbacks.LambdaCallback(on_train_epoch_start=lambda _, agent: starts.append(first_weight(agent)))
    averaging = callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=1)
    agent = fit(make("PPO", learning_rate=1e-2, lr_scheduler=None), callbacks=[averaging, note], max_epochs=3)
    assert_same(first_weight(agent), sum(starts) / 3, 1e-6)
    for rate in (1e-3, [1e-2, 0]):
        with pytest.raises(rl.SettingError, match="StochasticWeightAveraging"):
            fit(agent := make("PPO", learning_rate=rate), callbacks=[callbacks.StochasticWeightAveraging(1e-2, 1)])
        assert agent.num_timesteps == 0


@pytest.mark.parametrize("method", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused_by_name_and_leaves_the_trainer_usable(method):
    fitter, agent = trainer(), make("PPO")
    with pytest.raises(rl.SettingError, match=f"Tuner.{method}"):
        getattr(Tuner(fitter), method)(agent)
    assert (agent.num_timesteps, os.listdir()) == (0, [])
    fitter.fit(agent)
    assert agent.finished


def test_spike_detection_is_refused_by_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        tiny("--trainer.callbacks=SpikeDetection")
    assert ("SpikeDetection needs" in capsys.readouterr().err, os.listdir()) == (True, [])


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = f"file:{Path('mlruns').absolute()}"
    client = pytest.importorskip("mlflow").MlflowClient(uri)
    client.options = ["--trainer.logger=MLFlowLogger", f"--trainer.logger.tracking_uri={uri}"]
    client.runs = lambda: client.search_runs([each.experiment_id for each in client.search_experiments()])
    return client


def test_mlflow_goes_on_in_the_same_run_and_gets_the_checkpoints(mlflow):
    tiny(*mlflow.options, "--trainer.logger.log_model=true", "--trainer.max_epochs=1")
    tiny(*mlflow.options, "--trainer.max_epochs=-1", "--model.gamma=0.5")
    (run,) = mlflow.runs()
    assert [each.step for each in mlflow.get_metric_history(run.info.run_id, "eval/return")] == [100, 200, 300, 400]
    assert (run.info.status, run.data.params["gamma"], run.data.tags["resumed/gamma"]) == ("FINISHED", "0.99", "0.5")
    assert_same(weights(rl.load(mlflow.download_artifacts(run.info.run_id, "last/last.ckpt"))), final())
    main(["fit", "--ckpt_path=run/checkpoints/best.ckpt", "--model.total_timesteps=500"])  # which branches off
    assert len(mlflow.runs()) == 2


def test_a_deleted_mlflow_run_is_replaced(mlflow, caplog):
    tiny(*mlflow.options, "--trainer.max_epochs=1")
    mlflow.delete_run(mlflow.runs()[0].info.run_id)
    tiny(*mlflow.options, "--trainer.max_epochs=-1")
    assert (len(mlflow.runs()), "starts another" in caplog.text) == (1, True)


def test_log_model_from_python_uploads_local_checkpoints_and_is_refused_for_a_bucket(mlflow, capsys):
    logger = MLFlowLogger(tracking_uri=mlflow.tracking_uri, log_model="all")
    agent = fit(make("PPO"), logger=logger, callbacks=[callbacks.ModelCheckpoint("here", "{epoch}")])
    assert [each.path for each in mlflow.list_artifacts(logger.run_id)] == ["epoch=0", "epoch=1", "epoch=2"]
    assert_same(weights(rl.load(mlflow.download_artifacts(logger.run_id, "epoch=2/epoch=2.ckpt"))), weights(agent))
    with pytest.raises(rl.SettingError, match="MLFlowLogger's log_model"):
        fit(make("PPO"), logger=logger, callbacks=[callbacks.ModelCheckpoint("memory://there")])
    with pytest.raises(SystemExit, match="2"):
        tiny(*mlflow.options, "--trainer.logger.log_model=true", folder="memory://there")
    assert "log_model" in capsys.readouterr().err


def test_wandb_goes_on_in_the_same_run_and_gets_the_checkpoints(monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path(name).absolute()))
    wandb, uploads = pytest.importorskip("wandb"), []
    monkeypatch.setattr(wandb.Run, "log_artifact", lambda run, file, aliases: uploads.append((run.id, aliases)))
    try:
        for limit in (1, -1):
            tiny("--trainer.logger=WandbLogger", "--trainer.logger.log_model=true", f"--trainer.max_epochs={limit}")
            wandb.finish()
    finally:
        wandb.teardown()
    (name,) = {path.stem for path in Path("wandb").glob("offline-run-*/*.wandb")}
    assert {f"run-{run}" for run, _ in uploads} == {name}
    assert [aliases for _, aliases in uploads] == [["latest", "best"], ["latest"]] * 2
