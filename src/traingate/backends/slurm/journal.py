"""Read a job's `slurm.log`: the records of traingate's own scripts, among what Slurm, Pyxis and Apptainer said."""

import re
from collections import deque
from dataclasses import dataclass, field

from traingate.backends.slurm.layout import RECORD

# `srun --label` puts a task's number in front, and some locales write a decimal comma.
_RECORD = re.compile(rf"{RECORD} (\w+) (\d+(?:[.,]\d+)?)\S*(?: (\d+))?")
_KEPT_LINES = 200
_LONGEST_LINE = 2000


@dataclass
class Turn:
    """One of the times that Slurm ran the job. Times are the cluster's."""

    queued: float | None = None
    began: float | None = None
    pulling: bool = False
    entered: list[float] = field(default_factory=list)  # one for each node that reached its script
    signalled: bool = False
    ended: float | None = None
    code: int | None = None
    said: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_LINES))

    @property
    def words(self) -> str:
        return "\n".join(self.said)


class Journal:
    def __init__(self) -> None:
        self._turns = [Turn()]
        self._latest = 0
        self._rest = b""

    def turn(self, number: int) -> Turn:
        while len(self._turns) <= number:
            self._turns.append(Turn(queued=self._turns[-1].ended))
        return self._turns[number]

    def went_past(self, number: int) -> bool:
        return self._latest > number

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            text = line.decode(errors="replace")
            if record := _RECORD.search(text):
                self._record(record[1], float(record[2].replace(",", ".")), int(record[3] or 0))
            elif text.strip():
                self.turn(self._latest).said.append(text[:_LONGEST_LINE])

    def _record(self, kind: str, when: float, number: int) -> None:
        if kind == "began":
            self._latest = number
        turn = self.turn(self._latest)
        match kind:
            case "queued":
                turn.queued = when
            case "began":
                turn.began = when
            case "pulling":
                turn.pulling = True
            case "entered":
                turn.entered.append(when)
            case "signalled":
                turn.signalled = True
            case "ended":
                turn.ended, turn.code = when, number
