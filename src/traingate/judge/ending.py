"""`exit_code`: whether the job ended well, and why if it did not."""

import signal
from dataclasses import dataclass

from traingate.judge.diagnosis import crash_before_stop, crash_of_code, diagnose, ends_in_crash, named, steps_left
from traingate.model.causes import Cause, Fault
from traingate.model.checks import Checks
from traingate.model.evidence import Evidence
from traingate.model.job import Job
from traingate.model.outcome import Outcome, Stop
from traingate.model.verdict import CheckStatus, Diagnosis, Finding

_SHELL_SIGNALS = 128
_PYTEST_FOUND_NO_CASE = 5
_QUOTED = 200


@dataclass(frozen=True)
class Ending:
    finding: Finding | None  # None where the check is switched off and the job ended by itself
    diagnosis: Diagnosis | None = None


def ending_of(job: Job, evidence: Evidence, outcome: Outcome) -> Ending:
    if outcome.stop is Stop.CANCELLED:
        return _skipped("the job was cancelled")
    if outcome.cause is not None:
        return _ended_from_outside(outcome.cause, evidence, outcome)
    if outcome.setup_failed:
        return _failed(f"`setup` {_exited(outcome.exit_code)}, so the test did not start", diagnose(evidence, outcome))
    if outcome.stop is Stop.LIMIT:
        return _ended_from_outside(Cause.TIME_LIMIT, evidence, outcome)
    if outcome.stop is not None:
        return _stopped(evidence, outcome)
    if outcome.exit_code is None and not outcome.failed_ranks:
        return _unknown(job, evidence, outcome)
    return _by_exit_code(job.checks, evidence, outcome)


def _ended_from_outside(cause: Cause, evidence: Evidence, outcome: Outcome) -> Ending:
    detail = outcome.detail or f"the job was ended: {cause.replace('_', ' ')}"
    crash = crash_of_code(evidence, outcome)
    if crash and cause.fault is Fault.INFRASTRUCTURE:
        return _failed(f"{detail}, but it had crashed before", crash)
    if crash:
        detail += f"; before that, line {crash.line} says: {crash.evidence[:_QUOTED]}"
    status = CheckStatus.FAILED if cause.fault is Fault.CODE else CheckStatus.MISSING
    return Ending(Finding("exit_code", status, detail), named(cause, detail, permanent=outcome.permanent))


def _stopped(evidence: Evidence, outcome: Outcome) -> Ending:
    if outcome.failed_ranks:
        return _failed(_first_failure(outcome), diagnose(evidence, outcome))
    if crash := crash_before_stop(evidence, outcome):
        return _failed("the job crashed before traingate stopped it", crash)
    return _skipped("traingate stopped the job early")


def _unknown(job: Job, evidence: Evidence, outcome: Outcome) -> Ending:
    if outcome.watched:
        if crash := crash_of_code(evidence, outcome):
            return _failed("the job crashed", crash)
        return Ending(Finding.missing("exit_code", outcome.detail or "how the job ended is unknown"))
    if job.checks.exit_code is False:
        return Ending(None)
    if crash := ends_in_crash(evidence):
        return _failed("the log ends before training did", crash)
    return _skipped("completion not verified")


def _by_exit_code(checks: Checks, evidence: Evidence, outcome: Outcome) -> Ending:
    check = checks.exit_code
    if check is False:
        return Ending(None)
    expected = 0 if check is True else check
    codes = set(outcome.failed_ranks.values()) | ({outcome.exit_code} - {None})
    if codes == {expected}:
        return _as_expected(checks, evidence)
    if codes == {_PYTEST_FOUND_NO_CASE} and evidence.cases == ():
        return Ending(Finding.missing("exit_code", "pytest collected no case; check its paths, `-m` and `-k`"))
    fact = _first_failure(outcome) + (f", not {expected}" if expected else "")
    if codes == {0}:
        return Ending(Finding.of("exit_code", False, fact))
    return _failed(fact, diagnose(evidence, outcome))


def _as_expected(checks: Checks, evidence: Evidence) -> Ending:
    """A script can lose its trainer's exit code, as with `|| true` or `&`. Only plain proof overrules the code."""
    if checks.exit_code is not True:
        return Ending(Finding.of("exit_code", True, f"the job exited with {checks.exit_code}"))
    crash = ends_in_crash(evidence) if evidence.last_observation_line else None
    if crash and crash.cause is Cause.NAN_LOSS and checks.finite and evidence.cases is None:
        return _failed("the job exited with 0, but it had given up", crash)  # as Keras's TerminateOnNaN does
    if crash and steps_left(evidence):
        return _failed("the job exited with 0, but it had crashed before its last step", crash)
    if crash:
        doubt = f"the job exited with 0, though line {crash.line} says: {crash.evidence[:_QUOTED]}"
        return Ending(Finding("exit_code", CheckStatus.PASSED, doubt, line=crash.line))
    return Ending(Finding.of("exit_code", True, "the job exited with 0"))


def _first_failure(outcome: Outcome) -> str:
    rank, code = next(iter(outcome.failed_ranks.items()), (None, outcome.exit_code))
    return f"{'the job' if rank is None or outcome.ranks == 1 else f'rank {rank}'} {_exited(code)}"


def _exited(code: int | None) -> str:
    if code is None:
        return "failed"
    number = -code if code < 0 else code - _SHELL_SIGNALS
    name = f" ({signal.Signals(number).name})" if number in set(signal.Signals) else ""
    return f"exited with {code}{name}"


def _failed(fact: str, diagnosis: Diagnosis) -> Ending:
    quoted = f": {diagnosis.evidence[:_QUOTED]}" if diagnosis.line and diagnosis.evidence else ""
    return Ending(Finding("exit_code", CheckStatus.FAILED, fact + quoted, line=diagnosis.line), diagnosis)


def _skipped(message: str) -> Ending:
    return Ending(Finding("exit_code", CheckStatus.SKIPPED, message))
