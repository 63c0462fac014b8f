"""Curves that differ from run to run, compared by their means over windows of steps.

A run's windows are split into its level (their mean) and its shape (what is left). A seed can shift a whole run, so
each run gives only one sample of the level. The shape has several in each run, and its variance is pooled over them.
"""

from dataclasses import dataclass

import numpy as np

from traingate.judge.regression.rates import student
from traingate.model.evidence import Floats, Integers

MOST_WINDOWS = 10
# Few samples make a rare event costly to rule out, so the level gets most of a metric's false-alarm rate.
_LEVEL_SHARE = 0.75
# What the windows of one run are worth as independent samples if its noise is a random walk, the slowest noise that
# isn't a constant: by Satterthwaite's rule, (sum of 1/k^2)^2 / (sum of 1/k^4).
_SAMPLES_IN_A_RUN = 2.5


@dataclass(frozen=True, eq=False)
class Windows:
    edges: Integers  # window k holds the points from edges[k] up to edges[k + 1]
    means: Floats  # a row for each run; logarithms if `offset` is set
    offset: float | None  # added before the logarithm was taken

    @classmethod
    def of(cls, runs: Floats, resolution: float) -> "Windows":
        """Curves that are never negative are compared by ratios, since their noise grows with their size."""
        count = runs.shape[1]
        edges = np.linspace(0, count, min(MOST_WINDOWS, count) + 1).round().astype(np.int64)
        means = np.add.reduceat(_without_spikes(runs), edges[:-1], axis=1) / np.diff(edges)
        if (runs >= 0).all() and resolution > 0:
            return cls(edges, np.log(means + resolution), resolution)
        return cls(edges, means, None)

    def unscaled(self, means: Floats) -> Floats:
        return means if self.offset is None else np.exp(np.minimum(means, 700)) - self.offset


def half_widths(means: Floats, rate: float) -> tuple[float, Floats]:
    """How far a run's level, and each of its windows, can lie from the truth; exceeded with probability `rate`."""
    runs, count = means.shape
    residuals = means - means.mean(axis=0)
    levels = residuals.mean(axis=1)
    level_variance = float(levels.var(ddof=1))
    if count == 1:
        width = student(rate / 2, runs - 1) * level_variance**0.5
        return width, np.array([width])
    own = (residuals - levels[:, None]).var(axis=0, ddof=1) * count / (count - 1)
    pooled = float(own.mean())
    # Runs whose levels happen to agree are no surer than the noise of their windows allows.
    level = student(rate * _LEVEL_SHARE / 2, runs - 1) * max(level_variance, pooled / count) ** 0.5
    freedom = (runs - 1) * min(_SAMPLES_IN_A_RUN, count - 1)
    shape = student(rate * (1 - _LEVEL_SHARE) / count / 2, freedom) * np.sqrt(np.maximum(own, pooled))
    return level, np.hypot(level, shape)


def onset(deviations: Floats) -> int:
    """The point from which a shift best explains these deviations, which end inside the shift."""
    lengths = np.arange(len(deviations), 0, -1)
    return int(np.argmax(np.abs(np.cumsum(deviations[::-1])[::-1]) / np.sqrt(lengths)))


def _without_spikes(runs: Floats) -> Floats:
    """A running median of three: one bad batch is no regression, and means of heavy tails are far from normal."""
    if runs.shape[1] < 3:
        return runs
    middle = np.median([runs[:, :-2], runs[:, 1:-1], runs[:, 2:]], axis=0)
    return np.pad(middle, ((0, 0), (1, 1)), mode="edge")
