"""Tables in a log, as Ultralytics, fastai and skorch print them: a line of names, and then lines of bare numbers."""

import re
from typing import NamedTuple

from traingate.model.evidence import NO_STEP
from traingate.readers.tracks import LINE, Family, Table
from traingate.readers.vocabulary import COUNTERS, EPOCH, PLACE, RANK, STEP, Meaning, meaning_of

_RULES = " \t|,;\N{BOX DRAWINGS LIGHT VERTICAL}\N{BOX DRAWINGS HEAVY VERTICAL}"
_BETWEEN_CELLS = re.compile(f"[{_RULES}]+")
_BETWEEN_LONG_NAMES = re.compile(f" ?[{_RULES[1:]}][{_RULES}]*|  +")
_NUMBER = re.compile(r"(?i)[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf)")
_NAME = re.compile(r"[A-Za-z#](?:[\w/@%().\-]| (?![-+.\d]|nan|NaN|inf)){0,40}", re.ASCII)
_STARTS_ROW = re.compile(
    r"(?:[ \t|]|\xe2\x94[\x82\x83])*+0++(?:/0++)?(?:[ \t|,;]|\xe2\x94[\x82\x83])++(?:[-0.]|nan|inf|NaN)"
)
_LONGEST_LINE = 1000
_YOLO_LOSSES = {"box": "box_loss", "obj": "obj_loss", "cls": "cls_loss", "total": "loss"}  # v5 and v7


class _Header(NamedTuple):
    width: int
    counter: tuple[int, str]
    measures: list[tuple[int, Meaning]]


def may_be_in_table(shape: str) -> bool:
    if len(shape) > _LONGEST_LINE:
        return False
    if _STARTS_ROW.match(shape):
        return True
    names_a_loss = "loss" in shape.lower() or "gpu_mem" in shape
    return names_a_loss and _header(shape.encode("latin-1").decode(errors="replace")) is not None


def _header(text: str) -> _Header | None:
    """Names only, the first of which counts the rows, and one of which is a loss."""
    text = text.strip(_RULES)
    for separator in (_BETWEEN_LONG_NAMES, _BETWEEN_CELLS):
        names = separator.split(text)
        if "gpu_mem" in names:
            names = [_YOLO_LOSSES.get(name, name) for name in names]
        first = meaning_of(names[0])
        if len(names) < 2 or not first or first.metric not in {STEP, EPOCH} or not all(map(_NAME.fullmatch, names)):
            continue
        meanings = [(at, meaning) for at, name in enumerate(names) if (meaning := meaning_of(name))]
        if any(meaning.metric == "loss" for _, meaning in meanings):
            steps = [(at, STEP) for at, meaning in meanings if meaning.metric == STEP]
            measures = [
                (at, meaning) for at, meaning in meanings if meaning.metric not in COUNTERS and not meaning.vague
            ]
            return _Header(len(names), (*steps, (0, EPOCH))[0], measures)
    return None


class PrintedTables:
    def __init__(self) -> None:
        self.tables: dict[Family, Table] = {}
        self._header: _Header | None = None

    def read(self, text: str, line: int, rank: int | None) -> list[Table]:
        """Return the tables that grew."""
        cells = _BETWEEN_CELLS.split(text.strip(_RULES))
        if not cells[0][:1].isdigit():
            self._header = _header(text) or self._header
            return []
        is_bar = "%" in text and ": " in text
        if self._header is None or not (
            len(cells) == self._header.width or (is_bar and len(cells) > self._header.width)
        ):
            return []
        at, counter = self._header.counter
        count = cells[at].partition("/")[0]
        grown = []
        for at, meaning in self._header.measures if _NUMBER.fullmatch(count) else ():
            if _NUMBER.fullmatch(cell := cells[at].rstrip(":")):
                # Of equal names the first column wins. A row that is a progress bar is redrawn all through its epoch.
                weight = meaning.weight * (1 - at * 1e-3)
                family = Family(meaning.metric, meaning.label, weight, counter, "table", "bar" if is_bar else "")
                if family not in self.tables:
                    self.tables[family] = Table((family,), (PLACE if is_bar else counter, RANK, LINE))
                grown.append(self.tables[family])
                grown[-1].add(float(cell) * (meaning.scale or 1), float(count), NO_STEP if rank is None else rank, line)
        return grown
