"""The order of a run's tests: what each needs, how many run at once, and what ends them early."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from traingate.model.checks import SameLossCheck
from traingate.model.errors import TraingateError
from traingate.model.job import Job
from traingate.model.judged import Judged
from traingate.model.result import TestResult
from traingate.model.verdict import Status
from traingate.runner.against import compare_with_ref, for_either_side
from traingate.runner.context import RunContext
from traingate.runner.flight import Twin
from traingate.runner.leases import DevicePool
from traingate.runner.options import rerun_command
from traingate.runner.provision import Provisioner
from traingate.runner.scratch import ScratchGroups
from traingate.runner.trial import Trial, errored
from traingate.store.journal import JournalEntry

_POLL_S = 0.1


@dataclass
class Slot:
    """One repeat of one test, on its way to a result."""

    job: Job
    repeat: int | None
    trial: Trial | None = None  # the latest
    result: TestResult | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def label(self) -> str:
        return self.unjudged(Status.RUNNING, "").label

    def unjudged(self, status: Status, reason: str) -> TestResult:
        return TestResult(name=self.job.name, status=status, reason=reason, repeat=self.repeat)


def slots_of(jobs: Sequence[Job], repeat: int) -> list[Slot]:
    numbers = range(1, repeat + 1) if repeat > 1 else [None]
    return [Slot(job, number) for number in numbers for job in jobs]


class Scheduler:
    def __init__(self, run: RunContext, provisioner: Provisioner, ref_tree: Path | None = None) -> None:
        self._run = run
        self._schedule = run.schedule
        self._ref_tree = ref_tree
        self._slots = {(slot.job.name, slot.repeat): slot for slot in slots_of(run.schedule.jobs, run.schedule.repeat)}
        self._scratch = ScratchGroups(run.schedule.jobs)
        self._pool = DevicePool()
        self._provisioner = provisioner
        self._turns = asyncio.Semaphore(run.schedule.slots or 1)
        self._tasks: list[asyncio.Task[None]] = []
        self._halted = False
        self.failed_first: str | None = None  # the test that --fail-fast stopped the others for

    async def run(self, is_cancelled: Callable[[], bool]) -> list[TestResult]:
        cancelled_already = is_cancelled()
        if not cancelled_already:
            async with asyncio.TaskGroup() as group:
                self._tasks = [group.create_task(self._settle(slot)) for slot in self._slots.values()]
                poll = asyncio.create_task(self._poll(is_cancelled))
            poll.cancel()
        left = {}
        if cancelled_already or (self._run.submit_only and is_cancelled()):
            left = dict(await asyncio.gather(*map(self._cancel_left_job, self._run.journal.unfinished())))
        for slot in self._slots.values():
            if not slot.result or slot.label in left:
                known = left.get(slot.label) or self._run.journal.result(slot.label)
                self._record(slot, known or self._halted_result(slot))
        return [slot.result for slot in self._slots.values() if slot.result]

    async def _cancel_left_job(self, entry: JournalEntry) -> tuple[str, TestResult]:
        trial = Trial(self._run, self._pool, entry.job, entry.label, self._run.root, entry.scratch, entry.seed)
        try:
            result = (await trial.cancel(entry)).result
        except TraingateError as error:
            result = errored(entry.job.name, error)
        self._run.settle(entry.label, result)
        return entry.label, result

    async def _poll(self, is_cancelled: Callable[[], bool]) -> None:
        while not is_cancelled():
            await asyncio.sleep(_POLL_S)
        self._halt()

    def _halt(self) -> None:
        if not self._halted:
            self._halted = True
            for task in self._tasks:
                if task is not asyncio.current_task():
                    task.cancel()

    def _halted_result(self, slot: Slot) -> TestResult:
        flight = slot.trial.flight if slot.trial else None
        if flight and flight.cancelled and not self._ref_tree:
            return flight.cancelled.result
        if self.failed_first and not flight:
            return slot.unjudged(Status.SKIPPED, f"not started: {self.failed_first} did not pass (--fail-fast)")
        return slot.unjudged(Status.CANCELLED, "cancelled" if flight else "cancelled before it started")

    async def _settle(self, slot: Slot) -> None:
        try:
            result = self._run.journal.result(slot.label) or await self._result(slot)
        except TraingateError as error:
            result = errored(slot.job.name, error)
        except Exception as error:  # noqa: BLE001 - one test's odd log or folder must not cost the others' results
            result = slot.unjudged(Status.ERROR, f"traingate itself failed on this test: {error!r}")
        self._record(slot, result)
        if self._schedule.fail_fast and result.status in (Status.FAILED, Status.ERROR) and not self._halted:
            self.failed_first = slot.label
            self._halt()

    async def _result(self, slot: Slot) -> TestResult:
        job = slot.job
        for need in [] if self._schedule.only else [self._slots[name, slot.repeat] for name in job.needs]:
            await need.settled.wait()
            if need.result and need.result.status is not Status.PASSED:
                return slot.unjudged(Status.SKIPPED, f"needs {need.job.name}, which did not pass")
        if not self._run.journal.entry(slot.label):
            step = await self._provisioner.ensure(job, self._run_step, only=self._schedule.only)
            if step:
                return replace(step, name=job.name, reason=f"{step.name}: {step.reason}")
        if self._schedule.only:
            return slot.unjudged(Status.PASSED, "ready; the test was not run")
        async with self._turn(job):
            return (await self._try(slot)).result

    async def _try(self, slot: Slot) -> Judged:
        job, number = for_either_side(slot.job) if self._ref_tree else slot.job, slot.repeat or 1
        scratch, twin = self._scratch.key(job, number), self._twin(slot)

        async def once(label: str, tree: Path, scratch: str, seed: int) -> Judged:
            run, shared = self._run, self._scratch.is_shared(job)
            slot.trial = Trial(run, self._pool, job, label, tree, scratch, seed, shared, twin, run.submit_only)
            return (await slot.trial.finish()).having(seed=seed)

        if not (self._ref_tree and self._schedule.against):
            return await once(slot.label, self._run.root, scratch, number - 1 if job.seeds == "vary" else 0)

        ref_tree, runs = self._ref_tree, {True: 0, False: 0}

        async def on_one_side(on_ref: bool, seed: int) -> Judged:
            runs[on_ref] += 1
            side = "ref" if on_ref else "tree"
            # A test's first run hands on what it left in scratch. Its later ones must not resume from that.
            key = f"{scratch}-{side}" + ("" if job.needs or runs[on_ref] == 1 else f"-{runs[on_ref]}")
            label = f"{slot.label} ({side} {runs[on_ref]})"
            judged = await once(label, ref_tree if on_ref else self._run.root, key, seed)
            self._run.settle(label, judged.result)
            self._run.observer.finished(replace(judged.result, name=label))
            return judged

        judged = await compare_with_ref(job, self._schedule.against, on_one_side)
        return judged.having(
            curves=self._run.folder.save_curves(self._run.folder.attempt_dir(slot.label, 1), judged.curves)
        )

    async def _run_step(self, job: Job) -> TestResult:
        result = self._run.journal.result(job.name)
        if not result:
            async with self._turn(job):
                trial = Trial(self._run, self._pool, job, job.name, self._run.root, scratch="steps")
                result = replace((await trial.finish()).result, target=job.target_name)
            self._run.settle(job.name, result)
        self._run.observer.finished(result)
        return result

    def _turn(self, job: Job) -> AbstractAsyncContextManager[object]:
        """Without --jobs, a cluster's queue or this machine's devices set the pace, and CPU jobs take turns."""
        paced_elsewhere = not self._run.backends.of(job).on_this_machine or (job.arch != "cpu" and job.devices)
        unlimited = self._run.submit_only or (paced_elsewhere and not self._schedule.slots)
        return nullcontext() if unlimited else self._turns

    def _twin(self, slot: Slot) -> Twin | None:
        check = slot.job.checks.same_loss_as
        twin = self._slots.get((check.test if isinstance(check, SameLossCheck) else check or "", slot.repeat))
        if not (twin and twin.result):
            return None
        return Twin(self._run.folder.load_curves(twin.result), twin.job, twin.result.environment)

    def _record(self, slot: Slot, result: TestResult) -> None:
        slot.result = record(self._run, slot, result)
        slot.settled.set()


def record(run: RunContext, slot: Slot, result: TestResult) -> TestResult:
    """Complete a test's result with what the run knows, save it, and say it."""
    job, schedule = slot.job, run.schedule
    if schedule.no_skips and result.status is Status.SKIPPED:
        result = replace(result, status=Status.ERROR, reason=f"{result.reason} (--no-skips)")
    result = replace(
        result,
        repeat=slot.repeat,
        target=job.target_name,
        weight=job.weight,
        per_device=job.copies == "per_device",
        rerun=rerun_command(job.name, schedule.rerun_flags, schedule.command),
    )
    result = run.masker.struct(result)
    try:
        run.settle(slot.label, result)
    except TraingateError as error:
        result = replace(result, status=Status.ERROR, reason=str(error))
    if not schedule.only:
        run.observer.finished(result)
    return result
