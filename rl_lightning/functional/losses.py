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


def standardize(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Zero mean and unit deviation, over the values whose `mask` is 1. A lone value is left as it is."""
    if mask is None:
        return (values - values.mean()) / (values.std() + 1e-8) if values.numel() > 1 else values
    centred, count = values - masked_mean(values, mask), mask.sum()
    deviation = ((centred.square() * mask).sum() / (count - 1).clamp(min=1)).sqrt()
    return torch.where(count > 1, centred / (deviation + 1e-8), values)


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


def clipped_surrogate_loss(
    ratio: Tensor, advantage: Tensor, clip_range: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """−L^CLIP (Schulman et al., 2017, equation 7), over the entries whose `mask` is 1. All have one shape."""
    same_shape(ratio=ratio, advantage=advantage)
    clipped = torch.clamp(ratio, 1 - clip_range, 1 + clip_range)  # type: ignore[arg-type]
    return -masked_mean(torch.minimum(ratio * advantage, clipped * advantage), mask)


def value_loss(value: Tensor, target: Tensor) -> Tensor:
    """The mean squared error of `value` against `target`, both [batch]."""
    same_shape(value=value, target=target)
    return F.mse_loss(value, target)


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The loss [..., batch] of `quantiles` [..., batch, N] against `targets` [batch, M] (Dabney et al., 2018).

    It is the sum over the quantiles, at the levels (i − ½) / N, and the mean over the targets.
    """
    n = quantiles.shape[-1]
    levels = (torch.arange(n, device=quantiles.device) + 0.5) / n
    errors = targets.detach().unsqueeze(-1) - quantiles.unsqueeze(-2)  # [..., batch, M, N]
    slope = errors.detach().clamp(-1, 1)
    # slope · (error − slope / 2) is the Huber loss, and has its gradient.
    return (torch.where(slope < 0, 1 - levels, levels) * slope * (errors - 0.5 * slope)).mean(-2).sum(-1)


def lowest_atoms(atoms: Tensor, dropped_per_critic: int) -> Tensor:
    """All critics' `atoms` [critics, batch, N] in ascending order, less the highest (Kuznetsov et al., 2020)."""
    pooled = atoms.permute(1, 0, 2).flatten(1).sort(-1).values
    return pooled[:, : pooled.shape[1] - dropped_per_critic * len(atoms)]


def soft_value(log_probs: Tensor, q: Tensor, temperature: Tensor | float) -> Tensor:
    """V = Σ π(a) [Q(a) − α log π(a)], from [batch, actions] to [batch] (Christodoulou, 2019)."""
    same_shape(log_probs=log_probs, q=q)
    probs = log_probs.exp()
    return (probs * q).sum(-1) - temperature * (probs * log_probs).sum(-1)


def cloning_loss(action: Tensor, demonstrated: Tensor, counts: Tensor) -> Tensor:
    """The squared distance of two actions [batch, size], as a mean over all rows. Only those that count add to it."""
    same_shape(action=action, demonstrated=demonstrated)
    return ((action - demonstrated).square().sum(-1) * counts).mean()


def factorized_noise(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Noise for a weight [outputs, inputs] and a bias, from normal draws for each (Fortunato et al., 2018)."""
    inputs, outputs = (draws.sign() * draws.abs().sqrt() for draws in (inputs, outputs))
    return outputs[:, None] * inputs, outputs


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the `values` whose `mask` is 1, such as those of the living agents. It is 0 if there are none.

    >>> masked_mean(torch.tensor([1.0, 3.0, 100.0]), torch.tensor([1.0, 1.0, 0.0]))
    tensor(2.)
    """
    if mask is None:
        return values.mean()
    same_shape(values=values, mask=mask)
    return (values * mask).sum() / mask.sum().clamp(min=1)


def monotonic_mix(q: Tensor, first: Tensor, bias: Tensor, second: Tensor, value: Tensor) -> Tensor:
    """Q_tot = |w₂| · ELU(qᵀ|W₁| + b₁) + V, the mixing network of QMIX (Rashid et al., 2018).

    `q` is [batch, agents], `first` [batch, agents, hidden], `bias` and `second` [batch, hidden], and `value` [batch].
    """
    hidden = F.elu((q.unsqueeze(-1) * first.abs()).sum(-2) + bias)
    return (hidden * second.abs()).sum(-1) + value


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """mean |τ − 1[u < 0]| u², whose minimum lies at the expectile τ (Kostrikov et al., 2022, equation 5)."""
    return (torch.where(error < 0, 1 - expectile, expectile) * error.square()).mean()


def advantage_weights(advantage: Tensor, beta: float, most: float = 100.0) -> Tensor:
    """min(exp(β A), most), without a gradient (Peng et al., 2019)."""
    return (beta * advantage.detach()).exp().clamp(max=most)


def conservative_loss(q: Tensor, action: Tensor, action_mask: Tensor | None = None) -> Tensor:
    """mean [log Σ exp Q(s, ·) − Q(s, a)] over the legal actions (Kumar et al., 2020, equation 4)."""
    return -mask_logits(q, action_mask).log_softmax(-1).gather(-1, action.unsqueeze(-1)).mean()


def normalized_value(q: Tensor, alpha: float) -> Tensor:
    """λ · mean Q, with λ = α / mean |Q| and no gradient through that (Fujimoto and Gu, 2021, equation 5)."""
    return alpha * q.mean() / q.detach().abs().mean().clamp(min=1e-6)


def smoothed_action(action: Tensor, deviation: float, clip: float) -> Tensor:
    """An action from −1 to 1 with clipped Gaussian noise, for a target (Fujimoto et al., 2018, equation 14)."""
    noise = deviation * torch.randn(action.shape, device=action.device)
    return (action + noise.clamp(-clip, clip)).clamp(-1, 1)
