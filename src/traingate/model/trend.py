"""What `history` and `compare` find. These types are also their JSON."""

from msgspec import Struct

from traingate.model.baseline import TrendPoint
from traingate.model.verdict import Status


class Shift(Struct, frozen=True, kw_only=True):
    """A figure that moved to another level between two runs."""

    metric: str
    before: float
    after: float
    run_id: str
    commit: str | None
    dirty: bool
    previous_commit: str | None
    hardware: str


class History(Struct, frozen=True, kw_only=True):
    name: str
    passed: int
    failed: int
    errors: int
    flaky: int  # failures of code that also passed, and passes that took more than one attempt
    flaky_rate: float
    flips: int  # changes between passed and failed from one result to the next
    shifts: list[Shift]
    runs: list[TrendPoint]


class Figure(Struct, frozen=True):
    name: str
    first: float | None
    second: float | None
    change: float | None  # as a share of the first


class SideBySide(Struct, frozen=True, kw_only=True):
    """One test in two runs. A status is None where that run didn't have the test."""

    name: str
    first: Status | None
    second: Status | None
    figures: list[Figure]
    loss: str  # whether the curves are the same, or where they part; empty if either is absent
    environment: list[str]  # what differs


class RunName(Struct, frozen=True):
    id: str
    commit: str | None
    status: Status


class TwoRuns(Struct, frozen=True, kw_only=True):
    first: RunName
    second: RunName
    tests: list[SideBySide]
