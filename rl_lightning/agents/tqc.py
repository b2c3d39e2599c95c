"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.agents.sac import SAC
from rl_lightning.batch import Batch, Tree
from rl_lightning.errors import SettingError
from rl_lightning.functional import atom_targets, lowest_atoms, quantile_huber_loss, weighted_mean
from rl_lightning.networks.models import QCritics
from rl_lightning.settings import Count, EnvChoice, Whole


class TQC(SAC):
    """SAC whose critics learn quantiles. Dropping the highest ones curbs overestimation, in place of a minimum."""

    action_spaces = (spaces.Box,)

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_quantiles: Count = 25,
        top_quantiles_to_drop_per_net: Whole = 2,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_quantiles: Of each critic.
            top_quantiles_to_drop_per_net: The target drops this many times n_critics of the highest pooled quantiles.
        """
        super().__init__(env, **kwargs)
        if top_quantiles_to_drop_per_net >= n_quantiles:
            raise SettingError(f"top_quantiles_to_drop_per_net must be below n_quantiles, {n_quantiles}.")
        self.n_quantiles, self.n_dropped = n_quantiles, top_quantiles_to_drop_per_net

    def _make_soft_critics(self) -> QCritics:
        return self.make_q_critics(self.n_critics, self.n_quantiles)

    def critic_loss(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            # yᵢ = r + γ (zᵢ(s′, a′) − α log π(a′|s′)), over the kept atoms z, equation 12
            next_observation = self.policy.preprocess(batch.next_observation)
            next_action, log_prob = self._sample(next_observation)
            atoms = lowest_atoms(self.critics_target(next_observation, next_action), self.n_dropped)
            targets = atom_targets(batch.reward, batch.discount, atoms - self._temperature() * log_prob[:, None])
        quantiles = self.critics(self.policy.preprocess(batch.observation), batch.action)
        losses = quantile_huber_loss(quantiles, targets) / self.n_quantiles  # equation 14
        loss = weighted_mean(losses, batch.get("weight"))
        return {"loss": loss, "td_error": losses.mean(0), "train/q": targets.mean()}

    def _value_for_actor(self, observation: Tree[Tensor], action: Tensor) -> Tensor:
        return self.critics(observation, action).mean((0, 2))  # nothing is dropped here, equation 15
