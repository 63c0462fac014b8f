"""`finite` and `divergence`. The `lasting_` functions give failures that no later point can mend."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from traingate.judge.curves import curves_of, failure, moment, streaks, stretches_of, whole_curves, whose
from traingate.model.evidence import Evidence, Series
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

# A loss scaler halves its scale at each overflow. It may start as high as 2^32; once settled it needs two or three.
OPENING_OVERFLOWS = 32
LATER_OVERFLOWS = 20
CLOSING_OVERFLOWS = 5
_OPENING_POINTS = 3

GROWTH = 10
POINTS_IN_A_ROW = 3
ENORMOUS = 1e8


def finite(evidence: Evidence) -> Finding:
    if found := lasting_nonfinite(evidence) or _unrecovered(evidence) or _dead_loss(evidence) or _collapsed(evidence):
        return found
    losses, norms = evidence.metric("loss"), evidence.metric("grad_norm")
    if not losses:
        return Finding("finite", CheckStatus.SKIPPED, "no loss was logged")
    message = "the loss is finite" if len(losses) == 1 else f"all {len(losses)} losses are finite"
    for series, noun in ((norms, "gradient norm"), (evidence.metric("eval_loss"), "evaluation value")):
        if series and (count := len(series) - np.count_nonzero(np.isfinite(series.values))):
            message += f"; {counted(int(count), noun)} overflowed"
    return Finding.of("finite", True, message)


def lasting_nonfinite(evidence: Evidence) -> Finding | None:
    found = [*_nonfinite_losses(evidence)] or [*_long_overflows(evidence)]
    return min(found, key=lambda finding: finding.line or math.inf, default=None)


def _nonfinite_losses(evidence: Evidence) -> Iterator[Finding]:
    for curve in curves_of(evidence, "loss"):
        is_finite = np.isfinite(curve.values)
        if not is_finite.all():
            index = int(is_finite.argmin())
            word = "NaN" if math.isnan(curve.values[index]) else "infinite"
            # A closing summary or a remark is no observation of the curve, so only its line can place it.
            stray = curve.lines is not None and not curve.has_steps and not is_finite.any()
            where = f"on line {curve.line(index)}" if stray else f"at {moment(curve, index)}"
            yield failure("finite", curve, index, f"loss is {word} {where}{whose(curve)}")


def _overflows(evidence: Evidence) -> Iterator[tuple[Series, Sequence[int], Sequence[int]]]:
    """Each curve of gradient norms that overflowed, with the starts and the lengths of its streaks."""
    if all(np.isfinite(curve.values).all() for curve in curves_of(evidence, "grad_norm")):
        return
    for curve in whole_curves(evidence, "grad_norm"):
        starts, lengths = streaks(~np.isfinite(curve.values))
        if len(starts):
            yield curve, starts.tolist(), lengths.tolist()


def _overflow(curve: Series, start: int, extent: str) -> Finding:
    message = f"gradient norm is NaN or infinite {extent}, from {moment(curve, start)}{whose(curve)}"
    return failure("finite", curve, start, message)


def _long_overflows(evidence: Evidence) -> Iterator[Finding]:
    for curve, starts, lengths in _overflows(evidence):
        for start, length in zip(starts, lengths, strict=True):
            if length > OPENING_OVERFLOWS or (length >= LATER_OVERFLOWS and start >= _OPENING_POINTS):
                yield _overflow(curve, start, f"{length} times in a row")
                break


def _unrecovered(evidence: Evidence) -> Finding | None:
    loss = evidence.metric("loss")
    # Transformers' Trainer logs a NaN loss as 0.
    masked = bool(loss) and loss.values[-1] == 0
    for curve, starts, lengths in _overflows(evidence):
        start, length = starts[-1], lengths[-1]
        if length == len(curve):
            return _overflow(curve, start, "throughout")
        if start + length == len(curve) and (length >= CLOSING_OVERFLOWS or masked):
            return _overflow(curve, start, "to the end, with a loss of exactly 0" if masked else "to the end")
    evaluated = evidence.metric("eval_loss")
    if masked and evaluated and np.isnan(evaluated.values[-1]) and not evidence.metric("grad_norm"):
        message = "the loss ended at exactly 0, which is how Trainer logs a NaN, and the evaluation loss is NaN"
        return failure("finite", evaluated, -1, message)
    return None


def has_gradient(evidence: Evidence, case: str | None) -> bool:
    norms = (curve.values for curve in curves_of(evidence, "grad_norm") if curve.case == case)
    return any((np.isfinite(values) & (values != 0)).any() for values in norms)


def _dead_loss(evidence: Evidence) -> Finding | None:
    # Ranks are taken together, since all stages of a pipeline but the last may print 0.
    curves = curves_of(evidence, "loss")
    alive = {curve.case for curve in curves if curve.values.any()}
    for curve in curves:
        if curve.case not in alive and not has_gradient(evidence, curve.case):
            message = f"loss is exactly 0 throughout{whose(curve)}, with no gradient: nothing was learned"
            return failure("finite", curve, 0, message)
        alive.add(curve.case)
    return None


def _collapsed(evidence: Evidence) -> Finding | None:
    """Trainer logs a NaN as 0. A loss that really gets to 0 falls first."""
    loss = evidence.metric("loss")
    if not loss or loss.values[-1] or evidence.metric("grad_norm"):
        return None
    zero = int(loss.values.astype(bool).argmin())
    if zero < 2 or len(loss) - zero < POINTS_IN_A_ROW or loss.values[zero:].any():
        return None
    if loss.values[:zero].min() < loss.values[0] / 2 or loss.values[0] < 0:
        return None
    message = f"loss dropped from {loss.values[zero - 1]:.4g} to exactly 0 at {moment(loss, zero)}, and stayed there"
    return failure("finite", loss, zero, f"{message}: some trainers log a NaN so")


def divergence(evidence: Evidence) -> Finding:
    if found := lasting_divergence(evidence):
        return found
    groups = stretches_of(evidence, "loss")
    for stretches in groups:
        if found := _bad_end(stretches[0], stretches[-1]):
            return found
    if not groups:
        return Finding("divergence", CheckStatus.SKIPPED, "no loss was logged")
    return Finding.of("divergence", True, "the loss did not blow up")


def lasting_divergence(evidence: Evidence) -> Finding | None:
    for stretches in stretches_of(evidence, "loss"):
        first = stretches[0]
        if len(first) < POINTS_IN_A_ROW and len(stretches) == 1:
            continue
        least = _opening_limit(first)
        for stretch in stretches:
            if not (stretch.values > least).any():
                continue
            limit = _limit(first, stretch)
            starts, lengths = streaks(stretch.values > limit)
            if len(long := starts[lengths >= POINTS_IN_A_ROW]):
                return _blown_up(stretch, int(long[0]), limit, f"{POINTS_IN_A_ROW} points in a row are")
    return None


def _bad_end(first: Series, last: Series) -> Finding | None:
    start, end = float(first.values[0]), float(last.values[-1])
    if end > (limit := _limit(first, last)):
        return _blown_up(last, -1, limit, "the last point is")
    if abs(end) >= ENORMOUS and abs(end) >= abs(start):
        message = f"loss went from {start:.4g} to {end:.4g} at {moment(last, -1)}{whose(last)}, and never came back"
        return failure("divergence", last, -1, message)
    return None


def _blown_up(curve: Series, index: int, limit: float, subject: str) -> Finding:
    where = f"{moment(curve, index)}{whose(curve)}"
    message = f"loss diverged to {curve.values[index]:.4g} at {where}: {subject} above {limit:.4g}"
    return failure("divergence", curve, index, message)


def _opening_limit(curve: Series) -> float:
    opening = sorted(value for value in curve.values[:3].tolist() if math.isfinite(value))
    if not opening:
        return math.inf
    level = abs(opening[(len(opening) - 1) // 2] / 2 + opening[len(opening) // 2] / 2)
    # A loss that blows up at its second point must not set its own limit. A first loss of 0 is a placeholder.
    if first := abs(float(curve.values[0])):
        level = min(level, GROWTH * max(1.0, first))
    return GROWTH * max(1.0, level)


def _limit(first: Series, stretch: Series) -> float:
    """After a restart of the step counter comes another epoch, or another model whose loss has another scale."""
    least = _opening_limit(first)
    return min(max(least, _opening_limit(stretch)), GROWTH * least)
