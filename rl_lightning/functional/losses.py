"""Losses over batches of values and log-probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Finite, so that probability × log-probability is 0 for an illegal action, where -inf would give NaN.
_ILLEGAL = -1e30


def same_shape(**tensors: Tensor) -> None:
    """Raise unless all tensors have one shape: a guard against broadcasting [batch] with [batch, 1]."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have one shape: {shapes}.")


def weighted_mean(values: Tensor, weight: Tensor | None = None) -> Tensor:
    """The mean of `values` [..., batch], each multiplied by its `weight` [batch]."""
    return values.mean() if weight is None else (values * weight).mean()


def standardize(values: Tensor) -> Tensor:
    """Zero mean and unit deviation. A lone value is left as it is."""
    return (values - values.mean()) / (values.std() + 1e-8) if values.numel() > 1 else values


def mask_logits(logits: Tensor, action_mask: Tensor | None) -> Tensor:
    """Logits or Q-values [..., actions] in which no illegal action can win."""
    return logits if action_mask is None else torch.where(action_mask, logits, _ILLEGAL)


def greedy_value(q: Tensor, action_mask: Tensor | None = None, chooser: Tensor | None = None) -> Tensor:
    """The value [batch] in `q` [batch, actions] of the best legal action.

    With `chooser`, those Q-values pick the action and `q` scores it: double Q-learning (van Hasselt et al., 2016).
    """
    if chooser is None:
        return mask_logits(q, action_mask).amax(-1)
    return q.gather(-1, mask_logits(chooser, action_mask).argmax(-1, keepdim=True)).squeeze(-1)


def q_learning_loss(q: Tensor, action: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The Huber loss of `q` [batch, actions] at `action` [batch] against `target` [batch], and the TD errors."""
    same_shape(action=action, target=target)
    taken = q.gather(-1, action.unsqueeze(-1)).squeeze(-1)
    return weighted_mean(F.smooth_l1_loss(taken, target, reduction="none"), weight), target - taken.detach()


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """−mean(log π(a|s) · A), whose gradient is the policy gradient (Williams, 1992). Both are [batch]."""
    same_shape(log_prob=log_prob, advantage=advantage)
    return -(log_prob * advantage.detach()).mean()


def clipped_surrogate_loss(ratio: Tensor, advantage: Tensor, clip_range: float | Tensor) -> Tensor:
    """−L^CLIP (Schulman et al., 2017, equation 7). `ratio` and `advantage` are [batch]."""
    same_shape(ratio=ratio, advantage=advantage)
    clipped = torch.clamp(ratio, 1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage).mean()


def value_loss(value: Tensor, target: Tensor) -> Tensor:
    """The mean squared error of `value` against `target`, both [batch]."""
    same_shape(value=value, target=target)
    return F.mse_loss(value, target)
