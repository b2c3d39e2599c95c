import os
import pickle
import weakref
import zipfile
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.core.data.demonstrations import Transitions
from rl_lightning.imitation import LoanExpert
from rl_lightning.memory import EpisodeMemory, tape
from tests.toys import Count, Strict

NESTED = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 255, (8, 8, 3), np.uint8)]))
# Format 1, as anyone may write it with NumPy alone.
PLAIN = {"observation": np.arange(20.0).reshape(5, 4), "action": [0, 1, 1], "length": [2, 1]}


def recordings():
    yield "rl_lightning/Loan-v0", rl.record(LoanExpert, "rl_lightning/Loan-v0", episodes=12)
    yield Strict(NESTED), rl.record(lambda observation: [0.5], lambda: Strict(NESTED), episodes=3)


def test_format_1_opens():
    np.savez("plain.npz", format_version=1, **PLAIN, reward=[1, 2, 3], terminated=[True, False])
    first, second = rl.Demonstrations.load("plain.npz")
    assert (first.observation[:, 0].tolist(), first.reward.tolist(), first.terminated) == ([0, 4, 8], [1, 2], True)
    assert (second.observation[:, 0].tolist(), second.action.tolist(), second.terminated) == ([12, 16], [1], False)


def test_a_file_gives_back_what_was_recorded():
    for _, recorded in recordings():
        recorded.save("deep/down.npz")
        np.testing.assert_equal(rl.Demonstrations.load("deep/down.npz").arrays(), recorded.arrays())
        np.testing.assert_equal(rl.Demonstrations.from_episodes(list(recorded)).arrays(), recorded.arrays())


def test_minari_gives_back_what_was_recorded(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for version, (env, recorded) in enumerate(recordings()):
        recorded.to_minari(f"ours/expert-v{version}", env)
        assert minari.load_dataset(f"ours/expert-v{version}").total_steps == len(recorded.action)
        np.testing.assert_equal(rl.Demonstrations.load(f"minari:ours/expert-v{version}").arrays(), recorded.arrays())
    for name, message in (("ours/expert-v0", "exists"), ("no version", "looks like")):
        with pytest.raises(rl.SettingError, match=message):
            recorded.to_minari(name, env)
    with pytest.raises(rl.SettingError, match="no local Minari data set"):
        rl.Demonstrations.load("minari:ours/absent-v0")


def test_each_episode_is_the_one_that_its_seed_gives():
    env = gym.make("CartPole-v1")
    for i, episode in enumerate(rl.record(lambda x: int(x[2] > 0), "CartPole-v1", episodes=13, seed=4, max_steps=40)):
        observations = [env.reset(seed=4 + i)[0]]
        for action in episode.action:
            observation, _, terminated, *_ = env.step(action)
            observations.append(observation)
        np.testing.assert_array_equal(episode.observation, observations)
        assert episode.terminated == terminated
        assert terminated or len(episode.action) == 40


def test_a_tape_orders_its_rows_and_lets_go_of_its_blocks(monkeypatch):
    monkeypatch.setattr(tape, "_BLOCK_BYTES", 64)
    rows, reel = np.arange(60, dtype=np.int32).reshape(20, 3), tape.Tape()
    for piece in np.split(rows, [1, 3, 10, 11, 19]):
        reel.append(piece)
    reel.append(np.full((1, 3), 0.5))
    blocks = [weakref.ref(block) for block in reel._blocks]
    np.testing.assert_array_equal(reel.drain(np.arange(21)[::-1]), [[0.5] * 3, *rows[::-1]])
    assert [block() for block in blocks] == [None] * len(blocks)


def test_a_recording_has_the_steps_that_were_played():
    agent = rl.DQN("Taxi-v4", network=lambda space: rl.networks.Recurrent(space, history=2), eval_max_steps=7)
    recorded = rl.record(agent, "Taxi-v4", episodes=12, seed=3, deterministic=False, max_steps=7)
    for episode, played in zip(recorded, agent.play(12, 3, False, keep_steps=True), strict=True):
        np.testing.assert_array_equal(episode.observation[:-1], played.steps.observation[:, -1])
        np.testing.assert_array_equal(episode.observation[1:], played.steps.next_observation[:, -1])
        np.testing.assert_array_equal(episode.action_mask[1:], played.steps.next_action_mask)
        np.testing.assert_array_equal([episode.action, episode.reward], [played.steps.action, played.steps.reward])


def test_a_url_is_no_local_folder(tmp_path):
    url = f"memory://{tmp_path.name}/lean.npz"
    with pytest.raises(rl.SettingError, match="no demonstrations file at memory://"):
        rl.Demonstrations.load(url)
    rl.Demonstrations(**PLAIN).save(url)
    np.testing.assert_equal(rl.Demonstrations.load(url).arrays(), rl.Demonstrations(**PLAIN).arrays())
    assert os.listdir() == []


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_damaged_byte_changes_what_is_read(save):
    save("whole.npz", **PLAIN, reward=[1, 2, 3])
    whole, expected = Path("whole.npz").read_bytes(), rl.Demonstrations.load("whole.npz").arrays()
    for at in range(len(whole)):
        Path("bad.npz").write_bytes(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :])
        try:
            found = rl.Demonstrations.load("bad.npz").arrays()
        except rl.SettingError as error:
            found = str(error)
        np.testing.assert_equal(found, "bad.npz is damaged, or is no .npz archive." if type(found) is str else expected)


def test_a_damaged_shape_is_noticed():
    np.savez("bad.npz", **PLAIN | {"observation": np.zeros((5, 9000))})
    Path("bad.npz").write_bytes(Path("bad.npz").read_bytes().replace(b"(5, 9000)", b"(5, 1000)"))
    with pytest.raises(rl.SettingError, match="damaged"):
        rl.Demonstrations.load("bad.npz")


