"""Summaries over runs, as Agarwal et al. (2021) recommend: the interquartile mean and its bootstrap interval."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy import stats

from rl_lightning.cli.report.logs import Curve

Value = TypeVar("Value", bound=float | np.ndarray)  # of one run: a number, or one for each step
_RESAMPLES, _MOST_POINTS = 2000, 200


def interquartile_mean(values: Sequence[Value] | np.ndarray, axis: int = 0) -> Value:
    """The mean without the lowest and the highest quarter, each rounded down to whole runs."""
    return stats.trim_mean(values, 0.25, axis=axis)


class Estimate(NamedTuple, Generic[Value]):
    """An interquartile mean, and the ends of its 95% percentile bootstrap interval. One run has no interval: NaN."""

    middle: Value
    low: Value
    high: Value

    @classmethod
    def of(cls, values: Sequence[Value]) -> "Estimate[Value]":
        """Over the first dimension, whose order does not matter."""
        ranked = np.sort(np.asarray(values, float), axis=0)
        if (n := len(ranked)) < 2:
            return cls(interquartile_mean(ranked), *np.full((2, *ranked.shape[1:]), math.nan))
        draws = np.random.default_rng(0).integers(n, size=(n, _RESAMPLES))
        return cls(interquartile_mean(ranked), *np.percentile(interquartile_mean(ranked[draws]), [2.5, 97.5], axis=0))

    def text(self, digits: int) -> str:
        """Such as "4.1 (3.2 to 4.8)"."""
        ends = "" if np.isnan(self.low) else f" ({self.low:,.{digits}f} to {self.high:,.{digits}f})"
        return f"{self.middle:,.{digits}f}{ends}"


def steps_to(curve: Curve, threshold: float) -> float:
    """The first step at which a curve is at or above the threshold; infinite if it never is."""
    return next((step for step, value in curve if value >= threshold), math.inf)


def band(curves: Sequence[Curve]) -> tuple[np.ndarray, Estimate[np.ndarray]]:
    """Steps, and the estimate at each. It begins once every run has a value; a run that ended keeps its last."""
    arrays = [np.array(curve).T for curve in curves]
    steps = np.unique(np.concatenate([array[0] for array in arrays]))
    steps = steps[steps >= max(array[0, 0] for array in arrays)]
    if len(steps) > _MOST_POINTS:
        steps = np.linspace(steps[0], steps[-1], _MOST_POINTS)
    return steps, Estimate.of([np.interp(steps, *array) for array in arrays])
