"""Quantile regression DQN (Dabney et al., 2018)."""

import functools
from typing import Any

import torch
from torch import Tensor

from rl_lightning import settings
from rl_lightning.agents.dqn import DQN
from rl_lightning.batch import Batch
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.functional import atom_targets, clip_return, quantile_huber_loss, weighted_mean
from rl_lightning.networks import Head, QuantileHead
from rl_lightning.settings import Count, EnvChoice, Settings


class QRDQN(DQN):
    """DQN that learns quantiles of each action's return, and acts by their mean."""

    @settings.with_defaults(
        DQN, learning_rate=5e-5, max_grad_norm=None, exploration_fraction=0.005, exploration_final_eps=0.01
    )
    def __init__(self, env: EnvChoice | None = None, *, n_quantiles: Count = 200, **kwargs: Any) -> None:
        """
        Args:
            n_quantiles: For each action. The cost grows with its square, and 32 suits a CPU.
        """
        super().__init__(env, **kwargs)
        self.n_quantiles = n_quantiles
        if kwargs.get("optimizer") is None:
            adam = functools.partial(torch.optim.Adam, eps=0.01 / self.batch_size)
            self.optimization = Optimization(adam, self.optimization.learning_rate, self.optimization.lr_scheduler)

    def _make_policy_head(self) -> Head:
        return QuantileHead(self.actions, self.n_quantiles, epsilon=self.epsilon[1])

    def policy_settings(self) -> Settings:
        return super().policy_settings() | {"n_quantiles": self.n_quantiles}

    def _of(self, outputs: Tensor, action: Tensor) -> Tensor:
        """The quantiles [batch, n_quantiles] of one action in each row."""
        index = action[:, None, None].expand(-1, 1, self.n_quantiles)
        return outputs.unflatten(1, (-1, self.n_quantiles)).gather(1, index).squeeze(1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        q, preprocess = self.policy.network, self.policy.preprocess
        with torch.no_grad():
            # yⱼ = r + γ θ′ⱼ(s′, a*), with one a* for all quantiles
            next_observation = preprocess(batch.next_observation)
            following = self.q_target(next_observation)
            chooser = q(next_observation) if self.double_q else following
            best = self.policy.head(chooser, batch.get("next_action_mask"))
            targets = atom_targets(batch.reward, batch.discount, self._of(following, best))
            targets = clip_return(targets, self.reward_range, self.gamma)
        losses = quantile_huber_loss(self._of(q(preprocess(batch.observation)), batch.action), targets)
        # Priorities follow the loss, as in Rainbow.
        return {"loss": weighted_mean(losses, batch.get("weight")), "td_error": losses, "train/q": targets.mean()}
