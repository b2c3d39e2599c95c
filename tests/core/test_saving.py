"""How checkpoints are written and read: in pieces, in the background, checked, and never mapped while replaced."""

import errno
import io
import os
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

import rl_lightning as rl
from rl_lightning.core.store import archive, checkpoints
from rl_lightning.core.store.saving import AtomicCheckpointIO
from rl_lightning.files import replacing
from rl_lightning.state import Pieces
from tests import toys
from tests.conformance.cases import make
from tests.helpers import assert_same, finish, fit, saved, start, weights

DTYPES = [torch.bool, torch.uint8, torch.uint64, torch.int32, torch.bfloat16, torch.float32, torch.complex64]
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads /proc")


def mapped():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(Path.cwd()) in line]


@pytest.mark.parametrize("seed", range(8))
def test_torch_reads_what_is_written_in_pieces(seed, monkeypatch):
    monkeypatch.setattr(archive, "_PIECE_BYTES", 64)
    rng, given, wanted = np.random.default_rng(seed), {}, {}
    for i, dtype in enumerate(DTYPES):
        tensor = torch.tensor(rng.integers(9, size=rng.integers(6, size=rng.integers(4)))).to(dtype)
        given[f"t{i}"] = wanted[f"t{i}"] = [tensor, tensor.transpose(0, -1), tensor.flatten()[1::2]]
        array = rng.normal(size=(rng.integers(40), 3)).astype(rng.choice(["f8", "f2", "i1"]))
        parts = np.array_split(array, rng.integers(1, 5))
        given[f"p{i}"], wanted[f"p{i}"] = Pieces(array.shape, array.dtype, parts.copy), torch.tensor(array)
    odd = {"parameter": torch.nn.Parameter(torch.ones(2)), "sparse": torch.eye(3).to_sparse(), "plain": (1, 2.5)}
    with open("file", "wb") as file:
        archive.write(given | odd, file)
    for mmap in (False, True):
        found = torch.load("file", mmap=mmap, weights_only=True)
        assert_same(found, wanted | odd)
    assert all(found[f"p{i}"].data_ptr() % 64 == 0 for i in range(len(DTYPES)))
    assert zipfile.ZipFile("file").testzip() is None


def test_small_pieces_travel_together_and_large_ones_apart(monkeypatch):
    monkeypatch.setattr(archive, "_PIECE_BYTES", 10)
    array = np.arange(37, dtype=np.uint8)
    sent = list(archive.bytes_of(Pieces(array.shape, array.dtype, np.split(array, [3, 6, 9, 12]).copy)))
    assert [len(piece) for piece in sent] == [9, 3, 10, 10, 5]
    np.testing.assert_array_equal(np.concatenate(sent), array)


def test_a_subclass_of_tensor_is_written_beside_pieces():
    file, pieces = io.BytesIO(), Pieces((1,), np.dtype("u1"), lambda: [np.ones(1, "u1")])
    archive.write({"own": torch.arange(3.0).as_subclass(Marked), "pieces": pieces}, file)
    found = torch.load(io.BytesIO(file.getvalue()), weights_only=False)["own"]
    assert (type(found), found.tolist()) == (Marked, [0, 1, 2])


class Marked(torch.Tensor):
    pass


def pictures(**settings):
    return make("DQN", env=toys.Pictures, network=rl.networks.MLP, **settings)


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["own", "another"])
def test_a_memory_of_pictures_resumes_exactly_through_any_plugin(plugins):
    fit(pictures(), max_epochs=1, plugins=plugins(), callbacks=[ModelCheckpoint(".", "first")])
    assert_same(weights(fit(pictures(), "first.ckpt")), weights(fit(pictures())))


def test_damage_anywhere_is_noticed_or_changes_nothing():
    path = Path(saved(fit(make("DQN"))))
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    tensors = [leaf for leaf in archive.leaves(checkpoints.read(path)) if isinstance(leaf, torch.Tensor)]
    for i in range(120):
        data, at = bytearray(whole), rng.integers(len(whole))
        data[at : at + 64] = bytes(64)[: len(whole) - at] if i % 2 else [data[at] ^ 16, *data[at + 1 : at + 64]]
        Path(f"{i}.ckpt").write_bytes(data)
        try:
            found = checkpoints.read(f"{i}.ckpt")
        except rl.CheckpointError:
            refused += 1
        else:  # the damage hit padding
            assert_same([leaf for leaf in archive.leaves(found) if isinstance(leaf, torch.Tensor)], tensors)
    assert refused > 60


def test_zeros_in_a_weight_are_refused_by_every_way_to_open_a_file():
    agent = fit(make("PPO"), max_steps=1)
    path, weight = Path(saved(agent)), next(agent.policy.parameters()).detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    for attempt in (rl.load, lambda path: fit(make("PPO"), path), lambda path: make("PPO", init_from=str(path))):
        with pytest.raises(rl.CheckpointError, match="damaged"):
            attempt(path)


