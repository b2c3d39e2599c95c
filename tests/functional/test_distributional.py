"""Known answers for the mathematics of QR-DQN, TQC, PQN, noisy layers and discrete SAC."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from rl_lightning import functional as fn
from tests.helpers import assert_same


def test_quantile_loss():
    assert fn.quantile_huber_loss(tensor([[0.0, 1.0]]), tensor([[0.5, 3.0]])).tolist() == [0.90625]


def test_quantile_loss_has_the_gradient_of_its_definition():
    torch.manual_seed(0)
    quantiles, targets = torch.randn(2, 5, 4, requires_grad=True), 2 * torch.randn(5, 3)
    errors = targets[:, None] - quantiles[..., None]
    weights = (tensor([0.125, 0.375, 0.625, 0.875])[:, None] - (errors < 0).float()).abs()
    expected = (weights * F.huber_loss(errors, 0 * errors, reduction="none")).mean(-1).sum(-1)
    found = fn.quantile_huber_loss(quantiles, targets)
    assert_same(found, expected, 1e-6)
    assert_same(*(torch.autograd.grad(each.sum(), quantiles) for each in (found, expected)), 1e-6)


def test_atoms_are_pooled_before_the_highest_are_dropped():
    atoms = tensor([[[3.0, 1, 2]], [[4, 9, 5]]])
    assert fn.lowest_atoms(atoms, 1).tolist() == [[1, 2, 3, 4]]
    assert fn.lowest_atoms(atoms, 0).tolist() == [[1, 2, 3, 4, 5, 9]]


def test_each_atom_gets_its_own_row_s_reward_and_discount():
    assert fn.atom_targets(tensor([1.0, 2]), tensor([0.5, 0]), tensor([[2.0, 4], [6, 8]])).tolist() == [[2, 3], [2, 2]]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(False, False, [5.4325, 5.85, 11]), (False, True, [3.61, 1.8, 11]), (True, True, [2.8, 0, 11])],
)
def test_lambda_returns(terminated, truncated, expected):
    flags = (tensor([False, flag, False]) for flag in (terminated, truncated))
    assert fn.lambda_returns(tensor([1.0, 0, 2]), tensor([4.0, 2, 10]), *flags, 0.9, 0.5).tolist() == pytest.approx(
        expected
    )


def test_factorized_noise():
    weight, bias = fn.factorized_noise(tensor([4.0, -1]), tensor([9.0]))
    assert (weight.tolist(), bias.tolist()) == ([[6, -3]], [3])


def test_soft_value_leaves_out_illegal_actions():
    logits = tensor([[0.25, 0.75, 9]]).log().requires_grad_()
    log_probs = fn.mask_logits(logits, tensor([[True, True, False]])).log_softmax(-1)
    value = fn.soft_value(log_probs, tensor([[1.0, 2, 1e9]]), 0.5)
    assert value.item() == pytest.approx(2.031168)
    assert torch.autograd.grad(value.sum(), logits)[0].isfinite().all()


def test_cloning_loss_is_a_mean_over_all_rows():
    assert fn.cloning_loss(tensor([[1.0, 2], [5, 5]]), torch.zeros(2, 2), tensor([True, False])) == 2.5
