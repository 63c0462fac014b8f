"""`baseline record`: run tests several times, and keep what they showed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from traingate.judge.regression.description import describe
from traingate.judge.regression.recording import Run, baseline_of, flaw_of
from traingate.model.baseline import hardware_name
from traingate.model.errors import UsageError
from traingate.model.job import Job
from traingate.model.result import TestResult, overall
from traingate.model.verdict import Status
from traingate.runner.against import without_baseline
from traingate.runner.options import RunOptions
from traingate.runner.planning import RunPlan, decide, plan_run
from traingate.runner.run import Finished
from traingate.store.baselines import baseline_path, files_of, read_own_baseline, shown_path, write_baseline


@dataclass(frozen=True)
class Recording:
    plan: RunPlan
    recorded: tuple[Job, ...]  # as the suite has them; the plan also has what they need


@dataclass(frozen=True)
class Written:
    """What became of one test's baseline. `file` is None where it was refused."""

    name: str
    status: Status
    file: str | None = None
    changes: list[str] = field(default_factory=list)
    reason: str = ""


def plan_recording(options: RunOptions) -> Recording:
    """Tests that were named are recorded. Of others, those that ask for a baseline are; all, if none asks."""
    plan = plan_run(options)
    asked = {decision.name for decision in decide(options).decisions if decision.asked}
    recorded = [job for job in plan.jobs if job.name in asked]
    if not options.names:
        recorded = [job for job in recorded if job.checks.baseline is not False] or recorded
    _refuse_what_would_be_lost(recorded, plan)

    wanted = {job.name for job in recorded}
    for job in reversed(plan.jobs):
        if job.name in wanted:
            wanted.update(job.needs)
    jobs = tuple(without_baseline(job) for job in plan.jobs if job.name in wanted)
    return Recording(replace(plan, jobs=jobs), tuple(recorded))


def write_baselines(recording: Recording, finished: Finished) -> Iterator[Written]:
    """Write the baseline of each test whose runs all passed."""
    for job in recording.recorded:
        results = [test for test in finished.result.tests if test.name == job.name]
        if bad := [test for test in results if test.status is not Status.PASSED]:
            reason = f"{len(bad)} of its {len(results)} runs did not pass: {bad[0].reason}"
            yield Written(job.name, overall(test.status for test in bad), reason=reason)
        else:
            yield _write(job, results, recording, finished)


def _refuse_what_would_be_lost(jobs: Sequence[Job], plan: RunPlan) -> None:
    """Before hours are spent on runs: a file that must not be replaced, or one that two tests would write."""
    owners: dict[Path, str] = {}
    for job in jobs:
        for path in files_of(job, plan.root):
            read_own_baseline(path)
        path = baseline_path(job, plan.root, None)
        if (owner := owners.setdefault(path.resolve(), job.name)) != job.name:
            raise UsageError(
                f"{owner} and {job.name} share the baseline {shown_path(path, plan.root)}. "
                "Record only one of them, or give each a file of its own."
            )


def _write(job: Job, results: Sequence[TestResult], recording: Recording, finished: Finished) -> Written:
    hardware = sorted({hardware_name(test.environment) for test in results})
    if len(hardware) > 1:
        return Written(job.name, Status.ERROR, reason=f"its runs got different hardware: {', '.join(hardware)}")
    runs = [Run(finished.folder.load_curves(test).series, test.warmup) for test in results]
    baseline = baseline_of(runs, job.name, results[-1].environment)
    if flaw := flaw_of(baseline, runs):
        return Written(job.name, Status.ERROR, reason=flaw)
    root = recording.plan.root
    path = baseline_path(job, root, baseline.environment)
    old = read_own_baseline(path)
    changes = describe(write_baseline(baseline, path), old)
    if job.checks.baseline is False:
        changes.append("to be judged by it, the test needs `checks: {baseline: true}`")
    return Written(job.name, Status.PASSED, shown_path(path, root), changes)
