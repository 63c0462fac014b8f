"""CSV, as loggers write it and as spreadsheets save it again."""

import csv
import re
from collections.abc import Collection
from typing import NamedTuple

from traingate.readers.console.log import LogReader
from traingate.readers.formats.base import Parser, Points, Request, is_eval_phase
from traingate.readers.stream import Lines, UnreadableError
from traingate.readers.tracks import Source
from traingate.readers.vocabulary import COUNTERS, EPOCH, RANK, STEP, meaning_of

_DELIMITERS = ",;\t|"
_RULE = _DELIMITERS + ' "-:=+'  # all that an empty row or a ruled line holds
_MOST_TITLE_ROWS = 20
_LONGEST_NAME = 120
_BLANKS = frozenset({"", "-", "--", "na", "n/a", "#n/a", "none", "null", "no log"})
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[,.][0-9]{3})+")
_NAME_COLUMNS, _VALUE_COLUMN = ("tag", "key", "name", "metric"), "value"


class Header(NamedTuple):
    row: int
    delimiter: str
    names: list[str]


def find_header(head: bytes, keys: Collection[str]) -> Header | None:
    """A row that names a metric, above a row of numbers."""
    lines = head.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for row, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        delimiter = max(_DELIMITERS, key=line.count)
        below = next((each for each in lines[row + 1 : row + 9] if each.strip(_RULE)), "")
        if delimiter not in line:
            delimiter = ";"  # one column, in which a comma is a decimal one
        names = [name.strip() for name in _cells(line, delimiter)]
        if _are_names(names, keys) and _are_numbers(_cells(below, delimiter), len(names)):
            return Header(row, delimiter, names)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _are_names(names: list[str], keys: Collection[str]) -> bool:
    if any(len(name) > _LONGEST_NAME or re.search(r"[\s:=][-+]?\d*\.\d|[{}]", name) for name in names):
        return False
    if any(_value(name) is not None for name in names):
        return False
    folded = {name.casefold() for name in names}
    if folded & {key.casefold() for key in keys} or (_VALUE_COLUMN in folded and folded.intersection(_NAME_COLUMNS)):
        return True
    meanings = [meaning for name in names if (meaning := meaning_of(name)) and meaning.metric not in COUNTERS]
    return any(not meaning.vague or len(folded - {""}) > 1 for meaning in meanings)


def _are_numbers(cells: list[str], columns: int) -> bool:
    return min(2, columns) <= len(cells) <= columns + 1 and any(_value(cell) is not None for cell in cells)


