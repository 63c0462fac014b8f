"""What pairs of runs, one on another commit and one on the working tree, have shown so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traingate.judge.regression.aligned import Aligned, Recorded, align
from traingate.judge.regression.bands import TIGHT, compare
from traingate.judge.regression.baseline import curve_findings, in_one, remark, step_findings, was_ended_early
from traingate.judge.regression.rates import student
from traingate.judge.regression.recording import CURVES, Run, baseline_of
from traingate.judge.regression.speed import SMALLEST_CHANGE, WORSE, pace_of
from traingate.judge.regression.words import departed, listed, percent
from traingate.model.curves import Band
from traingate.model.job import Job
from traingate.model.judged import Judged
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

NAME = "against"
FEWEST_PAIRS = 3
RULED_OUT = 0.10  # the answer is clear once a slowdown of this size is ruled out
RULED_OUT_AT_LAST = 0.50  # pairs that leave even this open say nothing of the speed
# Every look at the pairs is one more chance of a false alarm, so all but the last must be very sure.
_EARLY_TAIL, _LAST_TAIL = 0.001, 0.015
_CURVE_LOOKS = (4, 8)  # after these many pairs, curves that never repeat exactly are compared
_TRIMMED = 0.2  # of the pairs at each end: one run that met a busy moment must not decide
_RUN_TIME = "the run time"
_SHORTEST_TIMED_S = 1.0  # the run time of a shorter job is mostly that of starting it


@dataclass(frozen=True)
class Standing:
    finding: Finding
    clear: bool
    bands: dict[str, Band]
    pair: int = 0  # the one that shows it best


@dataclass(frozen=True)
class Pair:
    ref: Run
    own: Run
    curves: Standing  # the one against the other, at every step
    log_ratios: dict[str, float]  # above zero where the working tree is slower


@dataclass(frozen=True)
class Interval:
    """The working tree's slowdown as shares: 0.25 is a quarter slower."""

    estimate: float
    low: float
    high: float
    confidence: float


def seed_of(job: Job, pair: int) -> int:
    """The first two pairs share a seed, which shows whether the test repeats itself."""
    # `same_loss_as` is given the other test's first run to compare with.
    return max(pair - 1, 0) if job.seeds == "vary" and job.checks.same_loss_as is None else 0


def pair_of(job: Job, ref: Judged, own: Judged, label: str) -> Pair:
    theirs, mine = (Run(side.curves.series, side.result.warmup) for side in (ref, own))
    ratios = {}
    for metric, direction in WORSE.items():
        before, after = (pace_of(run.metric(metric), run.warmup) for run in (theirs, mine))
        if before and after:
            ratios[metric] = direction * (math.log(after.whole) - math.log(before.whole))
    if min(ref.result.ran_s, own.result.ran_s) >= _SHORTEST_TIMED_S:
        ratios[_RUN_TIME] = math.log(own.result.ran_s / ref.result.ran_s)
    return Pair(theirs, mine, _one_against_one(job, theirs, mine, label), ratios)


def weigh(job: Job, pairs: Sequence[Pair], ref: str, *, last: bool) -> Standing:
    """`last` says that no further pair will be run."""
    curves = _curves(job, pairs, ref, last)
    speed, speed_is_clear = _speed(pairs, ref, last)
    if curves.finding.status in (CheckStatus.FAILED, CheckStatus.MISSING) and speed.status is not CheckStatus.FAILED:
        return curves
    clear = speed.status is CheckStatus.FAILED or (curves.clear and speed_is_clear)
    return Standing(in_one(NAME, [curves.finding, speed]), clear, curves.bands, curves.pair)


def slowdown(log_ratios: Sequence[float], tail: float) -> Interval:
    """Yuen's interval around a trimmed mean, which is Student's while there are too few pairs to trim."""
    ordered, count = np.sort(log_ratios), len(log_ratios)
    cut = int(_TRIMMED * count) if count >= 10 else 0
    kept = ordered[cut : count - cut]
    spread = float(np.clip(ordered, kept[0], kept[-1]).var(ddof=1)) * (count - 1) / (len(kept) * (len(kept) - 1))
    middle, width = float(kept.mean()), student(tail, len(kept) - 1) * math.sqrt(spread)
    low, estimate, high = (math.expm1(min(value, 700)) for value in (middle - width, middle, middle + width))
    return Interval(estimate, low, high, 1 - 2 * tail)


