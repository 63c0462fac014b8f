"""Judging a job that still runs."""

from traingate.judge.checks.copies import by_copy
from traingate.judge.checks.health import lasting_divergence, lasting_nonfinite
from traingate.judge.checks.output import files_check, log_check
from traingate.judge.checks.overfit import lasting_overfit, overfit
from traingate.judge.checks.steps import advanced, asked, pacing_series, printed_steps, steps_check
from traingate.model.evidence import Evidence
from traingate.model.job import Job
from traingate.model.outcome import Stop
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding


def early_stop(job: Job, evidence: Evidence) -> tuple[Stop, str] | None:
    """Why the job can be ended now, if it can."""
    if doom := lasting_failure(job, evidence):
        return Stop.DOOMED, doom.message
    if job.pytest is not None:
        return None  # its later cases must still run
    if job.stop_after is not None and _observations(job, evidence) >= job.stop_after:
        return Stop.SATISFIED, f"it reached {counted(job.stop_after, 'observation')}"
    if reached := _overfitted(job, evidence):
        return Stop.SATISFIED, reached.message
    return None


def lasting_failure(job: Job, evidence: Evidence) -> Finding | None:
    """A failed check that nothing later can mend, and that no failure of the infrastructure excuses."""
    checks = job.checks
    if checks.finite and (found := lasting_nonfinite(evidence)):
        return found
    if checks.divergence and (found := lasting_divergence(evidence)):
        return found
    if checks.overfit and checks.overfit.stop_early and job.pytest is None:
        return lasting_overfit(checks.overfit, job, evidence)
    return None


def share_done(job: Job, evidence: Evidence) -> float | None:
    """How much of the job is done, from 0 to 1, where the test says how long it is."""
    if job.stop_after:
        return min(_observations(job, evidence) / job.stop_after, 1.0)
    steps = asked(job.checks.steps) if job.checks.steps is not None else None
    total = (steps and steps.at_least) or (job.checks.overfit and job.checks.overfit.max_steps)
    series = pacing_series(evidence)
    if total:
        return min(max(advanced(series), 0) / total, 1.0) if series else 0.0
    if steps and steps.last and series and len(printed := printed_steps(series)):
        return min(int(printed[-1]) / steps.last, 1.0)
    return None


def _planned_copies(job: Job) -> int:
    per_node = job.devices if job.copies == "per_device" else job.copies
    return max(per_node, 1) * job.nodes if isinstance(per_node, int) else 1


def _observations(job: Job, evidence: Evidence) -> int:
    """Of a benchmark's copies, the slowest one's."""
    series = pacing_series(evidence)
    if job.copies is None or series is None:
        return evidence.observations
    copies = by_copy(job, evidence, "throughput") or by_copy(job, evidence, series.name)
    return min(map(len, copies.values())) if len(copies) >= _planned_copies(job) else 0


def _overfitted(job: Job, evidence: Evidence) -> Finding | None:
    """The job goes on while stopping it would fail a check that it may yet meet."""
    checks = job.checks
    if not (checks.overfit and checks.overfit.stop_early) or (job.copies and not _observations(job, evidence)):
        return None
    findings = [overfit(checks.overfit, job, evidence)]
    if checks.steps is not None:
        findings.append(steps_check(asked(checks.steps), job, evidence, stopped_early=True))
    if checks.log:
        findings.append(log_check(checks.log, evidence))
    if checks.files:
        findings.append(files_check(checks.files, evidence))
    return findings[0] if all(finding.status is CheckStatus.PASSED for finding in findings) else None