def _value(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        text = re.sub(r"[\s'\u2019]|^tensor\(|(?:, \w+=.*)?\)$", "", cell[:200]).replace("\N{MINUS SIGN}", "-")
    if "," in text and "." in text:
        text = text.replace("," if text.rfind(",") < text.rfind(".") else ".", "")
    try:
        return float(text.replace(",", "." if text.count(",") == 1 else ""))
    except ValueError:
        return float("nan") if text.lower() in {"#num!", "#div/0!", "nan(ind)", "-nan(ind)"} else None


def _count(cell: str, delimiter: str) -> float | None:
    """1.500 is no whole number unless it is 1500. So is 1.000, where semicolons tell of decimal commas."""
    is_grouped = _GROUPED.fullmatch(cell.strip()) and (delimiter == ";" or not cell.endswith(".000"))
    return float(re.sub("[,.]", "", cell)) if is_grouped else _value(cell)


class _Blanks:
    """pandas writes a NaN as an empty cell. So do loggers for a loss that isn't due, but they make a habit of it."""

    def __init__(self) -> None:
        self._losses = 0
        self._filled: set[int] = set()  # the columns that come with a loss
        self._is_habit = False
        self._since = 0

    def note(self, row: int, cells: list[str], *, has_loss: bool) -> None:
        if self._is_habit:
            return
        filled = {at for at, cell in enumerate(cells) if cell}
        if has_loss:
            self._losses += 1
            self._filled |= filled
            self._is_habit = bool(self._since)
        elif filled <= self._filled:
            self._since = self._since or row

    def problem(self) -> str:
        if self._is_habit or not self._since or self._losses < 2:
            return ""
        return f"has no loss from line {self._since} on, though its steps go on; some writers leave a NaN empty"


class DelimitedParser(Parser):
    """A table may also be part of a console log. So text below its header starts a `log` of all that is no row."""

    def __init__(self, request: Request, header: Header) -> None:
        super().__init__(request)
        self._lines, self._row = Lines(), 0
        self._header = header
        self._points = Points(request.keys)
        meanings = [(meaning, at) for at, name in enumerate(header.names) if (meaning := meaning_of(name))]
        by_weight = sorted(meanings, key=lambda pair: (pair[0].weight, -pair[1]))
        self._counters = {each.metric: at for each, at in by_weight if each.metric in {STEP, EPOCH, RANK}}
        if STEP not in self._counters:
            self._counters.pop(EPOCH, None)
        self._columns = [(at, name) for at, name in enumerate(header.names) if self._points.targets(name, (STEP,))]
        self._losses = {at for each, at in meanings if each.metric == "loss"}
        folded = [name.casefold() for name in header.names]
        self._phases = [(at, name) for at, name in enumerate(header.names) if is_eval_phase(name, "val")]
        # In the long form, each row holds a name and a value.
        name_at = next((folded.index(name) for name in _NAME_COLUMNS if name in folded), None)
        self._long = (name_at, folded.index(_VALUE_COLUMN)) if name_at is not None and _VALUE_COLUMN in folded else None
        self._problem = ""
        self._blanks = _Blanks()
        self._titles: list[str] = []

    def feed(self, data: bytes) -> None:
        self._read(self._lines.take(data))

    def source(self, *, final: bool) -> Source:
        if final:
            self._read(self._lines.take(b"", final=True))
        if self.log:
            self.log.catch_up(final=final)
        printed = self.log.tracks() if self.log else []
        # Under one name, text is a bad cell, unless it has a loss of its own: then the "table" was a log's first lines.
        is_log = len(self._header.names) == 1 and any(track.family.metric == "loss" for track in printed)
        problem = "" if is_log else self._problem or self._blanks.problem()
        return Source(self.request.name, self._points.tracks() + printed, problem=problem)

    def _read(self, block: bytes) -> None:
        for line in block.decode(errors="replace").replace("\r", "\n").split("\n")[:-1]:
            self._row += 1
            if self._row <= self._header.row + 1:
                self._titles.append(line if self._row <= self._header.row else "")
                continue
            cells = _cells(line, self._header.delimiter)
            is_text = self._is_text(line, cells)
            if is_text or self.log:
                self._open_log().feed(f"{line if is_text else ''}\n".encode())
            # Text with a cell for each name may be a row whose loss is no number.
            if line.strip(_RULE) and (not is_text or len(cells) == len(self._header.names)):
                self._read_row(cells)

    def _is_text(self, line: str, cells: list[str]) -> bool:
        names, first = self._header.names, line.strip(_RULE)[:1]
        if not first or (first.isdigit() and " " not in line.strip()) or [cell.strip() for cell in cells] == names:
            return False
        if len(names) == 1:
            return _value(cells[0]) is None and " " in line.strip()
        return len(cells) < 2 or all(_value(cell) is None for cell in cells)

    def _open_log(self) -> LogReader:
        if not self.log:
            self.log = LogReader(self.request.wanted, self.request.lines_before)
            self.log.feed(("\n".join(self._titles) + "\n" * (self._row - len(self._titles))).encode())
        return self.log

    def _read_row(self, cells: list[str]) -> None:
        width = len(self._header.names)
        if any(cell.strip() for cell in cells[width:]) and all(_value(cell) is not None for cell in cells):
            raise UnreadableError(
                f"has {len(cells)} cells in line {self._row} under {width} names; "
                "if its numbers have decimal commas, save it with semicolons"
            )
        is_whole = len(cells) >= width
        cells += [""] * (width - len(cells))
        if STEP in self._counters and cells[self._counters[STEP]].strip()[:1].isalpha():
            return  # the header again, or a row of totals
        counts = ((name, _count(cells[at], self._header.delimiter)) for name, at in self._counters.items())
        found = {name: count for name, count in counts if count is not None}
        evaluating = any(is_eval_phase(name, cells[at].strip()) for at, name in self._phases)
        if self._losses and STEP in found and is_whole and not evaluating:
            self._blanks.note(self._row, cells, has_loss=any(cells[at].strip() for at in self._losses))
        columns = [(self._long[1], cells[self._long[0]])] if self._long else self._columns
        for at, name in columns:
            if (value := _value(cells[at]) if cells[at] else None) is not None:
                for table, scale in self._points.targets(name, tuple(found), evaluating=evaluating):
                    table.add(value * scale, *found.values())
            elif at in self._losses and cells[at].strip().lower() not in _BLANKS | {name.lower()}:
                self._problem = (
                    self._problem or f"has {cells[at][:40]!r} for {name} in line {self._row}, which is no number"
                )
