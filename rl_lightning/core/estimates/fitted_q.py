"""Fitted Q evaluation (Le et al., 2019), with a bootstrap over episodes (Hao et al., 2021)."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MEMBERS, WIDTH, BATCH, RATE = 5, 64, 256, 3e-3
_REST = 0.002  # of the value, which the iterations leave out
_MOST_ITERATIONS = 1000


class Steps(NamedTuple):
    """Transitions. Each leads from the row `at` of `state` to the next row."""

    state: np.ndarray
    at: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    episode: np.ndarray


class _Networks:
    """An MLP for each member, run as one. It reads the action; or, for Discrete ones, has an output for each."""

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        self.tensors = []
        for rows, columns in itertools.pairwise([inputs, WIDTH, WIDTH, outputs]):
            for shape in ((MEMBERS, rows, columns), (MEMBERS, 1, columns)):
                self.tensors.append((2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(rows))
        self.tensors[-2].zero_()
        self.tensors[-1].zero_()

    @staticmethod
    def run(tensors: list[Tensor], inputs: Tensor) -> Tensor:
        values = inputs.expand(MEMBERS, -1, -1)
        for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
            values = F.layer_norm(torch.baddbmm(bias, values, weight), (WIDTH,)).relu()
        outputs = torch.baddbmm(tensors[-1], values, tensors[-2])
        # The first is common to all actions, so that one that the log seldom has starts from its state's value.
        return outputs if outputs.shape[-1] == 1 else outputs[..., :1] + outputs[..., 1:]


def _expected(tensors: list[Tensor], state: Tensor, choices: Tensor) -> Tensor:
    """Σ π(a|s) Q(s, a), [members, batch]."""
    if choices.ndim == 2:
        return (_Networks.run(tensors, state) * choices).sum(-1)
    pairs = torch.cat([state[:, None].expand(-1, choices.shape[1], -1), choices], -1)
    return _Networks.run(tensors, pairs.flatten(0, 1)).view(MEMBERS, len(state), -1).mean(-1)


def iterations(gamma: float, longest: int) -> int:
    """How far values must travel. Without a discount, that is twice as far as the longest episode went."""
    far = 2 * longest if gamma == 1 else math.log(_REST) / math.log(max(gamma, _REST))
    return min(max(math.ceil(far), 1), _MOST_ITERATIONS)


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
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return _fit(steps, choices, gamma, weights, asked, updates, torch.Generator().manual_seed(seed))


def _fit(
    steps: Steps,
    given: np.ndarray,
    gamma: float,
    by_episode: np.ndarray,
    asked: np.ndarray,
    updates: int,
    generator: torch.Generator,
) -> np.ndarray:
    length = np.bincount(steps.episode)
    horizon, reward = iterations(gamma, length.max()), steps.reward.astype(np.float64)
    reach = min(horizon, math.inf if gamma == 1 else 1 / (1 - gamma))
    span = min(reach, len(reward) / max(steps.terminated.sum(), 1))  # the steps that a typical return sums
    scale = math.sqrt(np.mean(reward) ** 2 * span**2 + np.var(reward) * span) or 1.0
    lowest, highest = (bound * reach / scale for bound in (min(reward.min(), 0), max(reward.max(), 0)))
    state, choices, at, episode = map(torch.from_numpy, (steps.state, given, steps.at, steps.episode))
    rewards, discount, weights = (
        torch.tensor(x, dtype=torch.float32) for x in (reward / scale, gamma * ~steps.terminated, by_episode)
    )
    discrete, action = choices.ndim == 2, torch.from_numpy(steps.action)
    sizes = (state.shape[1], 1 + choices.shape[1]) if discrete else (state.shape[1] + choices.shape[2], 1)
    target = _Networks(*sizes, generator).tensors
    online = [each.clone().requires_grad_() for each in target]
    optimizer, tau = torch.optim.Adam(online, RATE, fused=True), min(2 * horizon / updates, 1.0)
    for update, rows in enumerate(torch.randint(len(at), (updates, BATCH), generator=generator)):
        now = at[rows]
        with torch.no_grad():
            wanted = (rewards[rows] + discount[rows] * _expected(target, state[now + 1], choices[now + 1])).clamp(
                lowest, highest
            )
        if discrete:
            q = _Networks.run(online, state[now]).gather(-1, action[rows].expand(MEMBERS, -1)[..., None])
        else:
            q = _Networks.run(online, torch.cat([state[now], action[rows].reshape(BATCH, -1).float()], -1))
        optimizer.zero_grad()
        ((q.squeeze(-1) - wanted).square() * weights[:, episode[rows]]).mean().backward()
        optimizer.param_groups[0]["lr"] = RATE * min(2 * (1 - update / updates), 1)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(target, online, tau)
    with torch.no_grad():
        values = [_expected(online, state[rows], choices[rows]) for rows in torch.from_numpy(asked).split(4096)]
    return torch.cat(values, 1).clamp(lowest, highest).double().numpy() * scale
