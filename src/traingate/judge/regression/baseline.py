"""The `baseline` check: curves, the number of steps, speed and memory, in one finding."""

import shlex
from collections.abc import Iterator

import msgspec
import numpy as np

from traingate.judge.checks.steps import interval_of
from traingate.judge.regression.aligned import Recorded, align, is_numbered
from traingate.judge.regression.bands import TIGHT, Comparison, compare, gradient_slack
from traingate.judge.regression.rates import false_alarm_rate, prediction_factor, rate_of
from traingate.judge.regression.recording import CURVES, Run, counted_metric, extent
from traingate.judge.regression.speed import FEWEST_RUNS, WORSE, Change, memory_change, pace_of, peak_of, speed_changes
from traingate.judge.regression.words import departed, listed, percent, since_recording
from traingate.model.baseline import Baseline, References, hardware_name
from traingate.model.checks import BaselineCheck
from traingate.model.curves import Band
from traingate.model.evidence import Series
from traingate.model.hardware import Provenance
from traingate.model.job import Job
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

NAME = "baseline"


def baseline_check(job: Job, run: Run, references: References) -> tuple[Finding, dict[str, Band]]:
    baseline = references.baseline
    if baseline is None:
        return Finding.missing(NAME, _how_to_record(job, references)), {}
    asked = job.checks.baseline
    within = asked.within if isinstance(asked, BaselineCheck) and asked.within is not None else baseline.within
    parts, bands = curve_findings(NAME, baseline, run, f"the baseline ({counted(baseline.runs, 'run')})", within)
    if not was_ended_early(job, run):
        parts += step_findings(NAME, baseline, run)
    parts += _speed_findings(baseline, run, references.provenance)

    finding = in_one(NAME, parts)
    if finding.status is CheckStatus.FAILED and (since := since_recording(baseline.environment, references.provenance)):
        finding = msgspec.structs.replace(finding, message=f"{finding.message}; {since}")
    return finding, bands


def was_ended_early(job: Job, run: Run) -> bool:
    """Whether traingate ended the job, so that its last step is a matter of timing."""
    if job.checks.overfit and job.checks.overfit.stop_early:
        return True
    return job.stop_after is not None and any(len(run.metric(name)) >= job.stop_after for name in (*CURVES, *WORSE))


def in_one(check: str, parts: list[Finding]) -> Finding:
    """The worst of the parts speak for all. A skipped part is only a remark: remarks alone are no evidence."""
    for status in (CheckStatus.FAILED, CheckStatus.MISSING):
        if worst := [part for part in parts if part.status is status]:
            return msgspec.structs.replace(worst[0], message="; ".join(part.message for part in worst))
    message = "; ".join(part.message for part in parts)
    if any(part.status is CheckStatus.PASSED for part in parts):
        return Finding.of(check, True, message)
    return Finding.missing(check, f"nothing could be compared: {message}")


def remark(check: str, message: str) -> Finding:
    return Finding(check, CheckStatus.SKIPPED, message)


def curve_findings(
    check: str, baseline: Baseline, run: Run, label: str, within: float | None = None
) -> tuple[list[Finding], dict[str, Band]]:
    """Each curve that left its band, the earliest first; each that can't be compared; and those that held."""
    comparisons: dict[str, Comparison] = {}
    absent = []
    for metric in (name for name in CURVES if name in baseline.curves):
        recorded, series = Recorded.stored(baseline.curves[metric], baseline.runs), run.metric(metric)
        if (aligned := align(recorded, series)) is None:
            absent.append(Finding.missing(check, _why_not_compared(recorded, series, label)))
            continue
        loss = comparisons.get("loss")
        slack = gradient_slack(loss.aligned) if metric == "grad_norm" and loss and not loss.predicted else 0.0
        comparisons[metric] = compare(aligned, label, within, slack)

    left = [(found, found.departure) for found in comparisons.values() if found.departure]
    left.sort(key=lambda pair: pair[0].aligned.steps[pair[1].at])
    findings = [departed(check, found, departure, run.metric(found.aligned.metric)) for found, departure in left]
    if comparisons and not left:
        findings.append(Finding.of(check, True, _agreement(list(comparisons.values()), label, baseline.runs, within)))
    return findings + absent, {metric: found.band for metric, found in comparisons.items()}


