"""Heads give meaning to a network's outputs: they turn them into actions, and into probabilities for the losses.

`choose` acts in NumPy, where a call on a few numbers costs a fraction of what it does in torch. `sample` draws from
the same distribution in torch, for tensor environments.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.batch import Mask, Rng
from rl_lightning.functional import mask_logits
from rl_lightning.networks.actions import Actions, DictActions

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LEAST_DRAW = 1e-10  # a draw of 0 would put a legal action's logit below the illegal ones'


class Head(nn.Module):
    """Reads `size` outputs of a network. Actions are in the library's own form."""

    size: int
    squash = False  # whether its deterministic action passes through tanh

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """The deterministic action."""
        raise NotImplementedError

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        """A sampled action, or without `rng` the deterministic one."""
        raise NotImplementedError

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """A sampled action. A head that has only `choose` acts through NumPy in tensor environments too."""
        raise NotImplementedError

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """log π(action | s) and the entropy of π(· | s), both [batch]."""
        raise NotImplementedError(f"{type(self).__name__} gives no probabilities.")

    def action_std(self, outputs: Tensor) -> Tensor | None:
        """The standard deviations of its Gaussian before any tanh, if it has one."""
        return None


class GreedyHead(Head):
    """One Q-value per action. Sampling takes a random legal action with probability `epsilon`."""

    def __init__(self, actions: Actions, epsilon: float = 0.0) -> None:
        super().__init__()
        self.actions, self.size, self.epsilon = actions.discrete, actions.discrete.width, epsilon

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return mask_logits(outputs, action_mask).argmax(-1)

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        best = (outputs if action_mask is None else np.where(action_mask, outputs, -np.inf)).argmax(-1)
        return best if rng is None else epsilon_random(best, self.epsilon, self.actions, rng, action_mask)

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return epsilon_random_tensor(self(outputs, action_mask), self.epsilon, self.actions, action_mask)


class QuantileHead(GreedyHead):
    """`n_quantiles` of the return for each action. Their mean is the action's Q-value."""

    def __init__(self, actions: Actions, n_quantiles: int, epsilon: float = 0.0) -> None:
        super().__init__(actions, epsilon)
        self.shape, self.size = (self.size, n_quantiles), self.size * n_quantiles

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return super().forward(outputs.unflatten(1, self.shape).mean(-1), action_mask)

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        return super().choose(outputs.reshape(-1, *self.shape).mean(-1), action_mask, rng)

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return epsilon_random_tensor(self(outputs, action_mask), self.epsilon, self.actions, action_mask)


def epsilon_random(
    action: np.ndarray, epsilon: float, actions: Actions, rng: np.random.Generator, action_mask: Mask = None
) -> np.ndarray:
    """Replace each row of `action`, in place, by a random legal action with probability `epsilon`."""
    draws = rng.random(len(action))
    if min(draws.tolist(), default=1) < epsilon:  # for a few rows, quicker than NumPy's comparison
        rows = (draws < epsilon).nonzero()[0]
        action[rows] = actions.random(len(rows), rng, None if action_mask is None else action_mask[rows])
    return action


def epsilon_random_tensor(
    action: Tensor, epsilon: float | Tensor, actions: Actions, action_mask: Tensor | None = None
) -> Tensor:
    """`epsilon_random` in torch, for Discrete or Box actions."""
    discrete = actions.choices is not None
    draws = torch.rand(len(action), 1 + (actions.discrete.width if discrete else action.shape[1]), device=action.device)
    if discrete:
        return torch.where(draws[:, 0] < epsilon, mask_logits(draws[:, 1:], action_mask).argmax(-1), action)
    return torch.where(draws[:, :1] < epsilon, 2 * draws[:, 1:] - 1, action)


class CategoricalHead(Head):
    """Logits of one categorical distribution, or of an independent one for each choice of a multiple action."""

    exists: Tensor | None

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        exists = actions.discrete.exists
        self.shape, self.size = exists.shape, exists.size
        # Choices with fewer options than the widest are padded with logits that are always masked.
        self._exists = None if exists.all() else exists
        self.register_buffer("exists", None if self._exists is None else torch.tensor(self._exists), persistent=False)

    def _logits(self, outputs: Tensor, action_mask: Tensor | None) -> Tensor:
        logits = outputs if len(self.shape) == 1 else outputs.unflatten(-1, self.shape)
        return mask_logits(logits, self.exists if action_mask is None else action_mask)

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self._logits(outputs, action_mask).argmax(-1)

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        logits = outputs if len(self.shape) == 1 else outputs.reshape(-1, *self.shape)
        if rng is not None:
            logits = logits + rng.gumbel(size=logits.shape)  # the largest is then a draw from the softmax
        legal = self._exists if action_mask is None else action_mask
        return (logits if legal is None else np.where(legal, logits, -np.inf)).argmax(-1)

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        uniform = torch.rand(outputs.shape, device=outputs.device).clamp(min=_LEAST_DRAW)
        return self(outputs - (-uniform.log()).log(), action_mask)

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        log_probs = self._logits(outputs, action_mask).log_softmax(-1)
        log_prob = log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return (log_prob, entropy) if len(self.shape) == 1 else (log_prob.sum(-1), entropy.sum(-1))


