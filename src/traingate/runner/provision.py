"""See that a test's environment and data are on its target before it starts."""

import asyncio
import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec.structs import replace

from traingate.backends.machine import cache_folder
from traingate.model.errors import InfrastructureError, UsageError
from traingate.model.job import Job
from traingate.model.target import ContainerTarget, KubernetesTarget, LocalTarget
from traingate.model.verdict import Status
from traingate.runner.options import RunOptions

if TYPE_CHECKING:
    from traingate.environments.inputs import Inputs
    from traingate.environments.locks import Lock
    from traingate.environments.steps import Step
    from traingate.model.result import TestResult

RunJob = Callable[[Job], Awaitable["TestResult"]]
Only = Literal["install", "prepare"]

# The keys of a target that decide which disk its cache is on.
_PLACE_KEYS = ("data_dir", "host", "ssh_config", "workdir", "context", "namespace")


class Provisioner:
    def __init__(self, root: Path, *, dry_run: bool = False) -> None:
        self.notes: list[str] = []  # for the user, once every job is resolved
        self._root = root
        self._dry_run = dry_run
        self._locks: dict[str, Lock] = {}
        self._installs: dict[tuple[str, str | None, bytes], Step] = {}
        self._steps: dict[str, list[Step]] = {}
        self._turns: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failures: dict[Path, TestResult | None] = {}  # of the steps that were run; None for a success
        self._names = Counter[str]()
        self._has_unfit_lock = False

    def resolve(self, job: Job) -> Job:
        """Give the job the prelude that activates its environment and finds its data. A missing lock is made."""
        if job.environment is None and job.prepare is None:
            return job
        from traingate.environments import steps
        from traingate.environments.inputs import Inputs

        own = self._steps[job.name] = []
        if job.environment is not None:
            inputs = Inputs(self._root, job.environment_name or "environment", job.environment, job.arch)
            if inputs.lock not in self._locks:
                self._locks[inputs.lock] = self._fitting_lock(inputs)
            place = inputs.lock, job.image, msgspec.json.encode(job.target)
            if place not in self._installs:  # making one reads the project's compiled sources
                self._installs[place] = steps.install_step(job, inputs, self._locks[inputs.lock])
            own.append(self._installs[place])
            job = replace(job, target=steps.with_installers(job.target))
        if job.prepare is not None:
            own.append(steps.prepare_step(job, job.prepare, self._root))
        return replace(job, prelude=steps.prelude(own))

    async def ensure(self, job: Job, run_job: RunJob, only: Only | None = None) -> "TestResult | None":
        """Run the steps of a resolved job, each once however many ask. Returns the result of one that failed."""
        own = self._steps.get(job.name, [])
        if own and isinstance(job.target, KubernetesTarget) and not job.target.data_dir:
            if only:
                raise UsageError(
                    f"target {job.target_name!r} has no `data_dir`, so nothing outlasts a pod, and each test "
                    "installs and prepares in its own. Give it one to do that ahead."
                )
            return None
        for count, step in enumerate(own, 1):
            if only == "install" and step.kind == "prepare":
                break
            if failure := await self._once(job, own[:count], run_job):
                return failure
        return None

    def lacks(self, job: Job, only: Only) -> bool:
        """Whether `ensure` would have anything to do or to say for this job, which is not yet resolved."""
        job = self.resolve(job)
        steps = [step for step in self._steps.get(job.name, ()) if only == "prepare" or step.kind == only]
        return self._has_unfit_lock or not all(self._is_there(job, step) for step in steps)

    async def _once(self, test: Job, chain: "list[Step]", run_job: RunJob) -> "TestResult | None":
        from traingate.environments.steps import job_of

        note = self._note(test, chain[-1])
        async with self._turns[note]:
            if note not in self._failures and not self._is_there(test, chain[-1]):
                result = await run_job(self._named_apart(job_of(chain, test)))
                self._failures[note] = None if result.status is Status.PASSED else result
                if result.status is Status.PASSED:
                    self._write(note, result.name)
        return self._failures.get(note)

    def _named_apart(self, job: Job) -> Job:
        """A run files results by name, and one environment may be installed for several targets or images."""
        self._names[job.name] += 1
        count = self._names[job.name]
        return job if count == 1 else replace(job, name=f"{job.name} ({count})")

    def _is_there(self, job: Job, step: "Step") -> bool:
        # Asking a cluster costs a turn in its queue, so there the note is believed. The prelude mends a stale one.
        is_here = isinstance(job.target, LocalTarget | ContainerTarget)
        return self._note(job, step).exists() and (not is_here or step.is_in(cache_folder(job.target, self._root)))

    def _note(self, job: Job, step: "Step") -> Path:
        """The file that says that this checkout has seen the step succeed on the job's target."""
        from traingate.environments.inputs import digest

        place = [job.target.backend, *(getattr(job.target, key, None) for key in _PLACE_KEYS)]
        return self._root / ".traingate" / "provided" / digest(step.key, place)

    def _write(self, note: Path, name: str) -> None:
        from traingate.store.runs import state_dir, write_atomically  # late: it imports NumPy

        with contextlib.suppress(OSError, InfrastructureError):  # a read-only checkout only asks again
            (state_dir(self._root) / note.parent.name).mkdir(exist_ok=True)
            write_atomically(note, f"{name}\n".encode(errors="replace"))

    def _fitting_lock(self, inputs: "Inputs") -> "Lock":
        from traingate.environments import locks

        old = locks.read_lock(inputs)
        if old and old.is_untouched(inputs):
            return old
        self._has_unfit_lock = True
        if self._dry_run:
            return old or locks.Lock("")
        try:
            new = locks.resolve(inputs, old)
        except locks.ConflictError as conflict:
            raise UsageError(str(conflict)) from None
        if old is None:
            locks.write_lock(inputs, new)
            self.notes.append(f"{inputs.lock} did not exist, so it was pinned now. Commit it.")
        elif difference := locks.difference(inputs, old, new):
            raise UsageError(
                f"{inputs.lock} no longer fits its inputs. Run `traingate pin --arch {inputs.arch}`.\n{difference}"
            )
        return old or new


def is_provided(options: RunOptions, only: Only) -> bool:
    """Whether there is nothing to do, found out without importing what runs jobs. False where in any doubt."""
    from traingate.runner.architectures import Architectures
    from traingate.store.settings import remembered
    from traingate.suite import Placement, Selection, find_suite, load_suite

    suite, architectures = load_suite(find_suite(options.file)), Architectures(options.arch)
    target, settings = remembered(suite.root)
    jobs = suite.plan(
        Selection(names=tuple(options.names), marks=options.marks, exclude=tuple(options.exclude)),
        Placement(target=options.target, remembered=target, remembered_settings=settings, arch_of=architectures.of),
        os.environ,
    ).jobs
    provisioner = Provisioner(suite.root, dry_run=True)
    return bool(jobs) and not architectures.error and not any(provisioner.lacks(job, only) for job in jobs)
