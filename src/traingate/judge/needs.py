"""What must be switched on in a job, and looked for in its output, before it can be judged."""

from traingate.judge.checks import presence, recompiles
from traingate.judge.checks.output import log_patterns
from traingate.judge.checks.steps import BARE_STEP
from traingate.judge.diagnosis.clues import patterns
from traingate.model.evidence import Wanted
from traingate.model.job import Job


def wanted(job: Job) -> Wanted:
    compiles = () if job.checks.recompiles is None else recompiles.PATTERNS
    steps = () if job.checks.steps is None else (BARE_STEP,)
    always = (*patterns(), presence.EMPTY_SUMMARY)
    return Wanted(always + log_patterns(job.checks.log) + compiles + steps, job.metrics, job.checks.files)


def job_env(job: Job) -> dict[str, str]:
    """Variables to set on top of the job's own."""
    return {} if job.checks.recompiles is None else recompiles.logging_env(job.env)
