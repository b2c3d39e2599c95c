"""A bonus for states that the running episode has seldom visited (Henaff et al., 2023)."""

import hashlib
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rl_lightning.batch import Batch, Observation, named_leaves
from rl_lightning.core.bases.bonus import Bonus
from rl_lightning.errors import SettingError
from rl_lightning.networks.observations import newest
from rl_lightning.settings import Positive, Rate
from rl_lightning.state import State

_BINS = 16  # between the bounds of a float
_HUGE = 1e30  # many environments write "unbounded" as the largest float


class EpisodicCounts(Bonus):
    """1/√N, where N counts the episode's visits to the next observation, this one included."""

    def __init__(self, *, weight: Rate = 0.005, first_visit: bool = False, bin_width: Positive | None = None) -> None:
        """
        Args:
            weight: A number, or [start, end]. Keep an episode's bonus below the reward for finishing it.
            first_visit: The bonus is 1 on an episode's first visit, and 0 on later ones.
            bin_width: Floats count as equal within bins this wide. Default: a sixteenth of their range.
        """
        super().__init__(weight=weight)
        self.first_visit, self.bin_width = first_visit, bin_width
        self._visits: dict[int, Counter[int]] = defaultdict(Counter)  # for each environment, by a state's digest

    def attach(self, agent: Any) -> None:
        super().attach(agent)
        leaves = self.agent.policy.observations.leaves.items()
        self._widths = {key: self._width(leaf) for key, leaf in leaves if leaf.dtype.kind == "f"}

    def _width(self, leaf: spaces.Space) -> np.ndarray | float:
        assert isinstance(leaf, spaces.Box)
        if self.bin_width is not None:
            return self.bin_width
        span = leaf.high.astype(np.float64) - leaf.low
        if (span >= _HUGE).any():
            raise SettingError(
                f"EpisodicCounts needs a bin_width for {leaf}, which has no bounds.", "curiosity.bin_width"
            )
        return np.where(span > 0, span / _BINS, 1.0)

    def _digests(self, observation: Observation) -> list[int]:
        entries = [
            np.floor(array / self._widths[key]).astype(np.int64) if key in self._widths else array
            for key, array in named_leaves(observation).items()
        ]
        rows = (b"".join(entry.tobytes() for entry in row) for row in zip(*entries, strict=True))
        return [int.from_bytes(hashlib.blake2b(row, digest_size=8).digest(), signed=True) for row in rows]

    def on_step(self, step: Batch) -> Batch:
        digests = self._digests(newest(step["next_observation"], self.agent.policy.history))
        bonus, valid = np.zeros(len(digests), np.float32), step.get("valid", np.ones(len(digests), bool))
        for env in valid.nonzero()[0].tolist():
            visits = self._visits[env]
            count = visits[digests[env]] = visits[digests[env]] + 1
            bonus[env] = count == 1 if self.first_visit else count**-0.5
        for env in (step["terminated"] | step["truncated"]).nonzero()[0].tolist():
            self._visits.pop(env, None)
        self.agent.run.statistics.record("train/bonus", float(bonus.sum()), int(valid.sum()))
        return Batch(step, bonus=bonus)

    def score(self, steps: Batch) -> Tensor:
        return steps.bonus

    def state_dict(self) -> State:
        rows = [(env, *entry) for env, visits in self._visits.items() for entry in visits.items()]
        return {"visits": np.array(rows, np.int64).reshape(-1, 3)}

    def load_state_dict(self, state: State) -> None:
        self._visits.clear()
        for env, digest, count in np.array(state["visits"]).tolist():
            self._visits[env][digest] = count
