"""`overfit`: the mean of three losses in a row gets under a limit in time."""

import numpy as np

from traingate.judge.checks.health import has_gradient
from traingate.judge.checks.steps import advanced
from traingate.judge.curves import failure, moment, not_logged, trainings_of, whole_curves, whose
from traingate.model.checks import OverfitCheck
from traingate.model.evidence import Evidence, Floats, Series
from traingate.model.job import Job
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

WINDOW = 3


def overfit(check: OverfitCheck, job: Job, evidence: Evidence) -> Finding:
    findings = [_best(check, views, evidence) for views in _trainings(job, evidence)]
    if not findings:
        return not_logged("overfit", "loss", job)
    return next((finding for finding in findings if finding.status is not CheckStatus.PASSED), findings[0])


def lasting_overfit(check: OverfitCheck, job: Job, evidence: Evidence) -> Finding | None:
    """The failure of a training that has used up `max_steps`."""
    for views in _trainings(job, evidence) if check.max_steps else ():
        if all(len(view) >= WINDOW and advanced(view) > (check.max_steps or 0) for view in views):
            finding = _best(check, views, evidence)
            if finding.status is CheckStatus.FAILED:
                return finding
    return None


def _trainings(job: Job, evidence: Evidence) -> list[list[Series]]:
    """Each training's loss, then the same from its other sources: a file may lag behind the log that stopped a job."""
    curves = whole_curves(evidence, "loss")
    trainings = []
    for loss in trainings_of(job, evidence, "loss"):
        others = [curve for curve in curves if curve.source != loss.source and curve.case == loss.case]
        trainings.append([loss, *(curve for curve in others if (curve.rank or 0) == (loss.rank or 0))])
    return trainings


def _best(check: OverfitCheck, views: list[Series], evidence: Evidence) -> Finding:
    findings = [_reached(check, view, evidence) for view in views]
    return next((finding for finding in findings if finding.status is CheckStatus.PASSED), findings[0])


def _reached(check: OverfitCheck, loss: Series, evidence: Evidence) -> Finding:
    if len(loss) < WINDOW:
        return Finding.missing(
            "overfit", f"`overfit` needs {WINDOW} losses in a row, and {len(loss)} came{whose(loss)}"
        )
    means = _means(loss, evidence)
    under = means < check.below
    if under.any():
        end = int(under.argmax()) + WINDOW
        taken = advanced(loss, end)
        fact = f"the mean of three losses got to {means[end - WINDOW]:.4g} at {moment(loss, end - 1)}{whose(loss)}"
        if check.max_steps is None or taken <= check.max_steps:
            return Finding.of("overfit", True, f"{fact}, which is under {check.below:g}")
        late = f"{fact}, after {taken} steps; it must be under {check.below:g} within {check.max_steps}"
        return failure("overfit", loss, end - 1, late)
    if np.isinf(means).all():
        return failure("overfit", loss, -1, f"the loss{whose(loss)} was never both finite and more than a constant 0")
    best = int(means.argmin())
    within = "" if check.max_steps is None else f" within {check.max_steps}"
    fact = f"the mean of three losses{whose(loss)} got no lower than {means[best]:.4g}"
    message = f"{fact} in {counted(advanced(loss), 'step')}; it must be under {check.below:g}{within}"
    return failure("overfit", loss, best + WINDOW - 1, message)


def _means(loss: Series, evidence: Evidence) -> Floats:
    """The mean of each three losses in a row; infinite where they prove nothing."""
    values = loss.values
    with np.errstate(all="ignore"):
        means: Floats = values[:-2] + values[1:-1]
        means += values[2:]
        means /= WINDOW
    means[~np.isfinite(means)] = np.inf
    if values[0] == 0 and not has_gradient(evidence, loss.case):
        means[: int((values != 0).argmax()) if values.any() else len(means)] = np.inf
    return means