class GaussianHead(Head):
    """Means of a diagonal Gaussian, whose deviation is learned and does not depend on the state.

    With `squash`, the mean passes through tanh, and the noise does not.
    """

    def __init__(self, actions: Actions, log_std_init: float = 0.0, squash: bool = False) -> None:
        super().__init__()
        self.size, self.squash = actions.continuous.size, squash
        self.log_std = nn.Parameter(torch.full((self.size,), float(log_std_init)))

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return outputs.tanh() if self.squash else outputs

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        mean = np.tanh(outputs) if self.squash else outputs
        if rng is None:
            return mean
        return mean + np.exp(self.log_std.numpy(force=True)) * rng.standard_normal(outputs.shape, np.float32)

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self(outputs) + self.log_std.exp() * torch.randn(outputs.shape, device=outputs.device)

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        normalizer = (self.log_std + _HALF_LOG_2PI).sum()
        log_prob = -0.5 * ((action - self.forward(outputs)) * (-self.log_std).exp()).square().sum(-1) - normalizer
        return log_prob, (normalizer + 0.5 * self.size).expand_as(log_prob)

    def action_std(self, outputs: Tensor) -> Tensor:
        return self.log_std.exp()


class SquashedGaussianHead(Head):
    """Means and log-deviations of a diagonal Gaussian, whose draws pass through tanh."""

    LOG_STD_RANGE = (-20.0, 2.0)
    squash = True

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.size = 2 * actions.continuous.size

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return outputs[:, : self.size // 2].tanh()

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        mean, log_std = outputs[:, : self.size // 2], outputs[:, self.size // 2 :]
        if rng is None:
            return np.tanh(mean)
        return np.tanh(mean + np.exp(log_std.clip(*self.LOG_STD_RANGE)) * rng.standard_normal(mean.shape, np.float32))

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self.rsample(outputs)[0]

    def rsample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """A draw through which gradients flow, and its log-probability (Haarnoja et al., 2018, appendix C)."""
        mean, log_std = outputs.chunk(2, -1)
        return squashed_sample(mean, log_std.clamp(*self.LOG_STD_RANGE))

    def action_std(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.size // 2 :].clamp(*self.LOG_STD_RANGE).exp()


def squashed_sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """tanh of a Gaussian draw, and its log-probability."""
    noise = torch.randn(mean.shape, device=mean.device)
    draw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - draw - F.softplus(-2 * draw))  # log(1 − tanh²), without cancellation
    return draw.tanh(), (-0.5 * noise.square() - log_std - _HALF_LOG_2PI - log_slope).sum(-1)


class DeterministicHead(Head):
    """The action itself, through tanh unless `squash` is off."""

    def __init__(self, actions: Actions, squash: bool = True) -> None:
        super().__init__()
        self.size, self.squash = actions.continuous.size, squash

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return outputs.tanh() if self.squash else outputs

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        return np.tanh(outputs) if self.squash else outputs

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self(outputs)


class DictHead(Head):
    """For Dict and Tuple actions: a categorical head for the discrete entries, beside one for the Box entries.

    The two are independent given the state, so their log-probabilities and entropies add up.
    """

    def __init__(self, actions: DictActions, box_head: Callable[[Actions], Head]) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()
        self._columns: dict[str, tuple[slice, slice]] = {}  # of the outputs, and of the action
        self.size = 0
        if actions.choices is not None:
            self._add("choices", CategoricalHead(actions.choices), slice(actions.n_choices))
        if actions.box is not None:
            self._add("box", head := box_head(actions.box), slice(actions.n_choices, None))
            self.squash = head.squash

    def _add(self, name: str, head: Head, columns: slice) -> None:
        self.parts[name], self._columns[name] = head, (slice(self.size, self.size + head.size), columns)
        self.size += head.size

    def _heads(self) -> list[tuple[Head, slice, slice]]:
        return [(head, *self._columns[name]) for name, head in self.parts.items() if isinstance(head, Head)]

    def split(self, outputs: Tensor, action: Tensor) -> list[tuple[Head, Tensor, Tensor]]:
        """Each head, with its part of the outputs and of the action."""
        return [
            (head, outputs[:, own], action[:, part].long() if isinstance(head, CategoricalHead) else action[:, part])
            for head, own, part in self._heads()
        ]

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return torch.cat([head(outputs[:, own], action_mask).float() for head, own, _ in self._heads()], -1)

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        parts = [head.choose(outputs[:, own], action_mask, rng) for head, own, _ in self._heads()]
        return np.concatenate(parts, -1, dtype=np.float32)

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return torch.cat([head.sample(outputs[:, own], action_mask).float() for head, own, _ in self._heads()], -1)

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        parts = [head.log_prob_and_entropy(own, part, action_mask) for head, own, part in self.split(outputs, action)]
        log_probs, entropies = zip(*parts, strict=True)
        return torch.stack(log_probs).sum(0), torch.stack(entropies).sum(0)

    def action_std(self, outputs: Tensor) -> Tensor | None:
        head, own, _ = self._heads()[-1]  # the Box entries come last
        return head.action_std(outputs[:, own])


def head_for(actions: Actions, box_head: Callable[[Actions], Head]) -> Head:
    """A head for any actions: categorical for discrete ones, and what `box_head` makes for those of a Box."""
    if isinstance(actions, DictActions):
        return DictHead(actions, box_head)
    return box_head(actions) if actions.choices is None else CategoricalHead(actions)
