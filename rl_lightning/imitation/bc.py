"""Behavioural cloning (Pomerleau, 1991)."""

from typing import Any

from gymnasium import spaces
from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.fixed_data import FixedDataAgent
from rl_lightning.imitation import cloning
from rl_lightning.settings import EnvChoice


class BC(FixedDataAgent):
    """Supervised learning on demonstrations. An environment, if there is one, gives the spaces and evaluates.

    An epoch is one pass over the demonstrations, and `num_timesteps` counts the steps that were learned from.
    """

    action_spaces = (*FixedDataAgent.action_spaces, spaces.Dict, spaces.Tuple)
    default_net_arch = [128, 128]

    @settings.with_defaults(FixedDataAgent, learning_rate=1e-3)
    def __init__(
        self, env: EnvChoice | None = None, *, continuous_loss: cloning.ContinuousLoss = "mse", **kwargs: Any
    ) -> None:
        """
        Args:
            continuous_loss: For Box actions, the squared error or a diagonal Gaussian's negative log-likelihood.
                Discrete ones always take the cross-entropy over the legal actions.
        """
        super().__init__(env, **kwargs)
        self.continuous_loss = continuous_loss

    def build(self) -> None:
        self.policy = self.make_policy(cloning.head_for(self.actions, self.continuous_loss))
        self.update = self.make_updater("imitation", self.loss, self.policy)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return cloning.loss(self.policy, batch)

    def learn_from(self, batch: Batch) -> Tensor:
        return self.update.step(batch)["errors"]

    def complete(self, batch: Batch) -> Batch:
        batch["label"] = batch.pop("action")
        return batch
