"""Runs that another process started: wait for one, cancel one, or end the jobs that nobody watches."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec.structs import replace

from traingate.backends.base import open_backend
from traingate.model.errors import UsageError
from traingate.model.launch import Launch, Workspace
from traingate.model.progress import Observer
from traingate.model.result import EXIT_CODES
from traingate.model.verdict import Status
from traingate.runner.context import Backends, RunContext
from traingate.runner.git_facts import code_id, commit_of, project_id
from traingate.runner.interrupts import noting_signals
from traingate.runner.masking import Masker
from traingate.runner.provision import Provisioner
from traingate.runner.run import Finished, conduct, run_to_end
from traingate.runner.scheduler import slots_of
from traingate.store.journal import Journal, JournalEntry, Schedule
from traingate.store.runs import RunFolder, new_run_id, runs_of
from traingate.suite import Suite

Watching = Callable[[Sequence[str]], AbstractContextManager[Observer]]


def pick_up(folder: RunFolder, watching: Watching, *, cancel: bool = False) -> Finished:
    """Finish the run. While another process watches it, that one does the work, and this one waits for it."""
    journal = Journal(folder)
    if folder.is_watched() or _has_work(folder, journal):
        if cancel:
            folder.request_cancel()
        with folder.watched():
            if _has_work(folder, journal):
                return _take_over(folder, journal, watching)
    result = folder.read_result()
    if result.status is Status.CANCELLED:
        result = replace(result, exit_code=EXIT_CODES[Status.CANCELLED])  # the signal was another process's
    return Finished(result, folder)


def left_provisioning(root: Path) -> RunFolder | None:
    """An `install` or a `prepare` that has not ended, if it is the latest thing that this checkout started."""
    latest = max((*runs_of(root), *runs_of(root, listed=False)), key=lambda run: run.id, default=None)
    journal = latest and Journal(latest)
    return latest if journal and journal.has_schedule() and journal.schedule().only and journal.unfinished() else None


def cancel_orphans(suite: Suite, target: str, settings: Sequence[str] = ()) -> list[str]:
    workspace = Workspace(new_run_id(), suite.name, project_id(suite.root, suite.name), suite.root)
    backend = open_backend(suite.target(target, settings), workspace)

    async def sweep() -> list[str]:
        try:
            return await backend.cancel_orphans()
        finally:
            await backend.close(finished=False)

    return run_to_end(sweep())


def _take_over(folder: RunFolder, journal: Journal, watching: Watching) -> Finished:
    schedule = journal.schedule()
    if schedule.against:
        folder.request_cancel()  # the other commit's checkout went with the process that made it
    labels = [slot.label for slot in slots_of(schedule.jobs, schedule.repeat)] + [t.label for t in schedule.settled]
    with noting_signals() as signals, watching(labels) as observer:
        run = _context(folder, journal, schedule, observer)
        return conduct(run, Provisioner(run.root), signals)


def _has_work(folder: RunFolder, journal: Journal) -> bool:
    if not journal.has_schedule():  # made by `check` or `report`
        return False
    if not folder.has_result() or folder.read_result().is_running:
        return True
    return bool(journal.unfinished())


def _context(folder: RunFolder, journal: Journal, schedule: Schedule, observer: Observer) -> RunContext:
    root = Path(schedule.root) if Path(schedule.root).is_dir() else journal.kept_files
    secrets = {name: os.environ[name] for name in schedule.secrets if os.environ.get(name)}
    workspace = Workspace(folder.id, schedule.name, schedule.project, root, secrets, schedule.detach)
    given = run_to_end(_secrets_given(journal.unfinished(), workspace))
    workspace = Workspace(folder.id, schedule.name, schedule.project, root, given | secrets, schedule.detach)
    if not folder.cancel_requested():
        _require_secrets(schedule, journal, workspace)
    masker = Masker([*secrets.values(), *given.values()])
    changed = root == journal.kept_files or schedule.code not in ("", code_id(root, *commit_of(root)))
    return RunContext(schedule, folder, Backends(workspace), masker, observer, code_changed=changed)


async def _secrets_given(entries: Sequence[JournalEntry], workspace: Workspace) -> dict[str, str]:
    """What the jobs themselves were given: a CI token of this step is not the one of the step that submitted them."""
    backends = Backends(workspace)
    given: dict[str, str] = {}
    try:
        for entry in entries:
            if not set(entry.job.secrets) <= set(given):
                launch = Launch(entry.launch_id, entry.job, workspace.root, workspace.root, entry.scratch)
                given |= await backends.of(entry.job).recall_secrets(launch)
    finally:
        for backend in backends.opened.values():
            await backend.close(finished=False)
    return given


def _require_secrets(schedule: Schedule, journal: Journal, workspace: Workspace) -> None:
    for slot in slots_of(schedule.jobs, schedule.repeat):
        unset = [name for name in slot.job.secrets if name not in workspace.secrets]
        if unset and not journal.result(slot.label):
            raise UsageError(
                f"{slot.job.name} has the secret {unset[0]}, which must be set here too, so that its log can be "
                "masked. Export it and wait again, or end the run with `traingate cancel`."
            )
