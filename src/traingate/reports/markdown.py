"""`summary.md`: the verdict, then failures, all tests and the slowest cases, within GitHub's size limit."""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence

from traingate.model.result import Result, TestResult
from traingate.model.units import counted
from traingate.model.verdict import Status
from traingate.reports import phrases
from traingate.reports.text import one_line

SUMMARY_LIMIT = 1_000_000  # GitHub drops a step's summary that is over 1 MiB

_MARKS = {
    Status.PASSED: "✅",
    Status.FAILED: "❌",
    Status.ERROR: "⚠️",
    Status.SKIPPED: "⏭️",
    Status.CANCELLED: "🚫",
    Status.RUNNING: "⏳",
}
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "&#96;"})
# Emphasis, maths and links; an underscore unless it is inside a word; and what turns an address into a link.
_MARKUP = re.compile(r"[\\*~$]|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_CASES_SHOWN = 10


def summary_markdown(result: Result, limit: int = SUMMARY_LIMIT) -> str:
    tests = phrases.worst_first(result.tests)
    troubled = phrases.to_explain(tests)
    head, tail = _head(result), _slowest_cases(tests)
    room = limit - _size(head + tail) - 1000  # the table's header, and the notes on what was left out
    failures = _as_many_as_fit(map(_failure, troubled), len(troubled), room * 2 // 3, "failure")
    rows = _as_many_as_fit(map(_test_row, tests), len(tests), room - _size(failures), "test")
    table = "### Tests\n\n" + _header("Test", "Status", "Loss", "Step time", "Time", "Reason") + rows + "\n"
    return head + failures + (table if tests else "") + tail


def _text(text: str, limit: int = 1000) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text, limit)).translate(_ENTITIES).replace("|", "&#124;").strip()


def _verbatim(lines: Iterable[str], limit: int) -> str:
    return "<pre>\n" + "\n".join(one_line(line, limit).translate(_ENTITIES) for line in lines) + "\n</pre>\n\n"


def _size(text: str) -> int:
    return len(text.encode())


def _as_many_as_fit(pieces: Iterator[str], total: int, room: int, noun: str) -> str:
    kept: list[str] = []
    for piece in pieces:
        room -= _size(piece)
        if room < 0:
            kept.append(f"\n*Left out for size: {counted(total - len(kept), noun)}. See report.html.*\n\n")
            break
        kept.append(piece)
    return "".join(kept)


def _head(result: Result) -> str:
    commit = f", commit {_text(result.commit[:12])}" if result.commit else ""
    return (
        f"## {_MARKS[result.status]} {_text(result.name, 200)}: {result.status}\n\n"
        f"Run {_text(result.id, 100)}{commit}: {_text(phrases.overview(result))}\n\n"
    )


def _failure(test: TestResult) -> str:
    facts = [("Reason", test.reason), *((check.name, check.message) for check in phrases.further_problems(test)[:20])]
    if test.diagnosis:
        facts += [("Cause", phrases.cause(test.diagnosis)), ("Advice", test.diagnosis.advice)]
    facts.append(("Log", test.log or ""))
    parts = [f"### {_MARKS[test.status]} {_text(test.label, 200)}: {test.status}\n\n"]
    parts += [*(f"- **{_text(name, 100)}**: {_text(fact)}\n" for name, fact in facts if fact), "\n"]
    if cases := phrases.failed_cases(test):
        rows = [
            _row(_text(phrases.case_name(case), 300), _text(phrases.case_message(case)))
            for case in cases[:_CASES_SHOWN]
        ]
        more = [_row(f"and {len(cases) - _CASES_SHOWN:,} more", "see junit.xml")] if len(cases) > _CASES_SHOWN else []
        parts += [_header("Failed case", "Message"), *rows, *more, "\n"]
    if test.excerpt:
        parts.append(_verbatim(phrases.excerpt_lines(test)[-40:], 400))
    if test.rerun:
        parts += ["Run it again:\n\n", _verbatim([test.rerun], 4000)]
    return "".join(parts)


def _test_row(test: TestResult) -> str:
    figures = phrases.loss_change(test), phrases.step_time(test), phrases.elapsed(test)
    return _row(_text(test.label, 200), f"{_MARKS[test.status]} {test.status}", *figures, _text(test.reason, 300))


def _slowest_cases(tests: Sequence[TestResult]) -> str:
    timed = ((case, test) for test in tests for case in test.case_results if case.time_s > 0)
    rows = [
        _row(_text(phrases.case_name(case), 300), _text(test.label, 200), case.status, phrases.seconds(case.time_s))
        for case, test in heapq.nlargest(_CASES_SHOWN, timed, key=lambda pair: pair[0].time_s)
    ]
    return "### Slowest cases\n\n" + _header("Case", "Test", "Status", "Time") + "".join(rows) + "\n" if rows else ""


def _header(*names: str) -> str:
    return _row(*names) + _row(*["---"] * len(names))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"
