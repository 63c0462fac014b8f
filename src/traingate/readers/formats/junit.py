"""JUnit XML, counted as pytest's own summary counts."""

import io
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from traingate.model.evidence import Case, case_label
from traingate.readers.formats.base import WholeFile, as_number
from traingate.readers.formats.cases import LONGEST_MESSAGE, read_printed
from traingate.readers.stream import UnreadableError
from traingate.readers.tracks import Source

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

DEEPEST_XML = 100

_STATUSES: dict[str, Literal["failed", "error", "skipped"]] = {
    "failure": "failed",
    "error": "error",
    "skipped": "skipped",
}
_DECLARATION = re.compile(rb"\s*<\?xml[^>]{0,200}>")
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_CAPTURE_TITLE = re.compile(r"^-+ Captured \w+ -+$", re.MULTILINE)


class JunitParser(WholeFile):
    def parse(self, data: bytes) -> Source:
        from defusedxml import DefusedXmlException
        from defusedxml.ElementTree import ParseError

        cases: list[Case] = []
        source = Source(self.request.name, cases=cases)
        try:
            for element in _testcases(data):
                self._read(element, cases, source)
        except DefusedXmlException:
            raise UnreadableError("declares XML entities, which are refused") from None
        except ParseError as error:
            source.complete = False
            source.problem = f"is JUnit XML that is damaged or cut off ({error})"
        return source

    def _read(self, element: "Element", cases: list[Case], source: Source) -> None:
        name, classname = element.get("name"), element.get("classname", "")
        if name is None:
            source.complete = False  # pytest writes a nameless case for the one that was interrupted
            return
        seconds = as_number(element.get("time", "").replace(",", ".")) or 0.0
        seconds = seconds if math.isfinite(seconds) else 0.0
        children = {_tag(child): child for child in reversed(element)}
        endings = {status: children[tag] for tag, status in _STATUSES.items() if tag in children}
        in_teardown = "error" in endings and _message(endings["error"]).startswith("failed on teardown")
        if not in_teardown:
            endings = dict(list(endings.items())[:1])
        # An error in teardown comes on top of the call's result. After a failure, it has an element of its own.
        follows_call = bool(cases) and (cases[-1].classname, cases[-1].name) == (classname, name)
        if not endings or (in_teardown and len(endings) == 1 and not follows_call):
            status = element.get("status") in {"notrun", "disabled"}
            cases.append(Case(name, "skipped" if status else "passed", seconds, "", classname))
        cases += [Case(name, status, seconds, _message(child), classname) for status, child in endings.items()]
        captured = "\n".join(child.text or "" for child in element if _tag(child) in {"system-out", "system-err"})
        label, text = case_label(classname, name), _CAPTURE_TITLE.sub("", captured).replace("#x1B", "\x1b")
        printed, hits = read_printed(text, label, self.request.wanted)
        source.case_hits = hits | source.case_hits
        if printed:
            source.case_tracks.append((label, printed))


def _testcases(data: bytes) -> Iterator["Element"]:
    from defusedxml.ElementTree import iterparse

    # The bytes are UTF-8 by now, whatever the declaration says.
    declaration = _DECLARATION.match(data)
    text = _ILLEGAL.sub("", data[declaration.end() if declaration else 0 :].decode(errors="replace"))
    depth = 0
    for event, element in iterparse(io.StringIO(text), events=("start", "end")):
        depth += 1 if event == "start" else -1
        if depth > DEEPEST_XML:
            raise UnreadableError(f"nests XML more than {DEEPEST_XML} levels deep")
        if event == "end" and _tag(element) == "testcase":
            yield element
            element.clear()


def _tag(element: "Element") -> str:
    return element.tag.rpartition("}")[2]


def _message(element: "Element") -> str:
    return (element.get("message") or element.text or "").strip()[:LONGEST_MESSAGE]
