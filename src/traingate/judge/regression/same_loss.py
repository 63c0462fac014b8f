"""`same_loss_as`: one test's loss against another's, on the steps that they share."""

from dataclasses import replace

import numpy as np

from traingate.judge.regression.aligned import Aligned, Recorded, align, is_numbered
from traingate.judge.regression.bands import TIGHT, Comparison, compare
from traingate.judge.regression.words import departed, percent
from traingate.model.baseline import LARGEST_VALUE, Baseline, References
from traingate.model.checks import SameLossCheck
from traingate.model.curves import Band
from traingate.model.evidence import Series
from traingate.model.units import counted
from traingate.model.verdict import Finding

NAME = "same_loss_as"


def same_loss_check(asked: str | SameLossCheck, loss: Series, references: References) -> tuple[Finding, Band | None]:
    check = SameLossCheck(test=asked) if isinstance(asked, str) else asked
    twin = references.twin.series.get("loss") if references.twin else None
    if not loss or not twin:
        whose = f"by {check.test}" if loss else "by this test"
        return Finding.missing(NAME, f"no loss was logged {whose}, so there is nothing to compare"), None
    # Without steps, a resumed run could be laid beside any part of the other.
    comparable = (is_numbered(twin) and loss.has_steps) or len(loss) == len(twin)
    aligned = align(Recorded.logged([twin]), loss) if comparable else None
    if aligned is None:
        message = f"no shared steps: this test logged {_reach(loss)}, and {check.test} logged {_reach(twin)}"
        return Finding.missing(NAME, message), None

    comparison, tolerance = _compare(aligned, check, references.twin_baseline)
    if comparison.departure:
        return departed(NAME, comparison, comparison.departure, loss), comparison.band
    gap = np.abs(aligned.values - aligned.centre) / np.maximum(np.abs(aligned.centre), 1 / LARGEST_VALUE)
    message = (
        f"loss is within {tolerance} of {check.test} on {counted(len(comparison.aligned), 'shared step')} "
        f"({aligned.steps[0]} to {aligned.steps[-1]}); the largest difference is {percent(gap.max())}"
    )
    return Finding.of(NAME, True, message), comparison.band


def _compare(aligned: Aligned, check: SameLossCheck, baseline: Baseline | None) -> tuple[Comparison, str]:
    within = check.within
    if within is None and baseline:
        within = baseline.within
        if within is None and (widened := _with_recorded_spread(aligned, baseline)):
            return compare(widened, check.test), "the recorded band"
    within = TIGHT if within is None else within
    return compare(aligned, check.test, within), percent(within)


def _with_recorded_spread(aligned: Aligned, baseline: Baseline) -> Aligned | None:
    """Lay the recorded runs around the other test's curve of today: their spread is borrowed, not their level."""
    curve = baseline.curves.get("loss")
    if curve is None or baseline.runs < 2 or curve.numbered != aligned.numbered:
        return None
    recorded = Recorded.stored(curve, baseline.runs)
    # A baseline of a shorter run has no band for the rest, which must not go unjudged.
    if aligned.steps.min() < recorded.steps[0] or aligned.steps.max() > recorded.steps[-1]:
        return None
    kept = np.isin(aligned.steps, recorded.steps)
    if not kept.any():
        return None
    runs = recorded.runs[:, np.searchsorted(recorded.steps, aligned.steps[kept])]
    # Today's curve is one run where a band's centre is the mean of many, and a difference of two runs varies more.
    stretch = (2 / (1 + 1 / baseline.runs)) ** 0.5
    if (runs > 0).all():
        runs = aligned.centre[kept] * (runs / runs.mean(axis=0)) ** stretch
    else:
        runs = aligned.centre[kept] + (runs - runs.mean(axis=0)) * stretch
    return replace(
        aligned,
        steps=aligned.steps[kept],
        runs=runs,
        values=aligned.values[kept],
        points=aligned.points[kept],
        rounding=aligned.rounding[kept],
    )


def _reach(series: Series) -> str:
    if series.has_steps:
        return f"steps {series.steps[0]} to {series.steps[-1]}"
    return f"{counted(len(series), 'value')} without steps"
