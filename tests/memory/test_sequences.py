"""Seeded property tests: what a recurrent network is given is what happened, and every step is equally likely."""

import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.memory import sequences
from rl_lightning.networks.sequences import BURN_IN, CARRIED, EPISODE_STEP, ROWS, START, STATE


def played(rng, times, n_envs, next_step):
    """Steps that observe [episode, step], and whose state and action are that too."""
    episode, age, resetting = np.arange(n_envs), np.zeros(n_envs, np.int64), np.zeros(n_envs, bool)
    for _ in range(times):
        seen, ends = np.stack([episode, age], 1).astype(np.float32), (rng.random(n_envs) < 0.15) & ~resetting
        terminated = ends & (rng.random(n_envs) < 0.5)
        step = Batch(observation=seen, next_observation=seen + np.float32([0, 1]), action=seen, reward=seen[:, 1])
        step.update({CARRIED: seen, EPISODE_STEP: age}, terminated=terminated, truncated=ends & ~terminated)
        yield Batch(step, valid=~resetting) if next_step else step
        episode, age = episode + n_envs * (ends | resetting), (age + 1) * ~(ends | resetting)
        resetting = ends & next_step


@pytest.mark.parametrize("seed", range(12))
def test_replayed_sequences(seed):
    rng = np.random.default_rng(seed)
    n_envs, length, burn_in, n_steps = (int(rng.integers(low, high)) for low, high in [(1, 4), (1, 7), (0, 5), (1, 4)])
    memory = rl.ReplayMemory(n_steps=n_steps, prioritized=seed % 3 == 0, on_device=seed % 4 == 0)
    memory.reserve(20 * n_envs, n_envs)
    memory.move_to(torch.device("cpu") if memory.on_device else None)
    memory.unrolling = sequences.Unrolling(length, burn_in)
    for step in played(rng, int(rng.integers(5, 60)), n_envs, next_step=seed % 2 == 1):
        memory.add(step)
    held = memory.latest(20)
    held = {tuple(each) for each in held.action[held.get("valid", slice(None))].tolist()}
    batch = memory.sample(12_000 * length, rng, gamma=0.5).map(np.asarray)

    def check(given):
        frames, rows = given[""], given[ROWS] + burn_in
        start = np.concatenate([given[BURN_IN], given[START]], 1) if burn_in else given[START]
        assert start.shape == frames.shape[:2]
        for i in range(100):
            first = start[i].argmax()  # or 0, where the stored state is used
            assert start[i].sum() <= 1
            assert first <= rows[i].min()
            assert (np.diff(frames[i, first : rows[i].max() + 1], axis=0) == [0, 1]).all()
            assert start[i].any() == (tuple(frames[i, 0] - [0, 1]) not in held)
            assert (given[STATE][i] == frames[i, 0]).all()
        return np.take_along_axis(frames, rows[..., None], 1).reshape(-1, 2)

    before, after = check(batch.observation), check(batch.next_observation)
    np.testing.assert_array_equal(before, batch.action)
    np.testing.assert_array_equal(before[:, 0], after[:, 0])
    spans = (after - before)[:, 1]
    assert set(spans) <= set(range(1, n_steps + 1))
    np.testing.assert_allclose(batch.discount, 0.5**spans * ~batch.terminated)
    np.testing.assert_allclose(batch.reward, sum(0.5**k * (before[:, 1] + k) * (k < spans) for k in range(n_steps)))
    drawn, counts = np.unique(before, axis=0, return_counts=True)
    assert set(map(tuple, drawn.tolist())) == held
    assert counts / counts.mean() == pytest.approx(1, abs=0.3)


def test_a_sequence_s_priority_mixes_its_largest_and_its_mean_error():
    assert sequences.Unrolling(2, 0).priorities(np.array([1.0, -3, 2, 2])) == pytest.approx([2.9, 2.9, 2, 2])


@pytest.mark.parametrize(("times", "length", "next_step"), [(8, 4, False), (8, 4, True), (7, 3, False), (5, 5, True)])
def test_chunks_of_a_rollout(times, length, next_step):
    rng = np.random.default_rng(times)
    steps = Batch.join(list(played(rng, times, 3, next_step)))
    usable = steps.pop("valid", np.ones(3 * times, bool))
    single = sequences.as_single_steps(steps.to(torch.device("cpu")))
    assert single.next_observation[""].diff(dim=1).unique(dim=0).tolist() == [[[0, 1]]]
    del single["next_observation"]
    drawn, wanted = [], 3 * -(-times // length)
    for _ in range(150):
        parts = sequences.shuffled_chunks(
            sequences.as_chunks(single, usable.reshape(-1, 3), length, wanted, rng), 5, rng
        )
        assert sum(len(part.action) for part in parts) == wanted * length
        for part in parts:
            given = part.observation
            assert torch.equal(rl.networks.sequences.picked_frames(given), part.action)
            assert torch.equal(given[STATE], given[""][:, 0])
            assert torch.equal(given[START], given[""][..., 1] == 0)
            drawn.append(part.action)
    found, counts = torch.cat(drawn).unique(dim=0, return_counts=True)
    assert found.tolist() == sorted(steps.action[usable].tolist())
    assert (counts / counts.float().mean()).tolist() == pytest.approx(
        [1] * len(found), abs=0.3 * (times != 8 or next_step)
    )
