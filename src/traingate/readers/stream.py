"""Bytes as they arrive, made into blocks of whole lines. No result depends on where the bytes were split."""

import codecs
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from traingate.model.units import MIB

CHUNK = MIB // 2  # large enough to read in bulk, small enough to stay in the processor's cache
LONGEST_PIECE = 64 << 10  # a longer line is read in pieces, as though it had been redrawn
GZIP_FREE_BYTES = 8 * MIB
GZIP_RATIO = 250  # logs shrink 10 to 50 times; a run of one byte shrinks 1,000 times

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNMARKED = ((re.compile(rb"(?:[\t-~]\0){4}"), "utf-16-le"), (re.compile(rb"(?:\0[\t-~]){4}"), "utf-16-be"))
_BYTES_THAT_TELL = 8
# Colours and cursor moves, window titles and links, character sets.
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\r\n]{0,512}(?:\x07|\x1b\\)|[()][0-B]|[=>78M])")
_BACKSPACES = re.compile(rb"\x08+")


class UnreadableError(Exception):
    """A source is damaged or over a limit. The message completes a sentence that starts with the source's name."""


class Decoder:
    """Turns text with a byte-order mark, or in UTF-16, into plain UTF-8."""

    def __init__(self) -> None:
        self._head: bytes | None = b""
        self._decoder: codecs.IncrementalDecoder | None = None

    def decode(self, data: bytes, *, final: bool = False) -> bytes:
        if self._head is not None:
            data = self._head + data
            may_be_wide = not data.isascii() or b"\0" in data or len(data) < 2
            if len(data) < _BYTES_THAT_TELL and may_be_wide and not final:
                self._head = data
                return b""
            self._head = None
            if encoding := _encoding_of(data):
                self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        return self._decoder.decode(data, final).encode() if self._decoder else data


def _encoding_of(head: bytes) -> str | None:
    marked = (encoding for mark, encoding in _MARKS if head.startswith(mark))
    unmarked = (encoding for pattern, encoding in _UNMARKED if pattern.match(head))
    return next(marked, None) or next(unmarked, None)


class Lines:
    """Holds back an unfinished line. A block ends with a line feed or a carriage return, and has no escape codes."""

    def __init__(self) -> None:
        self._rest = b""

    def take(self, data: bytes, *, final: bool = False) -> bytes:
        data = self._rest + data
        pieces, start, end = [], 0, 0
        while True:
            limit = end + LONGEST_PIECE
            feed = data.rfind(b"\n", end, limit)
            last = max(feed, data.rfind(b"\r", max(end, feed), limit))
            if last >= 0:
                end = last + 1
            elif limit <= len(data):
                end = _place_to_cut(data, limit)
                pieces += [data[start:end], b"\r"]
                start = end
            else:
                break
        self._rest = data[end:]
        pieces.append(data[start:end])
        if final and self._rest:
            pieces += [self._rest, b"\r"]
            self._rest = b""
        return without_escapes(b"".join(pieces))


def _place_to_cut(data: bytes, limit: int) -> int:
    """Somewhere shortly before `limit` that doesn't part a loss from its name."""
    near = limit - 256
    after_field = max(data.rfind(mark, near, limit) for mark in (b", ", b"| ", b"}"))
    if after_field >= 0:
        return after_field + 1
    name = data[near:limit].lower().rfind(b"loss")
    return near + name - 16 if name >= 0 else limit - 16


def without_escapes(block: bytes) -> bytes:
    if b"\x1b" in block:
        block = _ESCAPES.sub(b"", block)
    if b"\x08" in block:
        block = _BACKSPACES.sub(b"\r", block)
    return block.replace(b"\r\n", b"\n") if b"\r" in block else block


def is_gzip(head: bytes) -> bool:
    return head.startswith(b"\x1f\x8b\x08")


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    """A file's content from where it stands, unzipped if it is gzip."""
    first = file.read(CHUNK)
    if is_gzip(first):
        yield from _in_large_chunks(_unzipped(first, file))
        return
    while first:
        yield first
        first = file.read(CHUNK)


def _in_large_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The first chunk must be long enough to show the format, however short the first member of a gzip file is."""
    held = bytearray()
    try:
        for piece in pieces:
            held += piece
            if len(held) >= CHUNK:
                yield bytes(held)
                held.clear()
    except UnreadableError:
        yield bytes(held)
        raise
    yield bytes(held)


def _unzipped(data: bytes, file: BinaryIO) -> Iterator[bytes]:
    zipped = size = 0
    member = zlib.decompressobj(wbits=31)
    while True:
        try:
            chunk = member.decompress(data, CHUNK)
        except zlib.error as error:
            raise UnreadableError(f"is a damaged gzip file ({error})") from None
        rest = member.unused_data if member.eof else member.unconsumed_tail
        zipped, size = zipped + len(data) - len(rest), size + len(chunk)
        if size > max(GZIP_FREE_BYTES, GZIP_RATIO * zipped):
            raise UnreadableError(f"unzips to over {GZIP_RATIO} times its size; unzip it first if it is a real log")
        if chunk:
            yield chunk
        data = rest or file.read(CHUNK)
        if member.eof:
            if not data.strip(b"\0"):
                return
            member = zlib.decompressobj(wbits=31)
        elif not data and not chunk:
            raise UnreadableError("is a gzip file that was cut off")
