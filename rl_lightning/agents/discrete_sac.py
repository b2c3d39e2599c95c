"""SAC's losses for Discrete actions (Christodoulou, 2019), which sum over the actions instead of sampling one."""

import torch
from torch import Tensor

from rl_lightning.batch import Batch, Tree
from rl_lightning.functional import mask_logits, soft_value, td_target
from rl_lightning.networks import NetworkPolicy
from rl_lightning.networks.models import QCritics

_ENTROPY_SHARE = 0.89  # of a uniform policy's, which a learned temperature aims at, as in CleanRL


def _log_probs(policy: NetworkPolicy, observation: Tree[Tensor], action_mask: Tensor | None) -> Tensor:
    return mask_logits(policy.network(observation), action_mask).log_softmax(-1)


def critic_terms(
    policy: NetworkPolicy, critics: QCritics, targets: QCritics, temperature: Tensor | float, batch: Batch
) -> tuple[Tensor, Tensor]:
    """The critics' values [critics, batch] of the actions that were taken, and their target [batch]."""
    with torch.no_grad():
        next_observation = policy.preprocess(batch.next_observation)
        log_probs = _log_probs(policy, next_observation, batch.get("next_action_mask"))
        next_value = soft_value(log_probs, targets(next_observation).amin(0), temperature)  # equation 10
    taken = critics.of_actions(policy.preprocess(batch.observation), batch.action)
    return taken, td_target(batch.reward, batch.discount, next_value)


def actor_terms(
    policy: NetworkPolicy, critics: QCritics, temperature: Tensor | float, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """The actor's loss, its mean entropy, and the usual goal for that."""
    observation, action_mask = policy.preprocess(batch.observation), batch.get("action_mask")
    log_probs = _log_probs(policy, observation, action_mask)
    with torch.no_grad():
        q = critics(observation).amin(0)
    legal = torch.ones_like(q) if action_mask is None else action_mask.float()
    loss, entropy = -soft_value(log_probs, q, temperature).mean(), -(log_probs.exp() * log_probs).sum(-1).mean()
    return loss, entropy, _ENTROPY_SHARE * legal.sum(-1).log().mean()  # equation 12
