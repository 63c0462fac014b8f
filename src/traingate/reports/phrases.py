"""The words, numbers and order that all reports share."""

import heapq
from collections import Counter
from collections.abc import Iterable

from traingate.model.causes import Cause, Fault
from traingate.model.evidence import Case, case_label
from traingate.model.result import Number, Result, TestResult
from traingate.model.units import counted, duration_text
from traingate.model.verdict import CheckStatus, CopyResult, Diagnosis, Finding, Status
from traingate.reports.text import shorten

WORST_FIRST = (Status.FAILED, Status.ERROR, Status.CANCELLED, Status.RUNNING, Status.PASSED, Status.SKIPPED)
TROUBLE = frozenset({Status.FAILED, Status.ERROR, Status.CANCELLED})
_GIST = 160
_RANK = {status: rank for rank, status in enumerate(WORST_FIRST)}
_FAULTS = {Fault.CODE: "a fault of the code", Fault.INFRASTRUCTURE: "a fault of the infrastructure"}


def worst_first(tests: Iterable[TestResult]) -> list[TestResult]:
    return sorted(tests, key=lambda test: _RANK[test.status])


def to_explain(tests: Iterable[TestResult]) -> list[TestResult]:
    """The tests in trouble, worst first. Of one that was cancelled before it began there is nothing to tell."""
    troubled = (test for test in tests if test.status in TROUBLE)
    return worst_first(test for test in troubled if test.status is not Status.CANCELLED or test.log)


def number(value: Number) -> str:
    """Four significant digits, with no exponent for everyday sizes."""
    value = float(value)
    if value != value:
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def seconds(value: float | None) -> str:
    """Empty for what is no duration: a job can log any number as its step time."""
    return duration_text(value) if value is not None and 0 < value < 1e9 else ""


def status_counts(statuses: Iterable[Status]) -> str:
    """Such as `1 failed, 2 errors, 5 passed`."""
    counts = Counter(statuses)
    return ", ".join(
        counted(counts[status], "error") if status is Status.ERROR else f"{counts[status]:,} {status}"
        for status in WORST_FIRST
        if counts[status]
    )


def overview(result: Result) -> str:
    """One sentence on a run: its counts and its time, and its own reason if it has one."""
    counts = status_counts(test.status for test in result.tests)
    if counts and result.ran_s:
        counts += f" in {duration_text(result.ran_s)}"
    return "; ".join(part for part in (counts, result.reason) if part) or "no tests ran"


def gist(test: TestResult) -> str:
    """The start of a long reason, for a list beside which the whole of it is given."""
    return test.reason if len(test.reason) <= _GIST else shorten(test.reason.partition("; ")[0], _GIST)


def elapsed(test: TestResult) -> str:
    return seconds(test.ran_s)


def loss_change(test: TestResult) -> str:
    loss = test.metrics.get("loss")
    if loss is None:
        return ""
    return number(loss.last[1]) if loss.count == 1 else f"{number(loss.first[1])} → {number(loss.last[1])}"


def step_time(test: TestResult) -> str:
    times = test.metrics.get("step_time")
    return seconds(times.steady_median or times.median) if times else ""


def cause(diagnosis: Diagnosis) -> str:
    rank = "" if diagnosis.rank is None else f" on rank {diagnosis.rank}"
    fault = _FAULTS[diagnosis.fault]
    return fault + rank if diagnosis.cause is Cause.CODE else f"{diagnosis.cause}{rank}, {fault}"


def unmet(test: TestResult) -> list[Finding]:
    return [check for check in test.checks if check.status in (CheckStatus.FAILED, CheckStatus.MISSING)]


def further_problems(test: TestResult) -> list[Finding]:
    """The unmet checks that the test's reason doesn't tell already."""
    if test.status is Status.CANCELLED:  # it had no chance to meet them
        return []
    # That a job which crashed left no evidence is no news.
    checks = (check for check in unmet(test) if check.status is CheckStatus.FAILED or not test.diagnosis)
    return [check for check in checks if check.message not in test.reason]


def failed_cases(test: TestResult) -> list[Case]:
    return [case for case in test.case_results if case.status in ("failed", "error")]


def notable_cases(test: TestResult, most: int) -> list[Case]:
    """The cases that failed, then a few of the slowest."""
    others = (case for case in test.case_results if case.status in ("passed", "skipped"))
    return [*failed_cases(test), *heapq.nlargest(10, others, key=lambda case: case.time_s)][:most]


def case_counts(test: TestResult) -> str:
    return status_counts(Status(case.status) for case in test.case_results)


def copy_rate(copy: CopyResult) -> str:
    rates = {"mean": copy.mean, "median": copy.median, "standard deviation": copy.std}
    return ", ".join(f"{name} {number(rate)}" for name, rate in rates.items() if rate is not None) or "reported no rate"


def case_name(case: Case) -> str:
    return case_label(case.classname, case.name)


def case_message(case: Case) -> str:
    return " ".join(shorten(case.message, 300).split())


def excerpt_lines(test: TestResult) -> list[str]:
    """The log's lines with their numbers, and a mark on the one that shows the reason."""
    width = len(str(test.excerpt[-1].line)) if test.excerpt else 0
    return [f"{'>' if row.line == test.line else ' '} {row.line:>{width}} | {row.text}" for row in test.excerpt]


def explanation(test: TestResult) -> str:
    """Why a test didn't pass, as a few lines of plain text."""
    lines = [test.reason, *(f"{check.name}: {check.message}" for check in further_problems(test))]
    if test.diagnosis:
        lines += [f"cause: {cause(test.diagnosis)}", test.diagnosis.advice]
    lines += excerpt_lines(test)
    if test.log:
        lines.append(f"log: {test.log}")
    if test.rerun:
        lines.append(f"run it again: {test.rerun}")
    return "\n".join(line for line in lines if line)
