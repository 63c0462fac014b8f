"""Names the cause of a failure from the lines that the readers kept."""

from traingate.judge.diagnosis.advice import named
from traingate.judge.diagnosis.cause import crash_before_stop, crash_of_code, diagnose, diagnose_cases, ends_in_crash
from traingate.judge.diagnosis.survival import steps_left

__all__ = ["crash_before_stop", "crash_of_code", "diagnose", "diagnose_cases", "ends_in_crash", "named", "steps_left"]
