"""What the runner asks of a backend, and what a backend says back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from traingate.model.causes import Cause
from traingate.model.hardware import Device
from traingate.model.job import Job


@dataclass(frozen=True)
class Workspace:
    """What all jobs of one run share."""

    run_id: str  # lower-case letters, digits and hyphens; at most 24
    name: str  # the suite's name: the user's own text
    project: str  # 12 hex digits, the same for every clone of this project
    root: Path  # the suite's folder
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # registry passwords too
    detached: bool = False

    @property
    def state(self) -> Path:
        """The checkout's own folder, which git ignores and which is never shipped."""
        return self.root / ".traingate"


@dataclass(frozen=True)
class Launch:
    """One attempt of one job. Its `id` is saved before it is submitted, and is all that finds it again."""

    id: str  # unique; lower-case letters, digits and hyphens; starts with a letter; at most 32
    job: Job
    tree: Path  # the code to run: the suite's folder, or that of another commit
    output: Path  # the empty folder on this machine that `$TRAINGATE_OUTPUT` ends up in
    scratch: str  # jobs of a run with the same key share `$TRAINGATE_SCRATCH`
    seed: int = 0
    shares_scratch: bool = False  # whether it and another job with that key both name `TRAINGATE_SCRATCH`
    devices: tuple[Device, ...] = ()  # those leased to it on this machine; a scheduler picks its own
    monitor: str = ""  # bash to run beside the job on each node; its lines reach the runner but not the log
    describe: str = ""  # likewise, but run once on each node, after `setup` and before the test


@dataclass(frozen=True)
class Queued:
    reason: str


@dataclass(frozen=True)
class Started:
    ago_s: float = 0.0  # how long it had run when this was seen


@dataclass(frozen=True)
class Output:
    """Bytes that one node's launch script wrote, in order, split anywhere."""

    data: bytes
    node: int = 0
    rank: int | None = None  # only where the backend gave each rank a pipe of its own


@dataclass(frozen=True)
class Requeued:
    """The scheduler ended this attempt and will start the job again. `Started` and a fresh log follow."""

    cause: Cause
    detail: str
    output: Path | None = None  # a folder with what this attempt wrote; gone after the next event


@dataclass(frozen=True)
class Connection:
    """The log can't be read for now, or can again. Silence in between is not a stall."""

    up: bool
    detail: str = ""
    suspended: bool = False  # the scheduler has paused the job itself


@dataclass(frozen=True)
class Ended:
    """The last event. With neither an exit code nor a cause, the end is unknown and `detail` says why."""

    exit_code: int | None
    cause: Cause | None = None
    detail: str = ""
    permanent: bool = False
    queued_s: float | None = None  # the scheduler's own figures, where it has them
    ran_s: float | None = None


Event = Queued | Started | Output | Requeued | Connection | Ended
