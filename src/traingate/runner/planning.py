"""From what was asked to a plan that can run. Whatever is wrong with it is raised here, before anything starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from traingate import judge
from traingate.model.ci import in_ci
from traingate.model.errors import InfrastructureError, UsageError
from traingate.model.job import Job
from traingate.model.launch import Launch, Workspace
from traingate.model.result import TestResult
from traingate.model.target import KubernetesTarget, SlurmTarget
from traingate.model.units import Arch
from traingate.model.verdict import Status
from traingate.runner.architectures import Architectures
from traingate.runner.context import Backends
from traingate.runner.leases import Lease, preview
from traingate.runner.masking import SHORTEST_SECRET, Masker
from traingate.runner.options import RunOptions
from traingate.runner.provision import Provisioner
from traingate.runner.scratch import ScratchGroups
from traingate.runner.trial import launch_id
from traingate.store.artifacts import check_destination
from traingate.store.baselines import files_of, read_baseline
from traingate.store.runs import new_run_id
from traingate.store.settings import remembered
from traingate.suite import Decision, Placement, Plan, Selection, Suite, command_suite, find_suite, load_suite

_NO_ACCELERATOR = (
    "it needs an accelerator, and this CI runner has only a CPU. If that is intended, say so with --arch cpu"
)
_NO_ARCH = "it needs an accelerator, and its cluster's target doesn't say which it has. Give the target an `arch`"


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    options: RunOptions
    name: str
    root: Path
    jobs: tuple[Job, ...]
    settled: tuple[TestResult, ...]  # tests that were asked for and can't run
    no_tests_called_for: str | None
    notes: tuple[str, ...]
    provisioner: Provisioner
    secrets: Mapping[str, str] = field(repr=False)  # what the jobs are given
    masked: Mapping[str, str] = field(repr=False)  # those, and the suite's other secrets, which a local job inherits


def decide(options: RunOptions) -> Plan:
    """Which tests would run, and why the others would not."""
    suite, architectures = _suite(options), Architectures(options.arch)
    plan = suite.explain(*_request(suite, options, architectures), os.environ)
    if architectures.error:
        raise architectures.error
    return plan


def plan_run(options: RunOptions, *, dry_run: bool = False) -> RunPlan:
    suite, architectures = _suite(options), Architectures(options.arch)
    plan = suite.plan(*_request(suite, options, architectures), os.environ)
    secrets = {} if dry_run else plan.secrets(os.environ)
    for name, value in secrets.items():
        if len(value) < SHORTEST_SECRET:
            raise UsageError(
                f"The secret {name} is too short to be masked safely. If it is no secret, pass it in `env`."
            )

    settled = dict(_unrunnable(plan, architectures, options))
    provisioner = Provisioner(suite.root, dry_run=dry_run)
    jobs = []
    for job in plan.jobs:
        if blocker := next((need for need in job.needs if need in settled), None):
            settled.setdefault(job.name, _skipped(job.name, f"needs {blocker}, which did not pass", options))
        if job.name not in settled:
            _refuse_guessed_lock(job, architectures)
            jobs.append(provisioner.resolve(_completed(job, options.arch)))
    run = RunPlan(
        options=options,
        name=suite.name,
        root=suite.root,
        jobs=tuple(jobs),
        settled=tuple(settled.values()),
        no_tests_called_for=plan.no_tests_called_for,
        notes=(*plan.notes, *provisioner.notes),
        provisioner=provisioner,
        secrets=secrets,
        masked={name: os.environ[name] for name in suite.contents.secrets if os.environ.get(name)} | secrets,
    )
    _refuse_what_cannot_work(run)
    for job in jobs:
        if job.target.artifacts and not dry_run:
            check_destination(job.target.artifacts)
    return run


def scripts_of(plan: RunPlan) -> Iterator[tuple[Job, str]]:
    """What each job's backend would submit."""
    backends, masker = _unconnected(plan), Masker(plan.masked.values())
    for launch in _launches(plan, backends):
        yield launch.job, masker.text(backends.of(launch.job).plan(launch))


def _completed(job: Job, arch: Arch | None) -> Job:
    job = replace(job, env=job.env | judge.job_env(job))
    if isinstance(job.target, SlurmTarget | KubernetesTarget):
        job = replace(job, target=replace(job.target, arch=arch or job.target.arch))
        if job.target.arch == "cpu":
            return preview(job).job  # virtual devices, as on this machine
    return job


def _suite(options: RunOptions) -> Suite:
    if options.command:
        if options.names or options.marks or options.event:
            raise UsageError("A command after `--` is the only test, so it takes no selection. Leave out one of them.")
        elsewhere = options.target not in (None, "local")
        return command_suite(options.command, options.overrides, find_suite(options.file) if elsewhere else None)
    return load_suite(find_suite(options.file), options.overrides)


