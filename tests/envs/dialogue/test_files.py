import copy
import json
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from rl_lightning import SettingError
from rl_lightning.envs.dialogue import RulePolicy, files
from tests import tiny_multiwoz
from tests.envs.dialogue.helpers import make


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"RL_LIGHTNING_DATA": "/data", "XDG_CACHE_HOME": "/cache"}, "/data"),
        ({"RL_LIGHTNING_DATA": "~/data"}, "/me/data"),
        ({"RL_LIGHTNING_DATA": "", "XDG_CACHE_HOME": "/cache"}, "/cache/rl_lightning"),
        ({"XDG_CACHE_HOME": "relative"}, "/me/.cache/rl_lightning"),
        ({}, "/me/.cache/rl_lightning"),
    ],
)
def test_data_folder(variables, folder, monkeypatch):
    for name in ("RL_LIGHTNING_DATA", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/me", **variables}.items():
        monkeypatch.setenv(name, value)
    assert files.data_folder() == Path(folder)


@pytest.mark.parametrize("form", ["unpacked", "BOM and CRLF", "inside a folder"])
def test_every_form_reads_alike(form, write, tmp_path, monkeypatch):
    write()
    wanted = make().unwrapped.demonstrations()
    home = tiny_multiwoz.write(tmp_path / "other", zipped=False)
    if form == "BOM and CRLF":
        for path in home.rglob("*.json"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    elif form == "inside a folder":
        with zipfile.ZipFile(home / "train.json.zip", "w") as archive:
            archive.writestr("__MACOSX/data/._train.json", "junk")
            archive.write(home / "train.json", "data/train.json")
        (home / "train.json").write_text("damaged, but the archive wins")
    monkeypatch.setenv("RL_LIGHTNING_DATA", str(home.parent))
    np.testing.assert_equal(make().unwrapped.demonstrations(), wanted)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.json", b""),
        ("train.json", b"\xff\xfe\xfd"),
        ("train.json", b"{}"),
        ("train.json", b"[1]"),
        ("train.json", b'{"a": {"goal": {}}}'),
        ("train.json", json.dumps({"a": tiny_multiwoz.dialogue({"taxi": {"info": {}}}, {}, {})}).encode()),
        ("train.json.zip", b"<html>"),
        ("train.json.zip", b"PK\x05\x06" + bytes(18)),
        ("test.json", None),
        ("db/hotel_db.json", None),
        ("db/hotel_db.json", b"[]"),
        ("db/taxi_db.json", b"[]"),
        ("db/train_db.json", b'[{"leaveAt": "soon", "arriveBy": "later"}]'),
    ],
)
def test_a_damaged_or_missing_file_is_named_with_the_command(name, content, write):
    path = write(zipped=False, dialogues=3) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SettingError, match="`rl-lightning data multiwoz`") as error:
        make(split="test")
    assert str(path) in str(error.value)
    assert str(error.value).count("rl-lightning data") == 1


def test_an_archive_that_is_damaged_inside_is_refused(write):
    path = write() / "train.json.zip"
    content = path.read_bytes()
    path.write_bytes(content[:200] + bytes(50) + content[250:])
    with pytest.raises(SettingError, match="Cannot read .*train.json.zip"):
        make()


def test_data_that_arrives_after_an_error_is_found(write, caplog):
    expert = RulePolicy()
    with pytest.raises(SettingError, match="train.json, zipped or unpacked.*rl-lightning data multiwoz"):
        make()
    write()
    env = make()
    assert expert(env.reset(seed=0)[0]) in env.action_space
    assert caplog.messages == []


def test_validation_stands_in_for_training_and_says_so_once(write, caplog):
    write(splits=["val", "test"])
    envs = [make(split=split).unwrapped for split in ("train", "train", "val", "test")]
    np.testing.assert_equal(envs[0].demonstrations(), envs[0].demonstrations("val"))
    assert envs[0]._goals == envs[2]._goals != envs[3]._goals
    assert ["validation split stands in" in message for message in caplog.messages] == [True]


def test_files_are_read_once_and_shared(write):
    home = write()
    first = make().unwrapped
    for path in home.rglob("*.json*"):
        path.unlink()
    assert make().unwrapped._corpus is copy.deepcopy(first)._corpus is first._corpus


@pytest.mark.parametrize(
    ("step", "fault", "words"),
    [
        ("stat", PermissionError(13, "Permission denied"), "Permission denied"),
        ("read_bytes", PermissionError(13, "Permission denied"), "Permission denied"),
        ("read_bytes", MemoryError(), "not enough memory"),
    ],
)
def test_a_sound_file_that_the_system_withholds_needs_no_download(step, fault, words, monkeypatch):
    Path("val.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(Path, step, Mock(side_effect=fault))
        with pytest.raises(SettingError, match=f": {words}.$"), files.reading(files.require(Path("val.json"))):
            pass
