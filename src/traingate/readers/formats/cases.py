"""What the formats of test reports share."""

from dataclasses import replace

from traingate.model.evidence import Wanted
from traingate.readers.console.log import LogReader
from traingate.readers.tracks import Track

LONGEST_MESSAGE = 2000


def tracks_printed(text: str, wanted: Wanted) -> list[Track]:
    """The metrics in a case's captured output."""
    if not text.strip():
        return []
    log = LogReader(replace(wanted, patterns=()))
    log.feed(text.encode(errors="replace"))
    log.catch_up(final=True)
    return log.tracks()


def case_label(classname: str, name: str) -> str:
    return f"{classname}::{name}" if classname else name
