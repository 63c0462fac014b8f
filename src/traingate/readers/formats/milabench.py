"""milabench's `.data` files: the events of one process, a JSON record a line."""

from dataclasses import replace

from traingate.readers.console.log import LogReader
from traingate.readers.formats.base import Points, Request, as_number
from traingate.readers.formats.records import Json, RecordParser
from traingate.readers.tracks import Source
from traingate.readers.vocabulary import NEVER


class MilabenchParser(RecordParser):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._points = Points(request.keys)
        self._printed = LogReader(replace(request.wanted, patterns=()))
        self._stopped = False
        self._exit_code: int | None = None

    def read(self, record: Json) -> None:
        event, data = record.get("event"), record.get("data")
        if event == "line" and isinstance(data, str):
            self._printed.feed(data.encode(errors="replace"))
        elif event == "stop":
            self._stopped = True
        elif event == "data" and isinstance(data, dict):
            self._points.add_record({"throughput" if key == "rate" else key: value for key, value in data.items()})
        elif event == "end" and isinstance(data, dict) and not self._stopped:
            # milabench ends a benchmark with a signal once it has seen enough, and the code then says nothing.
            code = as_number(data.get("return_code"))
            self._exit_code = int(code) if code is not None and abs(code) < 1 << 16 else None

    def source(self, *, final: bool) -> Source:
        if final:
            self.end()
        self._printed.catch_up(final=final)
        printed = [
            replace(track, family=track.family if track.family.own else track.family._replace(weight=NEVER), columns={})
            for track in self._printed.tracks()
            if track.family.own or track.family.metric == "loss"
        ]
        printed = [replace(track, family=track.family._replace(style="")) for track in printed]
        return Source(self.request.name, self._points.tracks() + printed, exit_code=self._exit_code)
