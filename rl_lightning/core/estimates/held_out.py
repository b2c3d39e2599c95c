"""The episodes that an agent without an environment sets aside, and is evaluated on."""

import numpy as np

from rl_lightning.core.data.transitions import Transitions
from rl_lightning.core.estimates.judge import Judge
from rl_lightning.errors import SettingError, warn
from rl_lightning.networks import Policy

_MOST_STEPS = 200_000


class HeldOut:
    """They are the same for every seed, so that runs can be compared."""

    def __init__(self, share: float, updates: int) -> None:
        if share == 1:
            raise SettingError("An eval_share of 1 would leave nothing to learn from. Lower it.", "eval_share")
        self.share, self._updates = share, updates
        self._judge: Judge | None = None
        self.report = "No episodes were held out. Give a log to test on, with --demonstrations."

    def split(self, steps: Transitions, policy: Policy, gamma: float) -> np.ndarray:
        """Take a share of the episodes, and return the numbers of the others."""
        if not self.share:
            return steps.episodes
        if (episodes := len(steps.episodes)) < 2:
            warn(
                "Nothing is evaluated, since the log's only episode cannot be held out. Cut it up with truncated rows."
            )
            return steps.episodes
        order = np.random.default_rng(0).permutation(episodes)
        fitting = int(np.searchsorted(steps.length[order].cumsum(), _MOST_STEPS, "right"))
        held = max(min(round(self.share * episodes), fitting, episodes - 1), 1)
        self._judge = Judge(steps.of_episodes(np.sort(order[:held]), False), policy, gamma, self._updates)
        return np.sort(order[held:])

    def in_words(self, kept: Transitions) -> str:
        """Where the log's steps went."""
        length, held = kept.demonstrations.length, self._judge.steps if self._judge else None
        line = f"The log has {len(length):,} episodes of {length.sum():,} steps. "
        line += f"Learning from {len(kept):,} transitions of {len(kept.episodes):,} episodes."
        line += "" if held is None else f" Evaluating on {len(held):,} steps of {len(held.episodes):,} other episodes."
        unknown = length.sum() - len(kept) - len(held or ())
        return line + f" The remaining {unknown:,} steps have no next observation." * bool(unknown)

    def scores(self, deterministic: bool, value: bool, final: bool) -> dict[str, float]:
        """Only a `final` policy is warned of. A barely trained one always leaves the log."""
        if self._judge is None:
            return {}
        scores = self._judge.scores(deterministic, value)
        self.report = self._judge.report(scores)
        for doubt in self._judge.doubts(scores) if final else ():
            warn(doubt)
        return scores
