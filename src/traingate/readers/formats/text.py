"""Console logs, and JSON Lines, which the same grammar reads."""

from traingate.readers.console.log import LogReader
from traingate.readers.formats.base import Parser, Points, Request
from traingate.readers.formats.records import Json, RecordParser
from traingate.readers.tracks import Source


class TextParser(Parser):
    log: LogReader

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.log = LogReader(request.wanted, request.lines_before)
        self._keyed = _Keyed(request) if request.keys else None

    def feed(self, data: bytes) -> None:
        self.log.feed(data)
        if self._keyed:
            self._keyed.feed(data)

    def source(self, *, final: bool) -> Source:
        self.log.catch_up(final=final)
        keyed = self._keyed.source(final=final).tracks if self._keyed else []
        return Source(self.request.name, self.log.tracks() + keyed, problem=self.log.problem())


class _Keyed(RecordParser):
    """The keys that the user named, which may be anything and may be nested."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._points = Points(request.keys)

    def read(self, record: Json) -> None:
        self._points.add_record(record)

    def source(self, *, final: bool) -> Source:
        if final:
            self.end()
        return Source(self.request.name, [track for track in self._points.tracks() if track.family.own])
