"""`baseline from`: a baseline from logs or runs that exist."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from traingate import judge, readers
from traingate.judge.regression.aligned import Recorded
from traingate.judge.regression.description import describe
from traingate.judge.regression.recording import Run, baseline_of, flaw_of, unmet_checks
from traingate.model.baseline import RefusedError, hardware_name
from traingate.model.errors import UsageError, did_you_mean
from traingate.model.evidence import Series
from traingate.model.hardware import Provenance
from traingate.model.job import Job
from traingate.model.outcome import Outcome
from traingate.model.verdict import Status
from traingate.store.baselines import read_baseline, read_own_baseline, write_baseline
from traingate.store.runs import RunFolder, runs_of
from traingate.suite import judging_job


@dataclass(frozen=True)
class _Source:
    run: Run
    test: str = ""
    environment: Provenance | None = None


def baseline_from(
    names: Sequence[str], file: Path, root: Path, test: str | None = None, overrides: Sequence[str] = ()
) -> list[str]:
    """Write `file` from logs, metric files, run folders or run ids. Returns what it holds and what changed."""
    old = read_own_baseline(file)
    job = judging_job("baseline", overrides)
    job = replace(job, checks=replace(job.checks, baseline=False, same_loss_as=None))
    sources = [source for path in _paths(names, root) for source in _read(path, job, test)]
    _require_alike("tests", {source.test for source in sources if source.test}, "Choose one with --test.")
    places = [source.environment for source in sources if source.environment]
    _require_alike("kinds of hardware", set(map(hardware_name, places)), "Write a baseline for each.")
    runs = [source.run for source in sources]
    name = next((source.test for source in sources if source.test), old.test if old else "")
    baseline = baseline_of(runs, name, places[-1] if places else None)
    if flaw := flaw_of(baseline, runs):
        raise RefusedError(f"No baseline was written: {flaw}.", Status.ERROR)
    return describe(write_baseline(baseline, file), old)


def _paths(names: Sequence[str], root: Path) -> list[Path]:
    paths: dict[Path, Path] = {}
    for name in names:
        path = Path(name)
        if not (path.is_file() or path.is_dir()):
            runs = {run.id: run.path for run in runs_of(root)}
            if name not in runs:
                raise UsageError(f"There is no file, folder or run {name!r}.{did_you_mean(name, runs)}")
            path = runs[name]
        if path.resolve() in paths:
            raise UsageError(f"{name} is given twice, which would make the runs seem to agree. Give each run once.")
        paths[path.resolve()] = path
    return list(paths.values())


def _require_alike(what: str, found: set[str], remedy: str) -> None:
    if len(found) > 1:
        raise UsageError(f"These runs are of several {what}: {', '.join(sorted(found))}. {remedy}")


def _read(path: Path, job: Job, test: str | None) -> Iterator[_Source]:
    folder = path.parent if path.name == "result.json" else path
    if (folder / "result.json").is_file() and (folder / "run.json").is_file():
        return _read_run(RunFolder(folder), test)
    return iter([_Source(_read_log(path, job))])


def _read_run(folder: RunFolder, name: str | None) -> Iterator[_Source]:
    tests = folder.read_result().tests
    chosen = [test for test in tests if name in (None, test.name)]
    if not chosen:
        hint = did_you_mean(name or "", (test.name for test in tests))
        raise UsageError(f"Run {folder.id} has no test{f' {name!r}' if name else ''}.{hint}")
    for test in chosen:
        # To be at odds with the old baseline, or to lack one, is why a run is made the new one.
        if test.status is not Status.PASSED and (test.diagnosis or unmet_checks(test.checks) != {"baseline"}):
            raise _refusal(f"{test.label} of run {folder.id}", test.status, test.reason)
        run = Run(folder.load_curves(test).series, test.warmup)
        # `check` names each test for the log that it read, and knows no environment.
        yield _Source(run, test.name if test.environment else "", test.environment)


def _read_log(path: Path, job: Job) -> Run:
    evidence = readers.read_path(path, judge.wanted(job))
    if not evidence.series and (golden := _golden(path)):
        return golden
    verdict = judge.judge(job, evidence, Outcome())
    if verdict.status is not Status.PASSED:
        raise _refusal(str(path), verdict.status, verdict.reason)
    return Run(evidence.series, verdict.warmup)


def _golden(path: Path) -> Run | None:
    """Another project's reference file, which is a run's record without being a log."""
    try:
        baseline = read_baseline(path)
    except UsageError:
        return None
    if baseline is None or baseline.runs > 1:
        return None
    curves = {name: Recorded.stored(curve, 1) for name, curve in baseline.curves.items()}
    return Run(
        {name: Series.of(name, one.runs[0], one.steps if one.numbered else None) for name, one in curves.items()}
    )


def _refusal(what: str, status: Status, reason: str) -> RefusedError:
    return RefusedError(f"No baseline was written, since {what} did not pass: {reason}", status)
