"""Looks for what the judge and the user asked for: patterns, and metrics of the user's own."""

import re
from collections import deque
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from traingate.model.evidence import NO_STEP, Hit, Hits, Pattern, Wanted
from traingate.readers.console.numbers import number
from traingate.readers.console.screen import Screen
from traingate.readers.tracks import LINE, Family, Table
from traingate.readers.vocabulary import PLAIN, RANK, STEP

ZEROS = bytes.maketrans(b"123456789\r", b"000000000\n")
LONGEST_TEXT = 500
_KEPT_AT_EACH_END = 300
_MOST_WORDS = 32  # of one line, that are tried as a missed value

_REPEAT_COUNT = re.compile(r"(?<!\\)\{\d*,?\d*\}")
_TELLS_DIGITS_APART = re.compile(r"\d|\\[xuUN]|\(\?P=|\[[^\]]*[!-/]-")
_A_NUMBER = re.compile(r"(?i)[-+]?(?:(?:\d+(?:,\d+)*\.?\d*|\.\d+)(?:e[-+]?\d+)?|\b(?:nan|inf(?:inity)?)\b)", re.ASCII)
_EXPONENT = re.compile(r"[eE][-+]?[0-9]+")
_NOT_FINITE = re.compile(r"[-+]?\b(?:nan|NaN|NAN|[iI]nf(?:inity)?)\b", re.ASCII)
_STAND_INS = ("0", *(f"0.{'0' * digits}{exponent}" for exponent in ("", "e-00") for digits in range(1, 9)))


class Query(NamedTuple):
    key: str
    regex: str
    is_metric: bool
    longest: int = LONGEST_TEXT
    without_metrics: bool = False


def bounded(text: str, around: int = 0, longest: int = LONGEST_TEXT) -> str:
    """At most `longest` characters, among them those at `around`."""
    start = 0 if around < longest // 2 or len(text) <= longest else around - longest // 4
    return text[start : start + longest].rstrip()


@lru_cache(maxsize=1024)
def _compiled(regex: str) -> tuple[re.Pattern[str], bool]:
    """The regex, and whether it matches a line only if it matches the line's shape."""
    return re.compile(regex), not _TELLS_DIGITS_APART.search(_REPEAT_COUNT.sub("", regex))


@lru_cache(maxsize=32)
def _by_keyword(patterns: tuple[Pattern, ...]) -> dict[str, list[Query]]:
    """The patterns that each keyword's shape calls for. Those with no keyword are under the empty one."""
    queries: dict[str, list[Query]] = {}
    for pattern in patterns:
        for word in pattern.keywords or ("",):
            shape = word.encode(errors="replace").translate(ZEROS).decode("latin-1")
            query = Query(pattern.key, pattern.regex, False, pattern.longest, pattern.without_metrics)
            queries.setdefault(shape, []).append(query)
    return queries


class Found:
    """The first and the last hits of one pattern."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[Hit] = []
        self._last: deque[Hit] = deque(maxlen=_KEPT_AT_EACH_END)

    def add(self, hit: Hit) -> None:
        self.count += 1
        (self._first if len(self._first) < _KEPT_AT_EACH_END else self._last).append(hit)

    def hits(self) -> Hits:
        return Hits(self.count, (*self._first, *self._last))


class Search:
    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self.found: dict[str, Found] = {}
        self.tables: dict[tuple[str, bool], Table] = {}

    def queries_by_line(self, screen: Screen, lines: int) -> dict[int, set[Query]]:
        """The queries whose keywords each line holds."""
        by_keyword = _by_keyword(self._wanted.patterns)
        own = [Query(name, metric.pattern, True) for name, metric in self._wanted.metrics.items() if metric.pattern]
        always = own + by_keyword.get("", [])
        queries = {line: set(always) for line in range(lines)} if always else {}
        for word, line in screen.lines_with(tuple(filter(None, by_keyword))):
            queries.setdefault(line, set()).update(by_keyword[word])
        return queries

    def look(self, queries: Iterable[Query], text: str, line: int, rank: int | None, step: float | None) -> list[Table]:
        """Return the tables that grew."""
        grown: list[Table] = []
        for query in queries:
            regex = _compiled(query.regex)[0]
            if query.is_metric:
                grown += [self._add_point(query.key, *each, line, rank, step) for each in _values(regex, text)]
            elif match := regex.search(text):
                if query.key not in self.found:
                    self.found[query.key] = Found()
                self.found[query.key].add(Hit(line, bounded(text, match.start(), query.longest), rank))
        return grown

    def _add_point(
        self, name: str, match: re.Match[str], value: float, line: int, rank: int | None, step: float | None
    ) -> Table:
        if STEP in match.re.groupindex:
            step = _number_in(match, match.re.groupindex[STEP], "count")
        key = name, step is not None
        if key not in self.tables:
            self.tables[key] = Table((Family(name, name, PLAIN, own=True),), (RANK, LINE, STEP)[: 2 + key[1]])
        self.tables[key].add(value, NO_STEP if rank is None else rank, line, *([] if step is None else [step]))
        return self.tables[key]


def may_match(shape: str, queries: Collection[Query], *, has_metrics: bool) -> tuple[Query, ...]:
    """The queries that lines of this shape must be tried with."""
    if not queries or not shape:
        return ()
    text = shape.encode("latin-1").decode(errors="replace")
    likely = []
    for query in queries:
        regex, by_shape = _compiled(query.regex)
        if has_metrics and query.without_metrics:
            continue
        if not by_shape or regex.search(text) or (query.is_metric and _NOT_FINITE.search(text)):
            likely.append(query)
    return tuple(sorted(likely))


def _values(regex: re.Pattern[str], text: str) -> list[tuple[re.Match[str], float]]:
    found = ((match, _number_in(match, _value_group(match), "decimal")) for match in regex.finditer(text))
    return [(match, value) for match, value in found if value is not None] or _missed_values(regex, text)


def _missed_values(regex: re.Pattern[str], text: str) -> list[tuple[re.Match[str], float]]:
    """A pattern of digits skips the very line on which its value is `nan`. So try it with digits in that place."""
    words = list(islice(_NOT_FINITE.finditer(text), _MOST_WORDS))
    for stand_in in _STAND_INS if words else ():
        for match in regex.finditer(_NOT_FINITE.sub(stand_in, text)):
            start, end = match.span(_value_group(match))
            shift = 0
            for word in words:
                if start <= word.start() + shift < end:
                    return [(match, float(word[0]))]
                shift += len(stand_in) - len(word[0])
    return []


def _value_group(match: re.Match[str]) -> int:
    groups = match.re.groupindex
    unnamed = (index for index in range(1, match.re.groups + 1) if index != groups.get(STEP) and match[index])
    return groups.get("value") or next(unnamed, 0)


def _number_in(match: re.Match[str], group: int, form: str) -> float | None:
    if match[group] is None:
        return None
    # A pattern such as ([\d.]+) stops short of the exponent, and would read 4.7e-01 as 4.7.
    exponent = _EXPONENT.match(match.string, match.end(group))
    found = _A_NUMBER.findall(match[group] + (exponent[0] if exponent else ""))
    return number(found[0 if group else -1].encode(), form) if found else None
