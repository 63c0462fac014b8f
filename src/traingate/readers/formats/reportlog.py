"""The files of pytest-reportlog, counted as pytest's own summary counts."""

import math
from typing import Literal

from traingate.model.evidence import Case, case_label
from traingate.readers.formats.base import Request, as_number
from traingate.readers.formats.cases import LONGEST_MESSAGE, read_printed
from traingate.readers.formats.records import Json, RecordParser
from traingate.readers.tracks import Source, Track

_INTERRUPTED = (2, 3)  # pytest's exit codes for an interruption and for an internal error


class ReportLogParser(RecordParser):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._cases: list[Case] = []
        self._printed: dict[str, list[Track]] = {}
        self._hits: dict[str, str] = {}
        self._open_sessions = 0
        self._ended_well = False
        self._interrupted = False

    def read(self, record: Json) -> None:
        kind = record.get("$report_type")
        if kind == "SessionStart":
            self._open_sessions += 1
        elif kind == "SessionFinish":
            self._open_sessions -= 1
            self._ended_well = True
            self._interrupted |= record.get("exitstatus") in _INTERRUPTED
        elif kind in ("TestReport", "CollectReport") or record.get("outcome") == "failed":  # or a subtest's
            self._read_report(record)

    def _read_report(self, record: Json) -> None:
        # The same names as pytest gives in JUnit XML.
        path, bracket, parameters = str(record.get("nodeid", "")).partition("[")
        file, *inner = path.split("::")
        *outer, name = [file.removesuffix(".py").replace("/", "."), *inner]
        classname, name = ".".join(outer), name + bracket + parameters
        if status := _status(record):
            seconds = as_number(record.get("duration")) or 0.0
            seconds = seconds if math.isfinite(seconds) else 0.0
            self._cases.append(Case(name, status, seconds, _message(record)[:LONGEST_MESSAGE], classname))
        sections = record.get("sections")
        if isinstance(sections, list) and sections:
            # Each phase's report repeats what the earlier phases printed.
            text = "\n".join(str(section[-1]) for section in sections if isinstance(section, list) and section)
            label = case_label(classname, name)
            self._printed[label], hits = read_printed(text, label, self.request.wanted)
            self._hits = hits | self._hits

    def source(self, *, final: bool) -> Source:
        if final:
            self.end()
        complete = self._ended_well and self._open_sessions <= 0 and not self._interrupted and not self.damaged
        printed, cases = list(self._printed.items()), list(self._cases)
        return Source(self.request.name, [], printed, cases, complete, repeats_junit=True, case_hits=self._hits)


def _status(record: Json) -> Literal["passed", "failed", "error", "skipped"] | None:
    outcome, is_call = record.get("outcome"), record.get("when") == "call"
    if outcome == "failed":
        return "failed" if is_call else "error"
    if outcome == "skipped":
        return "skipped"
    return "passed" if outcome == "passed" and is_call else None


def _message(record: Json) -> str:
    text = record.get("longrepr")
    if isinstance(text, dict):
        crash = text.get("reprcrash")
        text = crash.get("message") if isinstance(crash, dict) else ""
    elif isinstance(text, list) and text:
        text = text[-1]  # a skip is a path, a line and a reason
    return str(text or "")
