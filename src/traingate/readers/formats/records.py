"""JSON, parsed within limits, and files of one JSON record a line."""

import json
import re
from abc import abstractmethod
from typing import Any

import numpy as np

from traingate.model.units import MIB
from traingate.readers.formats.base import Parser, Request
from traingate.readers.stream import UnreadableError

DEEPEST_JSON = 100
LONGEST_RECORD = 16 * MIB

Json = dict[str, Any]

_ESCAPED = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DECODER = json.JSONDecoder(parse_int=float, strict=False)  # `int` is quadratic in the number of digits


def load_json(data: bytes) -> object:
    """Raises ValueError for what isn't JSON. NaN and Infinity are accepted, as Python writes them."""
    refuse_deep_json(data)
    return _DECODER.decode(data.decode(errors="replace"))


def refuse_deep_json(data: bytes) -> None:
    if data.count(b"[") + data.count(b"{") > DEEPEST_JSON and _depth(data) > DEEPEST_JSON:
        raise UnreadableError(f"nests JSON more than {DEEPEST_JSON} levels deep")


def _depth(data: bytes) -> int:
    marks = np.frombuffer(_ESCAPED.sub(b"", data).translate(None, _NOT_STRUCTURE), np.uint8)
    braces = marks[~np.logical_xor.accumulate(marks == ord('"'))] | 0x20  # outside strings; [ and ] become { and }
    moves = (braces == ord("{")).astype(np.int8) - (braces == ord("}"))
    return int(np.cumsum(moves, dtype=np.int32).max(initial=0))


class RecordParser(Parser):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._rest = b""
        self.damaged = 0  # lines that are no record

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data.replace(b"\r", b"\n")).split(b"\n")
        if len(self._rest) > LONGEST_RECORD:
            self._rest = b""
            raise UnreadableError(f"has a line of over {LONGEST_RECORD // MIB} MiB")
        for line in lines:
            self._parse(line)

    def end(self) -> None:
        line, self._rest = self._rest, b""
        self._parse(line)

    def _parse(self, line: bytes) -> None:
        if not line.strip():
            return
        try:
            record = load_json(line)
        except ValueError:
            record = None
        if isinstance(record, dict):
            self.read(record)
        else:
            self.damaged += 1

    @abstractmethod
    def read(self, record: Json) -> None: ...
