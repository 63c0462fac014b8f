"""One test, once: its devices, its attempts, and its result."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from traingate.model.errors import InfrastructureError, TraingateError
from traingate.model.hardware import Device
from traingate.model.job import Job
from traingate.model.judged import Judged
from traingate.model.launch import Launch
from traingate.model.progress import Progress
from traingate.model.result import TestResult
from traingate.model.verdict import Diagnosis, Status
from traingate.runner.context import RunContext
from traingate.runner.flight import Flight, Twin, as_attempt
from traingate.runner.leases import DevicePool
from traingate.runner.retries import pause_before_retry
from traingate.store.journal import JournalEntry

_OTHER_CODE = "the checkout that the run began with has changed or is gone. Run it anew."


def launch_id(name: str) -> str:
    """Valid for every scheduler, whatever the test is called, and still telling in a queue's listing."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:17].strip("-") or "job"
    return f"tg-{slug}-{secrets.token_hex(5)}"


def errored(name: str, error: TraingateError) -> TestResult:
    """The result of a test that the infrastructure kept from running."""
    diagnosis = None
    if isinstance(error, InfrastructureError) and error.cause:
        diagnosis = Diagnosis(error.cause, error.cause.fault, str(error), permanent=error.permanent)
    return TestResult(name=name, status=Status.ERROR, reason=str(error), diagnosis=diagnosis)


@dataclass
class Trial:
    run: RunContext
    pool: DevicePool
    job: Job
    label: str
    tree: Path
    scratch: str
    seed: int = 0
    shares_scratch: bool = False
    twin: Twin | None = None
    submit_only: bool = False
    flight: Flight | None = None  # the latest

    async def finish(self) -> Judged:
        """Run the test, or go on from where another process left it."""
        entry = self.run.journal.entry(self.label)
        if entry and not self.run.backends.of(self.job).outlives_runner:
            return await self._flight(entry, ()).complete()
        if not entry and self._would_run_other_code():
            raise InfrastructureError(f"it had not started, and {_OTHER_CODE}")
        async with self._placed() as leased:
            entry = entry or JournalEntry(label=self.label, job=self.job, seed=self.seed, scratch=self.scratch)
            while True:
                judged = await self._fly(entry, leased)
                attempts = (*judged.result.earlier_attempts, as_attempt(judged.result))
                pause = pause_before_retry(self.job, attempts, entry.tries)
                if pause is None or self.label in self.run.left_behind:
                    return judged
                if self._would_run_other_code():
                    return judged.having(reason=f"{judged.result.reason}; it was not tried again, as {_OTHER_CODE}")
                self.run.observer.progressed(Progress(self.label, "retrying", judged.result.reason, len(attempts) + 1))
                entry = replace(
                    entry,
                    launch_id="",
                    submitted=False,
                    stopping=None,
                    ended=None,
                    earlier=attempts,
                    tries=entry.tries + 1,
                )
                await asyncio.sleep(pause)

    async def cancel(self, entry: JournalEntry) -> Judged:
        return await self._flight(entry, ()).cancel()

    def _would_run_other_code(self) -> bool:
        return self.run.code_changed and not self.run.backends.of(self.job).keeps_tree

    @asynccontextmanager
    async def _placed(self) -> AsyncIterator[tuple[Device, ...]]:
        if not self.run.backends.of(self.job).on_this_machine:
            yield ()
            return
        async with self.pool.lease(self.job, self._show_wait) as lease:
            self.job = lease.job
            yield lease.devices

    def _show_wait(self, why: str) -> None:
        self.run.observer.progressed(Progress(self.label, "queued", why))

    async def _fly(self, entry: JournalEntry, leased: tuple[Device, ...]) -> Judged:
        if not entry.launch_id:
            entry.launch_id = launch_id(self.job.name)
            self.run.journal.save_entry(self.run.masker.struct(entry))
        flight = self._flight(entry, leased)
        try:
            await flight.submit()
        except InfrastructureError as error:
            result = self.run.masker.struct(errored(self.job.name, error))
            return Judged(result).having(attempts=len(entry.earlier) + 1, earlier_attempts=entry.earlier)
        if self.submit_only:
            return Judged(TestResult(name=self.job.name, status=Status.RUNNING, reason="submitted", attempts=1))
        return await flight.complete()

    def _flight(self, entry: JournalEntry, leased: tuple[Device, ...]) -> Flight:
        launch = Launch(
            id=entry.launch_id,
            job=self.job,
            tree=self.tree,
            output=self.run.folder.path,  # each attempt puts its own folder here
            scratch=self.scratch,
            seed=self.seed,
            shares_scratch=self.shares_scratch,
            devices=leased,
        )
        self.flight = Flight(self.run, entry, launch, self.twin)
        return self.flight
