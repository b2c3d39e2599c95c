"""The policy and the loss that behavioural cloning and DAgger share."""

from typing import Literal

from torch import Tensor

from rl_lightning.batch import Batch
from rl_lightning.functional import weighted_mean
from rl_lightning.networks import CategoricalHead, DeterministicHead, GaussianHead, Head, NetworkPolicy
from rl_lightning.networks.actions import Actions, ContinuousActions

ContinuousLoss = Literal["mse", "nll"]


def head_for(actions: Actions, continuous_loss: ContinuousLoss) -> Head:
    if not isinstance(actions, ContinuousActions):
        return CategoricalHead(actions)
    if continuous_loss == "nll":
        return GaussianHead(actions, squash=actions.bounded)
    return DeterministicHead(actions, squash=actions.bounded)


def loss(policy: NetworkPolicy, batch: Batch) -> dict[str, Tensor]:
    """How far the policy is from the expert's action, which the batch holds as `label`."""
    head, outputs, mask = policy.head, policy.outputs(batch.observation), batch.get("action_mask")
    action, weight = head(outputs.detach(), mask), batch.get("weight")
    if isinstance(head, DeterministicHead):
        errors = (head(outputs) - batch.label).square().mean(-1)
    else:
        errors = -head.log_prob_and_entropy(outputs, batch.label, mask)[0]
    if isinstance(head, CategoricalHead):
        right = (action == batch.label).reshape(len(action), -1).all(-1)
        logged = {"train/accuracy": weighted_mean(right.float(), weight)}
    else:
        logged = {"train/action": weighted_mean(action.mean(-1), weight)}
    return {"loss": weighted_mean(errors, weight), "errors": errors, **logged}
