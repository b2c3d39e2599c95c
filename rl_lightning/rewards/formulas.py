"""The equations of learned rewards, as pure functions over tensors. D is the probability that a pair is an expert's."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Transform = Literal["d", "log_d", "logit", "neg_log_one_minus_d"]
Combination = Literal["das", "hard_update", "product"] | int
AdversarialLoss = Literal["cross_entropy", "wasserstein"]

TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "d": lambda d: d,
    "log_d": torch.log,
    "logit": torch.logit,
    "neg_log_one_minus_d": lambda d: -torch.log1p(-d),
}
COMBINATIONS: tuple[Combination, ...] = ("das", "hard_update", "product")
_LEAST_D = 1e-7
_GATE_SLOPES = {"das": 20.0, "hard_update": 50.0}


def probability(logits: Tensor) -> Tensor:
    """D, on the CPU and in float64, since float32 cannot tell 1 − 1e-7 from its neighbours."""
    return logits.cpu().double().sigmoid()


def transformed(d: Tensor, transform: str) -> Tensor:
    """The reward for D, which is first clamped to [1e-7, 1 − 1e-7]."""
    return TRANSFORMS[transform](d.clamp(_LEAST_D, 1 - _LEAST_D))


def combined(scores: Tensor, combination: Combination) -> Tensor:
    """D [batch] from each level's score [batch, levels], coarsest first (Hou et al., 2021).

    In "das" and "hard_update", a level earns credit only as far as the one above it looks right.
    """
    if isinstance(combination, int):
        return scores[:, combination]
    if combination == "product":
        return scores.prod(-1)
    credits = [scores[:, 0]]
    for score in scores.unbind(-1)[1:]:
        credits.append(score * torch.sigmoid(_GATE_SLOPES[combination] * (credits[-1] - 0.5)))
    return credits[-1] if combination == "das" else torch.stack(credits).mean(0)


def shaped(g: Tensor, h: Tensor, next_h: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """f = g(s, a) + γ h(s′) − h(s), with h = 0 after an end (Fu et al., 2018, equation 4)."""
    return g + gamma * next_h * ~terminated - h


def discriminator_loss(real: Tensor, fake: Tensor, loss: AdversarialLoss) -> Tensor:
    """−log D(real) − log(1 − D(fake)), or the Wasserstein critic's loss, from logits [batch] or [batch, levels].

    It is a mean over the batch, and a sum over the levels.
    """
    each = fake - real if loss == "wasserstein" else F.softplus(-real) + F.softplus(fake)
    return each.mean(0).sum()


def generator_loss(fake: Tensor, loss: AdversarialLoss) -> Tensor:
    """−log D(fake), or minus the Wasserstein critic's score."""
    return (-fake if loss == "wasserstein" else F.softplus(-fake)).mean(0).sum()


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(0, I)), [batch]."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1)


def reconstruction_loss(outputs: Tensor, state: Tensor, binary: Tensor) -> Tensor:
    """The cross-entropy of the `binary` entries plus the squared error of the others, [batch]."""
    return torch.where(binary, F.softplus(outputs) - outputs * state, (outputs - state).square()).sum(-1)


def preference(left: Tensor, right: Tensor, error_rate: float = 0.0) -> Tensor:
    """P(left is preferred), from two segments' summed rewards (Christiano et al., 2017, equation 1).

    A share `error_rate` of the answers is taken to be random.
    """
    return (1 - error_rate) * torch.sigmoid(left - right) + error_rate / 2


def preference_loss(left: Tensor, right: Tensor, label: Tensor, error_rate: float = 0.0) -> Tensor:
    """The mean cross-entropy. `label` is 1 where left was preferred, 0 where right was, and ½ for a tie."""
    if not error_rate:
        return (label * F.softplus(right - left) + (1 - label) * F.softplus(left - right)).mean()
    chance = preference(left, right, error_rate)
    return -(label * chance.log() + (1 - label) * (1 - chance).log()).mean()
