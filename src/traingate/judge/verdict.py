"""Runs a job's checks and weighs their findings against how it ended."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from traingate.judge.checks.bounds import bounds_checks
from traingate.judge.checks.copies import copies_check
from traingate.judge.checks.health import divergence, finite
from traingate.judge.checks.output import broken_cases, cases_check, files_check, log_check
from traingate.judge.checks.overfit import overfit
from traingate.judge.checks.presence import evidence_check
from traingate.judge.checks.recompiles import recompiles
from traingate.judge.checks.steps import asked, steps_check
from traingate.judge.diagnosis import diagnose_cases, named
from traingate.judge.ending import Ending, ending_of
from traingate.judge.live import lasting_failure
from traingate.judge.regression import regression_checks
from traingate.judge.warmup import warmup_of
from traingate.model.baseline import References
from traingate.model.causes import Cause, Fault
from traingate.model.evidence import Evidence
from traingate.model.job import Job
from traingate.model.outcome import Outcome, Stop
from traingate.model.verdict import CheckStatus, Diagnosis, Finding, Status, Verdict

_NO_REFERENCES = References()
# What a job that has lost its gradients goes on to die of, or is left with when its log names no cause.
_VAGUE = (Cause.UNKNOWN, Cause.COLLECTIVE_TIMEOUT)


def judge(job: Job, evidence: Evidence, outcome: Outcome, references: References = _NO_REFERENCES) -> Verdict:
    ending = ending_of(job, evidence, outcome)
    findings = [ending.finding] if ending.finding else []
    if outcome.setup_failed:
        return _weigh(findings, ending, outcome)
    warmup = warmup_of(job, evidence)
    regressions, bands = regression_checks(job, evidence, references, warmup)
    findings += [*_findings(job, evidence, outcome, warmup), *regressions]
    copies = None
    if job.copies is not None:
        finding, copies = copies_check(job, evidence, outcome)
        findings.append(finding)
    verdict = _own_fault(job, evidence, findings, ending, outcome) or _weigh(findings, ending, outcome)
    return replace(verdict, warmup=warmup, copies=copies or (), bands=bands)


def _findings(job: Job, evidence: Evidence, outcome: Outcome, warmup: int) -> Iterator[Finding]:
    checks = job.checks
    if checks.finite:
        yield finite(evidence)
    if checks.divergence:
        yield divergence(evidence)
    if cases := cases_check(job, evidence):
        yield cases
    if checks.evidence:
        yield evidence_check(checks, evidence, outcome)
    if checks.steps is not None:
        yield steps_check(asked(checks.steps), job, evidence, stopped_early=outcome.stop is Stop.SATISFIED)
    yield from bounds_checks(job, evidence, warmup)
    if checks.overfit:
        yield overfit(checks.overfit, job, evidence)
    if checks.recompiles is not None:
        yield recompiles(checks.recompiles, job, evidence)
    if checks.log:
        yield log_check(checks.log, evidence)
    if checks.files:
        yield files_check(checks.files, evidence)


def _own_fault(
    job: Job, evidence: Evidence, findings: Sequence[Finding], ending: Ending, outcome: Outcome
) -> Verdict | None:
    """The verdict where a failed check says more than the way the job ended."""
    failed = {finding.name: finding for finding in findings if finding.status is CheckStatus.FAILED}
    if outcome.stop is Stop.CANCELLED or not failed:
        return None
    ended_well = ending.diagnosis is None and outcome.stop is not Stop.DOOMED
    doom = lasting_failure(job, evidence)
    if doom and outcome.stop is Stop.DOOMED:
        findings = [_unjudged(finding, doom) for finding in findings]
    overflow = failed.get("finite") if ending.diagnosis is None or ending.diagnosis.cause in _VAGUE else None
    if doom and doom.name == "finite":
        return _failed(doom, findings, _diagnosis(Cause.NAN_LOSS, doom, evidence))
    if overflow and overflow.metric in ("grad_norm", "eval_loss"):
        return _failed(overflow, findings, _diagnosis(Cause.NAN_LOSS, overflow, evidence))
    if doom:
        return _failed(doom, findings, None if ended_well else _diagnosis(Cause.CODE, doom, evidence))
    if "cases" in failed and (broken := broken_cases(evidence)) and outcome.stop is None:
        diagnosis = diagnose_cases(broken, ending.diagnosis)
        status = Status.FAILED if diagnosis.fault is Fault.CODE else Status.ERROR
        return Verdict(status, failed["cases"].message, tuple(findings), diagnosis, diagnosis.line)
    return None


def _unjudged(finding: Finding, doom: Finding) -> Finding:
    """traingate stopped the job for one failure, and so gave it no chance to meet its other checks."""
    if finding.name == doom.name or finding.status not in (CheckStatus.FAILED, CheckStatus.MISSING):
        return finding
    return Finding(finding.name, CheckStatus.SKIPPED, f"not judged, since `{doom.name}` stopped the job")


def _diagnosis(cause: Cause, finding: Finding, evidence: Evidence) -> Diagnosis:
    """Its evidence is left empty, to be quoted from the log."""
    ranked = (curve for curve in evidence.curves if curve.rank is not None and finding.line)
    rank = next((curve.rank for curve in ranked if curve.lines is not None and finding.line in curve.lines), None)
    diagnosis = named(cause, "", line=finding.line, rank=rank, permanent=True)
    if cause is Cause.NAN_LOSS:
        return diagnosis
    return structs.replace(diagnosis, advice="Check the learning rate, the data and the latest change to the model.")


def _failed(finding: Finding, findings: Sequence[Finding], diagnosis: Diagnosis | None) -> Verdict:
    return Verdict(Status.FAILED, finding.message, tuple(findings), diagnosis, finding.line)


def _weigh(findings: Sequence[Finding], ending: Ending, outcome: Outcome) -> Verdict:
    if outcome.stop is Stop.CANCELLED:
        return Verdict(Status.CANCELLED, outcome.detail or "the job was cancelled", _cut_short(findings))
    end, diagnosis = ending.finding, ending.diagnosis
    if end and diagnosis and diagnosis.fault is Fault.CODE:
        slowed = _slowed_by(findings)
        if slowed and diagnosis.cause in (Cause.TIME_LIMIT, Cause.STALL):
            diagnosis = structs.replace(diagnosis, advice="Stop the recompiling first: keep every shape the same.")
        return Verdict(Status.FAILED, end.message + slowed, tuple(findings), diagnosis, end.line)
    if end and (diagnosis or end.status is CheckStatus.MISSING):
        return Verdict(Status.ERROR, end.message, _cut_short(findings), diagnosis, end.line)
    for status, unmet in ((Status.FAILED, CheckStatus.FAILED), (Status.ERROR, CheckStatus.MISSING)):
        if first := next((finding for finding in findings if finding.status is unmet), None):
            return Verdict(status, first.message, tuple(findings), line=first.line)
    if outcome.stop is Stop.DOOMED:
        return Verdict(Status.FAILED, outcome.detail or "a check failed while the job ran", tuple(findings))
    if not any(finding.status is CheckStatus.PASSED for finding in findings):
        return Verdict(Status.ERROR, "no check applied, so nothing shows that it trained", tuple(findings))
    return Verdict(Status.PASSED, _success(findings, end), tuple(findings))


def _cut_short(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """A job that was not allowed to finish hasn't failed its checks: their evidence is missing."""
    return tuple(
        structs.replace(finding, status=CheckStatus.MISSING)
        if finding.status is CheckStatus.FAILED and finding.name != "exit_code"
        else finding
        for finding in findings
    )


def _slowed_by(findings: Sequence[Finding]) -> str:
    """Recompiling is the usual reason for a timeout that nothing else explains."""
    failed = (finding for finding in findings if finding.name == "recompiles" and finding.status is CheckStatus.FAILED)
    return "".join(f"; also, {finding.message}" for finding in failed)


def _success(findings: Sequence[Finding], end: Finding | None) -> str:
    passed = [finding for finding in findings if finding.status is CheckStatus.PASSED]
    telling = [finding for finding in passed if finding.name not in ("exit_code", "finite", "divergence", "evidence")]
    best = next(iter(telling or [finding for finding in passed if finding.name == "finite"] or passed[-1:]))
    caveat = f"; {end.message}" if end and end is not best and (end.line or end.status is CheckStatus.SKIPPED) else ""
    return best.message + caveat
