"""Counts new values, so that a stall can be told from a job that keeps printing the same step."""

from traingate.readers.tracks import LINE, ORDER, Table
from traingate.readers.vocabulary import EVALUATION, PLACE, RANK, STEP

_SIGNS_OF_LIFE = frozenset({"loss", "eval_loss", "grad_norm", "step_time", "throughput", EVALUATION})
_TIMES = frozenset({"step_time", "throughput"})  # a redraw of the same step may show these changed
_ROWS_COMPARED = 256


class Activity:
    def __init__(self) -> None:
        self._count = 0
        self._version = 0
        self._seen: dict[Table, int] = {}
        self._last: dict[tuple[Table, int], bytes] = {}

    def count(self, tables: list[Table], version: int) -> int:
        if version != self._version:
            self._version = version
            for table in tables:
                if len(table) > self._seen.get(table, 0):
                    self._count += self._new_rows(table, self._seen.get(table, 0))
                    self._seen[table] = len(table)
        return self._count

    def _new_rows(self, table: Table, seen: int) -> int:
        families = [family for family, _ in table.values if family.own or family.metric in _SIGNS_OF_LIFE]
        if not any(family.weight for family in families):
            return 0
        is_counted = STEP in table.counters or PLACE in table.counters
        if not is_counted and not families[0].doubtful:
            return len(table) - seen
        columns = [column.view() for name, column in table.counters.items() if name not in {LINE, ORDER}]
        values = [column.view() for family, column in table.values if family.metric not in _TIMES]
        ranks = table.counters[RANK].view() if RANK in table.counters else None
        new = 0
        for row in range(max(seen, len(table) - _ROWS_COMPARED), len(table)):
            key = table, 0 if ranks is None else int(ranks[row])
            mark = b"".join(column[row].tobytes() for column in (*columns, *values))
            new += self._last.get(key) != mark
            self._last[key] = mark
        return new