@pytest.mark.parametrize(
    ("step", "fault", "words"),
    [
        ("numpy.lib.format.read_array", MemoryError("Unable to allocate 2 GiB"), "not enough memory.*2 GiB"),
        ("pathlib.Path.open", PermissionError(13, "Permission denied"), "Permission denied"),
        ("zipfile._EndRecData", OSError(5, "Input/output error"), "Input/output error"),
    ],
)
def test_a_sound_file_is_not_called_damaged(step, fault, words, monkeypatch):
    rl.Demonstrations(**PLAIN).save("sound.npz")
    with monkeypatch.context() as patch:
        patch.setattr(step, Mock(side_effect=fault))
        with pytest.raises(rl.SettingError, match=f"Cannot read sound.npz: {words}"):
            rl.Demonstrations.load("sound.npz")


def test_a_file_that_a_release_wrote_with_an_old_numpy_opens():
    np.savez("old.npz", **PLAIN)
    with zipfile.ZipFile("old.npz", "a") as archive, archive.open("allow_pickle.npy", "w") as member:
        np.save(member, False)
    assert len(rl.Demonstrations.load("old.npz")) == 2


def test_minari_keeps_images_exactly_and_names_a_fault(monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Strict(spaces.Box(0, 255, (32, 32, 3), np.uint8))
    recorded = rl.record(lambda observation: [0.5], lambda: Strict(env.observation_space), episodes=1)
    recorded.to_minari("images-v0", env)
    np.testing.assert_equal(rl.Demonstrations.load("minari:images-v0").arrays(), recorded.arrays())
    os.truncate(tmp_path / "images-v0/data/main_data.hdf5", 1000)
    with pytest.raises(rl.SettingError, match="Cannot read the Minari data set images-v0: .*truncated"):
        rl.Demonstrations.load("minari:images-v0")


def test_transitions_stay_inside_their_episodes():
    policy = rl.DQN("CartPole-v1", network=lambda space: rl.networks.Recurrent(space, history=2)).policy
    batch = Transitions(rl.Demonstrations(**PLAIN, terminated=[True, False]), policy).read(np.arange(3))
    assert batch.observation[:, :, 0].tolist() == [[0, 0], [0, 4], [12, 12]]
    assert batch.next_observation[:, :, 0].tolist() == [[0, 4], [4, 8], [12, 16]]
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format 4.*Upgrade"),
        ({"actions": [0]}, "no field 'actions'. Did you mean action"),
        ({"length": None}, "lack length"),
        ({"length": [2, 0]}, "must list each episode's steps"),
        ({"observation": np.zeros((3, 4))}, r"observation has shape \(3, 4\).*\(5, ...\)"),
        ({"reward": [0, np.nan, 0]}, "reward is not finite in row 1"),
        ({"action": ["left"] * 3}, "must hold numbers"),
        ({"action": np.array([{}] * 3)}, "Python objects"),
    ],
)
def test_a_bad_file_is_refused(change, message):
    np.savez("bad.npz", **{name: value for name, value in (PLAIN | change).items() if value is not None})
    with pytest.raises(rl.SettingError, match=f"bad.npz.*{message}"):
        rl.Demonstrations.load("bad.npz")


def test_what_is_no_archive_is_refused():
    rl.Demonstrations(**PLAIN).save("whole.npz")
    np.save("array.npy", np.zeros(3))
    for content in (b"", Path("whole.npz").read_bytes()[:200], pickle.dumps(PLAIN), Path("array.npy").read_bytes()):
        Path("bad.npz").write_bytes(content)
        with pytest.raises(rl.SettingError, match="damaged, or is no"):
            rl.Demonstrations.load("bad.npz")


@pytest.mark.parametrize(
    ("env", "change", "message"),
    [
        ("Acrobot-v1", {}, r"observation has shape \(4,\), and the environment's has \(6,\)"),
        ("CartPole-v1", {"action": np.zeros((3, 2))}, r"action has shape \(2,\), and the environment's has \(\)"),
        ("CartPole-v1", {"action": [0, 2, 1]}, r"action 2 is outside Discrete\(2\)"),
        ("CartPole-v1", {"action": [0, 0.5, 1]}, "action 0.5 is outside"),
        ("CartPole-v1", {"action_mask": np.ones((5, 3))}, r"action_mask has shape \(3,\).*\(2,\)"),
        ("CartPole-v1", {"action_mask": [[1, 0]] * 5}, "row 1 is masked out"),
        ("FrozenLake-v1", {"observation": [0, 1, 2, 3, 16]}, r"Discrete\(16\) cannot hold"),
        ("rl_lightning/BitFlip-v0", {}, "no keys, and the environment's has the keys"),
    ],
)
def test_demonstrations_of_other_spaces_are_refused_by_field(env, change, message):
    with pytest.raises(rl.SettingError, match=message):
        Transitions(rl.Demonstrations(**PLAIN | change), rl.DQN(env).policy)


def test_episode_memory_keeps_the_latest_whole_episodes():
    memory, collector = EpisodeMemory(3), rl.DQN(Count, n_envs=2).run.open()
    for _ in range(30):
        memory.add(Batch(collector.step(np.zeros(2, np.int64))))
    assert [len(episode.reward) for episode in memory.episodes] == [each.length for each in collector.finished[-3:]]
    for episode in (*memory.episodes, memory.sample(np.random.default_rng(0))):
        assert episode.observation[:, 1].tolist() == list(range(len(episode.reward)))
        assert episode.terminated.tolist() == [False] * (len(episode.reward) - 1) + [True]
