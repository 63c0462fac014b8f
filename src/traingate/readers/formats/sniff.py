"""Tells a file's format from its first bytes."""

import re
from collections.abc import Callable

from traingate.readers.formats.base import Parser, Request
from traingate.readers.formats.delimited import DelimitedParser, find_header
from traingate.readers.formats.documents import DocumentParser
from traingate.readers.formats.junit import JunitParser
from traingate.readers.formats.milabench import MilabenchParser
from traingate.readers.formats.reportlog import ReportLogParser
from traingate.readers.formats.text import TextParser

HEAD_SIZE = 64 << 10

_STARTS: tuple[tuple[re.Pattern[bytes], Callable[[Request], Parser]], ...] = (
    (
        re.compile(
            rb"<(?=[?!]|testsuite)(?:.{0,4000}?<|!DOCTYPE )?(?:\w{1,20}:)?testsuites?[\s>/\[]|<\?xml.{0,200}<!DOCTYPE",
            re.S,
        ),
        JunitParser,
    ),
    (re.compile(rb'\{[^\n]*"\$report_type": ?"'), ReportLogParser),
    (re.compile(rb'\{"event": ?"(?:config|meta|start|phase|line|data|message)", ?"data":'), MilabenchParser),
)
_OPENS_JSON = re.compile(rb'\{\s*+"|\[\s*+(?:\{\s*+"|\[\s*+[\["{\d])')
_NOT_JSON = re.compile(rb"\n[}\]]\s*+[^\s,\]}]|\n(?!true|false|null|NaN|Infinity)[A-Za-z]{5}")
_BINARY_SHARE = 0.05  # of control characters; random bytes have 9%
_TEXT_BYTES = bytes([*range(7, 14), 27, *range(32, 256)])


def parser_for(head: bytes, request: Request) -> Parser:
    """The parser for a file of text, which starts with `head`."""
    start = head[:HEAD_SIZE].lstrip().replace(b"\r", b"\n")
    for pattern, parser in _STARTS:
        if pattern.match(start):
            return parser(request)
    if _OPENS_JSON.match(start):
        return DocumentParser(request) if _is_one_document(start) else TextParser(request)
    header = find_header(head[:HEAD_SIZE], request.keys.values())
    return DelimitedParser(request, header) if header else TextParser(request)


def _is_one_document(start: bytes) -> bool:
    """Not so for JSON Lines, or for a log that opens by printing its settings."""
    first, _, rest = start.partition(b"\n")
    if first.rstrip().endswith((b"}", b"]")):
        return not rest.strip()
    return not _NOT_JSON.search(start)


def is_binary(head: bytes) -> bool:
    sample = head[:4096]
    return len(sample.translate(None, _TEXT_BYTES)) > _BINARY_SHARE * len(sample)
