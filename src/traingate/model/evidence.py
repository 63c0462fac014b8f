"""What a job showed: its series, its cases, and the lines that matter."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from traingate.model.checks import Metric

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

NO_STEP = -1
LOG = "log"  # the source of what the job printed; any other source is a file's relative path


@dataclass(frozen=True, eq=False)
class Series:
    """One metric's points, in the order in which they were logged.

    Built-in names and units: `loss`, `grad_norm`, `lr`, `loss_scale`, `eval_loss`, `step_time` (seconds),
    `throughput` (as printed), `device_load` (0 to 1), `device_memory` (MiB), `device_power` (watts).
    """

    name: str
    values: Floats
    steps: Integers  # NO_STEP where none was printed
    lines: NDArray[np.integer[Any]] | None = None  # each point's line in the log, from 1; None for other sources
    source: str = LOG
    rank: int | None = None
    case: str | None = None

    @classmethod
    def of(cls, name: str, values: ArrayLike = (), steps: ArrayLike | None = None, source: str = LOG) -> "Series":
        points = np.asarray(values, dtype=np.float64)
        numbers = np.full(len(points), NO_STEP) if steps is None else steps
        return cls(name, points, np.asarray(numbers, dtype=np.int64), source=source)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_steps(self) -> bool:
        return len(self) > 0 and bool((self.steps != NO_STEP).all())

    def point(self, index: int) -> tuple[int | None, float]:
        step = int(self.steps[index])
        return None if step == NO_STEP else step, float(self.values[index])

    def line(self, index: int) -> int | None:
        return None if self.lines is None else int(self.lines[index])


class Case(Struct, frozen=True, omit_defaults=True):
    """One case of a JUnit file or a report log."""

    name: str
    status: Literal["passed", "failed", "error", "skipped"]
    time_s: float = 0.0
    message: str = ""
    classname: str = ""


class Pattern(NamedTuple):
    """A regex for the readers to look for, line by line, after colours and prefixes are removed."""

    key: str
    regex: str
    # A line can match only if it holds one of these texts, in this letter case. Empty means any line can.
    keywords: tuple[str, ...] = ()
    longest: int = 500  # characters of a hit's line to keep
    in_cases: bool = False  # look also in what pytest captured from its cases
    without_metrics: bool = False  # look only in lines that hold no built-in metric


@dataclass(frozen=True)
class Hit:
    """A line of the log, cut to a bounded length, with how far training was when it appeared."""

    line: int
    text: str
    rank: int | None = None
    step: int | None = None
    observations: int = 0  # training observations before this line


@dataclass(frozen=True)
class Hits:
    count: int = 0
    kept: tuple[Hit, ...] = ()  # in order: all of them, or the first and the last few hundred


@dataclass(frozen=True)
class Wanted:
    """What the readers are to look for, beside the built-in metrics."""

    patterns: tuple[Pattern, ...] = ()
    metrics: dict[str, Metric] = field(default_factory=dict)
    files: tuple[str, ...] = ()  # globs under the output folder


@dataclass(frozen=True)
class FileMatches:
    filled: int = 0
    empty: int = 0


@dataclass(frozen=True, eq=False)
class Evidence:
    # One series a metric: from its most precise source, with the same step from many ranks merged. Steps are as
    # printed, so they fall where a counter restarts.
    series: dict[str, Series] = field(default_factory=dict)
    # Nothing merged: one series for each metric, source, rank, case and restart of the step counter. Of a loss that
    # wasn't taken for the training loss (a part, a mean, a redraw), only the points that aren't finite are here.
    curves: tuple[Series, ...] = ()
    cases: tuple[Case, ...] | None = None  # None where no JUnit file or report log was found
    cases_complete: bool = True  # False for a report that is cut off, or whose session was interrupted
    hits: dict[str, Hits] = field(default_factory=dict)  # by pattern key; absent where nothing matched
    case_hits: dict[str, str] = field(default_factory=dict)  # by pattern key: a case whose captured output matched
    files: dict[str, FileMatches] = field(default_factory=dict)  # by glob
    tail: tuple[Hit, ...] = ()
    line_count: int = 0
    observations: int = 0  # logged training steps, each counted once however many ranks printed it
    last_observation_line: int = 0
    last_observation: str = ""  # that line's text
    hint: str = ""  # where no metric was found: the closest lines, and the `metrics:` entry that would read them
    unreadable: tuple[str, ...] = ()  # a sentence for each source that was refused or is damaged
    exit_code: int | None = None  # where the file itself records how its job ended, as milabench's do

    def metric(self, name: str) -> Series:
        """The merged series of that name; an empty one if it was never logged."""
        return self.series.get(name) or Series.of(name)


def finite_median(values: Floats) -> float | None:
    """The median of the values that are finite, with one copy of them in memory."""
    finite = values[np.isfinite(values)]
    if not len(finite):
        return None
    middle = len(finite) // 2
    finite.partition(middle)
    if len(finite) % 2:
        return float(finite[middle])
    # Halved first, so that the mean of two values near the largest float stays finite.
    return float(finite[:middle].max()) / 2 + float(finite[middle]) / 2


def case_label(classname: str, name: str) -> str:
    return f"{classname}::{name}" if classname else name
