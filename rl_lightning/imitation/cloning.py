"""The policy and the loss that behavioural cloning and DAgger share."""

from typing import Literal

from torch import Tensor

from rl_lightning.batch import Batch
from rl_lightning.functional import weighted_mean
from rl_lightning.networks import CategoricalHead, DeterministicHead, DictHead, GaussianHead, Head, NetworkPolicy, heads
from rl_lightning.networks.actions import Actions

ContinuousLoss = Literal["mse", "nll"]


def head_for(actions: Actions, continuous_loss: ContinuousLoss) -> Head:
    kind = GaussianHead if continuous_loss == "nll" else DeterministicHead
    return heads.head_for(actions, lambda box: kind(box, squash=box.continuous.bounded))


def loss(policy: NetworkPolicy, batch: Batch) -> dict[str, Tensor]:
    """How far the policy is from the expert's action, which the batch holds as `label`."""
    whole, outputs = policy.head, policy.outputs(batch.observation)
    parts = whole.split(outputs, batch.label) if isinstance(whole, DictHead) else [(whole, outputs, batch.label)]
    mask, weight, terms, logged = batch.get("action_mask"), batch.get("weight"), [], {}
    for head, own, label in parts:
        action = head(own.detach(), mask)
        if isinstance(head, DeterministicHead):
            terms.append((head(own) - label).square().mean(-1))
        else:
            terms.append(-head.log_prob_and_entropy(own, label, mask)[0])
        if isinstance(head, CategoricalHead):
            right = (action == label).reshape(len(action), -1).all(-1)
            logged["train/accuracy"] = weighted_mean(right.float(), weight)
        else:
            logged["train/action"] = weighted_mean(action.mean(-1), weight)
    errors = sum(terms[1:], terms[0])
    return {"loss": weighted_mean(errors, weight), "errors": errors, **logged}
