"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.on_policy import OnPolicyAgent
from rl_lightning.core.update.optimizers import OptimizerFactory
from rl_lightning.functional import policy_gradient_loss, standardize, value_loss
from rl_lightning.settings import EnvChoice, Fraction, NonNegative, NumberSchedule


class A2C(OnPolicyAgent):
    """Advantage actor-critic, for discrete and continuous actions: one update for each short rollout."""

    default_optimizer: ClassVar[OptimizerFactory] = staticmethod(functools.partial(torch.optim.RMSprop, eps=1e-5))

    @settings.with_defaults(OnPolicyAgent, learning_rate=7e-4, n_steps=5, max_grad_norm=0.5)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        gae_lambda: Fraction = 1.0,
        normalize_advantage: bool = False,
        ent_coef: NumberSchedule = 0.0,
        vf_coef: NonNegative = 0.5,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            gae_lambda: Trades bias (0) against variance (1) in the advantages.
            normalize_advantage: Standardise the advantages of each rollout.
            ent_coef: Weight of the entropy bonus: a number, or [start, end].
            vf_coef: Weight of the value loss.
        """
        super().__init__(env, **kwargs)
        self.gae_lambda, self.normalize_advantage, self.vf_coef = gae_lambda, normalize_advantage, vf_coef
        self.ent_coef = ent_coef

    def build(self) -> None:
        self.update = self.make_updater("total", self.loss, *self.build_networks())

    def loss(self, batch: Batch, ent_coef: float) -> dict[str, Tensor]:
        log_prob, entropy, value = self.evaluate_actions(batch)
        advantage = standardize(batch.advantage) if self.normalize_advantage else batch.advantage
        policy_loss = policy_gradient_loss(log_prob, advantage)
        critic_loss, entropy = value_loss(value, batch.value_target), entropy.mean()
        loss = policy_loss + self.vf_coef * critic_loss - ent_coef * entropy
        return {"loss": loss, "policy": policy_loss, "value": critic_loss, "train/entropy": entropy}

    def learn_from(self, batch: Batch) -> None:
        self.update.step(batch, ent_coef=self.scheduled(self.ent_coef))
