"""A reward from a GAN that is trained before the agent (Li et al., 2020)."""

from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.batch import Batch
from rl_lightning.core.bases.agent import EnvChoice
from rl_lightning.errors import SettingError
from rl_lightning.networks.models import mlp
from rl_lightning.rewards import formulas
from rl_lightning.rewards.inputs import binary_code
from rl_lightning.rewards.reward_model import RewardModel
from rl_lightning.rewards.scorers import LATENT
from rl_lightning.state import State


class OfflineGAN(RewardModel):
    """A reward model with one discriminator, over a state's embedding and an action's code."""

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        encoder: Literal["vae", "autoencoder", "none"] = "vae",
        action_code: Literal["one_hot", "segmented", "binary"] = "one_hot",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            encoder: What embeds states. With "none" there is no first stage.
            action_code: For Discrete actions: one-hot, the environment's action_features, or the index's bits.
        """
        super().__init__(env, **kwargs)
        self.encoder_kind = checks.one_of("vae", "autoencoder", "none")("encoder", encoder)
        self.action_code = checks.one_of("one_hot", "segmented", "binary")("action_code", action_code)

    def scorer_structure(self) -> State:
        structure = {"encoder": self.encoder_kind, "action_table": None, "combination": 0}
        if self.action_code == "one_hot":
            return structure
        if not isinstance(self.action_space, spaces.Discrete):
            raise SettingError(f"action_code {self.action_code!r} needs Discrete actions, not {self.action_space}.")
        n = int(self.action_space.n)
        if self.action_code == "binary":
            return structure | {"action_table": binary_code(n)}
        saved = self.saved_structure
        table = saved["scorer"]["action_table"] if saved else self.from_env("action_features")
        if table is None or table.ndim != 2 or len(table) != n:
            raise SettingError(
                f'action_code "segmented" needs an environment with action_features, a row for each of its {n} '
                'actions. Use "one_hot".'
            )
        return structure | {"action_table": table}

    def build_decoders(self) -> nn.Module | None:
        width = self.policy.preprocess.size
        if self.encoder_kind == "none":
            return None
        return mlp(LATENT, [98], width) if self.encoder_kind == "vae" else mlp(LATENT, [196], width, "tanh")

    def encoder_loss(self, batch: Batch) -> dict[str, Tensor]:
        scorer = self.policy
        state, binary = scorer.preprocess(batch.observation), scorer.preprocess.binary
        if self.encoder_kind == "autoencoder":
            outputs = self.decoders(scorer.encode(state, self.dropout)).float()
            return {"loss": formulas.reconstruction_loss(outputs, state, binary).mean()}
        mean, log_variance = scorer.encoder(state).float().chunk(2, -1)
        latent = mean + (0.5 * log_variance).exp() * torch.randn(mean.shape, device=mean.device)
        reconstruction = formulas.reconstruction_loss(self.decoders(latent).float(), state, binary).mean()
        kl = formulas.gaussian_kl(mean, log_variance).mean()
        return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}
