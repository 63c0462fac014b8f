"""Takes the launch script's output apart again: each rank's own bytes, and the script's marks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from traingate.model.launch import Output

_LONGEST_PIECE = 8192  # the script's own lines are far shorter
_LABEL = re.compile(rb"\[rank (\d{1,7})(\+?)\] ")


@dataclass(frozen=True)
class Mark:
    """The launch script's own word.

    One of `ranks N`, `setup-failed`, `started`, `note TEXT`, `failed RANK CODE`, `timeout`, `stopped`, `exit CODE`.
    """

    node: int
    kind: str
    detail: str = ""


class StreamDecoder:
    def __init__(self, launch_id: str) -> None:
        self._opening = b"\x1e" + launch_id.encode() + b" "
        self._pending: dict[int, bytes] = {}
        self._labelled = False

    def feed(self, output: Output) -> Iterator[Output | Mark]:
        if output.rank is not None:
            yield output
            return
        node = output.node
        data = self._pending.pop(node, b"") + output.data
        done = 0
        while (start := data.find(self._opening, done)) >= 0 and (end := data.find(b"\n", start)) >= 0:
            yield from self._text(data[done:start], node)
            kind, _, detail = data[start + len(self._opening) : end].decode(errors="replace").rstrip().partition(" ")
            if kind == "ranks":
                self._labelled = detail != "1"
            yield Mark(node, kind, detail)
            done = end + 1
        rest = data[done:]
        whole = self._whole_part(rest)
        self._pending[node] = rest[whole:]
        yield from self._text(rest[:whole], node)

    def finish(self) -> Iterator[Output]:
        for node, rest in self._pending.items():
            yield from self._text(rest, node)
        self._pending.clear()

    def _whole_part(self, data: bytes) -> int:
        """How much of `data` can't be the beginning of a mark or of a labelled line."""
        line_start = data.rfind(b"\n") + 1
        if self._labelled and len(data) - line_start <= _LONGEST_PIECE:
            return line_start
        start = data.rfind(b"\x1e", max(line_start, len(data) - _LONGEST_PIECE))
        if start >= 0 and self._opening.startswith(data[start : start + len(self._opening)]):
            return start
        return len(data)

    def _text(self, data: bytes, node: int) -> Iterator[Output]:
        if not self._labelled:
            if data:
                yield Output(data, node)
            return
        for line in re.findall(rb"[^\n]*\n|[^\n]+", data):
            if label := _LABEL.match(line):
                text = line[label.end() :]
                yield Output(text.removesuffix(b"\n") if label[2] else text, node, int(label[1]))
            else:
                yield Output(line, node)
