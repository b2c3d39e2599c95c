"""A run's curves and settings, and what they say of its progress."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rl_lightning.cli.report.logs import Config, Curve
from rl_lightning.errors import printable

_ENOUGH_SUCCESS = 0.9
_CLEAR = 3  # standard errors, from which a difference counts
_FEWEST_POINTS = 4
# Advice on these is to turn them on.
_SWITCHES = {"curiosity", "demonstrations", "normalize_observations", "normalize_rewards"}
_SWITCHES |= {"double", "layer_norm", "target_kl"}


class History:
    """What the rules in `causes` read."""

    def __init__(self, curves: dict[str, Curve], config: Config | None) -> None:
        model = (config or {}).get("model") or {}
        self._curves, self.algorithm = curves, str(model.get("class_path") or "An agent").rpartition(".")[2]
        self.settings: dict[str, Any] = dict(model.get("init_args") or {})
        self.steps = max((curve[-1][0] for curve in curves.values()), default=0)

    def values(self, name: str, since: float = 0.0, until: float = 1.0) -> np.ndarray:
        """A scalar's values within a part of the run, which is given in shares of its steps."""
        points = self._curves.get(name, ())
        return np.array([value for step, value in points if since * self.steps <= step <= until * self.steps])

    def received(self, kind: str) -> np.ndarray:
        """The returns of "train" or "eval" as the agent got them, after any wrapper."""
        return wrapped if len(wrapped := self.values(f"{kind}/wrapped_return")) else self.values(f"{kind}/return")

    def last(self, name: str) -> float | None:
        return self._curves[name][-1][1] if name in self._curves else None

    def first_step_below(self, name: str, limit: float) -> int | None:
        """The step from which a scalar stays below a limit."""
        curve = self._curves.get(name, [])
        start = max((i + 1 for i, (_, value) in enumerate(curve) if value >= limit), default=0)
        return curve[start][0] if start < len(curve) else None

    def number(self, setting: str) -> float | None:
        value = self.settings.get(setting)
        return value if isinstance(value, int | float) else None

    @property
    def has_losses(self) -> bool:
        return any(name.startswith("loss/") for name in self._curves)

    @property
    def learns_from_the_environment(self) -> bool:
        """Whether it takes steps there, and learns from their rewards, not from an expert or a learned reward."""
        imitates = "continuous_loss" in self.settings or "total_updates" in self.settings
        return not imitates and self.settings.get("reward") is None

    @cached_property
    def solved(self) -> bool | None:
        """Whether the run met the environment's own bar in its second half; `None` if that has none."""
        if len(success := self.values("eval/success", since=0.5)):
            return bool(success.max() >= _ENOUGH_SUCCESS)
        if "eval/return" not in self._curves and len(success := self.values("train/success", since=0.75)):
            return bool(success.mean() >= _ENOUGH_SUCCESS)  # since one of its points may be one lucky episode
        bar, returns = self.last("eval/reward_threshold"), self.values("eval/return", since=0.5)
        return None if bar is None or not len(returns) else bool(returns.max() >= bar)

    @cached_property
    def stalled(self) -> bool:
        """Whether the return ends no better than it began, or has lost most of what it gained."""
        returns = self.values("train/return")
        if len(returns) < _FEWEST_POINTS:
            return False
        parts = [part.mean() for part in np.array_split(returns[1:], min(len(returns) - 1, 5))]
        gain, noise = parts[-1] - returns[0], np.median(np.abs(np.diff(returns)))
        return bool(gain <= max((max(parts) - returns[0]) / 4, noise))

    def _trend(self, name: str, since: float) -> tuple[float, float, bool]:
        """Where a straight line through a scalar's last points starts and ends, and whether it clearly rises."""
        steps, values = np.array(self._curves[name][-max(len(self.values(name, since)), _FEWEST_POINTS) :]).T
        time = (steps - steps.mean()) / np.ptp(steps)
        rise, middle = time @ values / (time @ time), values.mean()
        error = np.sqrt(np.square(values - middle - rise * time).sum() / (len(steps) - 2) / (time @ time))
        return middle + rise * time[0], middle + rise * time[-1], bool(rise > _CLEAR * error)

    def late_rise(self, name: str) -> tuple[float, float] | None:
        """From where to where a scalar rose in the run's last quarter, if that is much, and beyond its noise."""
        if len(values := self.values(name)) < _FEWEST_POINTS:
            return None
        start, end, is_clear = self._trend(name, since=0.75)
        whole = end - min(part.mean() for part in np.array_split(values, min(len(values), 10)))
        is_clear = is_clear or self._trend(name, since=0.4)[2]  # a short run has few points in its last quarter
        return (start, end) if is_clear and end - start > 0.2 * whole else None

    def offered(self, remedies: Sequence[tuple[str, str]]) -> str:
        """Those remedies whose setting the agent has, and has not turned on. One with no setting suits every agent."""
        left = {name for name, value in self.settings.items() if not (value and name in _SWITCHES)}
        kept = [text for setting, text in remedies if not setting or not self.settings or setting in left]
        return f"Try a new run with {', or '.join(kept)}." if kept else ""

    def overview(self) -> str:
        where = f" on {env}" if isinstance(env := self.settings.get("env"), str) else ""
        text = printable(f"{self.algorithm}{where}, {self.steps:,} steps.")
        for name in ("eval/return", "train/return", "eval/value", "eval/log_likelihood"):
            if len(values := self.values(name)):
                path = f"went from {values[0]:.4g} to {values[-1]:.4g}, with a best of {values.max():.4g}"
                return f"{text} {name} {path if len(values) > 1 else f'is {values[0]:.4g}'}."
        return text

    def all_clear(self) -> str:
        """What to say when no rule has found anything."""
        if self.solved:
            return "It has reached the environment's own bar for success."
        if not any(name.startswith("time/updating") for name in self._curves):
            return "No known fault shows, but the run has not logged the diagnostics that most checks read."
        returns = self.values("eval/return")
        if self.stalled and len(returns) > 1 and returns[-1] < returns.max() - 0.25 * abs(returns.max()):
            return (
                "The policy has become worse than it was, and best.ckpt holds the best one. No known fault shows. "
                "Try a learning_rate that is three times lower."
            )
        if (self.stalled or self.solved is False) and self.learns_from_the_environment:
            state = "The return has not improved" if self.stalled else "The task is not solved yet"
            return (
                f"{state}, but no known fault shows. Run `rl-lightning check` on the environment, "
                "and then try more total_timesteps, or a learning_rate that is three times lower or higher."
            )
        return "No known fault shows."
