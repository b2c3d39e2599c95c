import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rl_lightning.cli import data, main
from tests import tiny_multiwoz
from tests.envs.dialogue.helpers import REAL_DATA, make, needs_real_data

REAL_CHECKSUMS = dict(data._SHA256)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/mirror/")
        self.server.asked.append(name)
        if name not in self.server.files:
            return self.send_error(404)
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:100] if name == self.server.breaks_off else content)

    def log_message(self, *args):
        pass


def blob_id(content):
    return hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves a made-up corpus on loopback. The command takes it for the real one, at the real one's address."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = contents(tiny_multiwoz.write(tmp_path / "served", dialogues=3))
        server.asked, server.breaks_off, server.url = [], None, f"http://127.0.0.1:{server.server_port}/mirror"
        sums = {name: hashlib.sha256(server.files[name]).hexdigest() for name in data._SHA256}
        monkeypatch.setattr(data, "_SHA256", sums)
        monkeypatch.setattr(data, "_BLOB_IDS", {name: blob_id(server.files[name]) for name in data._BLOB_IDS})
        monkeypatch.setattr(data, "_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_LIGHTNING_DATA", str(tmp_path / "data"))
    return tmp_path / "data/multiwoz"


def failure(capsys, *options):
    with pytest.raises(SystemExit) as stop:
        main(["data", *options])
    return stop.value.code, capsys.readouterr().err


def test_download_gives_a_working_environment(server, home, capsys):
    main(["data", "multiwoz"])
    assert contents(home) == server.files
    said = capsys.readouterr().out
    assert all(words in said for words in ("Budzianowski", "MIT", "CC BY 4.0", "checksum matches", str(home)))
    assert make().unwrapped.n_goals == 3


def test_the_training_split_must_have_the_id_that_git_gives_it(server, home, capsys, monkeypatch):
    # `echo 'test content' | git hash-object --stdin`
    monkeypatch.setattr(data, "_BLOB_IDS", {"train.json.zip": "d670460b4b4aece5915caf5c68d12f560a9fe3e4"})
    assert "its git blob id is" in failure(capsys, "multiwoz")[1]  # though these dialogues can be read
    assert not (home / "train.json.zip").exists()
    server.files["train.json.zip"] = b"test content\n"
    main(["data", "multiwoz"])
    assert contents(home) == server.files


def test_a_mirror_is_used(server, home, monkeypatch):
    monkeypatch.setattr(data, "_URL", f"{server.url}/gone")
    main(["data", "multiwoz", "--url", f"{server.url}/"])
    assert contents(home) == server.files


def test_only_wrong_or_missing_files_are_fetched(server, home):
    main(["data", "multiwoz"])
    server.asked.clear()
    main(["data", "multiwoz"])
    assert server.asked == []
    (home / "db/hotel_db.json").unlink()
    for name in ("val.json.zip", "train.json.zip"):
        (home / name).write_bytes(server.files[name][:-30])
    main(["data", "multiwoz"])
    assert server.asked == ["db/hotel_db.json", "val.json.zip", "train.json.zip"]
    assert contents(home) == server.files


@pytest.mark.parametrize("name", ["test.json.zip", "train.json.zip"])
@pytest.mark.parametrize(("fault", "words"), [("absent", "404"), ("cut", "Cannot download"), ("other", "not saved")])
def test_a_failed_download_changes_nothing(name, fault, words, server, home, capsys):
    main(["data", "multiwoz"])
    (home / name).write_bytes(b"the user's own")
    before = contents(home)
    if fault == "absent":
        del server.files[name]
    elif fault == "cut":
        server.breaks_off = name
    else:
        server.files[name] = server.files["val.json.zip"]
    status, message = failure(capsys, "multiwoz")
    assert (status, name in message, words in message) == (1, True, True)
    assert contents(home) == before


@pytest.mark.parametrize(("fault", "status"), [(OSError("No space left on device"), 1), (KeyboardInterrupt(), 130)])
def test_a_failed_write_leaves_no_file(fault, status, home, capsys, monkeypatch):
    def fail(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    assert failure(capsys, "multiwoz")[0] == status
    assert contents(home) == {}


def test_a_folder_that_cannot_be_made_is_named(server, home, capsys):
    home.parent.write_text("a file")
    assert f"Cannot store {home}" in failure(capsys, "multiwoz")[1]
    assert server.asked == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["multiwos"], "Did you mean multiwoz?"),
        (["multiwoz", "--url", "some/folder"], "--url must begin with"),
        (["multiwoz", "--mirror"], "unrecognized arguments: --mirror"),
    ],
)
def test_mistakes_are_refused(options, words, home, capsys):
    status, message = failure(capsys, *options)
    assert (status, words in message, home.exists()) == (2, True, False)


def test_listing_and_help_download_nothing(server, home, capsys):
    main(["data"])
    assert capsys.readouterr().out.startswith("multiwoz  MultiWOZ 2.1")
    with pytest.raises(SystemExit, match="0"):
        main(["data", "multiwoz", "--help"])
    assert "--url" in capsys.readouterr().out
    assert (server.asked, home.exists()) == ([], False)


@needs_real_data
def test_the_checksums_are_those_of_the_real_files(server, home, monkeypatch):
    monkeypatch.setattr(data, "_SHA256", REAL_CHECKSUMS)
    real = {name: (REAL_DATA / "multiwoz" / name).read_bytes() for name in REAL_CHECKSUMS}
    server.files.update(real)
    main(["data", "multiwoz"])
    assert contents(home) == server.files
