import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning.networks.actions import actions_of
from rl_lightning.rewards import formulas, validation
from rl_lightning.rewards.fakes import Pool
from rl_lightning.rewards.inputs import ActionCode, binary_code, random_actions


def near(value):
    return pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(
    ("d", "transform", "expected"),
    [
        (0.8, "d", 0.8),
        (0.8, "log_d", -0.223144),
        (0.8, "logit", 1.386294),
        (0.8, "neg_log_one_minus_d", 1.609438),
        (0.0, "log_d", -16.118096),
        (1.0, "neg_log_one_minus_d", 16.118096),
    ],
)
def test_transforms(d, transform, expected):
    assert formulas.transformed(torch.tensor(d, dtype=torch.float64), transform).item() == near(expected)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((0.9, 0.8, 0.7), {"das": 0.698260, "hard_update": 0.8, "product": 0.504, 0: 0.9, 2: 0.7}),
        ((0.4, 0.9, 0.9), {"das": 0.000349, "hard_update": 0.135341, "product": 0.324}),
    ],
)
def test_combinations(scores, expected):
    assert {name: formulas.combined(torch.tensor([scores]), name).item() for name in expected} == near(expected)


def test_losses():
    real, fake = torch.tensor([[0.8, 0.5]]).logit(), torch.tensor([[0.4, 0.5]]).logit()
    assert formulas.discriminator_loss(real, fake, "cross_entropy").item() == near(-math.log(0.8 * 0.6 * 0.25))
    assert formulas.discriminator_loss(real, fake, "wasserstein").item() == near(math.log(2 / 3 / 4))
    assert formulas.generator_loss(fake, "cross_entropy").item() == near(-math.log(0.4 * 0.5))
    assert formulas.gaussian_kl(torch.tensor([[2.0, 0.0]]), torch.tensor([[0.0, 1.0]])).item() == near(1 + math.e / 2)
    mixed = formulas.reconstruction_loss(torch.zeros(1, 2), torch.tensor([[1.0, 3.0]]), torch.tensor([True, False]))
    assert mixed.item() == near(math.log(2) + 9)


def test_validation_figures():
    expert, random = np.array([0.9, 0.7, 0.7, 0.3]), np.array([0.1, 0.1, 0.7, 0.95])
    expected = {"auc": 10 / 16, "auc_shuffled": 0.5, "mean_expert": 0.65, "mean_random": 0.4625, "accuracy": 5 / 8}
    expected |= {"precision": 3 / 5, "recall": 3 / 4, "f1": 2 / 3, "js_divergence": 0.655639}
    expected |= {"true_positives": 3, "false_negatives": 1, "false_positives": 2, "true_negatives": 2}
    assert validation.Scores(expert, random, expert).figures() == near(expected)
    assert validation.js_divergence(np.zeros(3), np.ones(2)) == 1


def test_binary_code():
    code = binary_code(300)
    assert code.shape == (300, 9)
    assert (code @ 2 ** np.arange(9)).tolist() == list(range(300))


def test_a_generated_action_is_a_real_actions_code_and_has_a_gradient():
    table = binary_code(5)
    outputs = torch.randn(50, 5, requires_grad=True)
    code = ActionCode(actions_of(spaces.Discrete(5)), table).relax(outputs)
    assert {tuple(row) for row in code.round(decimals=4).tolist()} == {tuple(row) for row in table.tolist()}
    assert torch.autograd.grad(code.sum(), outputs)[0].abs().sum() > 0


def test_a_random_action_is_legal_and_another_one():
    mask = np.array([[1, 0, 1, 0]] * 20 + [[1, 0, 0, 0]], bool)
    drawn = random_actions(actions_of(spaces.Discrete(4)), np.zeros(21, int), np.random.default_rng(0), mask)
    assert drawn.tolist() == [2] * 20 + [0]


def test_the_pool_replays_its_latest_batches():
    pool, rng = Pool(3), np.random.default_rng(0)
    ages = [i - pool.exchange((torch.tensor([i]),), rng)[0].item() for i in range(100)]
    assert set(ages) == {0, 1, 2, 3}
