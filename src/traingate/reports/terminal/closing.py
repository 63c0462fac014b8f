"""The closing summary: what went wrong and how to run it again, a line for each test, and the verdict."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from traingate.model.result import Result, TestResult
from traingate.model.verdict import Status
from traingate.reports import phrases
from traingate.reports.terminal.layout import GAP, STYLES, Paint, cell, columns_of, cut, pad, width_of, write

_MOST_ROWS = 50  # in a longer run, the tests that passed are only counted
_CASES_SHOWN = 10


def print_result(result: Result, folder: Path | None, stream: TextIO) -> None:
    write(stream, "".join(f"{line}\n" for line in _Summary(result, folder, stream).lines()))


def _short_reason(test: TestResult) -> str:
    """The whole reason of a test in trouble stands above the table."""
    return phrases.gist(test) if test.status in phrases.TROUBLE else test.reason


class _Summary:
    def __init__(self, result: Result, folder: Path | None, stream: TextIO) -> None:
        self._result = result
        self._folder = folder
        self._paint = Paint(stream)
        self._columns = columns_of(stream)

    def lines(self) -> Iterator[str]:
        tests, status = self._result.tests, self._result.status
        explained = phrases.to_explain(tests)
        for test in explained:
            yield ""
            yield from self._trouble(test)
        listed = [test for test in tests if test.status is not Status.PASSED or len(tests) <= _MOST_ROWS]
        if listed and not (len(tests) == 1 and explained):
            yield ""
            yield from self._table(listed)
        if len(tests) == 1 and tests[0].status is Status.PASSED:
            yield from self._checks(tests[0])
        yield ""
        yield f"{self._paint(status.upper(), f'bold {STYLES[status]}')} {cell(phrases.overview(self._result))}"
        if self._folder:
            yield f"{self._paint('report', 'dim')} {self._path('report.html')}"

    def _trouble(self, test: TestResult) -> Iterator[str]:
        paint = self._paint
        yield f"{paint(test.status.upper(), f'bold {STYLES[test.status]}')} {paint(cell(test.label), 'bold')}"
        yield from self._fact("reason", test.reason)
        for check in phrases.further_problems(test):
            yield from self._fact("also", f"{check.name}: {check.message}")
        cases = phrases.failed_cases(test)
        for case in cases[:_CASES_SHOWN]:
            yield from self._fact("case", cell(f"{phrases.case_name(case)}: {phrases.case_message(case)}", 300))
        if len(cases) > _CASES_SHOWN:
            yield from self._fact("case", f"and {len(cases) - _CASES_SHOWN:,} more")
        if test.diagnosis:
            yield from self._fact("cause", phrases.cause(test.diagnosis))
        if test.diagnosis and test.diagnosis.advice:
            yield from self._fact("advice", test.diagnosis.advice)
        for number, attempt in enumerate(test.earlier_attempts, 1):
            yield from self._fact("earlier", f"attempt {number}: {attempt.reason}")
        for row, line in zip(test.excerpt, phrases.excerpt_lines(test), strict=True):
            marked = row.line == test.line
            text = cell(line, 1000) if marked else self._fit(cell(line, 300), 2)
            yield "  " + paint(text, "bold" if marked else "dim")
        # Never wrapped, so that they can be copied.
        if test.log:
            yield f"  {paint('log    ', 'dim')} {self._path(test.log)}"
        if test.rerun:
            yield f"  {paint('again  ', 'dim')} {paint(cell(test.rerun, 100_000), 'cyan')}"

    def _fact(self, name: str, text: str) -> Iterator[str]:
        for line in self._wrapped(cell(text, 4000), 10):
            yield f"  {self._paint(f'{name:<7}', 'dim')} {line}"
            name = ""

    def _table(self, tests: Sequence[TestResult]) -> Iterator[str]:
        rows = [(test.status, cell(test.label), phrases.elapsed(test), cell(_short_reason(test))) for test in tests]
        status_width, label_width, time_width = (max(width_of(row[n]) for row in rows) for n in range(3))
        for status, label, time, reason in rows:
            middle = pad(label, label_width) + (GAP + pad(time, time_width, right=True) if time_width else "")
            indent = status_width + width_of(middle) + 2 * len(GAP)
            first, *rest = [self._fit(reason, indent)] if status in phrases.TROUBLE else self._wrapped(reason, indent)
            yield GAP.join((self._paint(f"{status:<{status_width}}", STYLES[status]), middle, first)).rstrip()
            yield from (" " * indent + line for line in rest)

    def _checks(self, test: TestResult) -> Iterator[str]:
        width = max((width_of(cell(check.name)) for check in test.checks), default=0)
        for check in test.checks:
            start = f"  {self._paint(f'{check.status:<7}', STYLES[check.status])} {pad(cell(check.name), width)}{GAP}"
            for line in self._wrapped(cell(check.message), width + 12):
                yield start + line
                start = " " * (width + 12)

    def _room(self, indent: int) -> int | None:
        return self._columns and max(self._columns - indent - 1, 30)

    def _fit(self, text: str, indent: int) -> str:
        return cut(text, room) if (room := self._room(indent)) else text

    def _wrapped(self, text: str, indent: int) -> list[str]:
        room = self._room(indent)
        if room is None or len(text) <= room:
            return [text]
        # Wrapping can bring `::` to the start of a line.
        return [cell(line) for line in textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)] or [
            ""
        ]

    def _path(self, name: str) -> str:
        """Relative to the current folder where it lies below it."""
        path = (self._folder or Path()) / name
        return cell(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path), 10_000)
