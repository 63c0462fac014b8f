"""Keeps secrets' values out of everything that traingate prints or writes."""

import base64
import html
import json
import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

MASK = b"***"
SHORTEST_SECRET = 4  # masking a shorter one would eat the log's numbers, or its `nan`
_SHORTEST_PART = 8

T = TypeVar("T")


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {os.fsencode(spelling) for secret in secrets for spelling in _spellings(secret)}
        self._spellings = sorted((s for s in spellings if len(s) >= SHORTEST_SECRET), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._spellings))) if self._spellings else None

    def __bool__(self) -> bool:
        return self._pattern is not None

    def text(self, text: str) -> str:
        return os.fsdecode(self._pattern.sub(MASK, os.fsencode(text))) if self._pattern else text

    def struct(self, value: T) -> T:
        """A copy of a msgspec struct with its texts masked."""
        if not self._pattern:
            return value
        return msgspec.convert(self._builtins(msgspec.to_builtins(value)), type(value))

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Mask part of a stream. Also returns the end that may be a secret's beginning, to go before the next part."""
        if not self._pattern:
            return data, b""
        held = min(self._beginning(data, spelling) for spelling in self._spellings)
        pieces, done = [], 0
        for match in self._pattern.finditer(data):
            if match.start() >= held:
                break
            pieces += [data[done : match.start()], MASK]
            done = match.end()
        held = max(held, done)
        return b"".join([*pieces, data[done:held]]), data[held:]

    def scrub(self, folder: Path) -> None:
        """Overwrite secrets in the files that a job left, with as many stars, so that offsets in them still hold."""
        for path in folder.rglob("*"):
            if path.is_file() and not path.is_symlink() and (spans := self._spans(path)):
                _overwrite(path, spans)

    def _spans(self, path: Path) -> list[tuple[int, int]]:
        spans = []
        # ValueError: an empty file can't be mapped.
        with suppress(OSError, ValueError), path.open("rb") as file, _mapped(file.fileno()) as content:
            for spelling in self._spellings:
                start = -1
                while (start := content.find(spelling, start + 1)) >= 0:
                    spans.append((start, len(spelling)))
        return spans

    def _builtins(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _FIXED_FIELDS else self._builtins(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._builtins(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    @staticmethod
    def _beginning(data: bytes, spelling: bytes) -> int:
        start = max(0, len(data) - len(spelling) + 1)
        while (start := data.find(spelling[:1], start)) >= 0:
            if spelling.startswith(data[start:]):
                return start
            start += 1
        return len(data)


# traingate's own words, which must stay valid even if a secret is spelled like one.
_FIXED_FIELDS = frozenset({"status", "cause", "fault", "arch", "backend", "log", "output", "curves"})


def _spellings(secret: str) -> Iterator[str]:
    """The secret, and the ways in which logs and reports commonly write one."""
    yield from (secret, secret.strip(), json.dumps(secret)[1:-1], repr(secret)[1:-1])
    yield from (html.escape(secret), html.escape(secret, quote=False), quote(os.fsencode(secret), safe=""))
    yield secret.replace("'", "'\\''")  # bash's `set -x`
    yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_PART)
    if len(secret) >= _SHORTEST_PART:
        yield base64.b64encode(os.fsencode(secret)).decode().rstrip("=")


def _mapped(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def _overwrite(path: Path, spans: list[tuple[int, int]]) -> None:
    # Through a copy: the file may be read-only, or a hard link to one of the user's own.
    draft = path.with_name(f".{path.name}.masked")
    shutil.copyfile(path, draft)
    with draft.open("r+b") as file:
        for start, length in spans:
            file.seek(start)
            file.write(b"*" * length)
    shutil.copymode(path, draft)
    draft.replace(path)
