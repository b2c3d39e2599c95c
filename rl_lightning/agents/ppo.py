"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any

from torch import Tensor

from rl_lightning import settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.on_policy import OnPolicyAgent
from rl_lightning.functional import clipped_surrogate_loss, masked_mean, standardize, value_loss
from rl_lightning.settings import Count, EnvChoice, Fraction, NonNegative, NumberSchedule, Positive, Rate


class PPO(OnPolicyAgent):
    """Proximal policy optimisation with the clipped objective, for discrete and continuous actions."""

    @settings.with_defaults(OnPolicyAgent, n_steps=2048, max_grad_norm=0.5)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        batch_size: Count = 64,
        n_epochs: Count = 10,
        gae_lambda: Fraction = 0.95,
        clip_range: Rate = 0.2,
        clip_range_vf: Rate | None = None,
        normalize_advantage: bool = True,
        ent_coef: NumberSchedule = 0.0,
        vf_coef: NonNegative = 0.5,
        target_kl: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            batch_size: Transitions in each rank's update.
            n_epochs: Passes over each rollout.
            gae_lambda: Trades bias (0) against variance (1) in the advantages.
            clip_range: How far the probability ratio may move: a number, or [start, end].
            clip_range_vf: How far values may move. Default: without limit.
            normalize_advantage: Standardise the advantages of each minibatch.
            ent_coef: Weight of the entropy bonus: a number, or [start, end].
            vf_coef: Weight of the value loss.
            target_kl: Leave a rollout after the update whose KL estimate passes 1.5 times this.
        """
        super().__init__(env, **kwargs)
        self.batch_size, self.n_epochs, self.gae_lambda = batch_size, n_epochs, gae_lambda
        self.clip_range, self.clip_range_vf, self.target_kl = clip_range, clip_range_vf, target_kl
        self.normalize_advantage, self.vf_coef, self.ent_coef = normalize_advantage, vf_coef, ent_coef
        self.cycle_updates = n_epochs * -(-self.cycle_steps * self.n_envs // batch_size)

    def build(self) -> None:
        self.update = self.make_updater("total", self.loss, *self.build_networks())

    def _advantage_of_actions(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """An advantage for each log-probability, and which of them count, if not all do."""
        return batch.advantage, None

    def loss(self, batch: Batch, clip_range: float, clip_range_vf: float, ent_coef: float) -> dict[str, Tensor]:
        log_prob, entropy, value = self.evaluate_actions(batch)
        advantage, acted = self._advantage_of_actions(batch)
        advantage = standardize(advantage, acted) if self.normalize_advantage else advantage
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        policy_loss = clipped_surrogate_loss(ratio, advantage, clip_range, acted)  # equation 7
        if self.clip_range_vf is not None:
            value = batch.value + (value - batch.value).clamp(-clip_range_vf, clip_range_vf)
        critic_loss, entropy = value_loss(value, batch.value_target), masked_mean(entropy, acted)
        change = ratio.detach() - 1
        loss = policy_loss + self.vf_coef * critic_loss - ent_coef * entropy  # equation 9
        kl = masked_mean(change - log_ratio.detach(), acted)
        clipped = masked_mean((change.abs() > clip_range).float(), acted)
        logged = {"train/entropy": entropy, "train/approx_kl": kl, "train/clip_fraction": clipped}
        return {"loss": loss, "policy": policy_loss, "value": critic_loss, **logged}

    def learn_from(self, batch: Batch) -> None:
        now = {name: self.scheduled(getattr(self, name) or 0.0) for name in ("clip_range", "clip_range_vf", "ent_coef")}
        for _ in range(self.n_epochs):
            minibatches = self.minibatches(batch, self.batch_size)
            if self.target_kl is None:
                self.update.many(minibatches, **now)
            elif any(self.update(each, **now)["train/approx_kl"] > 1.5 * self.target_kl for each in minibatches):
                return
