"""An actor's loss for straying from demonstrations (Nair et al., 2018)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rl_lightning.batch import Batch
from rl_lightning.functional import cloning_loss


class CloningTerm(NamedTuple):
    """The settings `cloning_weight` and `q_filter`."""

    weight: float = 0.0
    q_filter: bool = True

    def add_to(
        self, outputs: dict[str, Tensor], batch: Batch, action: Tensor, value: Tensor, q: Callable[[Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """An actor's loss with this term. Its `action` has that `value`, and `q` gives the value of another."""
        counts = demonstrated = batch["demonstrated"]
        if self.q_filter:
            with torch.no_grad():
                counts = demonstrated & (q(batch["action"]) > value)
        loss, share = cloning_loss(action, batch["action"], counts), counts.sum() / demonstrated.sum()
        return outputs | {"loss": outputs["loss"] + self.weight * loss, "cloning": loss, "train/cloned_share": share}
