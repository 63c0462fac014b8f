"""What the formats of test reports share."""

from dataclasses import replace

from traingate.model.evidence import Wanted
from traingate.readers.console.log import LogReader
from traingate.readers.tracks import Track

LONGEST_MESSAGE = 2000


def read_printed(text: str, case: str, wanted: Wanted) -> tuple[list[Track], dict[str, str]]:
    """The metrics in a case's captured output, and the case's name under the key of each pattern found there."""
    if not text.strip():
        return [], {}
    log = LogReader(replace(wanted, patterns=tuple(each for each in wanted.patterns if each.in_cases)))
    log.feed(text.encode(errors="replace"))
    log.catch_up(final=True)
    return log.tracks(), dict.fromkeys(log.search.found, case)
