"""What the parsers of all file formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from traingate.model.evidence import NO_STEP, Wanted
from traingate.model.units import MIB
from traingate.readers.console.log import LogReader
from traingate.readers.stream import UnreadableError
from traingate.readers.tracks import Family, Source, Table, Track
from traingate.readers.vocabulary import (
    COUNTERS,
    EPOCH,
    EVAL_WORDS,
    EVALUATION,
    NEVER,
    PLAIN,
    RANK,
    STEP,
    meaning_of,
)

LARGEST_DOCUMENT = 256 * MIB
_PHASE_NAMES = frozenset({"split", "mode", "phase", "stage", "task"})
_DEEPEST_KEY = 4


@dataclass(frozen=True)
class Request:
    """What to read from one file."""

    name: str
    wanted: Wanted = field(default_factory=Wanted)
    keys: Mapping[str, str] = field(default_factory=dict)  # the user's metrics in this file: name to key
    lines_before: int = 0


class Parser(ABC):
    log: LogReader | None = None  # for formats that are, or hold, console text

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def feed(self, data: bytes) -> None: ...

    @abstractmethod
    def source(self, *, final: bool) -> Source:
        """What was read so far. Only with `final` is a file that stops half-way an error."""


class WholeFile(Parser):
    """A format that can be parsed only when all of it is there."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._data = bytearray()

    def feed(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > LARGEST_DOCUMENT:
            self._data.clear()
            raise UnreadableError(f"is larger than {LARGEST_DOCUMENT // MIB} MiB, the limit for JSON and XML")

    def source(self, *, final: bool) -> Source:
        data, self._data = bytes(self._data), bytearray()
        return self.parse(data)

    @abstractmethod
    def parse(self, data: bytes) -> Source: ...


class Points:
    """Named values, as files hold them. The name says which metric each is."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self._keys = keys
        self._targets: dict[tuple[str, tuple[str, ...], bool], list[tuple[Table, float]]] = {}
        self._tables: dict[tuple[Family, tuple[str, ...]], Table] = {}
        self._has_summary = False

    def targets(self, name: str, counters: tuple[str, ...], *, evaluating: bool = False) -> list[tuple[Table, float]]:
        """The tables that take the values of that name, each with a factor. Empty for a name that means nothing."""
        key = name, counters, evaluating
        if key not in self._targets:
            self._has_summary |= name.endswith("train_runtime")
            found = self._families(name, is_counted=bool(counters), evaluating=evaluating)
            self._targets[key] = [
                (self._tables.setdefault((family, counters), Table((family,), counters)), scale)
                for family, scale in found
            ]
        return self._targets[key]

    def add(self, name: str, value: float, step: float | None = None) -> None:
        counters = () if step is None else (step,)
        for table, scale in self.targets(name, (STEP,) * len(counters)):
            table.add(value * scale, *counters)

    def add_record(self, record: Mapping[str, object], step: float | None = None) -> None:
        """Values that were logged together, perhaps with their step, and perhaps nested."""
        values = dict(_numbers(record, ""))
        found = {} if step is None else {STEP: (math.inf, step)}
        for name, value in values.items():
            meaning = meaning_of(name)
            if meaning and meaning.metric in {STEP, EPOCH, RANK} and math.isfinite(value):
                found[meaning.metric] = max(found.get(meaning.metric, (0, NO_STEP)), (meaning.weight, value))
        if STEP not in found:
            found.pop(EPOCH, None)
        counters = tuple(sorted(found))
        evaluating = any(is_eval_phase(name, value) for name, value in record.items())
        for name, value in values.items():
            for table, scale in self.targets(name, counters, evaluating=evaluating):
                table.add(value * scale, *(found[counter][1] for counter in counters))

    def tracks(self) -> list[Track]:
        tracks = [track for table in self._tables.values() for track in table.tracks()]
        return [self._unless_summary(track) for track in tracks]

    def _unless_summary(self, track: Track) -> Track:
        """Hugging Face closes a run with `train_runtime`, and with `train_loss`, a mean over all of it."""
        if self._has_summary and track.family.counter.endswith("train_loss") and len(track) <= 2:
            return Track(track.family._replace(weight=NEVER), track.values, track.columns)
        return track

    def _families(self, name: str, *, is_counted: bool, evaluating: bool) -> Iterator[tuple[Family, float]]:
        for metric, key in self._keys.items():
            if name.casefold() in {key.casefold(), key.casefold().replace(".", "/")}:
                yield Family(metric, name, PLAIN, own=True), 1.0
        meaning = meaning_of(name)
        if meaning is None or meaning.metric in COUNTERS or meaning.label == "norm":
            return
        metric = meaning.metric
        if evaluating:
            metric = "eval_loss" if metric in {"loss", "eval_loss"} else EVALUATION
        doubtful = meaning.vague or (not is_counted and metric in {"lr", "loss_scale"})
        family = Family(metric, meaning.label, meaning.weight, name, doubtful=doubtful, vague=meaning.vague)
        yield family, meaning.scale or 1.0


def is_eval_phase(name: str, value: object) -> bool:
    return isinstance(value, str) and name.lower() in _PHASE_NAMES and value.lower() in EVAL_WORDS


def as_number(value: object) -> float | None:
    """JSON has no NaN, so writers spell it as text; some quote all their numbers."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except ValueError:
        return None
    except OverflowError:
        return math.inf


def _numbers(record: Mapping[str, object], path: str) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            if path.count("/") < _DEEPEST_KEY:
                yield from _numbers(value, f"{path}{key}/")
        elif (found := as_number(value)) is not None:
            yield path + key, found
