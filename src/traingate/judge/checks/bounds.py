"""Limits on a metric's median, last value and fall."""

import math
from collections.abc import Iterator

import numpy as np

from traingate.judge.curves import failure, moment, not_logged, trainings_of, whose
from traingate.model.checks import Bounds, Checks
from traingate.model.evidence import Evidence, Floats, Series, finite_median
from traingate.model.job import Job
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

_BUILT_IN = ("loss", "grad_norm", "lr", "step_time", "throughput", "device_load", "device_memory")
_IDLE = 0.05


def bounded(checks: Checks) -> list[tuple[str, Bounds]]:
    """Each metric that has limits."""
    built_in = [(name, bounds) for name in _BUILT_IN if (bounds := getattr(checks, name)) is not None]
    return [*built_in, *checks.metrics.items()]


def bounds_checks(job: Job, evidence: Evidence, warmup: int) -> Iterator[Finding]:
    for name, bounds in bounded(job.checks):
        trainings = trainings_of(job, evidence, name)
        findings = [finding for series in trainings for finding in _findings(series, bounds, warmup)]
        if not trainings:
            yield not_logged(name, name, job)
        elif unmet := [finding for finding in findings if finding.status is not CheckStatus.PASSED]:
            yield min(unmet, key=lambda finding: finding.status is CheckStatus.MISSING)
        elif len(trainings) > 1:
            yield Finding.of(name, True, f"{name} is within its limits in all {len(trainings)} curves")
        else:
            yield Finding.of(name, True, "; ".join(finding.message for finding in findings) or f"{name} was logged")


def _findings(series: Series, bounds: Bounds, warmup: int) -> Iterator[Finding]:
    if bounds.median_below is not None or bounds.median_above is not None:
        yield _median(series, bounds, _left_out(series, warmup))
    if bounds.final_below is not None or bounds.final_above is not None:
        value = float(series.values[-1])
        fact = f"{series.name} ended at {value:.4g} ({moment(series, -1)}{whose(series)})"
        yield _between(series, fact, value, bounds.final_above, bounds.final_below)
    if bounds.falls_by is not None:
        yield _falls(series, bounds.falls_by)


def _left_out(series: Series, warmup: int) -> int:
    """Devices are sampled by the clock, not by the step: their warm-up is the idle start, up to half the samples."""
    if series.name == "device_load":
        return min(int((series.values > _IDLE).argmax()), len(series) // 2)
    return 0 if series.name.startswith("device_") else warmup


def _median(series: Series, bounds: Bounds, warmup: int) -> Finding:
    steady = series.values[warmup:]
    if not len(steady):
        points = counted(len(series), "point")
        return Finding.missing(series.name, f"{series.name} has {points}, and none after the warm-up of {warmup}")
    median = _middle(steady)
    after = f" after a warm-up of {warmup}" if warmup else ""
    fact = f"median {series.name}{whose(series)} is {median:.4g} over {counted(len(steady), 'point')}{after}"
    return _between(series, fact, median, bounds.median_above, bounds.median_below)


def _middle(values: Floats) -> float:
    """The median of the finite values; NaN where most are not."""
    median = finite_median(values)
    return math.nan if median is None or 2 * np.count_nonzero(np.isfinite(values)) < len(values) else median


def _between(series: Series, fact: str, value: float, low: float | None, high: float | None) -> Finding:
    limits = " and ".join(f"{side} {limit:g}" for side, limit in (("above", low), ("below", high)) if limit is not None)
    if (-math.inf if low is None else low) < value < (math.inf if high is None else high):
        return Finding.of(series.name, True, f"{fact}, which is {limits}")
    return failure(series.name, series, -1, f"{fact}; it must be {limits}")


def _falls(series: Series, share: float) -> Finding:
    if len(series) < 2:
        return Finding.missing(series.name, f"{series.name} was logged only once{whose(series)}, so it has no fall")
    # In a long run, one noisy batch at either end must not decide.
    width = min(max(len(series) // 20, 1), 5)
    start, end = _middle(series.values[:width]), _middle(series.values[-width:])
    fall = (start - end) / abs(start) if start else math.inf if end < 0 else 0.0
    change = f"fell by {fall:.1%}" if fall > 0 else "did not fall"
    fact = f"{series.name} {change}{whose(series)}, from {start:.4g} to {end:.4g}"
    if fall > 0 and (fall >= share or math.isclose(fall, share)):
        return Finding.of(series.name, True, fact)
    return failure(series.name, series, -1, f"{fact}; it must fall by {share * 100:g}%")
