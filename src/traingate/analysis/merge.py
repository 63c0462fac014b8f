"""Several runs as one: the legs of a CI matrix, in a folder that needs none of them."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from traingate.model.curves import Curves
from traingate.model.errors import UsageError
from traingate.model.result import EXIT_CODES, Result, TestResult, overall
from traingate.model.verdict import Status
from traingate.reports import render_reports
from traingate.reports.text import visible
from traingate.store.runs import RunFolder, writing


@dataclass(frozen=True)
class _Leg:
    name: str
    tests: tuple[TestResult, ...]
    result: Result | None = None  # None where it is missing or unreadable
    path: Path | None = None


def merge_runs(runs: Sequence[str], out: Path, root: Path) -> tuple[Result, RunFolder]:
    """Write one set of reports. A run that is missing, damaged or unfinished is an error in them."""
    legs = _read_legs(runs, root)
    for leg in legs:
        if leg.path == out.resolve():
            raise UsageError(f"--out {out} is one of the runs to merge. Give it another folder.")
    folder = RunFolder.create(root, out, listed=False)
    labels = Counter(test.label for leg in legs for test in leg.tests)
    tests = [
        _brought_in(replace(test, leg=_leg_name(test, leg)) if labels[test.label] > 1 else test, leg, folder)
        for leg in legs
        for test in leg.tests
    ]
    result = _merged(folder.id, [leg.result for leg in legs if leg.result is not None], tests)
    folder.write_result(result, render_reports(result, lambda test: _curves(folder, test)))
    return result, folder


def _read_legs(runs: Sequence[str], root: Path) -> list[_Leg]:
    legs: dict[str, _Leg] = {}
    for run in dict.fromkeys(runs):
        name = given = visible(Path(os.path.abspath(run)).name or run)
        copies = 1
        while name in legs:
            copies += 1
            name = f"{given}-{copies}"
        leg = _read_leg(run, name, root)
        # One run named twice, by its id and by its folder, counts once.
        if leg.path is None or all(leg.path != other.path for other in legs.values()):
            legs[name] = leg
    return list(legs.values())


def _read_leg(run: str, name: str, root: Path) -> _Leg:
    try:
        if not run:  # an unset variable, which must not mean "the latest run"
            raise UsageError("its name is empty")
        folder = RunFolder.find(root, run)
        result = folder.read_result()
    except (UsageError, OSError) as error:
        reason = visible(f"this run is missing or unreadable: {error}")
        return _Leg(name, (TestResult(name=name, status=Status.ERROR, reason=reason),))
    return _Leg(name, _tests_of(result, name), result, folder.path.resolve())


def _tests_of(result: Result, name: str) -> tuple[TestResult, ...]:
    """The run's tests, and one more entry where they alone would give it a better verdict than it has."""
    unfinished = "it has no verdict yet: run `traingate wait` before `traingate report`"
    tests = tuple(
        replace(test, status=Status.ERROR, reason=unfinished) if test.status is Status.RUNNING else test
        for test in result.tests
    )
    shown = overall(test.status for test in tests)
    status, reason = result.status, result.reason
    if status is Status.RUNNING:
        status, reason = Status.ERROR, unfinished
    elif status is Status.PASSED and shown is Status.SKIPPED:
        status, reason = Status.ERROR, "its result says that it passed, but no test in it did"
    elif status is Status.SKIPPED and result.exit_code and not tests:
        status, reason = Status.ERROR, reason or "it selected no tests"
    if overall((shown, status)) is shown:
        return tests
    return (*tests, TestResult(name=name, status=status, reason=reason or f"the run's status is {status}"))


def _leg_name(test: TestResult, leg: _Leg) -> str:
    return leg.name if test.leg is None else f"{leg.name}/{test.leg}"


def _merged(run_id: str, results: Sequence[Result], tests: Sequence[TestResult]) -> Result:
    status = overall(test.status for test in tests)
    commits = sorted({result.commit for result in results if result.commit})
    reasons = [result.reason for result in results if result.status is Status.SKIPPED and not result.exit_code]
    none_called_for = status is Status.SKIPPED and len(reasons) == len(results)
    if len(commits) > 1:
        reasons.append(f"the runs are of different commits ({', '.join(commit[:12] for commit in commits)})")
    return Result(
        id=run_id,
        status=status,
        tests=tuple(tests),
        name=", ".join(dict.fromkeys(result.name for result in results)) or "training",
        reason="; ".join(dict.fromkeys(filter(None, reasons))),
        started_at=min((result.started_at for result in results if result.started_at), default=""),
        ran_s=max((result.ran_s for result in results), default=0.0),  # legs run side by side
        commit=commits[0] if len(commits) == 1 else None,
        exit_code=0 if none_called_for else EXIT_CODES[status],
    )


def _brought_in(test: TestResult, leg: _Leg, folder: RunFolder) -> TestResult:
    """The test, with its files copied and its paths pointing at the copies."""

    def bring(name: str | None) -> str | None:
        source = _within(leg.path, leg.path / name) if leg.path and name else None
        if source is None or leg.path is None or source == leg.path or folder.path.resolve().is_relative_to(source):
            return None
        target = folder.test_dir(leg.name) / source.relative_to(leg.path).as_posix().removeprefix("jobs/")
        with writing(target):
            _copy(source, target, leg.path)
        return folder.relative(target) if target.exists() else None

    earlier = tuple(replace(old, log=bring(old.log), output=bring(old.output)) for old in test.earlier_attempts)
    return replace(
        test, log=bring(test.log), output=bring(test.output), curves=bring(test.curves), earlier_attempts=earlier
    )


def _within(run: Path, path: Path) -> Path | None:
    """The real path, if it is in the run's folder. A run may come from a pull request, and name any file at all."""
    try:
        real = path.resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        return None
    return real if real.is_relative_to(run) else None


def _copy(source: Path, target: Path, run: Path) -> None:
    real = _within(run, source)
    if real and real.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(real, target)
    elif real and real.is_dir() and not source.is_symlink():
        target.mkdir(parents=True, exist_ok=True)
        for entry in source.iterdir():
            _copy(entry, target / entry.name, run)


def _curves(folder: RunFolder, test: TestResult) -> Curves:
    try:
        return folder.load_curves(test)
    except UsageError:  # the verdict is in the result; only the plots are lost
        return Curves()
