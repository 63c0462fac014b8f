"""Reads the frames in which a pod hands over its log, its end and its output. pod.sh describes them."""

import asyncio
import base64
import contextlib
import gzip
import io
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

SILENCE_S = 45  # a live stream says `idle` every second


class BrokenStreamError(Exception):
    """The frames stopped before the last. What came is kept, and a new stream goes on from there."""


class Source(Protocol):
    async def readline(self) -> bytes: ...

    async def read(self, n: int) -> bytes: ...


@dataclass(frozen=True)
class Record:
    """How the test's container ended. It is empty if that was killed before it could say."""

    code: int | None = None
    why: str = "killed"  # own, stop, peer, terminated, no-dns, no-tree
    started: float | None = None
    ended: float | None = None


@dataclass
class Delivery:
    """All that one pod has handed over so far."""

    archive: Path  # where its output goes; only a whole frame is given this name
    on_log: Callable[[bytes], Awaitable[None]]
    offset: int = 0
    record: Record | None = None
    extent: str = "none"  # of log and output: whole, part (they were too large to keep) or damaged
    heard: float = field(default_factory=time.monotonic)

    async def read(self, stream: Source) -> AsyncIterator[str]:
        """Take in frames up to the last, and yield the kind of each."""
        kind = ""
        while kind != "output":
            try:
                kind = await self._frame(stream)
            except (ValueError, TimeoutError, EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise BrokenStreamError from error
            yield kind

    async def _frame(self, stream: Source) -> str:
        async with asyncio.timeout(SILENCE_S):
            line = await stream.readline()
        if not line.endswith(b"\n"):
            raise BrokenStreamError
        self.heard = time.monotonic()
        kind, *words = line.decode().split()
        match kind, words:
            case "log", [start, size]:
                await self._log(stream, int(start), int(size))
            case "end", [code, why, started, ended]:
                self.record = Record(int(code), why, float(started), float(ended))
            case "end", _:
                self.record = Record()
            case "output", [size, extent]:
                await self._output(stream, int(size))
                self.extent = extent
        return kind

    async def _log(self, stream: Source, position: int, size: int) -> None:
        if position > self.offset:
            await self.on_log(b"\ntraingate: %d bytes of this pod's log are lost here\n" % (position - self.offset))
            self.offset = position
        async for piece in self._pieces(stream, size):
            new = piece[max(0, self.offset - position) :]
            position += len(piece)
            if new:
                self.offset = position
                await self.on_log(new)

    async def _output(self, stream: Source, size: int) -> None:
        partial = self.archive.with_suffix(".partial")
        with partial.open("wb") as file:
            async for piece in self._pieces(stream, size):
                file.write(piece)
        partial.replace(self.archive)

    async def _pieces(self, stream: Source, size: int) -> AsyncIterator[bytes]:
        while size:
            async with asyncio.timeout(SILENCE_S):
                piece = await stream.read(min(size, 2**18))
            if not piece:
                raise BrokenStreamError
            size -= len(piece)
            self.heard = time.monotonic()
            yield piece


class Parcel:
    """The frames that a keeper left in its container's log. Unpacked as they are read: they may be gigabytes."""

    def __init__(self, keeper_log: bytes) -> None:
        encoded = keeper_log.rpartition(b"parcel ")[2].strip()
        self._file = gzip.GzipFile(fileobj=io.BytesIO(b""))
        with contextlib.suppress(ValueError):
            self._file = gzip.GzipFile(fileobj=io.BytesIO(base64.b64decode(encoded)))

    async def readline(self) -> bytes:
        return self._file.readline(1000)

    async def read(self, n: int) -> bytes:
        return self._file.read(n)
