"""Features, optimal values and policy values against known answers, and against brute force."""

import copy
import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest

import rl_lightning as rl
from rl_lightning import metareasoning as meta
from rl_lightning.envs import BanditEnv, MouselabEnv, StoppingEnv

near = functools.partial(pytest.approx, abs=1e-6)
OPTIMA = {
    "binary-2": {0: 1.1875, 2**-7: 1.165039, 2**-5: 1.097656, 0.125: 0.828125, 0.25: 0.5, 0.5: 0, 1: 0},
    "binary-3": {0: 1.950439, 2**-7: 1.911022, 0.0625: 1.635101, 0.125: 1.319763, 0.5: 0, 1: 0},
    "small": {0.1: 1.642187, 0.3: 0.974902},
    "skew": {0.1: 12.530909, 0.5: 10.454978},
    "312-const": {0: 15.311847, 0.5: 11.885732, 1: 8.879118, 2: 4.655123, 4: 0},
    "312-inc": {0.25: 43.732153, 1: 39.965302, 2: 36.533936},
    "312-dec": {0.25: 33.392277, 1: 30.139557, 2: 27.1875},
}


@pytest.mark.parametrize("preset", OPTIMA)
def test_optimal_values(preset):
    assert {cost: meta.solve(MouselabEnv(preset, cost)).value for cost in OPTIMA[preset]} == near(OPTIMA[preset])


@pytest.mark.slow
def test_nothing_is_worth_a_click_on_constant_low():
    assert meta.solve(MouselabEnv("constant_low")).value == near(0)


@pytest.mark.parametrize(
    ("preset", "revealed", "click", "expected"),
    [
        ("binary-2", {}, 1, (0.5, 0.75, 1.1875, 0)),
        ("312-const", {}, 1, (3.75, 7.8125, 15.311847, 0)),
        ("312-const", {}, 3, (3.75, 6.875, 15.311847, 0)),
        ("312-const", {1: 10, 3: -5, 5: 5}, 2, (1.25, 3.125, 8.127327, 10)),
        ("312-const", {1: 10, 3: -5, 5: 5}, 7, (1.25, 3.125, 8.127327, 10)),
        ("312-const", {1: 10, 3: -5, 5: 5}, 13, (0, 0, 0, 10)),
        ("312-inc", {3: 24, 7: -48}, 1, (0, 6, 18.405762, 24)),
        ("312-inc", {3: 24, 7: -48}, 4, (6, 6, 18.405762, 24)),
        ("constant_high", {}, 1, (8.266475, 19.419185, 44.206388, 0)),
        ("constant_high", {}, 3, (8.266475, 16.592982, 44.206388, 0)),
        ("constant_high", {1: 24, 3: -8, 5: 8}, 4, (4.266475, 6.652354, 23.598466, 24)),
        ("increasing", {3: 24}, 1, (0, 0.876789, 6.66309, 24)),
        ("decreasing", {1: 8, 5: 8}, 2, (4.133238, 5.878815, 16.434186, 8)),
        ("skew", {1: 7, 5: 12}, 2, (1.375, 1.375, 2.886133, 13.5)),
        ("skew", {1: 7, 5: 12}, 7, (0, 0.721875, 2.886133, 13.5)),
        ("small", {1: -1, 4: -2}, 2, (0.75, 0.75, 1.21875, -1)),
        ("constant_low", {}, 1, (0.413324, 0.970959, 2.210319, 0)),
    ],
)
def test_features(preset, revealed, click, expected):
    found = meta.features(gym.make("rl_lightning/Mouselab-v0", preset=preset), revealed, click)
    assert (found.voi_myopic, found.vpi_action, found.vpi_full, found.stop_value) == near(expected)


def test_optimal_q():
    q = meta.solve(MouselabEnv("small", 0.1)).q({1: -1, 4: -2})
    assert q == near({2: 0, 3: 0, 5: -0.075, 6: -0.075, 7: -1})
    q = copy.deepcopy(meta.solve(MouselabEnv("312-const"))).q({1: 10, 3: -5, 5: 5, 6: 5, 9: -10, 10: -10, 11: 5})
    assert q == near({2: 15.046875, 4: 15.03125, 7: 14.875, 8: 14.875, 12: 14.046875, 13: 10})


@pytest.mark.parametrize(
    ("preset", "cost", "weights", "value"),
    [
        ("312-const", 1, (0.5, 0.3, 0.2, 3), 7.621750),
        ("312-const", 1, (1, 0, 0, 1), 8.112647),
        ("312-const", 1, (0.226, 0.774, 0, 1.203), 8.658630),
        ("312-dec", 1, (1, 0, 0, 1), 30.125),
        ("binary-3", 0.125, (0.399, 0.378, 0.223, 1), 1.271179),
    ],
)
def test_values_of_bmps_policies(preset, cost, weights, value):
    env = MouselabEnv(preset, cost)
    assert meta.exact_value(env, meta.BMPSPolicy(env, weights)) == near(value)


@pytest.mark.parametrize(
    ("cost", "optimal", "greedy"),
    [(0.001, 0.470308, 0.332333), (0.01, 0.404947, 0.323333), (0.05, 0.283333, 0.283333), (0.1, 0.233333, 0.233333)],
)
def test_stopping(cost, optimal, greedy):
    env = StoppingEnv(cost)
    assert meta.solve(env).value == near(optimal)
    assert meta.exact_value(env, meta.MetaGreedyPolicy(env)) == near(greedy)
    assert meta.exact_value(env, meta.BlinkeredPolicy(env)) == near(optimal)  # with one arm, it overlooks nothing
    assert meta.features(env, (1, 1), 0) == near((1 / 3, 0.5, 0.5, 0))


