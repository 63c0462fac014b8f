"""See that a test's environment and data are on its target before it starts."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec.structs import replace

from traingate.model.errors import InfrastructureError, UsageError
from traingate.model.job import Job
from traingate.model.result import TestResult
from traingate.model.target import KubernetesTarget, LocalTarget
from traingate.model.verdict import Status
from traingate.store.runs import state_dir, write_atomically

if TYPE_CHECKING:
    from traingate.environments.inputs import Inputs
    from traingate.environments.locks import Lock
    from traingate.environments.steps import Step

RunJob = Callable[[Job], Awaitable[TestResult]]
Only = Literal["install", "prepare"]

# The keys of a target that decide which disk its cache is on.
_PLACE_KEYS = ("backend", "data_dir", "host", "ssh_config", "workdir", "context", "namespace")


class Provisioner:
    def __init__(self, root: Path, *, dry_run: bool = False) -> None:
        self.notes: list[str] = []  # for the user, once every job is resolved
        self._root = root
        self._dry_run = dry_run
        self._locks: dict[str, Lock] = {}
        self._steps: dict[str, list[Step]] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._outcomes: dict[str, TestResult | None] = {}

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
            own.append(steps.install_step(job, inputs, self._locks[inputs.lock]))
            job = replace(job, target=steps.with_uv(job.target))
        if job.prepare is not None:
            own.append(steps.prepare_step(job, job.prepare, self._root))
        return replace(job, prelude=steps.prelude(own))

    async def ensure(self, job: Job, run_job: RunJob, only: Only | None = None) -> TestResult | None:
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

    async def _once(self, test: Job, chain: "list[Step]", run_job: RunJob) -> TestResult | None:
        from traingate.environments.inputs import digest
        from traingate.environments.steps import job_of

        job = job_of(chain, test)
        place = {key: value for key, value in msgspec.to_builtins(job.target).items() if key in _PLACE_KEYS}
        name = digest(chain[-1].key, place)
        async with self._turns[name]:
            if name not in self._outcomes:
                # Asking a cluster costs a turn in its queue. A note that has gone stale is mended by the prelude.
                note = self._root / ".traingate" / "provided" / name
                result = None if note.exists() else await run_job(job)
                failed = result is not None and result.status != Status.PASSED
                self._outcomes[name] = result if failed else None
                if result and not failed and not isinstance(job.target, LocalTarget):
                    self._note(note, job.name)
        return self._outcomes[name]

    def _note(self, path: Path, name: str) -> None:
        with contextlib.suppress(OSError, InfrastructureError):  # a read-only checkout only asks again
            (state_dir(self._root) / path.parent.name).mkdir(exist_ok=True)
            write_atomically(path, f"{name}\n".encode())

    def _fitting_lock(self, inputs: "Inputs") -> "Lock":
        from traingate.environments import locks

        old = locks.read_lock(inputs)
        if (old and old.inputs == inputs.digest()) or self._dry_run:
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
