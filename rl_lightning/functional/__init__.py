"""Returns, advantages, losses and schedules as pure functions."""

from rl_lightning.functional.losses import (
    clipped_surrogate_loss,
    greedy_value,
    mask_logits,
    policy_gradient_loss,
    q_learning_loss,
    standardize,
    value_loss,
    weighted_mean,
)
from rl_lightning.functional.returns import clip_return, discounted_sum, generalized_advantage, td_target
from rl_lightning.functional.schedules import Schedule, scheduled

__all__ = [
    "Schedule",
    "clip_return",
    "clipped_surrogate_loss",
    "discounted_sum",
    "generalized_advantage",
    "greedy_value",
    "mask_logits",
    "policy_gradient_loss",
    "q_learning_loss",
    "scheduled",
    "standardize",
    "td_target",
    "value_loss",
    "weighted_mean",
]
