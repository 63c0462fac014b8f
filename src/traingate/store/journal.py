"""What a run writes down as it goes, so that another process can pick it up at any moment."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from traingate.model.job import Job
from traingate.model.outcome import Outcome
from traingate.model.result import Attempt, TestResult
from traingate.store.runs import RunFolder, read_versioned, write_atomically, writing

JOURNAL_VERSION = 1


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    """`plan.json`: all that a run was going to do."""

    version: int = JOURNAL_VERSION
    name: str
    root: str
    project: str
    started_at: str
    commit: str | None = None
    dirty: bool = False
    code: str = ""  # tells whether the checkout has changed since
    jobs: tuple[Job, ...] = ()
    settled: tuple[TestResult, ...] = ()  # tests that were asked for and can't run
    secrets: tuple[str, ...] = ()  # names only
    no_tests_called_for: str | None = None  # why the CI event calls for none
    slots: int | None = None
    repeat: int = 1
    fail_fast: bool = False
    no_skips: bool = False
    detach: bool = False
    against: str | None = None
    only: Literal["install", "prepare"] | None = None
    rerun_flags: tuple[str, ...] = ()
    command: tuple[str, ...] = ()


class JournalEntry(msgspec.Struct, kw_only=True):
    """`state.json`: how far one test has come. It is saved before each step that can't be taken twice."""

    version: int = JOURNAL_VERSION
    label: str
    job: Job
    seed: int = 0
    scratch: str = ""
    launch_id: str = ""  # of the job that may exist on the target now
    tries: int = 1  # jobs that were submitted, that one included; a requeue adds an attempt but no try
    earlier: tuple[Attempt, ...] = ()  # attempts before that job's
    submitted: bool = False
    stopping: Outcome | None = None  # why traingate began to stop it
    ended: "JobEnd | None" = None  # it has ended and its log is whole; only its output may still be on the target


class JobEnd(msgspec.Struct, frozen=True):
    outcome: Outcome
    earlier: tuple[Attempt, ...]
    queued_s: float
    ran_s: float
    setup_lines: int | None = None  # of the log, where the test began after `setup`


class _Done(msgspec.Struct):
    version: int
    result: TestResult


class Journal:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._plan = folder.path / "plan.json"
        self.kept_files = folder.path / "jobs" / ".suite"

    def has_schedule(self) -> bool:
        return self._plan.exists()

    def save_schedule(self, schedule: Schedule) -> None:
        write_atomically(self._plan, msgspec.json.encode(schedule))

    def schedule(self) -> Schedule:
        return read_versioned(self._plan, Schedule, JOURNAL_VERSION)

    def save_entry(self, entry: JournalEntry) -> None:
        self._save(entry.label, "state.json", entry)

    def entry(self, label: str) -> JournalEntry | None:
        path = self._folder.test_dir(label) / "state.json"
        return read_versioned(path, JournalEntry, JOURNAL_VERSION) if path.exists() else None

    def unfinished(self) -> list[JournalEntry]:
        paths = sorted(self._folder.path.glob("jobs/*/state.json"))
        return [
            read_versioned(path, JournalEntry, JOURNAL_VERSION) for path in paths if not _done_beside(path).exists()
        ]

    def save_result(self, label: str, result: TestResult) -> None:
        self._save(label, "done.json", _Done(JOURNAL_VERSION, result))

    def result(self, label: str) -> TestResult | None:
        path = self._folder.test_dir(label) / "done.json"
        return read_versioned(path, _Done, JOURNAL_VERSION).result if path.exists() else None

    def keep_files(self, root: Path, files: Iterable[Path]) -> None:
        """Copy files of the suite's folder that judging needs, for a machine that has only the run's folder."""
        for file in files:
            if file.is_file() and file.resolve().is_relative_to(root.resolve()):
                copy = self.kept_files / file.resolve().relative_to(root.resolve())
                with writing(copy):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)

    def _save(self, label: str, name: str, value: msgspec.Struct) -> None:
        folder = self._folder.test_dir(label)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, msgspec.json.encode(value))


def _done_beside(entry: Path) -> Path:
    return entry.with_name("done.json")
