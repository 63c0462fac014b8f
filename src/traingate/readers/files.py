"""Reads one file, whole or as it grows."""

import os
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from traingate.readers.formats.base import Parser, Request, WholeFile
from traingate.readers.formats.sniff import is_binary, parser_for
from traingate.readers.formats.tensorboard import EventParser, is_event_file
from traingate.readers.stream import CHUNK, Decoder, UnreadableError, chunks_of, is_gzip
from traingate.readers.tracks import Source
from traingate.readers.vocabulary import NEVER

_SETTLED_SIZE = 4096  # a shorter file may not show its format yet, and is read anew whenever it changes
_COMPARED = 256


class FileReader:
    """With `skip_binary`, checkpoints and the like are passed over after a look at their first bytes."""

    def __init__(self, request: Request, *, skip_binary: bool) -> None:
        self.request = request
        self.source = Source(request.name)
        self.parser: Parser | None = None
        self._skip_binary = skip_binary
        self._decoder: Decoder | None = None
        self._seen: tuple[int, int, bool] | None = None
        self._offset = 0  # up to here the parser has it all; 0 where it can't go on
        self._ends = b"", b""
        self._spoilt = Source(request.name)

    def update(self, path: Path, stat: os.stat_result, *, final: bool) -> bool:
        """Read what is new, and say whether there was any."""
        seen = stat.st_size, stat.st_mtime_ns, final
        if seen == self._seen:
            return False
        self._seen = seen
        try:
            with path.open("rb") as file:
                self.source = self._read(file, final=final)
        except (UnreadableError, OSError) as error:
            self._offset = 0
            problem = f"can't be read ({error.strerror})" if isinstance(error, OSError) else str(error)
            whole = self.parser is None or isinstance(self.parser, WholeFile)
            salvage = Source(self.request.name) if whole or not self.parser else self.parser.source(final=False)
            self.source = replace(salvage, problem=problem, complete=False)
        self.source.tracks += self._spoilt.tracks
        return True

    def vanish(self) -> None:
        """The file is gone or starts afresh. A loss that wasn't finite stays known."""
        spoilt = [
            replace(track, family=track.family._replace(weight=NEVER, own=False))
            for track in self.source.tracks
            if track.family.metric == "loss" and not track.is_finite()
        ]
        self._spoilt = Source(self.request.name, spoilt[:1] or self._spoilt.tracks)
        self.source, self.parser, self._offset = replace(self._spoilt), None, 0

    def _read(self, file: BinaryIO, *, final: bool) -> Source:
        if self._offset >= _SETTLED_SIZE and self._ends == self._ends_of(file):
            chunks, can_go_on = iter(lambda: file.read(CHUNK), b""), True
        else:
            self.vanish()
            if file.seekable():
                file.seek(0)
            can_go_on = file.seekable() and not is_gzip(file.peek(3))  # type: ignore[attr-defined]
            chunks = chunks_of(file)
            head = next(chunks, b"")
            self._start(head)
            chunks = chain([head], chunks)
        if self.parser is None:
            return Source(self.request.name)
        for chunk in chunks:
            self.parser.feed(self._decoder.decode(chunk) if self._decoder else chunk)
        if final and self._decoder:
            self.parser.feed(self._decoder.decode(b"", final=True))
        self._offset = file.tell() if can_go_on and not final and not isinstance(self.parser, WholeFile) else 0
        if self._offset:
            self._ends = self._ends_of(file)
        return self.parser.source(final=final)

    def _start(self, head: bytes) -> None:
        if is_event_file(head):
            self.parser, self._decoder = EventParser(self.request), None
            return
        text = Decoder().decode(head[: 1 << 17], final=True)
        if not (self._skip_binary and is_binary(text)):
            self.parser, self._decoder = parser_for(text, self.request), Decoder()

    def _ends_of(self, file: BinaryIO) -> tuple[bytes, bytes]:
        """The two ends of what was read, which change if the file is written anew. Leaves the file at the second."""
        file.seek(0)
        first = file.read(_COMPARED)
        file.seek(max(0, self._offset - _COMPARED))
        return first, file.read(min(self._offset, _COMPARED))
