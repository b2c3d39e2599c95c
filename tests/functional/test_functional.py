import doctest

import pytest
import torch
from torch import tensor

from rl_lightning import functional as f
from rl_lightning.functional import returns, schedules

NO = torch.zeros(3, dtype=torch.bool)
MIDDLE = tensor([False, True, False])


@pytest.mark.parametrize(("module", "examples"), [(returns, 2), (schedules, 1)])
def test_docstring_examples(module, examples):
    assert doctest.testmod(module)[:2] == (0, examples)


@pytest.mark.parametrize("length", [1, 2, 7, 64, 100])
def test_discounted_sum_equals_the_recurrence(length):
    term, discount = torch.randn(length, 3), torch.rand(length, 3) * (torch.rand(length, 3) > 0.1)
    expected, running = torch.zeros_like(term), 0
    for t in reversed(range(length)):
        expected[t] = running = term[t] + discount[t] * running
    torch.testing.assert_close(f.discounted_sum(term, discount), expected)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        (NO, NO, [5.6875, 6.75, 3.0]),
        (MIDDLE, NO, [4.25, 1, 3]),
        (NO, MIDDLE, [5.5, 6, 3]),
        (MIDDLE, MIDDLE, [4.25, 1, 3]),
    ],
)
def test_advantages_stop_at_either_end_and_only_truncation_bootstraps(terminated, truncated, expected):
    reward, value, next_value = tensor([1.0, 2, 3]), torch.ones(3), tensor([8.0, 10, 2])
    assert f.generalized_advantage(reward, value, next_value, terminated, truncated, 0.5, 0.5).tolist() == expected


def test_td_target():
    assert f.td_target(tensor([-1.0, -1]), tensor([0.98, 0]), tensor([-10.0, -10])).tolist() == pytest.approx(
        [-10.8, -1]
    )


def test_greedy_value_with_masks_and_a_second_chooser():
    q, chooser, mask = tensor([[1.0, 5, 3]]), tensor([[8.0, 9, 0]]), tensor([[True, False, True]])
    assert [f.greedy_value(q, m, c).item() for m in (None, mask) for c in (None, chooser)] == [5, 5, 3, 1]


def test_q_learning_loss_is_a_weighted_huber_loss():
    loss, error = f.q_learning_loss(tensor([[0.0, 1], [2, 0]]), tensor([1, 0]), tensor([1.5, -1]), tensor([1, 0.5]))
    assert (loss.item(), error.tolist()) == ((0.125 + 0.5 * 2.5) / 2, [0.5, -3])


def test_clipping_removes_the_gradient_only_where_the_ratio_gains():
    ratio = tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = f.clipped_surrogate_loss(ratio, tensor([1.0, 1, -1, -1]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)
    assert ratio.grad.tolist() == [0, -0.25, 0.25, 0]


def test_policy_gradient_and_value_losses():
    assert f.policy_gradient_loss(tensor([-1.0, -2]), tensor([3.0, -1])).item() == 0.5
    with pytest.raises(ValueError, match=r"value \[2, 1\], target \[2\]"):
        f.value_loss(torch.zeros(2, 1), torch.zeros(2))


def test_schedules():
    assert [f.scheduled((1, 0.5), progress, 0.5) for progress in (0, 0.25, 1)] == [1, 0.75, 0.5]
    assert f.scheduled((1, 0.5), 0, 0) == 0.5
