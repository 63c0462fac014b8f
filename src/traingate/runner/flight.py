"""One job on its target, from submission to a verdict. A scheduler that requeues it adds attempts."""

import asyncio
import shutil
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import cast

from traingate import judge, readers
from traingate.model.causes import Cause
from traingate.model.curves import Curves
from traingate.model.errors import InfrastructureError, TraingateError
from traingate.model.hardware import Provenance
from traingate.model.job import Job
from traingate.model.judged import Judged
from traingate.model.launch import Ended, Event, Launch, Requeued
from traingate.model.outcome import Outcome, Stop
from traingate.model.progress import Progress
from traingate.model.result import Attempt, TestResult
from traingate.model.verdict import Status
from traingate.runner.context import RunContext
from traingate.runner.telemetry import Telemetry
from traingate.runner.watch import Watch
from traingate.store.baselines import references_for
from traingate.store.journal import JobEnd, JournalEntry
from traingate.store.runs import OUTPUT_NAME, writing

_LOOK_EVERY_S = 0.2
_SLOWEST_LOOK_S = 1.0
_END_AFTER_STOP_S = 120.0
# GitHub kills a cancelled step after 10 s. The job is stopped within the first; the rest is for its log and output.
_CANCEL_STOP_S, _CANCEL_DRAIN_S, _CANCEL_COLLECT_S = 6.0, 2.5, 4.0
CANCELLED = Outcome(stop=Stop.CANCELLED, detail="cancelled")


@dataclass(frozen=True)
class Twin:
    """The finished test that `same_loss_as` names."""

    curves: Curves
    job: Job
    provenance: Provenance | None


def as_attempt(result: TestResult) -> Attempt:
    return Attempt(**{name: getattr(result, name) for name in Attempt.__struct_fields__})


