"""Turn what each poll saw of one job into events. Pure: it has no clock and does no I/O."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from traingate.backends.slurm import endings
from traingate.backends.slurm.journal import Journal, Turn
from traingate.model.causes import Cause
from traingate.model.job import Job
from traingate.model.launch import Connection, Ended, Event, Output, Queued, Started

JOURNAL = "slurm.log"
# What srun says after every failure would only push the test's own last words out of sight.
ROUTINE = re.compile(r"Exited with exit code|Terminating StepId|\*\*\* STEP \S+ ON \S+ CANCELLED AT \S+ \*")
# How long to wait, once only one side says that the job is over, for the other:
EPILOG_PATIENCE = 3.0  # for Slurm, after a good end or a stop, which nothing can change
SCHEDULER_PATIENCE = 120.0  # for Slurm, after any other end, which may yet become a requeue
DISK_PATIENCE = 60.0  # for the job's last record, which a network disk may show late


@dataclass(frozen=True)
class Row:
    """Slurm's word on a job. Without a state, neither the queue nor the accounts have it."""

    state: str | None
    reason: str = ""


@dataclass(frozen=True)
class Sight:
    """One poll. Slurm was asked before the files were read, so the files are never behind its word."""

    now: float
    files: Mapping[str, bytes] = field(default_factory=dict)
    row: Row | None = None  # None if Slurm was not asked
    more: bool = False  # the files have more than this poll carried


class Story:
    def __init__(self, job: Job, *, one_partition: bool = True) -> None:
        self.stopped = False
        self.hopeless = False  # it can never start, and is still in Slurm's queue
        self._job = job
        self._suspended = False
        self._one_partition = one_partition  # or a reason may hold for just one of them
        self._journal = Journal()
        self._offsets = {JOURNAL: 0}
        self.turn_number = -1
        self._next_turn()

    def _next_turn(self) -> None:
        self.turn_number += 1
        self._logs = [f"turn-{self.turn_number}/log-{node}" for node in range(self._job.nodes)]
        self._offsets = {JOURNAL: self._offsets[JOURNAL]} | dict.fromkeys(self._logs, 0)
        self._row: Row | None = None
        self._reason: str | None = None
        self._started = self._back_in_queue = self._open_line = False
        self._over_since: float | None = None

    @property
    def offsets(self) -> Mapping[str, int]:
        """The files to read and where from, in the order in which to measure them."""
        return self._offsets

    @property
    def ending(self) -> bool:
        """Whether Slurm's word is all that is missing."""
        return self.stopped or self._turn.ended is not None or self._turn.signalled

    @property
    def _turn(self) -> Turn:
        return self._journal.turn(self.turn_number)

    def advance(self, sight: Sight) -> Iterator[Event]:
        if sight.row:
            self._row = sight.row
            # Only a start that was seen before Slurm was asked makes a waiting job a requeued one.
            self._back_in_queue = sight.row.state in endings.WAITING and self._turn.began is not None
        for name, data in sight.files.items():
            self._offsets[name] += len(data)
        self._journal.feed(sight.files.get(JOURNAL, b""))
        yield from self._output(sight)
        if self._row and self._row.state == "SUSPENDED":
            self._suspended = True
            yield Connection(up=False, detail="suspended by Slurm", suspended=True)
        elif self._suspended:
            self._suspended = False
            yield Connection(up=True)
        if sight.more:
            return
        if self._back_in_queue or self._journal.went_past(self.turn_number):
            if self._started:
                yield from self._slurms_words()
                yield endings.requeue_of(self._turn)
            self._next_turn()
        elif end := self._end(sight.now):
            if end.exit_code != 0 and not (self.stopped and end.cause is Cause.KILLED):
                yield from self._slurms_words()
            yield self._timed(end)
        elif not self._started and (reason := self._waiting_for()) != self._reason:
            self._reason = reason
            yield Queued(reason)

    def _output(self, sight: Sight) -> Iterator[Event]:
        chunks = [(node, data) for node, name in enumerate(self._logs) if (data := sight.files.get(name))]
        if not self._started and (chunks or self._turn.entered):
            self._started = True
            yield Started(max(0.0, sight.now - min(self._turn.entered, default=sight.now)))
        for node, data in chunks:
            if node == 0:
                self._open_line = not data.endswith(b"\n")
            yield Output(data, node)

    def _slurms_words(self) -> Iterator[Output]:
        if words := "".join(f"{line}\n" for line in self._turn.said if not ROUTINE.search(line)):
            yield Output(b"\n" * self._open_line + words.encode())

    def _waiting_for(self) -> str:
        if self._turn.began is not None:
            return "pulling the image" if self._turn.pulling else "starting"
        if self._row and self._row.state in endings.WAITING and self._row.reason not in ("", "None"):
            return self._row.reason
        return "waiting for Slurm"

    def _end(self, now: float) -> Ended | None:
        row, turn = self._row, self._turn
        if row and row.state in endings.WAITING and turn.began is None:
            never = endings.never_starts(row.reason) if self._one_partition else None
            self.hopeless = never is not None
            return never
        final = row is not None and (row.state is None or row.state in endings.FINAL)
        if not (final or turn.ended or (self.stopped and row and row.state == "COMPLETING")):
            return None
        self._over_since = self._over_since or now
        if now - self._over_since < self._patience(final):
            return None
        if row and final:
            return endings.ending_of(self._job, turn, row.state, row.reason)
        return endings.ending_of(self._job, turn, None if turn.ended else "CANCELLED", "")

    def _patience(self, final: bool) -> float:
        turn = self._turn
        if final:
            return DISK_PATIENCE if self._row == Row("COMPLETED", "None") and not turn.ended else 0.0
        settled = self.stopped or (turn.code == 0 and not turn.signalled)
        return EPILOG_PATIENCE if settled and self._row and self._row.state == "COMPLETING" else SCHEDULER_PATIENCE

    def _timed(self, end: Ended) -> Ended:
        turn = self._turn
        start = min(turn.entered, default=None)
        return dataclasses.replace(
            end,
            queued_s=max(0.0, start - turn.queued) if start and turn.queued else None,
            ran_s=max(0.0, turn.ended - start) if start and turn.ended else None,
        )
