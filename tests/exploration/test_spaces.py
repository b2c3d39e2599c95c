from collections import Counter

import numpy as np
import pytest

import rl_lightning as rl
from rl_lightning.exploration.counters import Counters
from rl_lightning.exploration.memory import EpisodeRing
from rl_lightning.exploration.selection import Selection, first_spaces, probabilities
from rl_lightning.exploration.variables import Variables
from rl_lightning.kernels import new_stream
from tests.exploration.builders import visits


def counted(ranges, actions, spaces, steps=None, **options):
    counters = Counters(np.array(ranges), np.array(actions), **options)
    counters.add_spaces(spaces)
    if steps is not None:
        counters.count(steps, np.arange(len(steps.time)))
    return counters


def test_known_entropies():
    counters = counted([2], [2], [(0,)], visits([[0], [0], [0], [1]], [[0], [0], [1], [0]]))
    assert counters.entropy(0) == pytest.approx(0.75)
    assert counters.entropy(0, range_free=True) == pytest.approx(0.946395, abs=1e-6)


@pytest.mark.parametrize("range_free", [False, True])
def test_an_empty_counter_scores_one_and_a_single_cell_zero(range_free):
    assert counted([2], [2], [(0,)]).entropy(0, range_free) == 1
    assert counted([2], [2], [(0,)], visits([[1]] * 3, [[0]] * 3)).entropy(0, range_free) == 0


@pytest.mark.parametrize("count_actions", [True, False])
def test_running_entropies_agree_with_the_definition(count_actions):
    rng, ranges, spaces = np.random.default_rng(0), np.array([2, 9, 30]), [(0,), (1,), (0, 2), (0, 1, 2)]
    states, actions = (rng.random((70_000, 3)) ** 3 * ranges).astype(int), rng.integers([2, 3], size=(70_000, 2))
    counters = counted(ranges, [2, 3], spaces, visits(states, actions), count_actions=count_actions)
    for k, space in enumerate(spaces):
        cells = np.hstack([states[:, space], actions * count_actions]) @ 32 ** np.arange(len(space) + 2)
        p = np.unique(cells, return_counts=True)[1] / len(states)
        possible = ranges[list(space)].prod() * (6 if count_actions else 1)
        assert counters.entropy(k) == pytest.approx(-(p * np.log(p)).sum() / np.log(possible))


def test_known_probabilities():
    assert probabilities((0.5, 0.52), (0, 1), 50, 0) == pytest.approx([0.731059, 0.268941], abs=1e-6)
    assert probabilities((0.5, 0.52), (0, 1), 50, 1) == pytest.approx([0.880797, 0.119203], abs=1e-6)
    assert list(probabilities((0.5, 0.6), (0, 0), 1e6, 0)) == [1, 0]


def goals(counters, steps):
    stream, slots = new_stream(0), np.arange(len(steps.time))
    draws = [counters.rarest(0, steps, slots, stream) for _ in range(900)]
    return {goal: n / 900 for goal, n in Counter((slot, *action) for slot, action in draws).items()}


def test_the_goal_is_a_uniform_draw_among_the_rarest_legal_pairs_tried_or_not():
    tried = [[0, 0], [0, 1], [1, 0], [1, 1], [0, 0], [0, 1], [1, 1]]
    counters = counted([2, 5], [2, 2], [(0,)], visits([[0, 0]] * 4 + [[1, 0]] * 3, tried))
    candidates = visits([[0, 4], [1, 2], [1, 3]], tried[:3])
    assert goals(counters, candidates) == pytest.approx({(1, 1, 0): 0.5, (2, 1, 0): 0.5}, abs=0.06)
    masked = candidates._replace(action_mask=np.array([[1, 0, 0, 1]] * 3, bool))
    assert goals(counters, masked) == pytest.approx({(slot, 0, 1): 1 / 3 for slot in range(3)}, abs=0.06)


def test_without_actions_in_the_counts_the_goals_action_is_random():
    steps = visits([[0], [0], [1]], [[0], [1], [0]])
    counters = counted([2], [3], [(0,)], steps, count_actions=False)
    assert goals(counters, steps) == pytest.approx({(2, action): 1 / 3 for action in range(3)}, abs=0.06)


def selection(kind="tree", n=5, **options):
    """Over `n` variables, of which the first is the least spread."""
    rng, memory = np.random.default_rng(0), EpisodeRing(999)
    steps = visits(rng.integers([2] + [4] * (n - 1), size=(500, n)), [[0]] * 500)
    chooser = Selection(counted([4] * n, [1], []), kind, **options)
    chooser.start(Variables.of({}, n))
    memory.add(steps)
    chooser.counters.count(steps, np.arange(500))
    return chooser, memory


def test_the_tree_gains_the_winners_extensions_filled_from_replay():
    tree, memory = selection(lowest=True)
    tree.choose(memory, new_stream(0))
    assert (tree.chosen, tree.counters.spaces[5:]) == (0, [(0, 1), (0, 2), (0, 3), (0, 4)])
    assert tree.scores[5:] == [0] * 4
    assert [tree.entropy(k) for k in range(5, 9)] == pytest.approx([0.75] * 4, abs=0.01)
    tree.choose(memory, new_stream(0))
    assert len(tree.counters.spaces) == 9


def test_ten_spaces_compete_at_a_time_but_all_go_on_counting():
    tree, memory = selection(n=12, max_level=0)
    tree.choose(memory, new_stream(0))
    assert [score > 0 for score in tree.scores] == [True] * 10 + [False] * 2
    tree.counters.count(visits([[0] * 12] * 9999, [[0]] * 9999), np.arange(9999))
    assert max(map(tree.entropy, range(12))) < 0.2


@pytest.mark.parametrize(
    ("penalty", "lowest", "share"), [(0, False, 0.731), (2, False, 0.269), (0, True, 1), (2, True, 0)]
)
def test_the_level_penalty_favours_small_spaces(penalty, lowest, share):
    chooser, memory = selection([(1,), (0, 1)], inverse_temperature=4, level_penalty=penalty, lowest=lowest)
    stream = new_stream(0)
    for _ in range(1000):
        chooser.choose(memory, stream)
    assert chooser.wins[1] / 1000 == pytest.approx(share, abs=0.04)


def test_fixed_sets_of_spaces():
    variables, singles = Variables.of(rl.envs.PushBoxEnv.metadata, 6), [(i,) for i in range(6)]
    groups = [(0, 1), (2, 3), (4, 5), (0, 1, 2, 3), (0, 1, 4, 5), (2, 3, 4, 5), (0, 1, 2, 3, 4, 5)]
    assert first_spaces("levels", variables) == singles + groups
    assert first_spaces("full", variables) == groups[-1:]
    assert first_spaces("tree", variables) == singles
    assert len(set(first_spaces("pairs", variables))) == 6 + 15
    assert first_spaces([(5, 4), (4, 5), (1,)], variables) == [(4, 5), (1,)]
