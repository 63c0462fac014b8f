"""An SQLite index of the checkout's results. It holds nothing that the run folders don't, so it can be deleted."""

import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from traingate.model.baseline import TrendPoint, hardware_name
from traingate.model.errors import UsageError
from traingate.model.result import Result
from traingate.model.verdict import Status
from traingate.store.runs import RunFolder

# Part of the file's name, so that two releases in one checkout don't rebuild each other's index.
INDEX_VERSION = 1
_PATIENCE_S = 30
_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, stamp TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS results (
    test TEXT NOT NULL, run TEXT NOT NULL, revision TEXT, started_at TEXT NOT NULL, status TEXT NOT NULL,
    final_loss REAL, step_time REAL, dirty INTEGER NOT NULL, attempts INTEGER NOT NULL, hardware TEXT NOT NULL,
    flags TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS results_by_run ON results (run);
"""
_CHANGING_FLAGS = re.compile(r"--(?:set|against) (?:'[^']*'|\S)+")
_VERDICTS = (Status.PASSED, Status.FAILED, Status.ERROR)


def _points(result: Result) -> Iterator[tuple[str, TrendPoint]]:
    for test in result.tests:
        if test.status not in _VERDICTS:
            continue
        loss, timing, place = test.metrics.get("loss"), test.metrics.get("step_time"), test.environment
        yield (
            test.name,
            TrendPoint(
                run_id=result.id,
                commit=result.commit,
                started_at=result.started_at,
                status=test.status,
                final_loss=loss.last[1] if loss and not test.diagnosis and not isinstance(loss.last[1], str) else None,
                step_time=(timing.steady_median or timing.median) if timing else None,
                dirty=bool(place and place.dirty),
                attempts=test.attempts,
                hardware=f"{test.target or 'local'}: {hardware_name(place)}" if place else "",
                flags=" ".join(_CHANGING_FLAGS.findall(test.rerun or "")),
            ),
        )


def trends(root: Path) -> dict[str, list[TrendPoint]]:
    """Each test's results, oldest first. Tests that were skipped or cancelled have none."""
    runs = root / ".traingate" / "runs"
    if not runs.is_dir():
        return {}
    path = runs.with_name(f"history-{INDEX_VERSION}.sqlite")
    for _ in range(2):
        try:
            return _query(path, runs)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL):
                break
            with suppress(OSError):
                path.unlink()
    # A read-only checkout or a full disk still has a history.
    return _query(":memory:", runs)


def _query(path: Path | str, runs: Path) -> dict[str, list[TrendPoint]]:
    found = defaultdict(list)
    with closing(sqlite3.connect(path, timeout=_PATIENCE_S, isolation_level=None)) as index:
        index.execute("PRAGMA synchronous = OFF")  # what a crash damages is rebuilt
        index.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
        _catch_up(index, runs)
        index.execute("COMMIT")
        rows = index.execute("SELECT * FROM results ORDER BY run, rowid")
        for test, run, commit, started_at, status, loss, seconds, dirty, *rest in rows:
            found[test].append(TrendPoint(run, commit, started_at, Status(status), loss, seconds, bool(dirty), *rest))
    return dict(found)


def _catch_up(index: sqlite3.Connection, runs: Path) -> None:
    """Read only the results that are new or were written again, and forget those that are gone."""
    known = dict(index.execute("SELECT id, stamp FROM runs"))
    present = dict(_stamps(runs))
    for run_id, _ in known.items() - present.items():
        index.execute("DELETE FROM results WHERE run = ?", (run_id,))
        index.execute("DELETE FROM runs WHERE id = ?", (run_id,))
    for run_id, stamp in present.items() - known.items():
        index.execute("INSERT INTO runs VALUES (?, ?)", (run_id, stamp))
        with suppress(UsageError):  # one damaged result must not hide all the others
            result = RunFolder(runs / run_id).read_result()
            if result.id == run_id:  # a link to an `--out` folder may by now lead to a later run
                rows = [(test, *vars(point).values()) for test, point in _points(result)]
                index.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _stamps(runs: Path) -> Iterator[tuple[str, str]]:
    for name in os.listdir(runs):
        with suppress(OSError):
            status = os.stat(f"{runs}/{name}/result.json")
            if name.isprintable():
                yield name, f"{status.st_ino}:{status.st_mtime_ns}:{status.st_size}"
