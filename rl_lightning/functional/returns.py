"""Returns and advantages. Sequences have time as their first dimension."""

import torch
from torch import Tensor

from rl_lightning.functional.losses import same_shape


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """y = r + discount · V(s′), with no gradient. All are [batch]; `discount` is 0 after a termination."""
    same_shape(reward=reward, discount=discount, next_value=next_value)
    return torch.addcmul(reward, discount, next_value.detach())


def atom_targets(reward: Tensor, discount: Tensor, next_atoms: Tensor) -> Tensor:
    """`td_target` for each of `next_atoms` [batch, atoms]."""
    return td_target(reward[:, None].expand_as(next_atoms), discount[:, None].expand_as(next_atoms), next_atoms)


def clip_return(target: Tensor, reward_range: tuple[float, float] | None, gamma: float) -> Tensor:
    """`target`, kept within the returns that rewards in this range can add up to, in episodes of any length.

    >>> clip_return(torch.tensor([1.0, -3.0]), (-1, 0), gamma=0.5)
    tensor([ 0., -2.])
    """
    if reward_range is None:
        return target
    (low, high), horizon = reward_range, 1 / max(1 - gamma, 1e-12)
    return target.clamp(min(low, low * horizon), max(high, high * horizon))


def discounted_sum(term: Tensor, discount: Tensor) -> Tensor:
    """x[t] = term[t] + discount[t] · x[t + 1], with x = 0 past the end. Both are [time, ...].

    >>> discounted_sum(torch.ones(3), torch.full((3,), 0.5))
    tensor([1.7500, 1.5000, 1.0000])
    """
    same_shape(term=term, discount=discount)
    total, discount = term.clone(), discount.clone()
    # Each pass doubles the number of terms that every entry holds, so a loop over time takes log(time) passes.
    span = 1
    while span < len(total):
        earlier = discount[:-span]
        total[:-span].add_(earlier * total[span:])
        earlier.copy_(earlier * discount[span:])
        span *= 2
    return total


def generalized_advantage(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """GAE (Schulman et al., 2016, equation 16). All tensors are [time, ...].

    `next_value` is the value of each step's true next observation. A truncation bootstraps from it; a termination
    does not, and wins when both are set. The sum stops at either.
    """
    same_shape(reward=reward, value=value, next_value=next_value, terminated=terminated, truncated=truncated)
    delta = reward + gamma * next_value * ~terminated - value
    return discounted_sum(delta, gamma * gae_lambda * (~(terminated | truncated)).to(delta.dtype))


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """G[t] = r[t] + γ (λ G[t + 1] + (1 − λ) V(s[t + 1])), as in Peng's Q(λ). All tensors are [time, ...].

    At a truncation and at the last step λ is 0, and after a termination nothing follows.
    """
    same_shape(reward=reward, next_value=next_value, terminated=terminated, truncated=truncated)
    goes_on = ~(terminated | truncated)
    trace = lambda_ * torch.cat([goes_on[:-1], torch.zeros_like(goes_on[-1:])]).to(reward.dtype)
    return discounted_sum(reward + gamma * (1 - trace) * next_value * ~terminated, gamma * trace)
