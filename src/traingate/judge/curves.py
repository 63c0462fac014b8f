"""Ways to look at a metric's curves that several checks share."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from traingate.model.evidence import LOG, Evidence, Series
from traingate.model.job import Job
from traingate.model.verdict import CheckStatus, Finding

Flags = NDArray[np.bool_]


def curves_of(evidence: Evidence, name: str) -> list[Series]:
    """Every curve of a metric, before duplicates are merged."""
    found = [curve for curve in evidence.curves if curve.name == name and len(curve)]
    merged = evidence.series.get(name)
    return found or ([merged] if merged else [])


def stretches_of(evidence: Evidence, name: str) -> list[list[Series]]:
    """For each source, rank and case: its curves in order, one for each restart of the step counter."""
    groups: dict[tuple[str, int | None, str | None], list[Series]] = defaultdict(list)
    for curve in curves_of(evidence, name):
        # Of a loss's parts and means, the readers keep only the NaNs. Those are for `finite`, and are no curve.
        if name != "loss" or np.isfinite(curve.values[0]) or np.isfinite(curve.values).any():
            groups[curve.source, curve.rank, curve.case].append(curve)
    return list(groups.values())


def whole_curves(evidence: Evidence, name: str) -> list[Series]:
    """One curve for each source, rank and case."""
    return [_joined(stretches) for stretches in stretches_of(evidence, name)]


def trainings_of(job: Job, evidence: Evidence, name: str) -> list[Series]:
    """One curve for each training that the job held: its cases, its copies, or else just itself."""
    merged = evidence.metric(name)
    apart = job.copies is not None
    if not any(curve.case or (apart and curve.rank is not None) for curve in evidence.curves if curve.name == name):
        return [merged] if merged else []
    chosen: dict[tuple[str | None, int | None], Series] = {}
    for curve in sorted(whole_curves(evidence, name), key=lambda curve: curve.source != merged.source):
        if curve.case or (apart and curve.rank is not None):
            chosen.setdefault((curve.case, curve.rank if apart else None), curve)
    return list(chosen.values())


def _joined(stretches: Sequence[Series]) -> Series:
    first = stretches[0]
    if len(stretches) == 1:
        return first
    lines = [stretch.lines for stretch in stretches if stretch.lines is not None]
    return Series(
        first.name,
        np.concatenate([stretch.values for stretch in stretches]),
        np.concatenate([stretch.steps for stretch in stretches]),
        np.concatenate(lines) if len(lines) == len(stretches) else None,
        first.source,
        first.rank,
        first.case,
    )


def streaks(flags: Flags) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each run of true flags starts, and its length."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2] - edges[::2]


def moment(series: Series, index: int) -> str:
    step, _ = series.point(index)
    return f"observation {index % len(series) + 1}" if step is None else f"step {step}"


def whose(series: Series) -> str:
    """Words that tell a curve from the job's others, with a leading space, or nothing."""
    rank = "" if series.rank is None else f" on rank {series.rank}"
    if series.case:
        return f"{rank} in {series.case}"
    return rank if series.source == LOG else f"{rank} in {series.source}"


def failure(check: str, series: Series, index: int, message: str) -> Finding:
    """A failed check that points at one of a curve's points."""
    return Finding(check, CheckStatus.FAILED, message, series.name, series.point(index)[0], series.line(index))


def not_logged(check: str, metric: str, job: Job) -> Finding:
    if metric.startswith("device_"):
        remedy = "the test needs `devices`, and the vendor's tool where it runs"
    elif metric in job.metrics:
        remedy = f"nothing matched `metrics.{metric}`"
    else:
        remedy = "name it under `metrics` if it has another spelling"
    return Finding.missing(check, f"no {metric} was logged; {remedy}")
