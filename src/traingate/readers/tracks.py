"""Points as a source gave them, before anything is chosen or merged."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from traingate.model.evidence import NO_STEP, Case, Floats, Integers

LINE, ORDER = "line", "order"  # columns beside the vocabulary's counters; `order` tells redraws of one line apart
_WIDTHS = {LINE: np.int32}
_LARGEST_COUNT = 2.0**62

T = TypeVar("T", bound=np.number[Any])


class Family(NamedTuple):
    """Points that belong to one curve: the same name, on the same sort of line."""

    metric: str
    label: str
    weight: float
    counter: str = ""  # the name of what counts its rows
    dialect: str = ""
    style: str = ""
    doubtful: bool = False  # may be a setting: believed only if it comes again and changes
    vague: bool = False  # may be a clock: not believed if it only grows
    numbered: bool = False  # its `N: ` prefix may be a rank or a step
    own: bool = False  # asked for under `metrics`


@dataclass(frozen=True, eq=False)
class Track:
    family: Family
    values: Floats
    columns: dict[str, Integers] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Track":
        return Track(self.family, self.values[rows], {name: column[rows] for name, column in self.columns.items()})

    def with_column(self, name: str, column: Integers) -> "Track":
        return replace(self, columns={**self.columns, name: column})

    def without(self, name: str) -> "Track":
        return replace(self, columns={key: column for key, column in self.columns.items() if key != name})

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())


def joined(tracks: list[Track]) -> Track:
    """One track after another. A column that some lack is filled with NO_STEP."""
    if len(tracks) == 1:
        return tracks[0]
    names = sorted({name for track in tracks for name in track.columns})
    columns = {
        name: np.concatenate([track.columns.get(name, np.full(len(track), NO_STEP)) for track in tracks])
        for name in names
    }
    return Track(tracks[0].family, np.concatenate([track.values for track in tracks]), columns)


@dataclass(eq=False)
class Source:
    """All that one log or file gave."""

    name: str
    tracks: list[Track] = field(default_factory=list)
    case_tracks: list[tuple[str, list[Track]]] = field(default_factory=list)  # what each case printed
    cases: list[Case] | None = None
    complete: bool = True  # whether its cases are all there
    repeats_junit: bool = False  # its cases may also be in a JUnit file
    exit_code: int | None = None
    has_lines: bool = True  # whether its line numbers are those of the log
    continues: bool = False  # one of several files that a writer opens in turn in its folder
    problem: str = ""  # completes a sentence that starts with the name
    case_hits: dict[str, str] = field(default_factory=dict)  # by pattern key: a case that printed a match


class Column(Generic[T]):
    """An array that grows. Views that were handed out stay as they were."""

    def __init__(self, kind: type[T]) -> None:
        self._array: NDArray[T] = np.empty(0, kind)
        self._size = 0
        self._loose: list[float] = []
        self.append = self._loose.append

    def __len__(self) -> int:
        return self._size + len(self._loose)

    def extend(self, numbers: Floats | Integers) -> None:
        self._settle()
        self._store(numbers)

    def view(self) -> NDArray[T]:
        self._settle()
        return self._array[: self._size]

    def _settle(self) -> None:
        if self._loose:
            self._store(np.array(self._loose, dtype=np.float64))
            self._loose.clear()

    def _store(self, numbers: Floats | Integers) -> None:
        if self._array.dtype.kind == "i" and numbers.dtype.kind == "f":
            numbers = np.where(np.abs(numbers) < _LARGEST_COUNT, numbers, NO_STEP)
        end = self._size + len(numbers)
        if end > len(self._array):
            # Pages that were never written cost no memory, so growing by much is cheap and copies little.
            grown = np.empty(4 * end, self._array.dtype)
            grown[: self._size] = self._array[: self._size]
            self._array = grown
        self._array[self._size : end] = numbers
        self._size = end


class Table:
    """Rows with the same columns. Its metrics share one copy of the steps and the line numbers."""

    def __init__(self, families: tuple[Family, ...], counters: tuple[str, ...]) -> None:
        self.values = [(family, Column(np.float64)) for family in families]
        self.counters: dict[str, Column[Any]] = {name: Column(_WIDTHS.get(name, np.int64)) for name in counters}
        self.columns: list[Column[Any]] = [column for _, column in self.values]
        self.columns += self.counters.values()

    def __len__(self) -> int:
        return len(self.columns[0])

    def add(self, *row: float) -> None:
        for column, number in zip(self.columns, row, strict=True):
            column.append(number)

    def tracks(self) -> list[Track]:
        counters = {name: column.view() for name, column in self.counters.items()}
        return [Track(family, column.view(), counters) for family, column in self.values if len(column)]
