"""Runs whose folder is an fsspec URL: in memory, and on an S3 server that the tests start."""

import os
import signal
import threading
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from rl_lightning.cli import locks, main
from rl_lightning.cli.folders import Folder
from rl_lightning.core.store import archive
from rl_lightning.files import entries, locate
from tests.cli.common import TINY, final, tiny, unbroken
from tests.conformance.cases import make
from tests.helpers import assert_same, finish, fit, saved, start, weights


def test_a_run_folder_in_a_bucket_resumes_exactly_and_nothing_lands_here(bucket, capsys):
    folder = f"{bucket}/my run 🚀 net_arch=[8]"
    for limit in (1, 3, -1):
        tiny(f"--trainer.max_epochs={limit}", folder=folder)
    assert f"Last checkpoint: {folder}/checkpoints/last.ckpt" in capsys.readouterr().out
    main(["test", "--ckpt_path", f"{folder}/checkpoints/best.ckpt"])
    assert "return" in capsys.readouterr().out
    assert os.listdir() == []
    assert_same(final(folder), unbroken())
    Path("events").mkdir()
    for file in entries(locate(folder), "events.*"):
        Path("events", file.name).write_bytes(file.read_bytes())
    assert [each.step for each in EventAccumulator("events").Reload().Scalars("eval/return")] == [100, 200, 300, 400]
    files = entries(locate(folder), "[!e]*") + entries(locate(f"{folder}/checkpoints"), "*")
    left = {file.name for file in files}
    assert left == {"config.yaml", "hparams.yaml", "checkpoints", ".keep", "best.ckpt", "last.ckpt"}


def test_versions_under_a_root_and_the_printed_command(bucket, capsys):
    for _ in range(2):
        tiny(f"--trainer.default_root_dir={bucket}/", "--trainer.max_epochs=1", folder=None)
    command = capsys.readouterr().out.rpartition("rl-lightning ")[2].splitlines()[0]
    assert f"{bucket}/lightning_logs/version_1/checkpoints/last.ckpt" in command
    main(command.split())
    folders = sorted(locate(f"{bucket}/lightning_logs").iterdir(), key=str)
    assert [final(folder)["_extra_state"] for folder in folders] == [100, 400]
    assert os.listdir() == []


def test_from_python_a_signal_saves_there_and_every_way_to_load_takes_the_url(bucket):
    stop = LambdaCallback(
        on_train_batch_start=lambda t, *_: t.global_step == 30 and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit, match="143"):
        fit(make("DQN"), default_root_dir=bucket, callbacks=[stop, ModelCheckpoint()])
    (path,) = map(str, locate(f"{bucket}/checkpoints").glob("interrupted-*.ckpt"))
    whole = weights(fit(make("DQN")))
    assert_same(weights(fit(rl.load(path))), whole)
    assert_same(weights(fit(make("DQN"), path)), whole)
    assert_same(make("DQN", init_from=path).policy.state_dict(), rl.load(path).policy.state_dict())
    assert os.listdir() == []


def test_a_failed_upload_leaves_the_earlier_file_and_bad_files_are_named(bucket, monkeypatch):
    def half(checkpoint, file):
        file.write(b"half")
        raise ConnectionError("The line went dead")

    agent = fit(make("PPO"), max_steps=1)
    before = locate(saved(agent, f"{bucket}/a.ckpt")).read_bytes()
    monkeypatch.setattr(archive, "write", half)
    with pytest.raises(rl.CheckpointError, match="went dead. The earlier file is intact"):
        saved(agent, f"{bucket}/a.ckpt")
    assert [file.read_bytes() for file in locate(bucket).iterdir()] == [before]
    locate(f"{bucket}/cut.ckpt").write_bytes(before[:5000])
    for name, message in {"/cut.ckpt": "damaged", "/absent.ckpt": "no checkpoint", "": "Did you mean"}.items():
        with pytest.raises(rl.CheckpointError, match=message):
            rl.load(bucket + name)


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_two_forked_ranks_resume_and_save_on_s3(bucket):
    tiny("--trainer.max_epochs=1", folder=bucket)
    options = [
        f"--run_folder={bucket}",
        "--trainer.devices=2",
        "--trainer.strategy=ddp_fork",
        "--trainer.max_epochs=-1",
    ]
    assert "Going on from step 100" in finish(start("-m", "rl_lightning", *TINY, *options))
    assert (len(rl.load(f"{bucket}/checkpoints/last.ckpt").run.saved_shared_state["ranks"]), os.listdir()) == (2, [])


@pytest.mark.parametrize(("folder", "message"), [("s3://absent/run", "bucket does not exist"), ("s4://b/run", "s4://")])
def test_a_wrong_url_is_one_line_and_makes_nothing(folder, message, s3, capsys):
    with pytest.raises(SystemExit, match="2"):
        tiny(folder=folder)
    assert message in capsys.readouterr().err
    assert (fsspec.filesystem("s3").exists("absent"), os.listdir()) == (False, [])


def test_a_file_url_is_a_local_folder():
    tiny(f"--trainer.default_root_dir=file://{Path.cwd()}/here", folder=None)
    assert final(f"file://{Path.cwd()}/here/lightning_logs/version_0")["_extra_state"] == 400
    assert os.listdir() == ["here"]


def test_a_lease_is_refused_while_it_beats_and_taken_over_when_it_stops(bucket, monkeypatch, capsys):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "node7")
        holder = Folder(f"{bucket}/run")
        holder.open()
    with pytest.raises(SystemExit, match="1"):
        tiny(folder=holder.address)
    assert f"is in use by process {os.getpid()} on node7" in capsys.readouterr().err
    paused = threading.Event()
    monkeypatch.setattr(holder._lock, "_sign", paused.set)
    assert paused.wait(30)
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.2)
    successor = Folder(holder.address)
    successor.open()
    with pytest.raises(locks.FolderInUse):
        holder.require_held()
    holder._lock._give_up()
    assert successor._lock._holder()["host"] != "node7"
    successor.close()
    assert not (successor.path / ".holder").exists()
    with pytest.raises(locks.FolderInUse, match="taken over"):
        holder.require_held()
    holder.close()


def test_a_name_with_brackets_is_no_pattern(bucket):
    neighbour = Folder(f"{bucket}/n1")
    neighbour.open()
    tiny(folder=f"{bucket}/n[1]")
    neighbour.require_held()
    neighbour.close()
