"""From runs to a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from traingate.judge.regression.aligned import Recorded
from traingate.judge.regression.speed import FEWEST_RUNS, WORSE, pace_of, peak_of, recorded_speed
from traingate.model.baseline import BASELINE_VERSION, Baseline, RecordedCurve, RecordedSpeed
from traingate.model.evidence import Series
from traingate.model.hardware import Provenance
from traingate.model.verdict import CheckStatus, Finding

CURVES = ("loss", "grad_norm", "lr")
MOST_STEPS = 2000  # of a longer run, this many are kept, evenly spaced


@dataclass(frozen=True)
class Run:
    series: Mapping[str, Series]
    warmup: int = 0

    def metric(self, name: str) -> Series:
        return self.series.get(name) or Series.of(name)


def baseline_of(runs: Sequence[Run], test: str = "", environment: Provenance | None = None) -> Baseline:
    """Keep each metric that all the runs have, on the steps that they share."""
    recorded = {name: Recorded.logged([run.metric(name) for run in runs]) for name in CURVES}
    curves = {name: _stored(curve) for name, curve in recorded.items() if len(curve.steps)}
    speed = {name: found for name in WORSE if (found := _speed(runs, name))}
    peaks = [peak for run in runs if (peak := peak_of(run.metric("device_memory")))]
    extents: list[tuple[int, int]] = []
    if counted := counted_metric(curves, speed):
        numbered = counted in curves and curves[counted].numbered
        extents = [extent(run.metric(counted), numbered) for run in runs]
    return Baseline(
        version=BASELINE_VERSION,
        test=test,
        runs=len(runs),
        environment=environment,
        first_step=max((first for first, _ in extents), default=None),
        last_steps=tuple(last for _, last in extents),
        speed=speed,
        peak_memory_mib=tuple(peaks) if len(peaks) == len(runs) else (),
        curves=curves,
    )


def flaw_of(baseline: Baseline, runs: Sequence[Run]) -> str | None:
    """Why this baseline could not judge a run, if so."""
    for name in ("loss", *WORSE):
        logged = sum(bool(run.metric(name)) for run in runs)
        if 0 < logged < len(runs) and (name == "loss" or not baseline.curves):
            return f"only {logged} of the {len(runs)} runs logged {name}"
    if runs[0].metric("loss") and "loss" not in baseline.curves:
        return "the runs logged their losses at no common step"
    if not baseline.curves and not baseline.speed:
        return "the runs logged no loss, step time or throughput"
    if not baseline.curves and baseline.runs < FEWEST_RUNS:
        return f"the runs logged only timings, and those are judged only from {FEWEST_RUNS} runs up"
    return None


def unmet_checks(findings: Sequence[Finding]) -> set[str]:
    return {finding.name for finding in findings if finding.status in (CheckStatus.FAILED, CheckStatus.MISSING)}


def counted_metric(curves: Mapping[str, RecordedCurve], speed: Mapping[str, RecordedSpeed]) -> str | None:
    """The metric by whose points the steps of a run are counted."""
    return next((name for name in (*CURVES, *WORSE) if name in curves or name in speed), None)


def extent(series: Series, numbered: bool) -> tuple[int, int]:
    """The first and the last step; without `numbered`, observations counted from 1."""
    return (int(series.steps[0]), int(series.steps[-1])) if numbered else (1, len(series))


def _stored(curve: Recorded) -> RecordedCurve:
    kept = np.unique(np.linspace(0, len(curve.steps) - 1, MOST_STEPS).round().astype(int))
    values = {}
    for step, column in zip(curve.steps[kept].tolist(), curve.runs[:, kept].T.tolist(), strict=True):
        row = tuple(float(f"{value:.9g}") for value in column)
        values[step] = row[:1] if len(set(row)) == 1 else row
    return RecordedCurve(numbered=curve.numbered, values=values)


def _speed(runs: Sequence[Run], metric: str) -> RecordedSpeed | None:
    paces = [pace for run in runs if (pace := pace_of(run.metric(metric), run.warmup))]
    return recorded_speed(paces) if len(paces) == len(runs) else None
