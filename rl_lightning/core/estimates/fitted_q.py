"""Fitted Q evaluation (Le et al., 2019), with a bootstrap over episodes (Hao et al., 2021).

Q is a share of the range of possible returns, and is fitted by the cross-entropy (Ayoub et al., 2024). The squared
error blurs a value at the end of that range, and the horizon multiplies each such error.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MEMBERS = 5
_WIDTH, _BATCH, _RATE = 64, 256, 1e-3
_REST = 0.002  # of the value, which the iterations leave out
_MOST_ITERATIONS = 1000
_SLACK = 4  # the targets move this many times as far as exact iterations would need
_MOST_GAIN = 4.0


class Steps(NamedTuple):
    """Transitions. Each leads from the row `at` of `state` to the next row."""

    state: np.ndarray
    at: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    episode: np.ndarray


class _Range(NamedTuple):
    """A value is `lowest + width · σ(offset + gain · output)`, so that outputs near 0 and ±1 are the usual ones."""

    lowest: float
    width: float
    offset: float
    gain: float

    @classmethod
    def of(cls, steps: Steps, gamma: float, horizon: int) -> "_Range":
        reward, reach = steps.reward, horizon if gamma == 1 else 1 / (1 - gamma)
        reach = 1 if steps.terminated.all() else reach
        lowest, highest = reach * min(reward.min(), 0), reach * max(reward.max(), 0)
        span = min(reach, len(reward) / max(steps.terminated.sum(), 1))  # the steps that a usual return sums
        spread, width = math.sqrt((reward.mean() * span) ** 2 + reward.var() * span), highest - lowest or 1.0
        usual = (reward.mean() * span - lowest) / width
        usual = min(max(usual, 1e-3), 0.9) if highest else min(max(usual, 0.1), 1 - 1e-3)
        return cls(
            lowest, width, math.log(usual / (1 - usual)), min(spread / (width * usual * (1 - usual)), _MOST_GAIN)
        )


class _Critics:
    """An MLP for each member, run as one. It reads the action; or, for Discrete ones, has an output for each."""

    def __init__(self, tensors: list[Tensor], values: _Range) -> None:
        self.tensors, self._range = tensors, values

    def logits(self, inputs: Tensor) -> Tensor:
        values, tensors = inputs.expand(MEMBERS, -1, -1), self.tensors
        for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
            values = torch.baddbmm(bias, values, weight).relu()
        outputs = torch.baddbmm(tensors[-1], values, tensors[-2])
        # The first is common to all actions, so that one that the log seldom has starts from its state's value.
        outputs = outputs if outputs.shape[-1] == 1 else outputs[..., :1] + outputs[..., 1:]
        return self._range.offset + self._range.gain * outputs

    def taken(self, state: Tensor, action: Tensor, discrete: bool) -> Tensor:
        """The logits [members, batch] of actions."""
        if discrete:
            return self.logits(state).gather(-1, action.expand(MEMBERS, -1)[..., None]).squeeze(-1)
        return self.logits(torch.cat([state, action.reshape(len(state), -1).float()], -1)).squeeze(-1)

    @torch.no_grad()
    def value(self, state: Tensor, choices: Tensor) -> Tensor:
        """Σ π(a|s) Q(s, a), [members, batch]."""
        if choices.ndim == 2:
            share = (self.logits(state).sigmoid() * choices).sum(-1)
        else:
            pairs = torch.cat([state[:, None].expand(-1, choices.shape[1], -1), choices], -1)
            share = self.logits(pairs.flatten(0, 1)).sigmoid().view(MEMBERS, len(state), -1).mean(-1)
        return self._range.lowest + self._range.width * share


def _first_weights(inputs: int, outputs: int, generator: torch.Generator) -> list[Tensor]:
    tensors = [
        (2 * torch.rand(MEMBERS, height, columns, generator=generator) - 1) / math.sqrt(rows)
        for rows, columns in itertools.pairwise([inputs, _WIDTH, _WIDTH, outputs])
        for height in (rows, 1)
    ]
    return [*tensors[:-2], *map(torch.zeros_like, tensors[-2:])]


def iterations(gamma: float, longest: int) -> int:
    """How far values must travel. Without a discount, that is twice as far as the longest episode went."""
    far = 2 * longest if gamma == 1 else math.log(_REST) / math.log(max(gamma, _REST))
    return min(max(math.ceil(far), 1), _MOST_ITERATIONS)


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def fit(
    steps: Steps, choices: np.ndarray, gamma: float, weights: np.ndarray, asked: np.ndarray, updates: int, seed: int
) -> np.ndarray:
    """Regress a fresh Q on r + γ Σ π(a′|s′) Q′(s′, a′), and return each member's V at the rows that are `asked`.

    Args:
        steps: What is learned from.
        choices: The policy's, for each row of `steps.state`.
        gamma: The discount of one step.
        weights: [members, episodes]: how much each episode counts for each member.
        asked: Rows of `steps.state`.
        updates: Gradient steps.
        seed: Of the first weights, and of the batches.
    """
    generator, discrete = torch.Generator().manual_seed(seed), choices.ndim == 2
    values = _Range.of(steps, gamma, horizon := iterations(gamma, np.bincount(steps.episode).max()))
    state, chosen, at, action, episode = map(
        torch.from_numpy, (steps.state, choices, steps.at, steps.action, steps.episode)
    )
    reward, discount, counts = (torch.tensor(x).float() for x in (steps.reward, gamma * ~steps.terminated, weights))
    sizes = (state.shape[1], 1 + chosen.shape[1]) if discrete else (state.shape[1] + chosen.shape[2], 1)
    target = _Critics(_first_weights(*sizes, generator), values)
    online = _Critics([each.clone().requires_grad_() for each in target.tensors], values)
    optimizer = torch.optim.Adam(online.tensors, _RATE, eps=1e-12, fused=True)
    for update, rows in enumerate(torch.randint(len(at), (updates, _BATCH), generator=generator)):
        now = at[rows]
        wanted = reward[rows] + discount[rows] * target.value(state[now + 1], chosen[now + 1])
        share, logits = (
            ((wanted - values.lowest) / values.width).clamp(0, 1),
            online.taken(state[now], action[rows], discrete),
        )
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, share, counts[:, episode[rows]]).backward()
        optimizer.param_groups[0]["lr"] = _RATE * min(2 * (1 - update / updates), 1)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(target.tensors, online.tensors, min(_SLACK * horizon / updates, 1.0))
    found = [online.value(state[rows], chosen[rows]) for rows in torch.from_numpy(asked).split(4096)]
    return torch.cat(found, 1).double().numpy()
