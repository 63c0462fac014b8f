"""`junit.xml`: a suite for each test, holding its cases, or the test itself where it has none."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from traingate.model.evidence import Case
from traingate.model.result import Result, TestResult
from traingate.model.verdict import Status
from traingate.reports.phrases import explanation, overview
from traingate.reports.tally import counts_itself
from traingate.reports.text import one_line, shorten, visible

# JUnit has no word for a test without a verdict, and `skipped` would read as green.
_TAGS = {"failed": "failure", "error": "error", "cancelled": "error", "running": "error", "skipped": "skipped"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_LONGEST_TEXT = 20_000


def junit_xml(result: Result) -> bytes:
    root = Element("testsuites", name=one_line(result.name), time=f"{result.ran_s:.3f}")
    for test in result.tests:
        _add_suite(root, test, result)
    if all(test.status is not result.status for test in result.tests):
        _add_suite(root, _run_as_test(result), result)
    _count(root, root.iter("testcase"))
    indent(root)
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode").encode() + b"\n"


def _run_as_test(result: Result) -> TestResult:
    """An entry for a verdict that no test carries, since a file with no failure in it reads as green."""
    status = Status.ERROR if result.status is Status.SKIPPED and result.exit_code else result.status
    return TestResult(name=result.name, status=status, reason=overview(result))


def _add_suite(root: Element, test: TestResult, result: Result) -> None:
    label = one_line(test.label)
    suite = SubElement(root, "testsuite", name=label, time=f"{test.ran_s:.3f}")
    if result.started_at:
        suite.set("timestamp", one_line(result.started_at)[:19])
    for case in test.case_results:
        _add_case(suite, case, label)
    if counts_itself(test) or not test.case_results:
        entry = SubElement(suite, "testcase", classname=one_line(result.name), name=label, time=f"{test.ran_s:.3f}")
        if test.status is not Status.PASSED:
            kind = test.diagnosis.cause if test.diagnosis else test.status
            _add_outcome(entry, test.status, test.reason, explanation(test)).set("type", str(kind))
        if test.checks:
            checks = "\n".join(f"{check.status} {check.name}: {check.message}" for check in test.checks)
            SubElement(entry, "system-out").text = visible(shorten(checks, _LONGEST_TEXT))
    _count(suite, suite)


def _add_case(suite: Element, case: Case, label: str) -> None:
    classname = one_line(case.classname) or label
    entry = SubElement(suite, "testcase", classname=classname, name=one_line(case.name), time=f"{case.time_s:.3f}")
    if case.status != "passed":
        _add_outcome(entry, case.status, case.message, case.message)


def _add_outcome(entry: Element, status: str, message: str, text: str) -> Element:
    outcome = SubElement(entry, _TAGS[status], message=one_line(message, 1000))
    outcome.text = visible(shorten(text, _LONGEST_TEXT))
    return outcome


def _count(parent: Element, entries: Iterable[Element]) -> None:
    tags = [entry[0].tag if len(entry) else "" for entry in entries]
    parent.set("tests", str(len(tags)))
    for attribute, tag in _COUNTED.items():
        parent.set(attribute, str(tags.count(tag)))
