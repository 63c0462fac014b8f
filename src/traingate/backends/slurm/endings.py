"""How a job ended, from Slurm's state where it still has one, and from the job's own journal."""

import re

from traingate.backends.slurm.journal import Turn
from traingate.model.causes import Cause
from traingate.model.job import Job
from traingate.model.launch import Ended, Requeued

WAITING = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"})

# Slurm 22.05 reports exit code 0:0 for most of these, so only the state tells.
ENDED_BY_SLURM = {
    "TIMEOUT": (Cause.TIME_LIMIT, "Slurm ended the job at its time limit"),
    "OUT_OF_MEMORY": (Cause.HOST_OOM, "the job went over its memory limit on Slurm; raise `memory`"),
    "PREEMPTED": (Cause.PREEMPTED, "Slurm preempted the job"),
    "NODE_FAIL": (Cause.NODE_FAILURE, "a node of the job failed"),
    "BOOT_FAIL": (Cause.NODE_FAILURE, "a node of the job failed to boot"),
    "DEADLINE": (Cause.QUEUE_TIMEOUT, "the job could not finish before its Slurm deadline"),
    "NOT_REQUEUED": (Cause.PREEMPTED, "Slurm ended the job to requeue it, and then did not"),  # told only in words
    "CANCELLED": (Cause.KILLED, "the job was cancelled in Slurm"),
}
FINAL = frozenset({"COMPLETED", "FAILED", *ENDED_BY_SLURM})

# The same states as Slurm spells them in a job's log. This is all there is once a cluster without accounting has
# forgotten the job; and only a step, never its job, is in the state OUT_OF_MEMORY. The first match counts.
STATE_IN_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE|error: Node failure on": "NODE_FAIL",
    # A node that has just died is still handed out, and the job is then only FAILED.
    r"Task launch for \S+ failed on node \S+: (Communication|Socket timed out|Connection|No route)": "NODE_FAIL",
    r"tasks? [\d,-]+: Out Of Memory|oom[-_]kill event|[Ee]xceeded (job |step |virtual )?memory limit": "OUT_OF_MEMORY",
    "DUE TO JOB REQUEUE": "NOT_REQUEUED",
    r"\*\*\* JOB \d+ ON \S+ CANCELLED": "CANCELLED",
}

# Slurm accepts these requests and lets them wait for ever. InvalidAccount is not here: clusters without accounting
# show it for jobs that then start.
NEVER_STARTS = {
    "PartitionTimeLimit|Max\\w*WallDuration|MaxWall": "lower the test's `timeout`",
    "PartitionNodeLimit": "change the test's `nodes`, or the `partition`",
    # Slurm may also give this one for the two above, until its scheduler has looked closer.
    "PartitionConfig": "the partition doesn't allow the test's resources, `nodes` or `timeout`",
    "BadConstraints|MaxMemPerLimit": "no node of the partition fits the test's resources",
    "^(QOS|Assoc)Max\\w*Per(Job|Node)|^QOSMin": "the request is outside the limits of the account or QoS",
    "AccountNotAllowed|QOSNotAllowed": "choose an `account` and a `qos` that the partition allows",
    "DependencyNeverSatisfied": "mend `--dependency` in `sbatch_options`",
}
NO_PYXIS = "unrecognized option '--container"
LASTING_PULL_FAILURE = re.compile(
    r"(code|status):? 40[134]\b|unauthori[sz]ed|authentication required|denied|forbidden|(manifest|name) unknown"
    r"|not found|no such file|invalid (image|reference|username)|could not open image",
    re.IGNORECASE,
)


def never_starts(reason: str) -> Ended | None:
    remedy = next((remedy for pattern, remedy in NEVER_STARTS.items() if re.search(pattern, reason)), None)
    if remedy is None:
        return None
    return Ended(None, Cause.QUEUE_TIMEOUT, f"Slurm can never start this job ({reason}); {remedy}", permanent=True)


def requeue_of(turn: Turn) -> Requeued:
    state = _state_in_words(turn)
    # A first node that dies says nothing more.
    if state == "NODE_FAIL" or not (turn.signalled or turn.ended or state):
        return Requeued(Cause.NODE_FAILURE, "a node of the job failed, and Slurm requeued it")
    return Requeued(Cause.PREEMPTED, f"Slurm {'preempted and ' if state == 'PREEMPTED' else ''}requeued the job")


def ending_of(job: Job, turn: Turn, state: str | None, reason: str) -> Ended:
    """`state` is final, or None where Slurm no longer knows the job."""
    verdict = state if state in ENDED_BY_SLURM else _state_in_words(turn)
    if verdict == "TIMEOUT" and turn.pulling and not turn.entered:
        return Ended(None, Cause.QUEUE_TIMEOUT, "Slurm's time limit was up before the image was pulled")
    if verdict:
        return Ended(None, *ENDED_BY_SLURM[verdict])
    if turn.signalled:
        return Ended(None, Cause.KILLED, "the job was signalled from outside")
    if turn.code is None:
        return Ended(None, detail=_unknown_end(turn, state, reason))
    if turn.code and len(turn.entered) < job.nodes and (not turn.entered or _launch_complaint(turn)):
        return _failed_launch(job, turn)
    return Ended(_first_exit_code(turn))


def _state_in_words(turn: Turn) -> str | None:
    words = turn.words
    return next((state for pattern, state in STATE_IN_WORDS.items() if re.search(pattern, words)), None)


def _first_exit_code(turn: Turn) -> int | None:
    """srun exits with the highest code of all nodes, which is often that of one that it ended itself."""
    first = re.search(r"tasks? [\d,-]+: (?:Exited with exit code (\d+)|\w)", turn.words)
    return int(first[1]) if turn.code and first and first[1] else turn.code


def _unknown_end(turn: Turn, state: str | None, reason: str) -> str:
    if state is None:
        return "Slurm no longer knows the job, and the job did not record how it ended"
    why = f" ({reason})" if reason not in ("", "None") else ""
    if turn.began is None:
        return f"Slurm says {state}{why}, but the job left no trace; `workdir` must be on a disk that all nodes share"
    return f"Slurm says {state}{why}, but the job did not record how it ended"


def _launch_complaint(turn: Turn) -> str | None:
    """The most telling line about a node that did not get as far as its script."""
    for pattern in (r"\[ERROR\]|FATAL:", "unrecognized option|not found|execve|No such file", "error: pyxis:"):
        if line := next((line for line in turn.said if re.search(pattern, line)), None):
            return " ".join(re.sub(r"^.*(\[ERROR\]|FATAL:|pyxis:)", "", line).split())
    return None


def _failed_launch(job: Job, turn: Turn) -> Ended:
    said = _launch_complaint(turn) or (turn.said[0] if turn.said else f"exit code {turn.code}")
    if NO_PYXIS in turn.words:
        detail = "this cluster's srun has no Pyxis; set `runtime: apptainer`, or leave `image` out"
        return Ended(None, Cause.IMAGE_PULL, detail, permanent=True)
    if job.image:
        lasting = bool(LASTING_PULL_FAILURE.search(turn.words))
        return Ended(None, Cause.IMAGE_PULL, f"the image {job.image} could not be started: {said}", permanent=lasting)
    return Ended(None, detail=f"Slurm could not start the test: {said}", permanent=True)
