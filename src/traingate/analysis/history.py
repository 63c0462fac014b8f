"""Each test's past results: its trend, how flaky it is, and where its figures shifted."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from traingate.judge.regression.bands import TIGHT
from traingate.judge.regression.shifts import shifts
from traingate.judge.regression.speed import SMALLEST_CHANGE
from traingate.model.baseline import LARGEST_VALUE, TrendPoint
from traingate.model.errors import UsageError, did_you_mean
from traingate.model.trend import History, Shift
from traingate.model.verdict import Status
from traingate.store.history import trends


def histories(root: Path, name: str | None = None) -> list[History]:
    """Of every test, or of those that `name` selects: a test, its matrix legs, or a pattern."""
    known = trends(root)
    chosen = [test for test in sorted(known) if name is None or _selects(name, test)]
    if name is not None and not chosen:
        raise UsageError(f"No run in {root / '.traingate'} has a result for {name!r}.{did_you_mean(name, known)}")
    return [history_of(test, known[test]) for test in chosen]


def history_of(name: str, points: list[TrendPoint]) -> History:
    counts = Counter(point.status for point in points)
    verdicts = [point.status for point in points if point.status is not Status.ERROR]
    flaky = _flaky(points)
    by_hardware = defaultdict(list)
    for point in points:
        if point.status is not Status.ERROR:
            by_hardware[point.hardware].append(point)
    found = [
        shift
        for alike in by_hardware.values()
        for metric in ("step_time", "final_loss")
        for shift in _shifts(metric, alike)
    ]
    return History(
        name=name,
        passed=counts[Status.PASSED],
        failed=counts[Status.FAILED],
        errors=counts[Status.ERROR],
        flaky=flaky,
        flaky_rate=flaky / len(points),
        flips=sum(one is not other for one, other in pairwise(verdicts)),
        shifts=sorted(found, key=lambda shift: shift.run_id),
        runs=points,
    )


def _selects(pattern: str, test: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern.replace("[", "[[]")) for name in (test, test.partition("/")[0]))


def _flaky(points: Sequence[TrendPoint]) -> int:
    def code(point: TrendPoint) -> tuple[str, ...]:
        """Outside a clean commit, only the repeats of one run are known to have run the same code."""
        return point.commit if point.commit and not point.dirty else point.run_id, point.hardware, point.flags

    passing = {code(point) for point in points if point.status is Status.PASSED}
    # Without git nothing says what changed, so a lone failure between two passes is taken for a flaky one.
    passing.update(
        code(point)
        for before, point, after in zip(points, points[1:], points[2:], strict=False)
        if not point.commit and before.status is after.status is Status.PASSED and before.flags == point.flags
    )
    retried = sum(point.status is Status.PASSED and point.attempts > 1 for point in points)
    return retried + sum(point.status is Status.FAILED and code(point) in passing for point in points)


def _shifts(metric: str, points: Sequence[TrendPoint]) -> Iterator[Shift]:
    timed = metric == "step_time"
    lowest = 0 if timed else -LARGEST_VALUE
    points = [
        point
        for point in points
        if getattr(point, metric) is not None and lowest < getattr(point, metric) < LARGEST_VALUE
    ]
    values = np.array([getattr(point, metric) for point in points], dtype=np.float64)
    if not len(values):
        return
    if timed:
        starts = shifts(np.log(values), float(np.log1p(SMALLEST_CHANGE)))
    else:
        starts = shifts(values, TIGHT * float(np.median(np.abs(values))))
    levels = [float(np.median(level)) for level in np.split(values, starts)]
    for start, (before, after) in zip(starts, pairwise(levels), strict=True):
        point = points[start]
        yield Shift(
            metric=metric,
            before=before,
            after=after,
            run_id=point.run_id,
            commit=point.commit,
            dirty=point.dirty,
            previous_commit=points[start - 1].commit,
            hardware=point.hardware,
        )
