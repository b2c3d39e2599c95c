"""Gaussian heads whose deviation depends on the state: as an output of the network, or through its last features."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import Mask, Rng
from rl_lightning.networks.actions import Actions
from rl_lightning.networks.heads import Head, SquashedGaussianHead, squashed_sample

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LEAST_VARIANCE = 1e-6
_LARGEST_MEAN = 2.0  # before tanh, as in Stable-Baselines3


class _Gaussian(Head):
    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-deviation, both [batch, actions]."""
        raise NotImplementedError

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self.moments(outputs)[0]

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        mean, log_std = self.moments(outputs)
        return mean + log_std.exp() * torch.randn(mean.shape, device=mean.device)

    def log_prob_and_entropy(
        self, outputs: Tensor, action: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        mean, log_std = self.moments(outputs)
        normalizer = (log_std + _HALF_LOG_2PI).sum(-1)
        log_prob = -0.5 * ((action - mean) * (-log_std).exp()).square().sum(-1) - normalizer
        return log_prob, normalizer + 0.5 * mean.shape[-1]

    def action_std(self, outputs: Tensor) -> Tensor:
        return self.moments(outputs)[1].exp()


class StateDependentGaussianHead(_Gaussian):
    """Means, and log-deviations that count from `log_std_init`. With `squash`, only the mean passes through tanh."""

    log_std_init: Tensor

    def __init__(self, actions: Actions, log_std_init: float = 0.0, squash: bool = False) -> None:
        super().__init__()
        self.size, self.squash = 2 * actions.continuous.size, squash
        self.register_buffer("log_std_init", torch.tensor(float(log_std_init)))  # part of what the outputs mean

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, -1)
        log_std = (log_std + self.log_std_init).clamp(*SquashedGaussianHead.LOG_STD_RANGE)
        return mean.tanh() if self.squash else mean, log_std

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        mean, log_std = np.split(outputs, 2, -1)
        mean = np.tanh(mean) if self.squash else mean
        if rng is None:
            return mean
        deviation = np.exp((log_std + self.log_std_init.numpy(force=True)).clip(*SquashedGaussianHead.LOG_STD_RANGE))
        return mean + deviation * rng.standard_normal(mean.shape, np.float32)


class SDEHead(_Gaussian):
    """Generalised state-dependent exploration (Raffin et al., 2021): the noise is φ(s)ᵀE, with Eᵢⱼ ~ N(0, σᵢⱼ²).

    It reads the means, and after them the network's last features φ. While `draws` holds standard normal numbers
    [environments, features, actions], they give E. Otherwise each action gets an E of its own.
    """

    log_std: nn.Parameter
    draws: np.ndarray | None = None

    def __init__(self, actions: Actions, log_std_init: float = 0.0, squash: bool = False) -> None:
        super().__init__()
        self.size, self.log_std_init, self.squash = actions.continuous.size, log_std_init, squash

    def read_features(self, width: int) -> None:
        """Make σ, once the number of features is known."""
        self.log_std = nn.Parameter(torch.full((width, self.size), float(self.log_std_init)))

    def _log_deviation(self, features: Tensor) -> Tensor:
        return 0.5 * ((features.square()[..., None] * (2 * self.log_std).exp()).sum(-2) + _LEAST_VARIANCE).log()

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, features = outputs[:, : self.size], outputs[:, self.size :]
        return mean.tanh() if self.squash else mean, self._log_deviation(features.detach())

    def _noise(self, outputs: np.ndarray, rng: Rng) -> np.ndarray | float:
        if rng is None:
            return 0.0
        deviation = np.exp(self.log_std.numpy(force=True))
        draws = rng.standard_normal((len(outputs), *deviation.shape), np.float32) if self.draws is None else self.draws
        return (outputs[:, None, self.size :] @ (deviation * draws))[:, 0]

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        mean = outputs[:, : self.size]
        return (np.tanh(mean) if self.squash else mean) + self._noise(outputs, rng)


class SquashedSDEHead(SDEHead):
    """For SAC: the noisy action passes through tanh, and the deviation's gradient reaches the features."""

    def __init__(self, actions: Actions, log_std_init: float = -3.0) -> None:
        super().__init__(actions, log_std_init, squash=True)

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, features = outputs[:, : self.size], outputs[:, self.size :]
        return mean.clamp(-_LARGEST_MEAN, _LARGEST_MEAN), self._log_deviation(features)

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return super().forward(outputs).tanh()

    def choose(self, outputs: np.ndarray, action_mask: Mask, rng: Rng) -> np.ndarray:
        return np.tanh(outputs[:, : self.size].clip(-_LARGEST_MEAN, _LARGEST_MEAN) + self._noise(outputs, rng))

    def sample(self, outputs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self.rsample(outputs)[0]

    def rsample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """A draw through which gradients flow, and its log-probability."""
        return squashed_sample(*self.moments(outputs))

    log_prob_and_entropy = Head.log_prob_and_entropy
