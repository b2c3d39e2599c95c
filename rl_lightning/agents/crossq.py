"""CrossQ (Bhatt et al., 2024)."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning import settings
from rl_lightning.agents.sac import SAC
from rl_lightning.batch import Batch
from rl_lightning.core.update.optimizers import OptimizerFactory
from rl_lightning.functional import td_target
from rl_lightning.networks.layers import BatchRenorm, with_batch_statistics
from rl_lightning.settings import EnvChoice, Fraction, Positive, Settings, Whole


class CrossQ(SAC):
    """SAC without target networks. Batch renormalisation keeps it stable, and it learns from fewer steps.

    Unless `net_arch` or `critic_net_arch` is given, its critics have two layers of 1,024 units.
    """

    action_spaces = (spaces.Box,)
    default_optimizer: ClassVar[OptimizerFactory] = staticmethod(
        functools.partial(torch.optim.Adam, betas=(0.5, 0.999))
    )
    fixed_settings = ("tau", "target_update_interval")
    _has_target_critics = False

    @settings.with_defaults(SAC, learning_rate=1e-3, policy_delay=3)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        batch_norm_momentum: Fraction = 0.01,
        batch_norm_eps: Positive = 1e-3,
        renorm_warmup_steps: Whole = 100_000,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            batch_norm_momentum: How far the running statistics move towards each batch's.
            batch_norm_eps: Is added to their variance.
            renorm_warmup_steps: A network's first updates, in which its normalisation is plain batch norm.
        """
        super().__init__(env, tau=1.0, target_update_interval=1, **kwargs)
        if kwargs.get("net_arch") is None and kwargs.get("critic_net_arch") is None:
            self.critic_net_arch = [1024, 1024]
        norm = functools.partial(
            BatchRenorm, momentum=batch_norm_momentum, eps=batch_norm_eps, warmup_steps=renorm_warmup_steps
        )
        self.layer_style = dataclasses.replace(self.layer_style, input_norm=norm)

    def policy_settings(self) -> Settings:
        return super().policy_settings() | {"critic_net_arch": self.critic_net_arch}  # which would follow net_arch

    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        observation, next_observation = map(self.policy.preprocess, (batch.observation, batch.next_observation))
        with torch.no_grad():
            next_action, log_prob = self._sample(next_observation)
        # (s, a) and (s′, a′) are one batch, so that both are normalised by the statistics of their mixture.
        features = [self.critics.features(each) for each in (observation, next_observation)]
        with with_batch_statistics(self.critics):
            both = self.critics.of_features(torch.cat(features), torch.cat([batch.action, next_action]))
        q, next_q = both.chunk(2, 1)
        target = td_target(batch.reward, batch.discount, next_q.amin(0) - self._temperature() * log_prob)
        return self._squared_critic_loss(q, target, batch)

    def actor_loss(self, batch: Batch) -> dict[str, Tensor]:
        with with_batch_statistics(self.policy):
            return super().actor_loss(batch)

    def end_cycle(self) -> None:
        super().end_cycle()
        if self.run.ranks.size > 1:  # each rank saw other batches
            layers = [layer for layer in self.modules() if isinstance(layer, BatchRenorm)]
            statistics = [each for layer in layers for each in (layer.running_mean, layer.running_var)]
            self.run.ranks.average_(message := torch.cat(statistics))
            torch._foreach_copy_(statistics, message.split([len(each) for each in statistics]))
