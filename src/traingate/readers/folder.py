"""Finds the metric files in a folder, and follows them as they grow."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from traingate.model.evidence import FileMatches, Wanted
from traingate.readers.choice import Reading, reading_of
from traingate.readers.console.log import LogReader
from traingate.readers.files import FileReader
from traingate.readers.formats.base import Request
from traingate.readers.formats.documents import DocumentParser
from traingate.readers.tracks import Source, Track
from traingate.readers.vocabulary import RANK, STEP

_NOT_ENTERED = frozenset({".git", ".traingate", "__pycache__", "site-packages", "node_modules"})
_DEEPEST_FOLDER = 32
_ASIDE = re.compile(r"^node-[0-9]+/")  # where a pod's file goes if another pod wrote one of its name
_STANDARD_ERROR = re.compile(r"stderr|(?<![a-z])err(?![a-z])")


def files_in(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Plain files by relative path, numbers in their order. Links to folders aren't followed."""
    try:
        entries = sorted(os.scandir(folder / prefix), key=lambda entry: _place(entry.name))
    except OSError:
        return
    for entry in entries:
        try:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _NOT_ENTERED and prefix.count("/") < _DEEPEST_FOLDER:
                    yield from files_in(folder, f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name, entry.stat()
        except OSError:
            continue  # it was removed meanwhile


def _place(name: str) -> tuple[bool, str]:
    """Standard error goes after standard output, so that a crash in it isn't taken for one that training survived."""
    return bool(_STANDARD_ERROR.search(name)), re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def matches(path: str, glob: str) -> bool:
    from wcmatch import glob as globs

    return globs.globmatch(path, glob.removeprefix("./"), flags=globs.GLOBSTAR | globs.DOTGLOB | globs.BRACE)


def keys_for(name: str | None, wanted: Wanted) -> dict[str, str]:
    """The user's metrics in the file of that name; in any file, for None."""
    return {
        metric: where.key or metric
        for metric, where in wanted.metrics.items()
        if where.file and (name is None or matches(name, where.file) or matches(_ASIDE.sub("", name), where.file))
    }


class Folder:
    """With `holds_log`, its text files are the job's log, and their lines are numbered one file after another."""

    def __init__(self, wanted: Wanted, *, holds_log: bool = False) -> None:
        in_cases = tuple(pattern for pattern in wanted.patterns if pattern.in_cases)
        self._wanted = wanted if holds_log else replace(wanted, patterns=in_cases)
        self._holds_log = holds_log
        self._files: dict[str, FileReader] = {}
        self._readings: dict[str, Reading] = {}
        self._sizes: dict[str, int] = {}
        self._points: dict[str, int] = {}
        self._is_there = False
        self.activity = 0
        self.version = 0

    def update(self, folder: Path, *, final: bool) -> None:
        sizes, lines = {}, 0
        self.version += not self._is_there
        for name, stat in files_in(folder):
            sizes[name] = stat.st_size
            if name not in self._files:
                request = Request(name, self._wanted, keys_for(name, self._wanted), lines)
                self._files[name] = FileReader(request, skip_binary=True)
            file = self._files[name]
            if file.update(folder / name, stat, final=final):
                self._changed(name)
            if self._holds_log and file.parser and file.parser.log:
                lines = file.parser.log.line_count
        for name in self._sizes.keys() - sizes.keys():
            self._files[name].vanish()
            self._changed(name)
        self._sizes, self._is_there = sizes, True

    def _changed(self, name: str) -> None:
        self.version += 1
        file = self._files[name]
        self._readings.pop(_run_of(file.source), None)
        log = file.parser.log if file.parser else None
        own = sum(len(track) for track in file.source.tracks if not log or track.family.own)
        points = own + (log.activity if log else 0)
        self.activity += max(0, points - self._points.get(name, 0))
        self._points[name] = points

    def logs(self) -> list[tuple[str, LogReader]]:
        return [(name, file.parser.log) for name, file in self._files.items() if file.parser and file.parser.log]

    def sources(self) -> list[Source]:
        """Each file's own result. Damage to a JSON file matters only if it is known to hold metrics."""
        return [
            replace(file.source, problem="") if _is_bystander(file) else file.source for file in self._files.values()
        ]

    def readings(self, overridden: frozenset[str]) -> list[Reading]:
        runs: dict[str, list[FileReader]] = {}
        for file in self._files.values():
            if file.source.tracks or file.source.case_tracks:
                runs.setdefault(_run_of(file.source), []).append(file)
        for run, files in runs.items():
            if run not in self._readings:
                tracks = self._tracks_of(files[0]) if len(files) == 1 else _by_writer(files)
                source = replace(files[-1].source, tracks=tracks, has_lines=self._holds_log)
                self._readings[run] = reading_of(source, overridden)
        return [self._readings[run] for run in runs]

    def _tracks_of(self, file: FileReader) -> list[Track]:
        if not (file.parser and file.parser.log):
            return file.source.tracks
        # A model card or a script says `loss: 0.3` too, so one point with no step makes no log.
        tracks = file.source.tracks
        is_log = any(len(track) > 1 or STEP in track.columns or track.family.own for track in tracks)
        return tracks if is_log else [track for track in tracks if not track.is_finite()]

    def matches(self) -> dict[str, FileMatches]:
        found = {}
        for glob in self._wanted.files if self._is_there else ():
            sizes = [size for name, size in self._sizes.items() if matches(name, glob)]
            found[glob] = FileMatches(sum(map(bool, sizes)), sizes.count(0))
        return found


def _by_writer(files: list[FileReader]) -> list[Track]:
    """Files of one run are like hosts: of those that have the same step, the latest gives the point."""
    return [
        track.with_column(RANK, np.full(len(track), -2 - index))
        for index, file in enumerate(reversed(files))
        for track in file.source.tracks
    ]


def _run_of(source: Source) -> str:
    return f"{PurePosixPath(source.name).parent}/" if source.continues else source.name


def _is_bystander(file: FileReader) -> bool:
    if isinstance(file.parser, DocumentParser):
        return not (file.request.keys or file.parser.names_a_loss)
    return file.parser is None or (file.parser.log is not None and not file.source.tracks)
