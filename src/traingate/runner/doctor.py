"""`doctor`: try all that a suite and its targets need, and go on after each problem."""

import asyncio
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from traingate.devices import discover
from traingate.model.errors import InfrastructureError, TraingateError, UsageError
from traingate.model.hardware import Inventory, Probe
from traingate.model.job import Job
from traingate.model.launch import Workspace
from traingate.model.target import ContainerTarget, LocalTarget
from traingate.model.units import Arch
from traingate.runner.architectures import Architectures
from traingate.runner.context import Backends
from traingate.runner.git_facts import project_id
from traingate.runner.masking import Masker
from traingate.runner.options import RunOptions
from traingate.runner.planning import plan_run
from traingate.runner.prerequisites import prerequisites_of, probe
from traingate.store.runs import new_run_id
from traingate.store.settings import remembered
from traingate.suite import Placement, Selection, Suite

_LEAST_FREE_GIB = 1
_PATIENCE_S = 180.0


def examine(suite: Suite | None, target: str | None, arch: Arch | None) -> tuple[Inventory, list[Probe]]:
    """This machine's devices, and every probe. Without a suite, only this machine is looked at."""
    if suite is None:
        inventory, found = _machine(arch, None, needed=True)
        absent = Probe("suite", "skipped", "there is no traingate.yaml here or above; `traingate init` writes one")
        return inventory, [absent, found, _disk(Path.cwd())]
    used, settings = remembered(suite.root)
    placement = Placement(target=target, remembered=used, remembered_settings=settings, arch_of=Architectures(arch).of)
    if target and target not in suite.contents.targets:
        suite.target(target)  # raises, with the nearest name
    jobs, probes = _jobs(suite, placement)
    places = list(jobs)
    if not any(job.target_name == (target or used or "local") for job in jobs) and (target or used or not jobs):
        probes += _add_target(places, suite, target or used or "local", placement)
    here = [job for job in places if isinstance(job.target, LocalTarget | ContainerTarget)]
    given = next((job.target.devices for job in here if isinstance(job.target, LocalTarget)), None)
    wanted = arch or next((job.target.arch for job in here if job.target.arch), None)
    inventory, found = _machine(wanted if here else None, given, needed=bool(here))
    probes += [found, *prerequisites_of(jobs, suite.root, devices_known=found.status != "failed"), _disk(suite.root)]
    probes += _refusals(suite, jobs, target, arch, probes)
    secrets = {name: os.environ[name] for name in suite.contents.secrets if os.environ.get(name)}
    probes += asyncio.run(_targets(suite, places, secrets))
    masker = Masker(secrets.values())
    return inventory, [masker.struct(each) for each in dict.fromkeys(probes)]


def _jobs(suite: Suite, placement: Placement) -> tuple[list[Job], list[Probe]]:
    """Every test that can be planned, and why the others can't."""
    with suppress(UsageError):
        planned = suite.plan(Selection(), placement, os.environ).jobs
        total = len(suite.contents.ordered)
        return list(planned), [Probe("suite", "passed", f"{len(planned)} of its {total} tests would run")]
    jobs: dict[str, Job] = {}
    problems = []
    for entry in suite.contents.ordered:
        try:
            jobs |= {job.name: job for job in suite.plan(Selection(names=(entry.name,)), placement, os.environ).jobs}
        except UsageError as error:
            problems.append(Probe("suite", "failed", str(error)))
    return list(jobs.values()), problems


def _add_target(places: list[Job], suite: Suite, name: str, placement: Placement) -> list[Probe]:
    """A target that was asked about is examined even where no test would run on it."""
    settings = placement.remembered_settings if name == placement.remembered else ()
    try:
        places.append(Job(name=name, target_name=name, target=suite.target(name, settings, placement)))
    except UsageError as error:
        return [Probe("suite", "failed", str(error))]
    return []


def _machine(arch: Arch | None, count: int | None, *, needed: bool) -> tuple[Inventory, Probe]:
    try:
        inventory = discover(arch, count)
    except InfrastructureError as error:
        return Inventory(arch or "cpu"), Probe("devices", "failed" if needed else "skipped", str(error))
    models = ", ".join(f"{n} x {name}" for name, n in Counter(device.name for device in inventory.devices).items())
    driver = f", driver {inventory.driver}" if inventory.driver else ""
    said = f"this machine is {inventory.arch}: {models or 'no accelerator'}{driver}"
    return inventory, Probe("devices", "passed", said)


def _disk(root: Path) -> Probe:
    folder = root / ".traingate" if (root / ".traingate").exists() else root
    try:
        tempfile.TemporaryFile(dir=folder).close()
        free = shutil.disk_usage(folder).free / 2**30
    except OSError as error:
        return Probe("disk", "failed", f"can't write in {folder}: {error.strerror}. Make it writable for this user.")
    if free < _LEAST_FREE_GIB:
        return Probe("disk", "failed", f"{folder} has {free:.2f} GiB free. Free some: see `traingate prune`.")
    return Probe("disk", "passed", f"{free:.0f} GiB free in {folder}")


def _refusals(
    suite: Suite, jobs: Sequence[Job], target: str | None, arch: Arch | None, known: Sequence[Probe]
) -> Iterator[Probe]:
    """What `run` would refuse or call an error before starting anything, and has not been said yet."""

    def planning(*names: str) -> Callable[[], str]:
        def attempt() -> str:
            plan = plan_run(RunOptions(names=names, file=suite.path, target=target, arch=arch), dry_run=True)
            errors = [f"{test.name}: {test.reason}" for test in plan.settled if test.status == "error"]
            if errors and not any(old.name == "devices" and old.status == "failed" for old in known):
                raise UsageError("\n".join(errors))
            return "nothing else would be refused"

        return attempt

    whole = probe("plan", planning())
    attempts = [whole] if whole.status == "passed" else [whole, *(probe("plan", planning(job.name)) for job in jobs)]
    said = {old.message for old in known}
    yield from (new for new in attempts if new.status == whole.status and new.message not in said)


async def _targets(suite: Suite, jobs: Sequence[Job], secrets: Mapping[str, str]) -> list[Probe]:
    backends = Backends(Workspace(new_run_id(), suite.name, project_id(suite.root, suite.name), suite.root, secrets))

    async def one(job: Job) -> list[Probe]:
        backend = backends.of(job)
        try:
            found = await asyncio.wait_for(backend.examine(), _PATIENCE_S)
        except TimeoutError:
            found = [Probe("target", "failed", f"it gave no answer in {_PATIENCE_S:g}s. Check that it is up.")]
        except TraingateError as error:
            found = [Probe("target", "failed", str(error))]
        with suppress(TraingateError, TimeoutError):
            await asyncio.wait_for(backend.close(finished=True), _PATIENCE_S)
        prefix = "" if job.target_name == "local" else f"{job.target_name}: "
        return [Probe(prefix + each.name, each.status, each.message) for each in found]

    distinct = {id(backends.of(job)): job for job in jobs}
    return [each for found in await asyncio.gather(*map(one, distinct.values())) for each in found]