class Flight:
    def __init__(self, run: RunContext, entry: JournalEntry, launch: Launch, twin: Twin | None) -> None:
        self._run = run
        self._entry = entry
        self._twin = twin
        self._backend = run.backends.of(launch.job)
        self._earlier = list(entry.ended.earlier if entry.ended else entry.earlier)
        self._watch = self._new_watch(launch)
        self._pump: asyncio.Task[Ended] | None = None
        self._final: Judged | None = None  # an attempt that settles the test, though the scheduler went on
        self._lost_output = ""
        self.cancelled: Judged | None = None  # what was known when the run was cancelled

    async def submit(self) -> None:
        if not self._entry.submitted:
            try:
                await self._backend.submit(self._watch.launch)
            except BaseException:
                await self._abandon()  # the reply may be all that was lost
                raise
            self._entry.submitted = True
            self._save()

    async def complete(self) -> Judged:
        """Follow the job to its end, fetch its output and judge it."""
        try:
            if not self._entry.ended:
                self._note_end(await self._follow())
            await self._collect()
        except BaseException as error:
            await self._abandon()
            if isinstance(error, asyncio.CancelledError) and self._entry.ended:
                self.cancelled = self._conclude()
            raise
        return self._conclude()

    async def cancel(self) -> Judged:
        """End a job that another process left behind."""
        self._entry.stopping = self._entry.stopping or CANCELLED
        return await self.complete()

    async def _follow(self) -> Ended:
        self._pump = asyncio.create_task(self._read_events())
        pause = _LOOK_EVERY_S
        why = self._entry.stopping
        try:
            while not why and not (await asyncio.wait([self._pump], timeout=pause))[0]:
                began = time.monotonic()
                why = Outcome(stop=Stop.DOOMED) if self._final else self._watch.look()
                # Judging a very long curve must not take the time that reading it needs.
                pause = min(max(_LOOK_EVERY_S, 4 * (time.monotonic() - began)), _SLOWEST_LOOK_S)
            if why:
                self._entry.stopping = self._watch.begin_stop(why)
                self._save()
                await self._backend.stop(self._watch.launch, stacks=why.cause is Cause.STALL)
                if not (await asyncio.wait([self._pump], timeout=_END_AFTER_STOP_S))[0]:
                    self._pump.cancel()
                    return Ended(None, detail="the job was told to stop, and its end was never seen")
            return self._pump.result()
        except InfrastructureError as error:
            self._pump.cancel()
            await self._stop()
            return Ended(None, error.cause, str(error), error.permanent)

    async def _read_events(self) -> Ended:
        events = cast("AsyncGenerator[Event, None]", self._backend.follow(self._watch.launch))
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Ended):
                    return event
                if isinstance(event, Requeued):
                    self._requeue(event)
                else:
                    self._watch.take(event)
        return Ended(None, detail="the target stopped reporting on the job, so its end is unknown")

    def _requeue(self, event: Requeued) -> None:
        if event.output:
            with writing(self._watch.launch.output):
                shutil.copytree(event.output, self._watch.launch.output, symlinks=True, dirs_exist_ok=True)
        judged = self._judge(self._ending(Ended(None, event.cause, event.detail)))
        if judged.result.status is Status.FAILED:
            self._final = self._final or judged  # a NaN stands, even if the node died afterwards
        self._earlier.append(as_attempt(judged.result))
        stopping, self._watch = self._watch.marks.stopping, self._new_watch(self._watch.launch)
        self._watch.marks.stopping = stopping

    def _note_end(self, ended: Ended) -> None:
        self._entry.ended = self._ending(ended)
        # Else a later `wait` must follow it anew: to learn its real end, or to see the attempt that failed.
        if self._entry.label not in self._run.left_behind and not self._final:
            self._save()

    def _ending(self, ended: Ended) -> JobEnd:
        watch = self._watch
        watch.end_log()
        queued_s = watch.clock.queued_s if ended.queued_s is None else ended.queued_s
        ran_s = watch.clock.ran_s if ended.ran_s is None else ended.ran_s
        outcome = watch.marks.outcome(ended)
        return JobEnd(outcome, tuple(self._earlier), round(queued_s, 3), round(ran_s, 3), watch.setup_lines)

    async def _collect(self) -> None:
        try:
            await self._backend.collect(self._watch.launch)
        except InfrastructureError as error:
            self._lost_output = str(error)

    async def _stop(self, seconds: float = _END_AFTER_STOP_S) -> None:
        """Stop a job that can't be followed any longer. If that fails, keep what `cancel` needs to try again."""
        problem = await _within(seconds, self._backend.stop(self._watch.launch))
        if problem and self._entry.submitted:
            self._run.left_behind.add(self._entry.label)
            self._lost_output = problem
            note = f"{self._entry.label} may still be running (`wait` or `cancel` picks up run {self._run.folder.id})"
            self._run.observer.noted(self._run.masker.text(f"{note}: {problem}"))

    async def _abandon(self) -> None:
        """Leave nothing on the target, in the few seconds that a cancelled run has."""
        began = time.monotonic()
        launch = self._watch.launch
        if not self._entry.ended:
            if self._entry.submitted:
                self._watch.begin_stop(CANCELLED)
            await self._stop(_CANCEL_STOP_S)
            ended = Ended(None)
            if self._pump:
                await asyncio.wait([self._pump], timeout=max(0.0, began + _CANCEL_DRAIN_S - time.monotonic()))
                if not self._pump.cancel() and not self._pump.cancelled() and not self._pump.exception():
                    ended = self._pump.result()
            with suppress(InfrastructureError):  # a full disk must not keep the job from being removed
                self._entry.ended = self._ending(ended)
        seconds = max(0.5, began + _CANCEL_COLLECT_S - time.monotonic())
        self._lost_output = await _within(seconds, self._backend.collect(launch)) or self._lost_output

    def _conclude(self) -> Judged:
        assert self._entry.ended
        last = self._judge(self._entry.ended)  # in any case, since that masks its output
        judged = self._final or last
        # A crash or a NaN has a diagnosis, and stands. Any other verdict may rest on what is missing.
        if self._lost_output and judged.result.status in (Status.PASSED, Status.FAILED) and not judged.result.diagnosis:
            reason = f"its output could not be fetched, so evidence may be missing: {self._lost_output}"
            return judged.having(status=Status.ERROR, reason=self._run.masker.text(reason))
        return judged

    def _judge(self, ending: JobEnd) -> Judged:
        run, watch, job = self._run, self._watch, self._watch.launch.job
        evidence = watch.evidence(ending.setup_lines)
        provenance = watch.telemetry.provenance(run.schedule.commit, run.schedule.dirty)
        twin = self._twin
        others = (twin.curves, (twin.job, twin.provenance)) if twin else (None, None)
        references = references_for(job, run.root, provenance, *others)
        verdict = judge.judge(job, evidence, ending.outcome, references)
        shown = verdict.status in (Status.FAILED, Status.ERROR)
        judged = Judged.of(job.name, verdict, evidence, readers.excerpt(watch.log, verdict.line) if shown else ())
        judged = judged.having(
            exit_code=ending.outcome.exit_code,
            attempts=len(self._earlier) + 1,
            earlier_attempts=tuple(self._earlier),
            queued_s=ending.queued_s,
            ran_s=ending.ran_s,
            log=run.folder.relative(watch.log),
            output=run.folder.relative(watch.launch.output),
            curves=run.folder.save_curves(watch.log.parent, judged.curves),
            environment=provenance,
            accelerator_s=0.0 if provenance.arch == "cpu" else round(ending.ran_s * len(provenance.devices), 3),
        )
        return Judged(run.masker.struct(judged.result), judged.curves)

    def _new_watch(self, launch: Launch) -> Watch:
        run, label, attempt = self._run, self._entry.label, len(self._earlier) + 1
        output = run.folder.attempt_dir(label, attempt) / OUTPUT_NAME
        with writing(output):
            output.mkdir(exist_ok=True)
        here = self._backend.on_this_machine
        telemetry = Telemetry(launch.job, here, launch.devices)
        return Watch(
            replace(launch, output=output, monitor=telemetry.monitor, describe=telemetry.describe),
            Progress(label, "waiting", attempt=attempt),
            telemetry=telemetry,
            masker=run.masker,
            observer=run.observer,
            live_output=here,
        )

    def _save(self) -> None:
        if self._backend.outlives_runner:
            self._run.journal.save_entry(self._run.masker.struct(self._entry))


async def _within(seconds: float, work: Awaitable[None]) -> str:
    """Do what can be done in the time, and say what went wrong."""
    try:
        await asyncio.wait_for(work, seconds)
    except TimeoutError:
        return "the target did not answer in time"
    except TraingateError as error:
        return str(error)
    return ""
