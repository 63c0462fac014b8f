"""`steps`: how far training advanced."""

import re

import numpy as np

from traingate.judge.curves import trainings_of
from traingate.model.checks import StepsCheck
from traingate.model.evidence import NO_STEP, Evidence, Hits, Integers, Pattern, Series
from traingate.model.job import Job
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

_TRAINING = ("loss", "throughput", "step_time", "grad_norm", "lr")
_SAMPLE = 1000  # points from which the logging interval is taken

# A counter on a line with no metric. Evaluating, saving, resuming and building an image count nothing.
BARE_STEP = Pattern(
    "bare step",
    r"(?i)^(?!.*(?:eval|valid|\bval\b|skip|sav(?:e|ing)|resum|restor|load|checkpoint|error|fail))"
    r".*?(?<![\w-])(?:global_)?(?:step|iter|iteration)\"?[ :=#]{1,6}(\d{1,12})\b(?![.,]\d|/\d{1,12} : [A-Z]{3})",
    ("step", "Step", "STEP", "iter", "Iter", "ITER"),
    without_metrics=True,
)


def asked(check: int | StepsCheck) -> StepsCheck:
    return StepsCheck(at_least=check) if isinstance(check, int) else check


def pacing_series(evidence: Evidence) -> Series | None:
    """The series that tells how far training is. Evaluation values and device samples don't."""
    for name in _TRAINING:
        if series := evidence.series.get(name):
            return series
    own = (series for name, series in evidence.series.items() if not name.startswith(("device_", "eval_")))
    return max(own, key=len, default=None) or None


def _bare_steps(evidence: Evidence) -> Series | None:
    """The steps of a job that counts them and logs nothing else."""
    hits = evidence.hits.get(BARE_STEP.key, Hits()).kept
    found = [(hit.line, re.match(BARE_STEP.regex, hit.text)) for hit in hits if hit.rank == hits[0].rank]
    counts = np.array([(line, int(match[1])) for line, match in found if match], np.int64)
    if len(counts) < 2:
        return None  # one alone may be a setting
    return Series("step", counts[:, 1].astype(np.float64), counts[:, 1], counts[:, 0])


def printed_steps(series: Series) -> Integers:
    return series.steps if series.has_steps else series.steps[series.steps != NO_STEP]


def interval_of(steps: Integers) -> int:
    """How many steps lie between two points of the log."""
    gaps = np.diff(steps[:_SAMPLE])
    gaps = np.sort(gaps[gaps > 0])
    return int(gaps[(len(gaps) - 1) // 2]) if len(gaps) else 1


def advanced(series: Series, points: int | None = None) -> int:
    """Steps trained, up to that many points: last - first + the logging interval, added up over epochs."""
    steps = series.steps[:points]
    observations = len(steps)
    if not series.has_steps:
        steps = steps[steps != NO_STEP]
        if 2 * len(steps) <= observations:
            return observations
    interval = interval_of(printed_steps(series))
    # A counter that goes back to its start begins an epoch. One that goes back less repeats steps after a resume.
    drops = np.flatnonzero(steps[1:] < steps[:-1])
    ends = drops[steps[drops + 1] <= steps[0]]
    earlier = int((steps[ends] - steps[ends + 1] + interval).sum())
    return earlier + int(steps[-1]) - int(steps[0]) + interval


def steps_check(check: StepsCheck, job: Job, evidence: Evidence, *, stopped_early: bool = False) -> Finding:
    series = pacing_series(evidence) or _bare_steps(evidence)
    if series is None:
        return Finding.missing("steps", "no training step was logged")
    copies = trainings_of(job, evidence, series.name) if job.copies and job.pytest is None else []
    findings = [_steps_of(each, check, stopped_early, len(copies) > 1) for each in copies or [series]]
    return next((finding for finding in findings if finding.status is not CheckStatus.PASSED), findings[0])


def _steps_of(series: Series, check: StepsCheck, stopped_early: bool, is_copy: bool) -> Finding:
    steps, done = printed_steps(series), advanced(series)
    fact = f"{f'copy {series.rank}' if is_copy else 'training'} advanced {counted(done, 'step')}"
    if len(steps):
        fact += f" ({steps[0]} to {steps[-1]})"
    elif check.first is not None or check.last is not None:
        return Finding.missing("steps", "`first` and `last` need step numbers, and the job printed none")
    if check.first is not None and steps[0] != check.first:
        return _unmet(series, 0, f"the first step logged is {steps[0]}; it must be {check.first}")
    if check.at_least is not None and done < check.at_least:
        return _unmet(series, -1, f"{fact}; it must advance {check.at_least}")
    if check.last is not None and (steps[-1] < check.last if stopped_early else steps[-1] != check.last):
        return _unmet(series, -1, f"the last step logged is {steps[-1]}; it must be {check.last}")
    return Finding.of("steps", True, fact)


def _unmet(series: Series, index: int, message: str) -> Finding:
    return Finding("steps", CheckStatus.FAILED, message, step=series.point(index)[0], line=series.line(index))
