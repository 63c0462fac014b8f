"""A run's curve beside recorded ones, on the steps that they share."""

from dataclasses import dataclass

import numpy as np

from traingate.judge.regression.precision import print_error
from traingate.model.baseline import LARGEST_VALUE, RecordedCurve
from traingate.model.evidence import Floats, Integers, Series


@dataclass(frozen=True, eq=False)
class Recorded:
    """One metric of one or more runs."""

    steps: Integers  # rising
    runs: Floats  # a row for each run
    numbered: bool  # False where `steps` counts observations

    @classmethod
    def stored(cls, curve: RecordedCurve, runs: int) -> "Recorded":
        steps = sorted(curve.values)
        rows = [curve.values[step] * (runs // len(curve.values[step])) for step in steps]
        return cls(np.array(steps, dtype=np.int64), np.array(rows).T, curve.numbered)

    @classmethod
    def logged(cls, runs: list[Series]) -> "Recorded":
        """The steps at which every run has a finite value."""
        numbered = all(is_numbered(series) for series in runs)
        positions = [series.steps if numbered else ordinals(series) for series in runs]
        shared = positions[0]
        for series, steps in zip(runs, positions, strict=True):
            shared = np.intersect1d(shared, steps[np.abs(series.values) < LARGEST_VALUE], assume_unique=True)
        rows = [series.values[np.searchsorted(steps, shared)] for series, steps in zip(runs, positions, strict=True)]
        return cls(shared, np.array(rows), numbered)


@dataclass(frozen=True, eq=False)
class Aligned:
    metric: str
    steps: Integers
    runs: Floats
    values: Floats  # of the run that is judged
    points: Integers  # where each value stands in that run's series
    rounding: Floats  # how far printing alone can set a value apart from the recorded ones
    numbered: bool

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def centre(self) -> Floats:
        centre: Floats = self.runs.mean(axis=0)
        return centre


def is_numbered(series: Series) -> bool:
    """Whether each point has a step of its own. A counter that restarts at each epoch gives none."""
    return series.has_steps and bool((np.diff(series.steps) > 0).all())


def ordinals(series: Series) -> Integers:
    return np.arange(1, len(series) + 1, dtype=np.int64)


def align(recorded: Recorded, series: Series) -> Aligned | None:
    """None where they share no step."""
    if not len(recorded.steps):
        return None
    if not recorded.numbered:
        steps = ordinals(series)
    elif series.has_steps:
        steps = series.steps
    elif len(series) == len(recorded.steps):
        steps = recorded.steps
    else:
        return None
    shared = np.isin(steps, recorded.steps)
    if series.name == "grad_norm":  # it overflows now and then under a loss scaler, which `finite` judges
        shared &= np.isfinite(series.values)
    points = np.flatnonzero(shared)
    if not len(points):
        return None
    columns = np.searchsorted(recorded.steps, steps[points])
    rounding = print_error(series.name, series.values)[points]
    rounding += print_error(series.name, recorded.runs).max(axis=0)[columns]
    runs = recorded.runs[:, columns]
    return Aligned(series.name, steps[points], runs, series.values[points], points, rounding, recorded.numbered)
