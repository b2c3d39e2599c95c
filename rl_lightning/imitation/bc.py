"""Behavioural cloning (Pomerleau, 1991)."""

from rl_lightning.batch import Batch
from rl_lightning.core.bases.fixed_data import FixedDataAgent
from rl_lightning.imitation.cloning import Cloning


class BC(Cloning, FixedDataAgent):
    """Supervised learning on demonstrations. The environment only gives the spaces, and evaluates.

    An epoch is one pass over the demonstrations, and `num_timesteps` counts the steps that were learned from.
    """

    def complete(self, batch: Batch) -> Batch:
        batch["label"] = batch.pop("action")
        return batch
