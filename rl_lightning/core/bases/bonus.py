"""The part that an agent takes as `curiosity`: a bonus for novelty, added to each batch that it learns from."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch
from rl_lightning.core.bases.extensions import Extension, summed_over_steps
from rl_lightning.core.bases.learned_reward import RewardHost
from rl_lightning.functional import scheduled
from rl_lightning.parts import Part
from rl_lightning.settings import Rate


class Bonus(Part, Extension):
    """A subclass writes `score`, and whichever hooks of an extension it needs.

    The stored reward never holds the bonus, and neither do returns, or the statistics of `normalize_rewards`.
    """

    scores_batches = True
    agent: RewardHost

    def __init__(self, *, weight: Rate = 1.0) -> None:
        """
        Args:
            weight: Of the bonus, which is added after any normalize_rewards: a number, or [start, end].
        """
        self.weight = weight

    def attach(self, agent: Any) -> nn.Module | None:
        """Build any networks. They become `agent.curiosity_model`, and so move to its device and checkpoints."""
        self.agent = agent
        return None

    def score(self, steps: Batch) -> Tensor:
        """The bonus [batch] of single steps, which are tensors on the agent's device."""
        raise NotImplementedError

    def on_batch(self, batch: Batch) -> Batch:
        with torch.no_grad(), torch.autocast(self.agent.device.type, enabled=False):
            bonus = summed_over_steps(batch, self.score)
        return Batch(batch, reward=batch.reward + scheduled(self.weight, self.agent.progress) * bonus)
