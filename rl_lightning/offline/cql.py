"""Conservative Q-learning (Kumar et al., 2020)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.fixed_data import FixedDataAgent
from rl_lightning.functional import conservative_loss, greedy_value, q_learning_loss, td_target
from rl_lightning.networks import CategoricalHead
from rl_lightning.settings import EnvChoice, Fraction, NonNegative


class CQL(FixedDataAgent):
    """Double DQN on a log, which lowers the values of the actions that the log lacks. For Discrete actions.

    It samples from the softmax of its values.
    """

    action_spaces = (spaces.Discrete,)
    default_net_arch = [256, 256]
    learns_from_rewards = True

    @settings.with_defaults(FixedDataAgent, batch_size=256, normalize_observations=True)
    @settings.including(FixedDataAgent.configure_offline)
    def __init__(
        self, env: EnvChoice | None = None, *, alpha: NonNegative = 1.0, tau: Fraction = 0.005, **kwargs: Any
    ) -> None:
        """
        Args:
            alpha: Weight of the conservative term. Higher is closer to cloning, and 0 is double DQN.
            tau: How far the target network moves after each update.
        """
        super().__init__(env, **kwargs)
        self.alpha, self.tau = alpha, tau

    def build(self) -> None:
        self.policy = self.make_policy(CategoricalHead(self.actions))
        self.q_target = self.make_target(self.policy.network, self.tau)
        self.update = self.make_updater("total", self.loss, self.policy, targets=[self.q_target])

    def value_layers(self) -> list[nn.Module]:
        return [self.policy.network.layers[-1]]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            following = self.policy.preprocess(batch.next_observation)
            chooser = self.policy.network(following)
            next_value = greedy_value(self.q_target(following), batch.get("next_action_mask"), chooser)
            target = td_target(batch.reward, batch.discount, next_value)
        q = self.policy.outputs(batch.observation)
        td_loss, _ = q_learning_loss(q, batch.action, target)
        gap = conservative_loss(q, batch.action, batch.get("action_mask"))
        return {"loss": td_loss + self.alpha * gap, "q": td_loss, "conservative": gap, "train/q": target.mean()}

    def learn_from(self, batch: Batch) -> None:
        self.update.step(batch)