def _speed(pairs: Sequence[Pair], ref: str, last: bool) -> tuple[Finding, bool]:
    metric = next((name for name in (*WORSE, _RUN_TIME) if all(name in pair.log_ratios for pair in pairs)), None)
    if metric is None:
        return remark(NAME, "speed was not compared, since no step time or throughput is logged on both sides"), True
    if len(pairs) < FEWEST_PAIRS:
        return remark(NAME, "speed was not compared yet"), False
    found = slowdown([pair.log_ratios[metric] for pair in pairs], _LAST_TAIL if last else _EARLY_TAIL)
    message = (
        f"{metric} is {percent(found.estimate)} {'slower' if found.estimate >= 0 else 'faster'} than on {ref} "
        f"({found.confidence * 100:.3g}% confidence interval of the slowdown: {found.low:+.1%} to {found.high:+.1%})"
    )
    if found.low > 0 and found.estimate > SMALLEST_CHANGE:
        return Finding(NAME, CheckStatus.FAILED, message, metric if metric in WORSE else None), True
    if last and found.high >= RULED_OUT_AT_LAST:
        return Finding.missing(NAME, f"the timings are too uneven to compare: {message}"), False
    return Finding.of(NAME, True, message), found.high < RULED_OUT


def _curves(job: Job, pairs: Sequence[Pair], ref: str, last: bool) -> Standing:
    if not any(pairs[0].ref.metric(name) for name in CURVES):
        return Standing(remark(NAME, f"no curves were compared, since none are logged on {ref}"), True, {})
    number = next((n for n, pair in enumerate(pairs) if pair.curves.finding.status is not CheckStatus.PASSED), 0)
    shown = replace(pairs[number].curves, pair=number)
    if shown.finding.status is not CheckStatus.FAILED or (len(pairs) > 1 and _repeats_itself(job, pairs)):
        return shown

    looks = [count for count in _CURVE_LOOKS if count <= len(pairs)]
    if last and len(pairs) < _CURVE_LOOKS[-1] and len(pairs) >= FEWEST_PAIRS:
        looks.append(len(pairs))
    standing = Standing(remark(NAME, "the curves were not compared yet"), False, shown.bands)
    for count in looks:
        standing = _in_the_mean(job, pairs[:count], ref)
        if standing.finding.status is CheckStatus.FAILED:
            break
    return standing


def _one_against_one(job: Job, ref: Run, own: Run, label: str, within: float | None = None) -> Standing:
    baseline = baseline_of([ref])
    findings, bands = curve_findings(NAME, baseline, own, label, within)
    if not was_ended_early(job, own):
        findings += step_findings(NAME, baseline, own)
    return Standing(in_one(NAME, findings), True, bands)


def _repeats_itself(job: Job, pairs: Sequence[Pair]) -> bool:
    """Whether the other commit agrees with itself so well that a difference of the tolerance can't be chance."""
    return _one_against_one(job, pairs[0].ref, pairs[1].ref, "", TIGHT / 10).finding.status is CheckStatus.PASSED


def _in_the_mean(job: Job, pairs: Sequence[Pair], ref: str) -> Standing:
    """A paired test of curves that differ from run to run."""
    findings, bands = [], {}
    for metric in CURVES:
        if aligned := _mean_difference(pairs, metric):
            comparison = compare(aligned, ref)
            bands[metric] = comparison.band
            if comparison.departure:
                findings.append(departed(NAME, comparison, comparison.departure, pairs[0].own.metric(metric)))
    baseline = baseline_of([pair.ref for pair in pairs])
    ends = [[] if was_ended_early(job, pair.own) else step_findings(NAME, baseline, pair.own) for pair in pairs]
    if all(ends):
        findings += ends[0]
    if bands:
        shown = f"{listed(list(bands))} of {counted(len(pairs), 'pair')} differ from {ref} no more than runs do"
        findings.append(Finding.of(NAME, True, shown))
    finding = in_one(NAME, findings)
    return Standing(finding, len(pairs) == _CURVE_LOOKS[-1] or finding.status is CheckStatus.FAILED, bands)


def _mean_difference(pairs: Sequence[Pair], metric: str) -> Aligned | None:
    """The working tree's mean curve, among curves that scatter around the other commit's as such a mean would."""
    both = Recorded.logged([run.metric(metric) for pair in pairs for run in (pair.own, pair.ref)])
    aligned = align(both, pairs[0].own.metric(metric))
    if aligned is None:
        return None
    own, ref = aligned.runs[::2], aligned.runs[1::2]
    differences = own - ref
    # A band predicts one more sample, with 1 + 1/n of their variance; their mean has 1/n of it.
    scatter = (differences - differences.mean(axis=0)) / math.sqrt(len(pairs) + 1)
    runs = ref.mean(axis=0) + scatter
    return Aligned(metric, aligned.steps, runs, own.mean(axis=0), aligned.points, aligned.rounding, aligned.numbered)
