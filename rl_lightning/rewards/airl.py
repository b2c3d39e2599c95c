"""Adversarial inverse reinforcement learning (Fu et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.bases.on_policy import OnPolicyAgent
from rl_lightning.errors import SettingError
from rl_lightning.networks.models import mlp
from rl_lightning.rewards import formulas
from rl_lightning.rewards.formulas import AdversarialLoss
from rl_lightning.rewards.inputs import ActionCode, StateVector, clip_weights
from rl_lightning.rewards.online import OnlineReward
from rl_lightning.settings import Widths


class AIRL(OnlineReward):
    """The discriminator's logit, and the reward, is f − log π(a|s), with f = g(s, a) + γ h(s′) − h(s).

    With replay it is f alone: the fakes come from many earlier policies, and TD3's and DQN's have no density.
    """

    def __init__(
        self, *, net_arch: Widths | None = None, adversarial_loss: AdversarialLoss = "cross_entropy", **kwargs: Any
    ) -> None:
        """
        Args:
            net_arch: Widths of the hidden layers of g, and of h. Default: [64].
            adversarial_loss: The paper's, or "wasserstein": mean f(policy) − mean f(expert), with weights clipped
                to ±0.1.
        """
        super().__init__(**kwargs)
        self.net_arch = [64] if net_arch is None else net_arch
        self.adversarial_loss = adversarial_loss

    def build_networks(self) -> nn.Module:
        if not self.replayed and (not isinstance(self.agent, OnPolicyAgent) or self.agent.carried_states is not None):
            raise SettingError(
                "AIRL needs the policy's probability of a single step, which PQN does not give, and neither does a "
                "network that carries a state. Use GAIL."
            )
        self.state, self.code = StateVector(self.agent.policy.observations), ActionCode(self.agent.policy.actions)
        self.g, self.h = mlp(self.state.size + self.code.size, self.net_arch, 1), mlp(self.state.size, self.net_arch, 1)
        return nn.ModuleDict({"state": self.state, "code": self.code, "g": self.g, "h": self.h})

    def inputs(self, steps: Batch) -> Batch:
        state, following = (self.state(self.newest(each)) for each in (steps.observation, steps.next_observation))
        agent, code = self.agent, self.code(steps.action)
        log_prob = agent.evaluate_actions(steps)[0] if isinstance(agent, OnPolicyAgent) else state.new_zeros(len(state))
        return Batch(state=state, code=code, next_state=following, terminated=steps.terminated, log_prob=log_prob)

    def f(self, inputs: Batch) -> Tensor:
        """The shaped reward, [batch]."""
        g = self.g(torch.cat([inputs.state, inputs.code], -1)).float().squeeze(-1)
        h, next_h = self.h(torch.cat([inputs.state, inputs.next_state])).float().squeeze(-1).chunk(2)
        return formulas.shaped(g, h, next_h, inputs.terminated, self.agent.gamma)

    def logits(self, inputs: Batch) -> Tensor:
        return self.f(inputs) - inputs.log_prob

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.adversarial_loss == "cross_entropy":
            return super().loss(batch)
        real, fake = self.f(batch).chunk(2)
        return {"loss": formulas.discriminator_loss(real, fake, "wasserstein")}

    def take_step(self, batch: Batch) -> None:
        super().take_step(batch)
        if self.adversarial_loss == "wasserstein":
            clip_weights(self.agent.reward_model, limit=0.1)
