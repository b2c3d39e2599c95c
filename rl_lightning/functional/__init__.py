"""Returns, advantages, losses and schedules as pure functions."""

from rl_lightning.functional.losses import (
    advantage_weights,
    clipped_surrogate_loss,
    cloning_loss,
    conservative_loss,
    expectile_loss,
    factorized_noise,
    greedy_value,
    lowest_atoms,
    mask_logits,
    masked_mean,
    monotonic_mix,
    normalized_value,
    policy_gradient_loss,
    q_learning_loss,
    quantile_huber_loss,
    smoothed_action,
    soft_value,
    standardize,
    value_loss,
    weighted_mean,
)
from rl_lightning.functional.returns import (
    atom_targets,
    clip_return,
    discounted_sum,
    generalized_advantage,
    lambda_returns,
    td_target,
)
from rl_lightning.functional.schedules import Schedule, scheduled

__all__ = ["clipped_surrogate_loss", "policy_gradient_loss", "q_learning_loss", "value_loss"]
__all__ += ["clip_return", "discounted_sum", "generalized_advantage", "greedy_value", "td_target"]
__all__ += ["Schedule", "mask_logits", "scheduled", "standardize", "weighted_mean"]
__all__ += ["cloning_loss", "factorized_noise", "lambda_returns", "lowest_atoms", "quantile_huber_loss", "soft_value"]
__all__ += ["atom_targets", "masked_mean", "monotonic_mix"]
__all__ += ["advantage_weights", "conservative_loss", "expectile_loss", "normalized_value", "smoothed_action"]
