"""A reward that gives partial credit, level by level (Hou et al., 2021)."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks, settings
from rl_lightning.batch import Batch
from rl_lightning.errors import SettingError
from rl_lightning.networks.models import mlp
from rl_lightning.rewards import formulas
from rl_lightning.rewards.formulas import Combination
from rl_lightning.rewards.offline_gan import OfflineGAN
from rl_lightning.rewards.scorers import LATENT
from rl_lightning.settings import EnvChoice
from rl_lightning.state import State


class MultiLevelGAN(OfflineGAN):
    """A reward model with a discriminator for each of a Discrete action's labels, from coarse to fine.

    By default it has no generator and no dropout, where the paper has both.
    """

    action_spaces = (spaces.Discrete,)
    fixed_settings = ("encoder", "action_code")

    decoders: nn.ModuleList

    @settings.with_defaults(OfflineGAN, total_timesteps=224_000, encoder_timesteps=96_000)
    @settings.with_defaults(OfflineGAN, learning_rate=1e-3, random_action_share=1.0, dropout=0.0)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        action_labels: list[list[int]] | None = None,
        combination: Combination = "das",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            action_labels: Each action's class at each level, coarsest first. Default: the environment's.
            combination: How the levels' scores become one: "das", "hard_update", "product", or a level's index.
        """
        super().__init__(env, encoder="autoencoder", action_code="one_hot", **kwargs)
        self.action_labels, self.combination = action_labels, combination

    def _labels(self) -> np.ndarray:
        given = self.from_env("action_labels") if self.action_labels is None else self.action_labels
        n = self.actions.discrete.width
        wanted = f"two or more whole numbers from 0 up for each of the {n} actions"
        if given is None:
            raise SettingError(f"MultiLevelGAN needs action_labels, {wanted}, and the environment has none.")
        try:
            labels = np.array(given)
        except ValueError:
            labels = np.zeros(0)
        if labels.ndim != 2 or len(labels) != n or labels.shape[1] < 2 or labels.dtype.kind != "i" or labels.min() < 0:
            raise SettingError(f"action_labels must be {wanted}.")
        return labels

    def scorer_structure(self) -> State:
        if self.saved_structure:
            structure = self.saved_structure["scorer"]
        else:
            levels = [np.unique(level, return_inverse=True)[1] for level in self._labels().T]
            table = np.hstack([level[:, None] == np.arange(level.max() + 1) for level in levels])
            structure = {"classes": [int(level.max()) + 1 for level in levels], "action_table": table}
        options = *formulas.COMBINATIONS, *range(len(structure["classes"]))
        return structure | {"combination": checks.one_of(*options)("combination", self.combination)}

    def build_decoders(self) -> nn.Module:
        scorer = self.policy
        classifiers = [nn.Linear(LATENT, n) for n in scorer.structure["classes"]]
        return nn.ModuleList([mlp(scorer.embedding_size, [256], scorer.preprocess.size), *classifiers])

    def encoder_loss(self, batch: Batch) -> dict[str, Tensor]:
        scorer, (decoder, *classifiers) = self.policy, self.decoders
        state = scorer.preprocess(batch.observation)
        embedding, labels = scorer.encode(state), scorer.code(batch.action).split(scorer.structure["classes"], -1)
        outputs = decoder(embedding).float()
        reconstruction = formulas.reconstruction_loss(outputs, state, scorer.preprocess.binary).mean()
        levels = zip(classifiers, embedding.split(LATENT, -1), labels, strict=True)
        losses = [F.cross_entropy(classifier(latent).float(), label) for classifier, latent, label in levels]
        classification = torch.stack(losses).sum()
        return {"loss": reconstruction + classification, "reconstruction": reconstruction, "labels": classification}
