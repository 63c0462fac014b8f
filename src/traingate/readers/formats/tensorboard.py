"""TensorBoard's event files: length-prefixed records, each an `Event` message."""

import struct
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from traingate.model.units import MIB
from traingate.readers.formats.base import Parser, Points, Request
from traingate.readers.stream import UnreadableError
from traingate.readers.tracks import Source
from traingate.readers.vocabulary import EVAL_WORDS, STEP, meaning_of, words_of

LARGEST_EVENT = 256 * MIB
_HEADER = struct.Struct("<QI")  # the length and its checksum; the data's checksum follows the data
_CHECKSUM_SIZE = 4

# The few fields of tensorflow/core/util/event.proto and its imports that hold scalars: (name, number, type, repeated).
_MESSAGES = {
    "Tensor": [
        ("dtype", 1, "int32", False),
        ("content", 4, "bytes", False),
        ("floats", 5, "float", True),
        ("doubles", 6, "double", True),
        ("ints", 7, "int32", True),
        ("longs", 10, "int64", True),
        ("halves", 13, "int32", True),
    ],
    "Value": [("tag", 1, "bytes", False), ("simple", 2, "float", False), ("tensor", 8, "Tensor", False)],
    "Summary": [("values", 1, "Value", True)],
    "Event": [("step", 2, "int64", False), ("summary", 5, "Summary", False)],
}
_HALF, _BFLOAT = 19, 14
_DTYPES = {1: "<f", 2: "<d", 3: "<i", 9: "<q", _HALF: "<e"}


def is_event_file(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _checksum(head[:8]) == _HEADER.unpack_from(head)[1]


@lru_cache(maxsize=1024)
def _checksum(data: bytes) -> int:
    """The masked CRC-32C. Only lengths are checked, and a file has few different ones."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _event_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="events.proto", package="events")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, kind, repeated in fields:
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            added = message.field.add(name=field, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".events.{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("events.Event"))


class EventParser(Parser):
    """A last record that is cut off is left out without a word: the writer may be in the middle of it."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._rest = bytearray()
        self._offset = 0
        self._points = Points(request.keys)
        self._adders: dict[bytes, list[tuple[Any, Any, float]]] = {}
        # Keras and `add_scalars` give training and validation the same tag, each in a folder of its own.
        folder = words_of(PurePosixPath(request.name).parent.name)
        self._evaluating = bool(folder) and folder[-1] in EVAL_WORDS - {"test", "testing"}
        self._evaluating |= folder[-2:] == ["loss", "test"]

    def feed(self, data: bytes) -> None:
        from google.protobuf.message import DecodeError

        self._rest += data
        if len(self._rest) < _HEADER.size or _HEADER.size + len(data) < len(self._rest) < self._next_end():
            return
        buffer, at, parse = bytes(self._rest), 0, _event_class().FromString
        try:
            while at + _HEADER.size <= len(buffer):
                length, checksum = _HEADER.unpack_from(buffer, at)
                if checksum != _checksum(buffer[at : at + 8]) or length > LARGEST_EVENT:
                    if not buffer[at:].strip(b"\0"):
                        break  # a crash can leave a file's end unwritten
                    raise DecodeError
                end = at + _HEADER.size + length
                if end + _CHECKSUM_SIZE > len(buffer):
                    break
                self._read(parse(buffer[at + _HEADER.size : end]))
                at = end + _CHECKSUM_SIZE
        except DecodeError:
            raise UnreadableError(f"is a TensorBoard file that is damaged at byte {self._offset + at}") from None
        self._offset += at
        del self._rest[:at]

    def _next_end(self) -> int:
        return int(_HEADER.size + min(_HEADER.unpack_from(self._rest)[0], LARGEST_EVENT) + _CHECKSUM_SIZE)

    def _read(self, event: Any) -> None:
        for value in event.summary.values:
            tag = value.tag
            adders = self._adders.get(tag)
            if adders is None:
                adders = self._adders[tag] = self._adders_of(tag.decode(errors="replace"))
            if adders and (scalar := value.simple if value.HasField("simple") else _scalar(value.tensor)) is not None:
                for add_value, add_step, scale in adders:
                    add_value(scalar * scale)
                    add_step(event.step)

    def _adders_of(self, tag: str) -> list[tuple[Any, Any, float]]:
        meaning = meaning_of(tag)
        evaluating = self._evaluating and not (meaning and "train" in meaning.label)
        targets = self._points.targets(tag, (STEP,), evaluating=evaluating)
        return [(table.columns[0].append, table.columns[1].append, scale) for table, scale in targets]

    def source(self, *, final: bool) -> Source:
        return Source(self.request.name, self._points.tracks(), continues=True)


def _scalar(tensor: Any) -> float | None:
    content, dtype = tensor.content, tensor.dtype
    if len(tensor.halves) == 1:
        content = struct.pack("<H", tensor.halves[0] & 0xFFFF)
    if dtype == _BFLOAT and len(content) == 2:
        return float(np.frombuffer(b"\0\0" + content, "<f4")[0])
    if dtype in _DTYPES and len(content) == struct.calcsize(_DTYPES[dtype]):
        return float(struct.unpack(_DTYPES[dtype], content)[0])
    listed = tensor.floats or tensor.doubles or tensor.ints or tensor.longs
    return float(listed[0]) if len(listed) == 1 else None
