"""A run from its plan to its reports."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from traingate.model.errors import TraingateError
from traingate.model.launch import Workspace
from traingate.model.progress import Observer
from traingate.model.result import EXIT_CODES, Result, TestResult, overall
from traingate.model.target import SlurmTarget
from traingate.model.verdict import Status
from traingate.reports import render_reports
from traingate.runner.context import Backends, RunContext
from traingate.runner.git_facts import code_id, commit_of, project_id
from traingate.runner.interrupts import noting_signals
from traingate.runner.masking import Masker
from traingate.runner.other_commit import checkout
from traingate.runner.planning import RunPlan
from traingate.runner.provision import Provisioner
from traingate.runner.scheduler import Scheduler, slots_of
from traingate.store.artifacts import keep_copy
from traingate.store.baselines import files_of
from traingate.store.journal import Schedule
from traingate.store.runs import RunFolder, runs_of

_CLOSE_S, _CLOSE_WHEN_CANCELLED_S = 120.0, 2.0

T = TypeVar("T")


@dataclass(frozen=True)
class Finished:
    result: Result
    folder: RunFolder


def labels_of(plan: RunPlan) -> list[str]:
    """The rows that an observer will hear of."""
    if plan.options.only:
        return []
    slots = slots_of(plan.jobs, plan.options.repeat)
    return [*(slot.label for slot in slots), *(test.label for test in plan.settled)]


def execute(plan: RunPlan, observer: Observer) -> Finished:
    options = plan.options
    other_commit = checkout(options.against, plan.root) if options.against else nullcontext()
    with noting_signals() as signals, other_commit as ref_tree:
        folder = RunFolder.create(plan.root, options.out, listed=not options.only)
        with folder.watched():
            schedule, masker = _schedule(plan), Masker(plan.masked.values())
            workspace = Workspace(folder.id, plan.name, schedule.project, plan.root, plan.secrets, options.detach)
            run = RunContext(schedule, folder, Backends(workspace), masker, observer, submit_only=options.detach)
            run.journal.save_schedule(masker.struct(schedule))
            # If this process is killed, what it leaves must not read as a pass.
            waiting = [slot.unjudged(Status.RUNNING, "not finished") for slot in slots_of(plan.jobs, options.repeat)]
            folder.write_result(masker.struct(_result(run, waiting, Status.RUNNING)), {})
            if any(run.backends.of(job).outlives_runner for job in plan.jobs):
                run.journal.keep_files(plan.root, _files_for_wait(plan))
            for note in plan.notes:
                observer.noted(masker.text(note))
            return conduct(run, plan.provisioner, signals, ref_tree)


def conduct(
    run: RunContext, provisioner: Provisioner, signals: Sequence[int], ref_tree: Path | None = None
) -> Finished:
    """Take every test that has no result yet to one, then write the run's result and reports."""

    def is_cancelled() -> bool:
        return bool(signals) or run.folder.cancel_requested()

    async def run_tests() -> list[TestResult]:
        tests: list[TestResult] = []
        try:
            return (tests := await scheduler.run(is_cancelled))
        finally:
            finished = not run.left_behind and all(test.status is not Status.RUNNING for test in tests)
            await _close(run, finished, _CLOSE_WHEN_CANCELLED_S if signals else _CLOSE_S)

    scheduler = Scheduler(run, provisioner, ref_tree)
    for test in run.schedule.settled:
        run.observer.finished(test)
    tests = run_to_end(run_tests())
    statuses = {test.status for test in (*tests, *run.schedule.settled)}
    if scheduler.failed_first:
        statuses.discard(Status.CANCELLED)  # by --fail-fast, and not by anybody's wish
    status = Status.CANCELLED if signals else overall(statuses)
    result = _result(run, tests, status)
    if signals:
        result = replace(result, exit_code=128 + signals[0])
    return Finished(_publish(run, run.masker.struct(result)), run.folder)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but also from a notebook, whose own loop is running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


def _files_for_wait(plan: RunPlan) -> Iterator[Path]:
    for job in plan.jobs:
        yield from files_of(job, plan.root)
        if isinstance(job.target, SlurmTarget) and job.target.ssh_config:
            yield plan.root / job.target.ssh_config


def _schedule(plan: RunPlan) -> Schedule:
    options = plan.options
    commit, dirty = commit_of(plan.root)
    return Schedule(
        name=plan.name,
        root=str(plan.root),
        project=project_id(plan.root, plan.name),
        started_at=datetime.now(UTC).isoformat(timespec="milliseconds"),
        commit=commit,
        dirty=dirty,
        code=code_id(plan.root, commit, dirty),
        jobs=plan.jobs,
        settled=plan.settled,
        secrets=tuple(plan.masked),
        no_tests_called_for=plan.no_tests_called_for,
        slots=options.jobs,
        repeat=options.repeat,
        fail_fast=options.fail_fast,
        no_skips=options.no_skips,
        detach=options.detach,
        against=options.against,
        only=options.only,
        rerun_flags=tuple(options.rerun_flags()),
        command=tuple(options.command),
    )


async def _close(run: RunContext, finished: bool, seconds: float) -> None:
    async def close(closing: Callable[..., Coroutine[Any, Any, None]]) -> None:
        try:
            await asyncio.wait_for(closing(finished=finished), seconds)
        except (TraingateError, TimeoutError) as error:
            run.observer.noted(run.masker.text(f"the run's files may be left on the target: {error or 'no answer'}"))

    await asyncio.gather(*(close(backend.close) for backend in run.backends.opened.values()))


def _result(run: RunContext, tests: Sequence[TestResult], status: Status) -> Result:
    schedule = run.schedule
    everything = (*tests, *schedule.settled)
    reason, exit_code = "", EXIT_CODES[status]
    if not everything:
        reason = schedule.no_tests_called_for or "the selection matches no test"
        exit_code = 0 if schedule.no_tests_called_for else exit_code
    return Result(
        id=run.folder.id,
        status=status,
        tests=everything,
        name=schedule.name,
        reason=reason,
        started_at=schedule.started_at,
        ran_s=round((datetime.now(UTC) - datetime.fromisoformat(schedule.started_at)).total_seconds(), 3),
        commit=schedule.commit,
        exit_code=exit_code,
    )


def _publish(run: RunContext, result: Result) -> Result:
    _write(run, result)
    if result.is_running:
        return result
    for destination in sorted({job.target.artifacts for job in run.schedule.jobs if job.target.artifacts}):
        try:
            run.observer.noted(f"a copy of the run is in {keep_copy(run.folder.path, destination, run.root)}")
        except TraingateError as error:
            result = replace(result, reason=run.masker.text(str(error)))
            if result.status is Status.PASSED:
                result = replace(result, status=Status.ERROR, exit_code=EXIT_CODES[Status.ERROR])
            _write(run, result)
    return result


def _write(run: RunContext, result: Result) -> None:
    run.folder.write_result(result, {})  # first, so that the trends end with this run
    if run.schedule.only and result.status is Status.PASSED:
        return  # no test ran, so there must be no green badge
    trends = None
    if result.status is not Status.CANCELLED and len(runs_of(run.root)) > 1:
        from traingate.store.history import trends as trends_of

        trends = trends_of(run.root)
    run.folder.write_reports(render_reports(result, run.folder.load_curves, trends))
