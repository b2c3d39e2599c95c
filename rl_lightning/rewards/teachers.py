"""A teacher that stands in for a person in experiments."""

import zlib

import numpy as np

from rl_lightning.batch import Batch, named_leaves
from rl_lightning.parts import Part
from rl_lightning.settings import Fraction, NonNegative


class ScriptedTeacher(Part):
    """Prefers the segment with more of the environment's reward (Lee et al., 2021)."""

    def __init__(self, *, flip_probability: Fraction = 0.0, tie_margin: NonNegative = 0.0) -> None:
        """
        Args:
            flip_probability: The share of its answers that name the wrong segment.
            tie_margin: It calls a tie where the sums differ by no more than this.
        """
        self.flip_probability, self.tie_margin = flip_probability, tie_margin

    def __call__(self, left: Batch, right: Batch) -> str:
        lead = float(left.reward.sum() - right.reward.sum())
        if abs(lead) <= self.tie_margin:
            return "tie"
        # The question itself seeds the draw, so that a resumed run gets the same answers.
        arrays = [each for side in (left, right) for each in (*named_leaves(side.observation).values(), side.action)]
        flipped = (
            np.random.default_rng([zlib.crc32(each.tobytes()) for each in arrays]).random() < self.flip_probability
        )
        return "left" if (lead > 0) != flipped else "right"
