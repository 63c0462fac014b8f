"""The two ways in: a job's stream and output folder, or a path that exists. Both use the same parts."""

import os
from dataclasses import replace
from pathlib import Path

from traingate.model.errors import UsageError
from traingate.model.evidence import LOG, Evidence, Wanted
from traingate.readers.assembly import assemble
from traingate.readers.choice import reading_of
from traingate.readers.console.log import LogReader
from traingate.readers.files import FileReader
from traingate.readers.folder import Folder, keys_for
from traingate.readers.formats.base import Request
from traingate.readers.tracks import Source


class Reader:
    """Reads one attempt of a job while it runs."""

    def __init__(self, wanted: Wanted) -> None:
        self._overridden = frozenset(wanted.metrics)
        self._log = LogReader(wanted)
        self._folder = Folder(wanted)
        self._finished = False
        self._latest: tuple[tuple[int, int, bool], Evidence] | None = None

    def feed(self, data: bytes) -> None:
        """The next bytes of the log, split anywhere."""
        self._log.feed(data)

    def follow(self, folder: Path) -> None:
        """Read what is new in the output folder."""
        self._folder.update(folder, final=False)

    def finish(self, folder: Path | None = None) -> None:
        """The job has ended: read its last line even without a line feed, and its files to their ends."""
        self._log.catch_up(final=True)
        if folder is not None:
            self._folder.update(folder, final=True)
        self._finished = True

    @property
    def activity(self) -> int:
        """Grows with each new training or evaluation value, and not with a redraw of the same step."""
        return self._log.activity + self._folder.activity

    def evidence(self) -> Evidence:
        self._log.catch_up()
        version = self._log.version, self._folder.version, self._finished
        if self._latest is None or self._latest[0] != version:
            printed = Source(LOG, self._log.tracks(), problem=self._log.problem())
            readings = [reading_of(printed, self._overridden)]
            readings += self._folder.readings(self._overridden)
            evidence = assemble([self._log], readings, [printed, *self._folder.sources()], self._folder.matches())
            # While the job runs, a file that doesn't parse may just be half written.
            self._latest = version, evidence if self._finished else replace(evidence, unreadable=())
        return self._latest[1]


def read_path(path: Path, wanted: Wanted) -> Evidence:
    """Read a log, a metric file, a test report, or a folder of them."""
    try:
        stat = path.stat()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    overridden = frozenset(wanted.metrics)
    if path.is_dir():
        folder = Folder(wanted, holds_log=True)
        folder.update(path, final=True)
        logs = [log for _, log in folder.logs()]
        return assemble(logs, folder.readings(overridden), folder.sources(), folder.matches())
    name = os.fsencode(path.name).decode(errors="replace")
    file = FileReader(Request(name, wanted, keys_for(None, wanted)), skip_binary=False)
    file.update(path, stat, final=True)
    log = file.parser.log if file.parser else None
    reading = reading_of(replace(file.source, name=LOG) if log else file.source, overridden)
    return assemble([log] if log else [], [reading], [file.source], {})