@pytest.mark.parametrize(("arms", "optima"), [(2, (0.641490, 0.591457, 0.5)), (3, (0.712354, 0.642023, 0.5))])
def test_bandit_optima(arms, optima):
    assert [meta.solve(BanditEnv(arms, cost)).value for cost in (0.001, 0.01, 0.1)] == near(optima)


def test_bandit_features():
    assert meta.features(BanditEnv(3), [(1, 1)] * 3, 0) == near((0.083333, 0.125, 0.25, 0.5))
    assert meta.features(BanditEnv(3), [(3, 1), (2, 2), (1, 3)], 1) == near((0, 0.013672, 0.039286, 0.75))


def test_full_deliberation_pays_for_every_computation():
    env = MouselabEnv("binary-2", 0.25)
    assert meta.exact_value(env, meta.FullDeliberationPolicy(env)) == near(1.1875 - 6 * 0.25)
    env = BanditEnv(2, 0.01, max_samples=2)  # one sample of each arm: 2/3 unless both fail
    assert meta.exact_value(env, meta.FullDeliberationPolicy(env)) == near(0.75 * 2 / 3 + 0.25 / 3 - 0.02)


class BruteForce:
    """The definitions, with no cleverness."""

    def __init__(self, branching, priors, cost):
        self.priors, self.paths, self.cost = [[(0, 1)]], [], cost

        def grow(path):
            if len(path) > len(branching):
                self.paths.append(path)
            for _ in range((*branching, 0)[len(path) - 1]):
                self.priors.append(priors[len(path) - 1])
                grow([*path, len(self.priors) - 1])

        grow([0])
        self.value = functools.cache(self.value)

    def stop(self, revealed):
        means = [revealed.get(i, sum(v * p for v, p in prior)) for i, prior in enumerate(self.priors)]
        return max(sum(means[i] for i in path) for path in self.paths)

    def gain(self, revealed, nodes):
        hidden, total = [i for i in nodes if i not in revealed], 0
        for draw in itertools.product(*(self.priors[i] for i in hidden)):
            values, chances = zip(*draw, strict=True)
            total += np.prod(chances) * self.stop(revealed | dict(zip(hidden, values, strict=True)))
        return total - self.stop(revealed)

    def q(self, revealed, click, blinkered=False):
        later = (
            self.value(frozenset((revealed | {click: v}).items()), blinkered and click) for v, _ in self.priors[click]
        )
        return np.dot(list(later), [p for _, p in self.priors[click]]) - self.cost

    def value(self, items, below):
        allowed = {i for path in self.paths if below in path for i in path if i > below} - dict(items).keys()
        return max([self.stop(dict(items)), *(self.q(dict(items), i, bool(below)) for i in allowed)])


@pytest.mark.parametrize("branching", [[1], [5], [1, 1, 1], [1, 2, 2], [2, 1, 1], [2, 2], [3, 1], [1, 4]])
def test_any_tree_agrees_with_brute_force(branching):
    rng = np.random.default_rng(branching)
    priors = [list(zip(rng.normal(size=k), rng.dirichlet([2] * k), strict=True)) for k in rng.integers(2, 4, 3)]
    priors = priors[: len(branching)]
    env, brute = MouselabEnv(cost=0.03, branching=branching, priors=priors), BruteForce(branching, priors, 0.03)
    solution, everything = meta.solve(env), range(1, len(brute.priors))
    assert meta.exact_value(env, solution.policy) == near(solution.value)
    for share in (0, 0.3, 0.6):
        revealed = {i: brute.priors[i][rng.integers(2)][0] for i in everything if rng.random() < share}
        clicks = [i for i in everything if i not in revealed]
        assert solution.q(revealed) == near(
            {i: brute.q(revealed, i) for i in clicks} | {len(brute.priors): brute.stop(revealed)}
        )
        blinkered = meta.BlinkeredPolicy(env).scores(env.problem.belief(revealed)[None])[0]
        for i in clicks:
            related = {j for path in brute.paths if i in path for j in path}
            gains = [brute.gain(revealed, nodes) for nodes in ([i], related, everything)]
            assert meta.features(env, revealed, i) == near((*gains, brute.stop(revealed)))
            assert blinkered[i] == near(brute.q(revealed, i, blinkered=True))


def test_features_of_a_tree_too_large_to_remember():
    found = meta.features(MouselabEnv("binary-6"), {1: 1}, 64)
    assert (found.voi_myopic, found.stop_value) == near((0, 1))
    assert 0 < found.vpi_action < found.vpi_full < 5


@pytest.mark.parametrize(
    ("env", "limit"), [(MouselabEnv("binary-6"), {}), (MouselabEnv("312-const"), {"max_beliefs": 20_000})]
)
def test_a_solve_stops_at_its_limit(env, limit):
    with pytest.raises(rl.SettingError, match="Raise max_beliefs"):
        meta.solve(env, **limit)


@pytest.mark.parametrize(
    ("revealed", "click", "message"),
    [({1: 7}, 2, "one of -10, -5, 5, 10"), ({13: 5}, 2, "from 1 to 12"), ({1: 5}, 1, "click"), ({}, 0, "click")],
)
def test_bad_beliefs_and_clicks(revealed, click, message):
    with pytest.raises(rl.SettingError, match=message):
        meta.features(MouselabEnv("312-const"), revealed, click)
