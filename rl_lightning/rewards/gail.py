"""Generative adversarial imitation learning (Ho and Ermon, 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.networks.models import mlp
from rl_lightning.rewards.inputs import ActionCode, StateVector
from rl_lightning.rewards.online import OnlineReward
from rl_lightning.settings import Widths


class GAIL(OnlineReward):
    """A discriminator over raw states and actions. The paper's reward is the transform "neg_log_one_minus_d"."""

    @settings.with_defaults(OnlineReward, max_grad_norm=3.0)
    def __init__(self, *, net_arch: Widths | None = None, **kwargs: Any) -> None:
        """
        Args:
            net_arch: Widths of the discriminator's hidden layers. Default: [100].
        """
        super().__init__(**kwargs)
        self.net_arch = [100] if net_arch is None else net_arch

    def build_networks(self) -> nn.Module:
        self.state, self.code = StateVector(self.agent.policy.observations), ActionCode(self.agent.policy.actions)
        self.discriminator = mlp(self.state.size + self.code.size, self.net_arch, 1)
        return nn.ModuleDict({"state": self.state, "code": self.code, "discriminator": self.discriminator})

    def inputs(self, steps: Batch) -> Batch:
        return Batch(pair=torch.cat([self.state(self.newest(steps.observation)), self.code(steps.action)], -1))

    def logits(self, inputs: Batch) -> Tensor:
        return self.discriminator(inputs.pair).float().squeeze(-1)
