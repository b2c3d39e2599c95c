"""The layers that networks are made of, and the style in which they are stacked."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_lightning.functional import factorized_noise

_MOST_RESCALING, _MOST_SHIFT = 3.0, 5.0  # r_max and d_max of Ioffe (2017)


@contextmanager
def _switched_on(kind: type, flag: str, networks: tuple[nn.Module, ...]) -> Iterator[None]:
    layers = [vars(layer) for network in networks for layer in network.modules() if isinstance(layer, kind)]
    for attributes in layers:
        attributes[flag] = True
    try:
        yield
    finally:
        for attributes in layers:
            attributes[flag] = False


class NoisyLinear(nn.Linear):
    """A layer with learned, factorised noise on its weights (Fortunato et al., 2018).

    Inside `with_noise`, each call draws new noise. Elsewhere it uses the mean weights.
    """

    noisy = False

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)  # uniform in ±1/√width, as the paper's means are
        self.weight_sigma = nn.Parameter(torch.full((outputs, width), 0.5 / math.sqrt(width)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), 0.5 / math.sqrt(width)))

    def forward(self, input: Tensor) -> Tensor:
        if not self.noisy:
            return super().forward(input)
        draws = torch.randn(self.in_features + self.out_features, device=input.device)
        on_weight, on_bias = factorized_noise(draws[: self.in_features], draws[self.in_features :])
        return F.linear(input, self.weight + self.weight_sigma * on_weight, self.bias + self.bias_sigma * on_bias)


def with_noise(*networks: nn.Module) -> AbstractContextManager[None]:
    """Let the networks' noisy layers draw noise."""
    return _switched_on(NoisyLinear, "noisy", networks)


class Dueling(nn.Linear):
    """An output layer with Q = V + A − mean(A) (Wang et al., 2016, equation 9), for each of an action's `atoms`."""

    def __init__(self, width: int, n_actions: int, atoms: int = 1) -> None:
        super().__init__(width, (n_actions + 1) * atoms)
        self.atoms = atoms

    def forward(self, input: Tensor) -> Tensor:
        outputs = super().forward(input).float()
        if self.atoms > 1:
            outputs = outputs.unflatten(1, (-1, self.atoms))
        value, advantage = outputs[:, :1], outputs[:, 1:]
        return (value + advantage - advantage.mean(1, keepdim=True)).flatten(1)


class NoisyDueling(Dueling, NoisyLinear):
    """Both at once."""


class WithInputs(nn.Linear):
    """An output layer that appends its inputs to its outputs, for a head that reads the last features."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([super().forward(input).float(), input.float()], -1)


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017), which for its first `warmup_steps` batches is plain batch normalisation.

    Inside `with_batch_statistics`, it learns from each batch. Elsewhere it uses its running statistics.
    """

    running_mean: Tensor
    running_var: Tensor
    steps: Tensor
    learning = False

    def __init__(self, width: int, momentum: float = 0.01, eps: float = 1e-3, warmup_steps: int = 100_000) -> None:
        super().__init__()
        self.momentum, self.eps, self.warmup_steps = momentum, eps, warmup_steps
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, input: Tensor) -> Tensor:
        input, running_scale = input.float(), (self.running_var + self.eps).rsqrt()
        if not self.learning:
            return (input - self.running_mean) * (running_scale * self.weight) + self.bias
        mean = input.mean(0)
        centred = input - mean
        variance = centred.square().mean(0)
        scale = (variance + self.eps).rsqrt()
        with torch.no_grad():
            warm = self.steps >= self.warmup_steps
            r = torch.where(warm, (running_scale / scale).clamp(1 / _MOST_RESCALING, _MOST_RESCALING), 1.0)
            d = torch.where(warm, ((mean - self.running_mean) * running_scale).clamp(-_MOST_SHIFT, _MOST_SHIFT), 0.0)
            self.running_mean += self.momentum * (mean - self.running_mean)
            self.running_var += self.momentum * (variance - self.running_var)
            self.steps += 1
        return centred * (scale * r * self.weight) + (d * self.weight + self.bias)


def with_batch_statistics(*networks: nn.Module) -> AbstractContextManager[None]:
    """Let the networks' `BatchRenorm` layers normalise by the batch, and learn from it."""
    return _switched_on(BatchRenorm, "learning", networks)


@dataclass(frozen=True)
class LayerStyle:
    """What a stack of layers has besides linear layers and activations."""

    layer_norm: bool = False  # before each activation
    noisy: bool = False
    input_norm: Callable[[int], nn.Module] | None = None  # built from a width, and put before each linear layer

    def linear(self, width: int, outputs: int) -> nn.Linear:
        return NoisyLinear(width, outputs) if self.noisy else nn.Linear(width, outputs)

    def before(self, width: int) -> list[nn.Module]:
        return [] if self.input_norm is None else [self.input_norm(width)]

    def hidden(self, width: int, outputs: int, activation: type[nn.Module]) -> list[nn.Module]:
        normed = [nn.LayerNorm(outputs)] * self.layer_norm
        return [*self.before(width), self.linear(width, outputs), *normed, activation()]


PLAIN = LayerStyle()
