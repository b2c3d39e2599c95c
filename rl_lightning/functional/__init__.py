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

__all__ = ["clipped_surrogate_loss", "policy_gradient_loss", "q_learning_loss", "value_loss"]
__all__ += ["clip_return", "discounted_sum", "generalized_advantage", "greedy_value", "td_target"]
__all__ += ["Schedule", "mask_logits", "scheduled", "standardize", "weighted_mean"]
