"""What all tests of one live run share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from traingate.backends.base import Backend, open_backend
from traingate.model.job import Job
from traingate.model.launch import Workspace
from traingate.model.progress import Observer
from traingate.model.result import TestResult
from traingate.model.verdict import Status
from traingate.runner.masking import Masker
from traingate.store.journal import Journal, Schedule
from traingate.store.runs import RunFolder


class Backends:
    """One backend for each target, so that its jobs share a connection and a poll."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.opened: dict[bytes, Backend[Any]] = {}

    def of(self, job: Job) -> Backend[Any]:
        key = msgspec.json.encode(job.target)
        if key not in self.opened:
            self.opened[key] = open_backend(job.target, self.workspace)
        return self.opened[key]


@dataclass
class RunContext:
    schedule: Schedule
    folder: RunFolder
    backends: Backends
    masker: Masker
    observer: Observer
    submit_only: bool = False  # `--detach`, as opposed to the `wait` that follows it
    code_changed: bool = False  # the checkout is gone, or is not what the run began with
    left_behind: set[str] = field(default_factory=set)  # tests whose jobs could not be stopped
    journal: Journal = field(init=False)

    def __post_init__(self) -> None:
        self.journal = Journal(self.folder)

    def settle(self, label: str, result: TestResult) -> None:
        """Save a test's result, unless its job may still run: `wait` and `cancel` find only tests that have none."""
        if result.status is not Status.RUNNING and label not in self.left_behind:
            self.journal.save_result(label, self.masker.struct(result))

    @property
    def root(self) -> Path:
        return self.backends.workspace.root
