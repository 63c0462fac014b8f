"""How a job ended, as far as that is known without reading what it printed."""

from dataclasses import dataclass, field
from enum import StrEnum

from traingate.model.causes import Cause


class Stop(StrEnum):
    """Why traingate itself ended a job. The exit code then says nothing about the job."""

    SATISFIED = "satisfied"  # `overfit` or `stop_after` was reached
    DOOMED = "doomed"  # a check failed that nothing later can mend
    LIMIT = "limit"  # a timeout or a stall; the outcome's cause says which
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Outcome:
    # False for `check`, where an unknown exit code is skipped. For a watched job it is missing evidence.
    watched: bool = False
    exit_code: int | None = None
    cause: Cause | None = None  # the word of the scheduler or the watcher, which beats the log
    detail: str = ""  # a sentence on `cause`, or on why the end is unknown
    permanent: bool = False  # another attempt can't help, whatever the cause
    setup_failed: bool = False  # `exit_code` is then that of `setup`
    # Ranks or copies that failed by themselves, first one first, with their exit codes. None that traingate ended.
    failed_ranks: dict[int, int] = field(default_factory=dict)
    ranks: int = 1  # ranks or copies that were planned
    stop: Stop | None = None
    stop_line: int | None = None  # the log's last line before the stop; later ones are the job being shut down
