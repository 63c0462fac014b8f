"""Whether an attempt is followed by another, and when."""

from collections.abc import Sequence

from traingate.model.causes import NEVER_RETRIED, RETRIED, Fault
from traingate.model.job import Job
from traingate.model.result import Attempt
from traingate.model.verdict import Status

_PAUSES_S = (1.0, 4.0, 15.0, 60.0)
_SAME_FAILURES = 3  # this many in a row, on the very same line, are no accident


def pause_before_retry(job: Job, attempts: Sequence[Attempt], tries: int) -> float | None:
    """None where there is no further try. `tries` leaves out the attempts that a scheduler requeued by itself."""
    last = attempts[-1]
    diagnosis = last.diagnosis
    if tries > job.retries or diagnosis is None or diagnosis.cause in NEVER_RETRIED:
        return None
    if diagnosis.permanent and diagnosis.fault is Fault.CODE:  # a check failed while it ran
        return None
    passing_fault = diagnosis.cause in RETRIED and last.status is Status.ERROR and not diagnosis.permanent
    asked_for = diagnosis.cause in job.retry_on and last.status in (Status.ERROR, Status.FAILED)
    recent = [attempt.diagnosis for attempt in attempts[-_SAME_FAILURES:]]
    repeats_itself = diagnosis.line is not None and recent == [diagnosis] * _SAME_FAILURES
    if asked_for or (passing_fault and not repeats_itself):
        return _PAUSES_S[min(tries, len(_PAUSES_S)) - 1]
    return None
