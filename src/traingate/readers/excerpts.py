"""The lines around one line of a log, to show to a person."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from traingate.model.result import LogLine
from traingate.readers.console.search import bounded
from traingate.readers.folder import files_in
from traingate.readers.formats.base import Request
from traingate.readers.formats.sniff import is_binary, parser_for
from traingate.readers.formats.tensorboard import is_event_file
from traingate.readers.stream import Decoder, Lines, UnreadableError, chunks_of

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RANK = re.compile(rb"\[rank \d{1,7}\] ")
_BAR = re.compile(rb"%\|[^\r]*\] *$")
_KEPT_OF_LINE = 8192


def excerpt(path: Path, line: int | None, before: int = 5, after: int = 3) -> tuple[LogLine, ...]:
    """Lines are numbered as the readers number them. For None, the log's last lines."""
    kept: deque[tuple[int, bytes]] = deque(maxlen=before + after + 1)
    ended, open_line = 0, b""
    for block in _blocks(path):
        first = ended + 1
        ended += block.count(b"\n")
        if line is not None and ended + 1 < line - before:
            continue
        *whole, rest = (open_line + block).split(b"\n")
        open_line = _shortened(rest)
        low, high = (ended - before - after, ended) if line is None else (line - before, line + after)
        kept.extend((at, whole[at - first]) for at in range(max(first, low), min(ended, high) + 1))
        if line is not None and ended >= high:
            break
    if open_line and (line is None or line - before <= ended + 1 <= line + after):
        kept.append((ended + 1, open_line))
    return tuple(LogLine(number, _shown(text)) for number, text in kept)


def _blocks(path: Path) -> Iterator[bytes]:
    if not path.is_dir():
        yield from _blocks_of_file(path, skip_binary=False)
        return
    for name, _ in files_in(path):
        block = b"\n"
        for block in _blocks_of_file(path / name, skip_binary=True):
            yield block
        if not block.endswith(b"\n"):
            yield b"\n"


def _blocks_of_file(path: Path, *, skip_binary: bool) -> Iterator[bytes]:
    if not path.is_file():
        return
    try:
        with path.open("rb") as file:
            chunks = chunks_of(file)
            head = next(chunks, b"")
            text = Decoder().decode(head[: 1 << 17], final=True)
            if is_event_file(head) or (skip_binary and (is_binary(text) or not _is_log(text))):
                return
            decoder, lines = Decoder(), Lines()
            yield from filter(None, (lines.take(decoder.decode(chunk)) for chunk in chain([head], chunks)))
            yield from filter(None, [lines.take(decoder.decode(b"", final=True), final=True)])
    except (OSError, UnreadableError):
        return  # the verdict says why


def _is_log(head: bytes) -> bool:
    parser = parser_for(head, Request(""))
    if not parser.log:
        parser.feed(head)  # a table shows only now that it stands in a log
    return parser.log is not None


def _shortened(text: bytes) -> bytes:
    return text if len(text) <= _KEPT_OF_LINE else text[:32] + b"\r" + text[-_KEPT_OF_LINE:]


def _shown(text: bytes) -> str:
    """What a terminal would show last, but that a message is worth more than the progress bar drawn over it."""
    rank = _RANK.match(text)
    pieces = [piece for piece in text[rank.end() if rank else 0 :][-_KEPT_OF_LINE:].split(b"\r") if piece.strip()]
    last = next((piece for piece in reversed(pieces) if not _BAR.search(piece[-400:])), pieces[-1] if pieces else b"")
    if len(text) > _KEPT_OF_LINE and b"\r" not in text:
        last = text[rank.end() if rank else 0 : _KEPT_OF_LINE]
    shown = (rank[0] if rank and not _RANK.match(last) else b"") + last
    return bounded(_CONTROLS.sub("", shown.decode(errors="replace")))