def step_findings(check: str, baseline: Baseline, run: Run) -> list[Finding]:
    """A failure if training began or ended at another step."""
    metric = counted_metric(baseline.curves, baseline.speed)
    if metric is None or not (series := run.metric(metric)):
        return []
    curve = baseline.curves.get(metric)
    numbered = curve is not None and curve.numbered
    if numbered and not series.has_steps:
        return []  # such a log is compared only if it has as many points as were recorded
    first, last = extent(series, numbered)
    steps = sorted(curve.values) if curve and numbered else [1]
    # A log shows neither end of the training more closely than by its own interval.
    slack = interval_of(series.steps) if numbered and is_numbered(series) else 1
    beyond = max(slack, int(np.median(np.diff(steps)))) if len(steps) > 1 else slack
    lasts = np.array(baseline.last_steps, dtype=np.float64)
    spread = 0.0
    if lasts.min() < lasts.max():
        spread = prediction_factor(rate_of("steps", baseline.runs) / 2, baseline.runs) * float(lasts.std(ddof=1))
    unit = "step" if numbered else "observation"
    if not lasts.mean() - spread - slack < last < lasts.mean() + spread + beyond:
        expected = f"{lasts.min():.0f}" + (f" to {lasts.max():.0f}" if spread else "")
        message = f"the number of steps differs: the run ended at {unit} {last}, not {expected}"
    elif first >= steps[0] + slack or (baseline.first_step is not None and first <= baseline.first_step - beyond):
        message = f"the number of steps differs: the run began at {unit} {first}, not {steps[0]}"
    else:
        return []
    return [Finding(check, CheckStatus.FAILED, message, metric, series.point(-1)[0], series.line(-1))]


def _agreement(comparisons: list[Comparison], label: str, runs: int, within: float | None) -> str:
    tight = [found.aligned.metric for found in comparisons if not found.predicted]
    loose = [f"{found.aligned.metric} within about {percent(found.width)}" for found in comparisons if found.predicted]
    ways = []
    if loose:
        ways.append(f"{listed(loose)} (a prediction band set for {percent(false_alarm_rate(runs))} false alarms)")
    if tight:
        ways.append(f"{listed(tight)} within {percent(TIGHT if within is None else within)} and rounding at every step")
    return f"agrees with {label} on {counted(len(comparisons[0].aligned), 'step')}: {', '.join(ways)}"


def _why_not_compared(recorded: Recorded, series: Series, label: str) -> str:
    if not series:
        return f"{label} has {series.name}, but this run logged none"
    return (
        f"{series.name} shares no step with {label}, which has {counted(len(recorded.steps), 'point')} "
        f"from step {recorded.steps[0]} to {recorded.steps[-1]}"
    )


def _speed_findings(baseline: Baseline, run: Run, provenance: Provenance | None) -> Iterator[Finding]:
    if baseline.runs < FEWEST_RUNS:
        if baseline.speed or baseline.peak_memory_mib:
            yield remark(NAME, f"speed and memory are judged only from {FEWEST_RUNS} recorded runs up")
        return
    for metric in (name for name in WORSE if name in baseline.speed):
        series = run.metric(metric)
        if (pace := pace_of(series, run.warmup)) is None:
            yield Finding.missing(NAME, f"the baseline has {metric}, but this run logged none after its warm-up")
            continue
        whole, late = speed_changes(metric, baseline.speed[metric], pace)
        if late.regressed and not whole.regressed:
            step = series.point(pace.late_from)[0]
            what = f"{metric} in the last part of the run" + ("" if step is None else f" (from step {step})")
            finding = _changed(metric, what, late)
            yield msgspec.structs.replace(finding, step=step, line=series.line(pace.late_from))
        else:
            yield _changed(metric, metric, whole)
    if baseline.peak_memory_mib:
        if peak := peak_of(run.metric("device_memory")):
            yield _changed("device_memory", "peak memory", memory_change(baseline.peak_memory_mib, peak))
        else:  # a log that is judged after the fact has no samples of the devices, and isn't expected to
            status = CheckStatus.MISSING if provenance and provenance.devices else CheckStatus.SKIPPED
            yield Finding(NAME, status, "the baseline has peak memory, but none was measured in this run")


def _changed(metric: str, what: str, change: Change) -> Finding:
    unit = {"step_time": " s", "device_memory": " MiB"}.get(metric, "")
    worse, better, harm = ("larger", "smaller", "growth") if unit == " MiB" else ("slower", "faster", "slowdown")
    side = worse if change.worse >= 0 else better
    message = (
        f"{what} is {change.value:.5g}{unit}, {percent(change.worse)} {side} than the recorded {change.usual:.5g}{unit}"
        f" (the smallest {harm} that this baseline can detect is {percent(change.limit)})"
    )
    if change.regressed:
        return Finding(NAME, CheckStatus.FAILED, message, metric)
    if change.improved:
        message += ", an improvement: record the baseline again to keep it"
    return Finding.of(NAME, True, message)


def _how_to_record(job: Job, references: References) -> str:
    if job.run is None and job.pytest is None:
        command = f"traingate baseline from LOG... -o {shlex.quote(references.baseline_path)}"
    else:
        target = "" if job.target_name == "local" else f" --target {shlex.quote(job.target_name)}"
        command = f"traingate baseline record {shlex.quote(job.name)}{target}"
    hardware = hardware_name(references.provenance or Provenance(arch=job.arch))
    return f"no baseline for {hardware} at {references.baseline_path}; record one with `{command}`"
