"""Reads one log, a block of lines at a time."""

import re
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from traingate.model.evidence import Hit, Wanted
from traingate.readers.console.activity import Activity
from traingate.readers.console.columns import PrintedTables
from traingate.readers.console.grammar import HEADINGS, Kind, Row
from traingate.readers.console.hints import NearMisses
from traingate.readers.console.layouts import Layout, Layouts
from traingate.readers.console.nulls import NULL_LOSS, lost_to_nulls
from traingate.readers.console.numbers import number, numbers
from traingate.readers.console.prefixes import prefix_of, rank_of
from traingate.readers.console.search import ZEROS, Search, bounded
from traingate.readers.stream import CHUNK, Decoder, Lines
from traingate.readers.tracks import LINE, ORDER, Table, Track
from traingate.readers.vocabulary import STEP

TAIL_LINES = 60
_FEWEST_FOR_BULK = 100  # below this many lines, NumPy's overhead is more than it saves
_OWN_PREFIX = re.compile(rb"\[rank \d{1,7}\] ")


class _Block(NamedTuple):
    """Lines and redraws, with where each starts and its number in the log."""

    data: bytes
    starts: NDArray[np.intp]
    lines: NDArray[np.intp]

    def text(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.starts[index + 1] - 1]


class LogReader:
    def __init__(self, wanted: Wanted, lines_before: int = 0) -> None:
        self.search = Search(replace(wanted, patterns=(*wanted.patterns, NULL_LOSS)))
        self.near_misses = NearMisses()
        self._tail: deque[tuple[int, bytes]] = deque(maxlen=TAIL_LINES)
        self.version = 0  # grows whenever something was read
        self._decoder, self._lines = Decoder(), Lines()
        self._waiting: list[bytes] = []
        self._waiting_size = 0
        self._ended_lines = lines_before
        self._line_is_open = False
        self._open_prefix = b""
        self._pieces = 0
        self._tables: dict[Kind, Table] = {}
        self._printed_tables = PrintedTables()
        self._last_texts: dict[Table, tuple[int, bytes]] = {}
        self._activity = Activity()
        self._layouts = Layouts(self.search)

    def feed(self, data: bytes) -> None:
        """Bytes wait until there are many or somebody asks, since many are much cheaper to read at once."""
        for start in range(0, len(data), CHUNK):
            self._waiting.append(data[start : start + CHUNK])
            self._waiting_size += len(self._waiting[-1])
            if self._waiting_size >= CHUNK // 2:
                self.catch_up()

    def catch_up(self, *, final: bool = False) -> None:
        if not self._waiting and not final:
            return
        data = self._decoder.decode(b"".join(self._waiting), final=final)
        self._waiting, self._waiting_size = [], 0
        if block := self._lines.take(data, final=final):
            self._read(self._with_ranks_repeated(block))
            self.version += 1

    @property
    def line_count(self) -> int:
        return self._ended_lines + self._line_is_open

    @property
    def activity(self) -> int:
        self.catch_up()
        return self._activity.count(self._all_tables(), self.version)

    def tracks(self) -> list[Track]:
        return [track for table in self._all_tables() for track in table.tracks()]

    def problem(self) -> str:
        nulls = self.search.found.get(NULL_LOSS.key)
        return lost_to_nulls(nulls.hits(), self.tracks()) if nulls else ""

    def text_of(self, line: int) -> str:
        """The text of a line that was the last of its sort to hold a metric, or of the next such."""
        lasts = (last for table, last in self._last_texts.items() if table.values[0][0].metric not in HEADINGS)
        text = min((last for last in lasts if last[0] >= line), default=(0, b""))[1]
        return bounded(text[prefix_of(text.decode("latin-1")).end :].decode(errors="replace"))

    def _all_tables(self) -> list[Table]:
        return [*self._tables.values(), *self._printed_tables.tables.values(), *self.search.tables.values()]

    def _with_ranks_repeated(self, block: bytes) -> bytes:
        """A rank's mark starts the line, and holds for each redraw of it."""
        if not self._open_prefix and (b"\r" not in block or b"[rank " not in block):
            return block
        lines = block.split(b"\n")
        prefix = self._open_prefix
        for index, line in enumerate(lines):
            prefix = b"" if index else prefix
            pieces = line.split(b"\r")
            for at, piece in enumerate(pieces):
                if own := _OWN_PREFIX.match(piece):
                    prefix = own[0]
                elif piece:
                    pieces[at] = prefix + piece
            lines[index] = b"\r".join(pieces)
        self._open_prefix = prefix
        return b"\n".join(lines)

    def _read(self, data: bytes) -> None:
        shapes = data.translate(ZEROS).split(b"\n")
        shapes.pop()
        first = self._ended_lines + 1
        if len(shapes) < _FEWEST_FOR_BULK:
            starts = np.array([0, *accumulate(len(shape) + 1 for shape in shapes)])
        else:
            raw = np.frombuffer(data, np.uint8)
            starts = np.append(0, np.flatnonzero((raw == 10) | (raw == 13) if b"\r" in data else raw == 10) + 1)
        if b"\r" in data:
            lines = np.append(0, np.cumsum(np.frombuffer(data, np.uint8)[starts[1:] - 1] == 10)) + first
        else:
            lines = np.arange(first, first + len(starts))
        block = _Block(data, starts, lines)
        ids = self._layouts.ids_of(shapes, partial(self._consider_for_hint, block))
        if len(shapes) < _FEWEST_FOR_BULK:
            self._read_one_by_one(block, ids)
        else:
            self._read_in_bulk(block, ids)
        self._keep_tail(block, shapes)
        self._ended_lines = int(lines[-1]) - 1
        self._line_is_open = not data.endswith(b"\n")
        self._pieces += len(shapes)

    def _consider_for_hint(self, block: _Block, layout: Layout, index: int) -> None:
        if not any(row.kind.families[0].metric == "loss" for row in layout.rows):
            start = layout.prefix.end
            self.near_misses.consider(layout.shape[start:], block.text(index)[start:], int(block.lines[index]))

    def _table(self, kind: Kind) -> Table:
        if kind not in self._tables:
            places = (LINE, ORDER) if kind.families[0].style else (LINE,)
            self._tables[kind] = Table(kind.families, kind.counters + places)
        return self._tables[kind]

    def _read_one_by_one(self, block: _Block, ids: NDArray[np.intp]) -> None:
        for index, which in enumerate(ids.tolist()):
            if not which:
                continue
            layout = self._layouts.by_id[which]
            text, line = block.text(index), int(block.lines[index])
            for kind, slots in layout.rows:
                row = [number(text[start:end], form) * scale for start, end, scale, form in slots]
                table = self._table(kind)
                table.add(*row, line, *([self._pieces + index] if kind.families[0].style else []))
                self._last_texts[table] = line, text
            if layout.needs_text:
                self._look(layout, text, line)

    def _read_in_bulk(self, block: _Block, ids: NDArray[np.intp]) -> None:
        order = np.argsort(ids.astype(np.min_scalar_type(len(self._layouts.by_id))), kind="stable")  # a radix sort
        groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
        by_kind: dict[Kind, list[tuple[str, Row, NDArray[np.intp]]]] = {}
        searched = []
        for indexes in groups:
            layout = self._layouts.by_id[ids[indexes[0]]]
            for row in layout.rows:
                by_kind.setdefault(row.kind, []).append((layout.shape, row, indexes))
            if layout.needs_text:
                searched.append(indexes)
        for kind, entries in by_kind.items():
            self._extend(self._table(kind), block, entries)
        if searched:
            at = np.sort(np.concatenate(searched))
            columns = (ids[at], block.starts[at], block.starts[at + 1], block.lines[at])
            for which, start, end, line in zip(*(column.tolist() for column in columns), strict=True):
                self._look(self._layouts.by_id[which], block.data[start : end - 1], line)

    def _extend(self, table: Table, block: _Block, entries: list[tuple[str, Row, NDArray[np.intp]]]) -> None:
        indexes = np.concatenate([each for _, _, each in entries])
        entry = np.repeat(np.arange(len(entries)), [len(each) for _, _, each in entries])
        if len(entries) > 1:
            order = np.argsort(indexes, kind="stable")
            indexes, entry = indexes[order], entry[order]
        raw, line_starts = np.frombuffer(block.data, np.uint8), block.starts[indexes]
        for at, column in enumerate(table.columns[: len(entries[0][1].slots)]):
            slots = [(shape, row.slots[at]) for shape, row, _ in entries]
            starts = line_starts + np.array([slot.start for _, slot in slots])[entry]
            forms: dict[tuple[str, str, float], int] = {}
            keys = [(shape[slot.start : slot.end], slot.form, slot.scale) for shape, slot in slots]
            form_of = np.array([forms.setdefault(key, len(forms)) for key in keys])[entry]
            values = np.empty(len(indexes))
            for (shape, form, scale), which in forms.items():
                rows = slice(None) if len(forms) == 1 else form_of == which
                with np.errstate(over="ignore"):
                    values[rows] = numbers(raw, starts[rows], shape, form) * scale
            column.extend(values)
        table.counters[LINE].extend(block.lines[indexes])
        last = indexes[-1]
        self._last_texts[table] = int(block.lines[last]), block.text(last)
        if ORDER in table.counters:
            table.counters[ORDER].extend(indexes + self._pieces)

    def _look(self, layout: Layout, text: bytes, line: int) -> None:
        step = None
        for kind, slots in layout.rows[:1]:
            if STEP in kind.counters:
                start, end, scale, form = slots[len(kind.families) + kind.counters.index(STEP)]
                step = number(text[start:end], form) * scale
        body = text[layout.prefix.end :].decode(errors="replace")
        rank = rank_of(text, layout.prefix)
        grown = self.search.look(layout.queries, body, line, rank, step)
        for table in grown + (self._printed_tables.read(body, line, rank) if layout.in_table else []):
            self._last_texts[table] = line, text

    def _keep_tail(self, block: _Block, shapes: list[bytes]) -> None:
        last = islice((index for index in range(len(shapes) - 1, -1, -1) if shapes[index].strip()), TAIL_LINES)
        self._tail.extend((int(block.lines[index]), block.text(index)[:2000]) for index in reversed(list(last)))

    def tail(self) -> list[Hit]:
        """The last lines that aren't blank."""
        hits = []
        for line, text in self._tail:
            prefix = prefix_of(text.decode("latin-1"))
            if body := bounded(text[prefix.end :].decode(errors="replace")):
                hits.append(Hit(line, body, rank_of(text, prefix)))
        return hits
