import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.memory import Batch, ReplayMemory


def stream(seed, n_envs, depth, side, steps):
    """Steps whose `action` is a serial number, with random episode ends and holes after some of them."""
    rng = np.random.default_rng(seed)
    frame = lambda: rng.integers(0, 256, (n_envs, 1, side, side), np.uint8)  # noqa: E731
    stack, hole = frame().repeat(depth, 1), np.zeros(n_envs, bool)
    for t in range(steps):
        fresh = frame().repeat(depth, 1)
        following = np.where(hole[:, None, None, None], fresh, np.concatenate([stack[:, 1:], frame()], 1))
        terminated, truncated = (rng.random((2, n_envs)) < 0.12) & ~hole
        yield Batch(
            observation={"image": stack},
            action=t * n_envs + np.arange(n_envs),
            reward=rng.random(n_envs, np.float32),
            terminated=terminated,
            truncated=truncated,
            valid=~hole,
            next_observation={"image": following},
        )
        done = terminated | truncated
        hole = done & (rng.random(n_envs) < 0.5)
        stack = np.where((done & ~hole)[:, None, None, None], fresh, following)


@pytest.mark.parametrize(("depth", "side"), [(1, 2), (1, 32), (4, 16)])
@pytest.mark.parametrize("settings", [{}, {"n_steps": 3}, {"n_steps": 20, "prioritized": True}, {"on_device": True}])
@pytest.mark.parametrize("seed", range(3))
def test_samples_match_a_plain_list_through_wrapping_and_saving(seed, settings, depth, side):
    def new():
        memory = ReplayMemory(**settings)
        memory.reserve(12 * n_envs, n_envs, depth)
        memory.device = torch.device("cpu") if memory.on_device else None
        return memory

    n_envs, rng, past = seed + 1, np.random.default_rng(seed), []
    memory = new()
    for step in stream(seed, n_envs, depth, side, 50):
        memory.add(step)
        past.append(step)
        if len(past) % 7 == 0:
            state, memory = memory.state_dict(), new()
            memory.load_state_dict(state)
        assert len(memory) == sum(each.valid.sum() for each in past[-12:])
        batch = memory.sample(8, rng, gamma=0.5)
        for i, serial in enumerate(batch.action):
            t, env = divmod(serial, n_envs)
            assert past[t].valid[env]
            assert t >= len(past) - 12
            reward = 0
            for k, last in enumerate(past[t : t + memory.n_steps]):
                reward += 0.5**k * last.reward[env]
                if last.terminated[env] or last.truncated[env]:
                    break
            assert batch.reward[i] == pytest.approx(reward)
            assert batch.discount[i] == (0 if last.terminated[env] else 0.5 ** (k + 1))
            assert np.array_equal(batch.observation["image"][i], past[t].observation["image"][env])
            assert np.array_equal(batch.next_observation["image"][i], last.next_observation["image"][env])


def test_priorities_set_frequencies_and_weights():
    memory, steps = ReplayMemory(prioritized=True, alpha=0.5, beta=(0, 1)), stream(0, 1, 1, 2, 4)
    memory.reserve(5)
    for _, step in zip(range(3), steps, strict=False):
        memory.add(Batch(step, valid=np.array([True])))
    memory.update_priorities(np.arange(3), np.array([1.0, -4, 16]))
    memory.add(Batch(next(steps), valid=np.array([True])))  # a new transition gets the highest priority so far
    batch = memory.sample(11_000, np.random.default_rng(0), gamma=1, progress=0.5)
    assert np.bincount(batch.slot) == pytest.approx([1000, 2000, 4000, 4000], abs=2)
    assert batch.weight == pytest.approx(np.array([1, 2**-0.5, 0.5, 0.5])[batch.slot], rel=1e-5)


def test_each_atari_frame_is_stored_once():
    memory = ReplayMemory()
    memory.reserve(100_000, frame_stack=4)
    assert 100_000 * 84 * 84 < memory.nbytes(next(stream(0, 1, 4, 84, 1))) < 0.72e9


def test_observations_that_are_no_stack_are_refused():
    memory, step = ReplayMemory(), next(stream(0, 1, 4, 32, 1))
    memory.reserve(10, frame_stack=4)
    step["next_observation"]["image"][0, 0] += 1
    with pytest.raises(rl.SettingError, match="not stacks of 4"):
        memory.add(step)