def test_a_file_that_torch_wrote_without_checksums_opens():
    checkpoint = torch.load(saved(fit(make("PPO"), max_steps=1)))
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(checkpoint, "bare.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(weights(rl.load("bare.ckpt")), checkpoint["state_dict"])


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (Path, "open", PermissionError(errno.EACCES, "Permission denied"), "Permission denied"),
        (zipfile.ZipFile, "testzip", OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (zipfile.ZipFile, "testzip", MemoryError(), "there is not enough memory"),
        (torch, "load", RuntimeError("unable to mmap: Cannot allocate memory (12)"), "unable .* allocate memory"),
    ],
)
def test_a_sound_file_is_not_called_damaged(owner, name, error, message, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    path = saved(fit(make("PPO"), max_steps=1))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(rl.CheckpointError, match=f"^Cannot read agent.ckpt: {message}"):
            rl.load(path)


def test_a_file_that_is_replaced_while_it_is_opened_is_read_again(monkeypatch):
    saved(fit(make("PPO"), max_steps=1))
    later, load = [saved(fit(make("PPO")), "later.ckpt")], torch.load

    def replaced_meanwhile(*args, **kwargs):
        found = load(*args, **kwargs)
        if later:
            os.replace(later.pop(), "agent.ckpt")
        return found

    monkeypatch.setattr(torch, "load", replaced_meanwhile)
    assert rl.load("agent.ckpt").num_timesteps == 256


def test_two_writers_of_one_file_never_mix_and_an_abandoned_draft_goes():
    Path(".file.0.partial").touch()
    os.utime(".file.0.partial", (0, 0))
    with replacing(Path("file")) as first:
        first.write(b"first, ")
        with replacing(Path("file")) as second:
            second.write(b"second")
        assert Path("file").read_bytes() == b"second"
        first.write(b"whole")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"first, whole"]


@pytest.fixture
def slow_disk(monkeypatch):
    """It has the data once `done` is set, or else fails with `error`."""
    disk = threading.Event()
    disk.error = None

    def sync(descriptor):
        assert disk.wait(30)
        if disk.error:
            raise disk.error

    monkeypatch.setattr(os, "fsync", sync)
    return disk


@pytest.mark.parametrize("error", [None, OSError(errno.EDQUOT, "Disk quota exceeded")])
@pytest.mark.parametrize("name", ["old", "new"])
def test_training_goes_on_while_the_disk_works_and_the_earlier_file_stays_until_then(name, error, slow_disk):
    plugin, slow_disk.error = AtomicCheckpointIO(), error
    torch.save({"step": 1}, "old")
    if name == "old":
        with plugin.in_background():
            plugin.save_checkpoint({"step": 2}, "old")
    else:
        plugin.save_checkpoint({"step": 2}, "new")
        plugin.remove_checkpoint("old")
        assert torch.load("new") == {"step": 2}
    assert torch.load("old") == {"step": 1}
    slow_disk.set()
    if error:
        with pytest.raises(rl.CheckpointError, match="quota"):
            plugin.teardown()
        assert [(path, torch.load(path)) for path in os.listdir()] == [("old", {"step": 1})]
    else:
        plugin.teardown()
        assert [(path, torch.load(path)) for path in os.listdir()] == [(name, {"step": 2})]


@on_linux
def test_nothing_stays_mapped_once_a_run_resumes():
    path, seen = saved(fit(make("SAC"), max_steps=20)), []
    watcher = LambdaCallback(on_train_batch_start=lambda *_: seen.append(mapped()))
    fit(rl.load(path), callbacks=[watcher])
    fit(make("SAC"), path, callbacks=[watcher])
    assert seen
    assert not any(seen)


@on_linux
def test_a_loaded_agent_lets_go_of_a_file_that_is_replaced_and_still_resumes():
    loaded, unbroken = rl.load(saved(fit(make("DQN"), max_steps=20))), fit(make("DQN"))
    assert mapped()
    saved(unbroken)
    assert not mapped()
    assert_same(weights(fit(loaded)), weights(unbroken))


def test_ranks_stream_their_parts_and_a_failure_between_them_leaves_the_earlier_file():
    assert finish(start("-m", "tests.core.two_ranks")).count("saved by both") == 2
    assert sorted(os.listdir()) == ["other.ckpt", "own.ckpt", "rank0.npy", "rank1.npy"]
    for path in ("own.ckpt", "other.ckpt"):
        for rank, state in enumerate(checkpoints.record_of(checkpoints.read(path))["training"]["ranks"]):
            memory = pictures().memory
            memory.load_state_dict(state["parts"]["memory"])
            np.testing.assert_array_equal(memory.latest(memory.count).observation, np.load(f"rank{rank}.npy"))
    assert not np.array_equal(np.load("rank0.npy"), np.load("rank1.npy"))
