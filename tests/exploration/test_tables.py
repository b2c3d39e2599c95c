import itertools

import numpy as np
import pytest

from rl_lightning.exploration.acting import NO_ACTION, Behaviour, choose_all
from rl_lightning.exploration.table import Table, key_weights
from rl_lightning.exploration.updates import Rule, learn
from rl_lightning.kernels import new_stream
from tests.exploration.builders import episode, put, visits

TWO = np.array([2])


def learned(table, steps, order=(0,), actions=TWO, bonus=0.0, counts=None):
    counts = counts or Table(table.rows.values.shape[1])
    learn(table.reserve(9), counts.reserve(9), Rule(actions, 0.1, 0.95, bonus), steps, np.array(order), True)
    return table


@pytest.mark.parametrize(("terminated", "value"), [(False, 0.74), (True, 0.55)])
def test_known_update(terminated, value):
    table = put(put(Table(2), 0, (0.5, 0)), 1, (-1, 2))
    assert learned(table, episode([0, 1], 0, 1, terminated))[0] == pytest.approx([value, 0])


def test_the_bonus_counts_the_present_visit():
    counts = put(Table(2), 0, (3, 7))
    assert learned(Table(2), episode([0, 1], terminated=True), bonus=0.05, counts=counts)[0][0] == pytest.approx(0.0025)
    assert list(counts[0]) == [4, 7]


def test_one_backward_pass_carries_value_all_the_way():
    steps = episode([0, 1, 2, 3], 1, [0, 0, 1], terminated=True)
    assert learned(Table(2), steps, (2, 1, 0))[0][1] == pytest.approx(0.1 * 0.095**2)
    assert len(learned(Table(2), steps, (0, 1, 2))) == 1


def test_each_agent_bootstraps_from_its_own_legal_actions():
    steps = visits([[0]], [[1, 2]])._replace(next_action_mask=np.array([[1, 1, 0, 0, 1, 1]], bool))
    steps.next_key[0] = 1
    table = learned(put(Table(6), 1, (-4, -2, 0, 9, 1, 3)), steps, actions=np.array([2, 3]))
    assert table[0] == pytest.approx([0, -0.19, 0, 0, 0, 0.285])


def shares(q, own=(0, 0, 0, 0), previous=NO_ACTION, **settings):
    tables = [put(Table(len(q)), 0, row).rows for row in (q, 0, own[: len(q)], 0)]
    n = 100_000
    actions = np.full((n, 1), previous)
    team = Behaviour(*tables, Rule(np.array([len(q)]), 0.0, 0.0), **settings)
    choose_all(team, np.zeros(n, np.int64), np.zeros((n, 0), bool), actions, new_stream(1))
    return np.bincount(actions[:, 0], minlength=len(q)) / n


@pytest.mark.parametrize(("mixing", "expected"), [(0.25, [1, 0]), (0.5, [0, 1])])
def test_known_mixture(mixing, expected):
    assert list(shares((0, 2), (1, 0), mixing=mixing)) == expected


def test_ties_are_exact_and_broken_uniformly():
    assert shares((1, 0, 1, 1)) == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.006)
    assert list(shares((0, 0, 0, 0), (0, 1e-320, 0, 0), mixing=0.5)) == [0, 1, 0, 0]


def test_epsilon_is_the_chance_of_a_uniform_action():
    assert shares((0, 1, 0, 0), epsilon=0.4) == pytest.approx([0.1, 0.7, 0.1, 0.1], abs=0.006)


def test_an_action_is_repeated_only_among_ties():
    assert shares((1, 1, 0, 0), previous=1, repeat_probability=0.8) == pytest.approx([0.1, 0.9, 0, 0], abs=0.006)
    assert shares((1, 1, 0, 0), previous=2, repeat_probability=0.8) == pytest.approx([0.5, 0.5, 0, 0], abs=0.006)


def test_a_table_agrees_with_a_dictionary_as_it_grows_and_after_saving():
    rng, table, model, copy = np.random.default_rng(0), Table(2), {}, Table(2)
    keys = np.concatenate([rng.integers(-(2**63), 2**63 - 1, 300), np.arange(300) << 40, np.arange(300)])
    for key in rng.choice(keys, 1500):
        model[key] = rng.random(2)
        put(table, key, model[key])
    copy.load_state_dict(table.state_dict())
    table.clear()
    assert (len(copy), len(table)) == (len(model), 0)
    assert all((copy[key] == model.get(key, 0)).all() and not table[key].any() for key in keys)


def test_keys_tell_states_apart_however_many_variables_there_are():
    ranges = (3, 1, 5, 2)
    assert list(np.array([*itertools.product(*map(range, ranges))]) @ key_weights(ranges)) == list(range(30))
    states = np.unique(np.random.default_rng(0).integers(2, size=(20_000, 100)) * (np.arange(100) % 7 == 0), axis=0)
    assert len(set(states @ key_weights([16] * 100))) == len(states)
