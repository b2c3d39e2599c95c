"""Adam, AdamW, RAdam and RMSprop as plain tensor arithmetic over the real optimiser's state, for the compiler to fuse.

What changes between updates (rates, bias corrections) is computed in Python and passed in, so nothing recompiles.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rl_lightning.state import State


class Rule:
    """The update of one parameter group of an optimiser."""

    def __init__(self, optimizer: torch.optim.Optimizer, group: State, moments: list[str]) -> None:
        self.group, self.parameters = group, group["params"]
        self._states = [optimizer.state[parameter] for parameter in self.parameters]
        for parameter, state in zip(self.parameters, self._states, strict=True):
            state.setdefault("step", torch.zeros((), device=parameter.device if group.get("fused") else "cpu"))
            for name in moments:
                state.setdefault(name, torch.zeros_like(parameter))
        self.moments = [[state[name] for name in moments] for state in self._states]
        self.step = int(self._states[0]["step"])

    def numbers(self) -> list[float]:
        """The arguments of `apply` for the current `step`."""
        raise NotImplementedError

    def apply(self, weight: Tensor, gradient: Tensor, moments: list[Tensor], numbers: list[Tensor]) -> None:
        """Change the weight and its moments in place."""
        raise NotImplementedError

    def _decay(self, weight: Tensor, gradient: Tensor, shrink: Tensor) -> Tensor:
        """The gradient under weight decay. The decoupled kind shrinks the weight instead."""
        if self.group["weight_decay"] and self.group["decoupled_weight_decay"]:
            weight.mul_(shrink)
        elif self.group["weight_decay"]:
            gradient = gradient + self.group["weight_decay"] * weight
        return gradient

    def write_back(self) -> None:
        """Tell the real optimiser how many steps were taken."""
        for state in self._states:
            state["step"].fill_(self.step)


class Adam(Rule):
    def __init__(self, optimizer: torch.optim.Optimizer, group: State) -> None:
        super().__init__(optimizer, group, ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]])

    def numbers(self) -> list[float]:
        rate, (first, second), step = self.group["lr"], self.group["betas"], max(self.step, 1)
        shrink = 1 - rate * self.group["weight_decay"]
        return [rate / (1 - first**step), 1 / math.sqrt(1 - second**step), 1 - first, 1 - second, shrink]

    def apply(self, weight: Tensor, gradient: Tensor, moments: list[Tensor], numbers: list[Tensor]) -> None:
        (mean, square, *largest), (size, correction, first, second, shrink) = moments, numbers
        gradient = self._decay(weight, gradient, shrink)
        mean.add_(first * (gradient - mean))
        square.add_(second * (gradient * gradient - square))
        if largest:
            square = largest[0].copy_(torch.maximum(largest[0], square))
        weight.sub_(size * mean / (square.sqrt() * correction + self.group["eps"]))


class RAdam(Rule):
    def __init__(self, optimizer: torch.optim.Optimizer, group: State) -> None:
        super().__init__(optimizer, group, ["exp_avg", "exp_avg_sq"])

    def numbers(self) -> list[float]:
        rate, (first, second), step = self.group["lr"], self.group["betas"], max(self.step, 1)
        size, limit = rate / (1 - first**step), 2 / (1 - second) - 1
        length = limit - 2 * step * second**step / (1 - second**step)  # ρ of Liu et al. (2020)
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length) if length > 5 else 0.0
        adaptive, shrink = size * math.sqrt(ratio * (1 - second**step)), 1 - rate * self.group["weight_decay"]
        return [adaptive, size * (length <= 5), 1 - first, 1 - second, shrink]

    def apply(self, weight: Tensor, gradient: Tensor, moments: list[Tensor], numbers: list[Tensor]) -> None:
        (mean, square), (adaptive, plain, first, second, shrink) = moments, numbers
        gradient = self._decay(weight, gradient, shrink)
        mean.add_(first * (gradient - mean))
        square.add_(second * (gradient * gradient - square))
        weight.sub_(mean * (adaptive / (square.sqrt() + self.group["eps"]) + plain))


class RMSprop(Rule):
    def __init__(self, optimizer: torch.optim.Optimizer, group: State) -> None:
        self._has_momentum = group["momentum"] > 0
        optional = ["grad_avg"] * group["centered"] + ["momentum_buffer"] * self._has_momentum
        super().__init__(optimizer, group, ["square_avg", *optional])

    def numbers(self) -> list[float]:
        return [self.group["lr"], self.group["momentum"]]

    def apply(self, weight: Tensor, gradient: Tensor, moments: list[Tensor], numbers: list[Tensor]) -> None:
        (rate, momentum), share = numbers, 1 - self.group["alpha"]
        if self.group["weight_decay"]:
            gradient = gradient + self.group["weight_decay"] * weight
        variance = moments[0].add_(share * (gradient * gradient - moments[0]))
        if self.group["centered"]:
            variance = variance - moments[1].add_(share * (gradient - moments[1])).square()
        change = gradient / (variance.sqrt() + self.group["eps"])
        weight.sub_(rate * (moments[-1].mul_(momentum).add_(change) if self._has_momentum else change))


RULES: dict[type, Callable] = {torch.optim.Adam: Adam, torch.optim.AdamW: Adam, torch.optim.RMSprop: RMSprop}
RULES[torch.optim.RAdam] = RAdam