def _request(suite: Suite, options: RunOptions, architectures: Architectures) -> tuple[Selection, Placement]:
    if options.command:
        return Selection(), Placement(target=options.target, arch_of=architectures.of)
    event = options.event(suite.root) if options.event else None
    target, settings = remembered(suite.root)
    return (
        Selection(names=tuple(options.names), marks=options.marks, exclude=tuple(options.exclude), event=event),
        Placement(target=options.target, remembered=target, remembered_settings=settings, arch_of=architectures.of),
    )


def _unrunnable(plan: Plan, architectures: Architectures, options: RunOptions) -> Iterator[tuple[str, TestResult]]:
    jobs = {job.name: job for job in plan.jobs}
    for decision in plan.decisions:
        job = jobs.get(decision.name)
        if not job and not decision.wrong_arch:
            continue
        # A runner whose accelerator has vanished must not pass as a CPU machine.
        if (not job or architectures.is_discovered(job.target)) and (reason := _machine_fault(decision, architectures)):
            yield decision.name, TestResult(name=decision.name, status=Status.ERROR, reason=reason)
        elif not job:
            yield decision.name, _skipped(decision.name, decision.reason, options)


def _machine_fault(decision: Decision, architectures: Architectures) -> str:
    if architectures.error:
        return str(architectures.error)
    if architectures.broken_tool and decision.wrong_arch and decision.needs_accelerator:
        return str(architectures.broken_tool)
    if not (in_ci() and decision.needs_accelerator):
        return ""
    if architectures.only_cpu_found:
        return _NO_ACCELERATOR
    return _NO_ARCH if architectures.cpu_assumed and decision.wrong_arch else ""


def _refuse_guessed_lock(job: Job, architectures: Architectures) -> None:
    """The CPU's packages would train, on the CPU, beside the GPUs that the job was given."""
    by_arch = job.environment and (job.environment.constraints or job.environment.index)
    if by_arch and job.devices and architectures.is_assumed(job.target):
        raise UsageError(
            f"{job.name} asks for devices, and its environment {job.environment_name!r} differs by architecture, but "
            f"the target {job.target_name!r} doesn't say which it has. Give the target an `arch`, or pass --arch."
        )


def _skipped(name: str, reason: str, options: RunOptions) -> TestResult:
    if options.no_skips:
        return TestResult(name=name, status=Status.ERROR, reason=f"{reason} (--no-skips)")
    return TestResult(name=name, status=Status.SKIPPED, reason=reason)


def _refuse_what_cannot_work(plan: RunPlan) -> None:
    backends = _unconnected(plan)
    for launch in _launches(plan, backends):
        backends.of(launch.job).plan(launch)
    for job in plan.jobs:
        if job.checks.baseline is not False and not plan.options.against and not plan.options.only:
            for path in files_of(job, plan.root):
                read_baseline(path)
    if plan.options.detach:
        _refuse_detach(plan.jobs, plan.options, backends)


def _refuse_detach(jobs: Sequence[Job], options: RunOptions, backends: Backends) -> None:
    if options.against:
        raise UsageError("--against decides what to run next from what it sees, so it can't be used with --detach.")
    for job in jobs:
        if not backends.of(job).outlives_runner:
            why = f"its target {job.target_name!r} ({job.target.backend}) ends its jobs when traingate ends"
        elif job.needs:
            why = f"it `needs` {job.needs[0]}, and nothing would be left to start it"
        elif job.stop_after:
            why = "nothing would be left to stop it at `stop_after`"
        else:
            continue
        raise UsageError(f"{job.name} can't run with --detach: {why}. Leave out --detach, or the test.")


def _unconnected(plan: RunPlan) -> Backends:
    """Backends that only plan."""
    return Backends(Workspace(new_run_id(), plan.name, "0" * 12, plan.root, plan.secrets, plan.options.detach))


def _launches(plan: RunPlan, backends: Backends) -> Iterator[Launch]:
    scratch = ScratchGroups(plan.jobs)
    for job in plan.jobs:
        lease = Lease(job)
        if backends.of(job).on_this_machine:
            with suppress(InfrastructureError):  # too few devices is that test's error, when its turn comes
                lease = preview(job)
        output = backends.workspace.state / "runs" / "ID" / "output"
        key, shared = scratch.key(job, 1), scratch.is_shared(job)
        yield Launch(
            launch_id(job.name), lease.job, plan.root, output, key, shares_scratch=shared, devices=lease.devices
        )
