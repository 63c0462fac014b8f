"""Remembers what each shape of line holds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from traingate.model.units import MIB
from traingate.readers.console.columns import may_be_in_table
from traingate.readers.console.grammar import CLUES, Row, rows_of
from traingate.readers.console.prefixes import Prefix, prefix_of
from traingate.readers.console.screen import Screen
from traingate.readers.console.search import Query, Search, may_match

_REMEMBERED_BYTES = 6 * MIB
_BARE_NUMBERS = ("0.0", "0e-", "nan", "NaN", "inf")  # in a table's row, or in a line worth a hint


class Layout(NamedTuple):
    """All that is known of the lines of one shape."""

    shape: str = ""
    prefix: Prefix = Prefix()
    rows: tuple[Row, ...] = ()
    queries: tuple[Query, ...] = ()
    in_table: bool = False

    @property
    def needs_text(self) -> bool:
        return bool(self.queries) or self.in_table


class Layouts:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._forget()

    def _forget(self) -> None:
        self._ids: dict[bytes, int] = {}
        self.by_id = [Layout()]  # 0 stands for every shape with nothing in it
        self._size = 0

    def ids_of(self, shapes: list[bytes], on_new: Callable[[Layout, int], None]) -> NDArray[np.intp]:
        """`on_new` is told of each new shape that has a number, with the index of its first line."""
        if self._size > _REMEMBERED_BYTES:
            self._forget()
        try:
            return np.fromiter(map(self._ids.__getitem__, shapes), np.intp, len(shapes))
        except KeyError:
            self._learn(shapes, on_new)
            return np.fromiter(map(self._ids.__getitem__, shapes), np.intp, len(shapes))

    def _learn(self, shapes: list[bytes], on_new: Callable[[Layout, int], None]) -> None:
        new = [shape for shape in dict.fromkeys(shapes) if shape not in self._ids]
        first_at = dict(zip(reversed(shapes), range(len(shapes) - 1, -1, -1), strict=True))
        self._ids.update(dict.fromkeys(new, 0))
        self._size += sum(map(len, new)) + 100 * len(new)
        texts = [shape.decode("latin-1") for shape in new]
        screen = Screen(texts)
        worth_parsing = {line for _, line in screen.lines_with(CLUES, any_case=True)}
        numeric = {line for _, line in screen.lines_with(_BARE_NUMBERS)}
        queries = self._search.queries_by_line(screen, len(new))
        for line in sorted(worth_parsing | numeric | queries.keys()):
            shape = texts[line]
            prefix = prefix_of(shape)
            body = shape[prefix.end :]
            rows = tuple(rows_of(shape, prefix)) if line in worth_parsing else ()
            in_table = not rows and (line in numeric or line in worth_parsing) and may_be_in_table(body)
            likely = may_match(body, queries.get(line, ()), has_metrics=bool(rows))
            layout = Layout(shape, prefix, rows, likely, in_table)
            if rows or layout.needs_text:
                self._ids[new[line]] = len(self.by_id)
                self.by_id.append(layout)
                self._size += len(shape) + 300 + 1500 * len(rows)
            if line in numeric:
                on_new(layout, first_at[new[line]])
