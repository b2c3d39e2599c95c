"""The policy and the loss that behavioural cloning and DAgger share."""

from typing import Any, Literal

from gymnasium import spaces
from torch import Tensor

from rl_lightning.batch import Batch
from rl_lightning.core.bases.agent import EnvChoice
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.functional import Schedule, weighted_mean
from rl_lightning.networks import CategoricalHead, DeterministicHead, GaussianHead, Head


class Cloning(GradientAgent):
    """Fits a policy to the expert's action, which batches hold as `label`."""

    default_net_arch = [128, 128]
    learns_from_rewards = False

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        learning_rate: Schedule = 1e-3,
        continuous_loss: Literal["mse", "nll"] = "mse",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            learning_rate: A number, or [start, end] over the budget.
            continuous_loss: For Box actions, the squared error or a diagonal Gaussian's negative log-likelihood.
                Discrete ones always take the cross-entropy over the legal actions.
        """
        super().__init__(env, learning_rate=learning_rate, **kwargs)
        self.continuous_loss = continuous_loss

    def build(self) -> None:
        head: Head
        if not isinstance(self.action_space, spaces.Box):
            head = CategoricalHead(self.actions)
        elif self.continuous_loss == "nll":
            head = GaussianHead(self.actions, squash=self.actions.bounded)
        else:
            head = DeterministicHead(self.actions, squash=self.actions.bounded)
        self.policy = self.make_policy(head)
        self.update = self.make_updater("imitation", self.loss, self.policy)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        head, outputs, mask = self.policy.head, self.policy.outputs(batch.observation), batch.get("action_mask")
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

    def learn_from(self, batch: Batch) -> Tensor:
        return self.update(batch)["errors"]
