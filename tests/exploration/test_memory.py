import numpy as np
import pytest

from rl_lightning.exploration.memory import EpisodeRing
from rl_lightning.exploration.steps import Steps
from rl_lightning.kernels import new_stream
from tests.exploration.builders import episode


def holding(capacity, *episodes, **options):
    memory = EpisodeRing(capacity)
    memory.add(Steps.join(episodes), **options)
    return memory


def keys(memory, slots):
    return memory.steps.key[slots].tolist()


def test_a_path_crosses_the_rings_end():
    memory = holding(5, episode([1, 2, 3, 9]), episode([4, 5, 6, 7, 9]))
    assert keys(memory, memory.backwards_from(7)) == [7, 6, 5, 4]
    assert keys(memory, memory.backwards_from(3)) == []  # the start of its episode is gone


def test_the_visit_earliest_in_its_episode_is_taken():
    memory = holding(99, episode([1, 2, 3, 7, 9]), episode([1, 4, 7, 5, 7, 9]), episode([1, 6, 6, 6, 7, 9]))
    assert keys(memory, memory.backwards_from(7)) == [7, 4, 1]
    assert keys(memory, memory.backwards_from(0)) == []  # unfilled slots are no visits


def test_unwanted_steps_are_never_drawn_but_keep_paths_whole():
    wanted = np.array([0, 1, 0, 1, 0, 0, 0], bool)
    memory = holding(99, episode([1, 2, 3, 4, 5, 9]), episode([1, 3, 9]), wanted=wanted)
    assert keys(memory, memory.slots()) == keys(memory, memory.backwards_from(4))[::-1] == [1, 2, 3, 4]
    assert set(keys(memory, memory.sample(50, new_stream(0)))) == {2, 4}


def test_only_successes_are_copied():
    memory = holding(99, episode([1, 2, 9], success=True), episode([3, 9], rewards=5), success_copies=5)
    assert keys(memory, memory.slots()) == [1, 2] * 5 + [3]
    memory.clear()
    assert len(memory) == len(memory.sample(3, new_stream(0))) == len(memory.backwards_from(1)) == 0


@pytest.mark.parametrize("replace", [True, False])
def test_draws_are_uniform(replace):
    memory, stream = holding(12, episode(range(20, 26)), episode(range(11))), new_stream(0)
    draws = np.array([keys(memory, memory.sample(4, stream, replace)) for _ in range(2000)])
    assert np.bincount(draws.ravel()) / draws.size == pytest.approx([0.1] * 10, abs=0.015)
    assert all(len(set(draw)) == 4 for draw in draws) != replace
    assert sorted(keys(memory, memory.sample(99, stream, replace=False))) == list(range(10))


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_a_list_of_episodes(seed):
    rng, capacity = np.random.default_rng(seed), 17 + 9 * seed
    memory, model = EpisodeRing(capacity), []
    for _ in range(150):
        states = rng.integers(15, size=rng.integers(2, 22)).tolist()
        memory.add(episode(states))
        model.append(states[:-1][:capacity])
        while sum(map(len, model)) > capacity:
            model.pop(0)
        if rng.random() < 0.1:
            state, memory = memory.state_dict(), EpisodeRing(capacity)
            memory.load_state_dict(state)
        held = [state for states in model for state in states]
        assert keys(memory, memory.slots()) == keys(memory, memory.sample(99, new_stream(0), replace=False)) == held
        for goal in rng.integers(15, size=rng.integers(4)):
            paths = [states[states.index(goal) :: -1] for states in reversed(model) if goal in states]
            assert keys(memory, memory.backwards_from(goal)) == min(paths, key=len, default=[])
