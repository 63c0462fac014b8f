"""The contract that every backend keeps."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from traingate.model.hardware import Probe
from traingate.model.launch import Event, Launch, Workspace
from traingate.model.target import BaseTarget

TargetT = TypeVar("TargetT", bound=BaseTarget)


class Backend(ABC, Generic[TargetT]):
    """Runs the jobs of one run on one target. It connects on first use, and raises only `TraingateError`s.

    Any coroutine here may be cancelled. The runner then still calls `stop`, `collect` and `close`.
    """

    on_this_machine: ClassVar[bool] = False  # its devices are leased here, and its output folder is read live
    outlives_runner: ClassVar[bool] = False  # `--detach` and `wait` work
    keeps_tree: ClassVar[bool] = False  # a run's later jobs get the copy of the tree that its first one got

    def __init__(self, target: TargetT, workspace: Workspace) -> None:
        self.target = target
        self.workspace = workspace

    @abstractmethod
    def plan(self, launch: Launch) -> str:
        """The script or manifest that `submit` would send, with no secret in it.

        Pure. It is called for every job before any starts, and raises `UsageError` for what the target can't do.
        """

    @abstractmethod
    async def submit(self, launch: Launch) -> None:
        """Start or queue the job, unless one with this id exists."""

    @abstractmethod
    def follow(self, launch: Launch) -> AsyncIterator[Event]:
        """The job's whole story from its first byte, even if another process submitted it, up to `Ended`."""

    @abstractmethod
    async def stop(self, launch: Launch, *, stacks: bool = False) -> None:
        """End the job within 3 s; harmless if it has ended or never existed. `follow` goes on to `Ended`.

        With `stacks`, first send SIGUSR2 to the launch script, where that can be done, and give it half a second.
        """

    @abstractmethod
    async def collect(self, launch: Launch) -> None:
        """Bring the output back to `launch.output`, and remove all else that the job left on the target."""

    @abstractmethod
    async def close(self, *, finished: bool) -> None:
        """Disconnect. If `finished`, no job of the run is left to pick up, so remove the run's own files too."""

    async def recall_secrets(self, launch: Launch) -> Mapping[str, str]:
        """The secrets that a submitted job was given, so that a `wait` without them can still mask its log."""
        return {}

    async def cancel_orphans(self) -> list[str]:
        """End this user's jobs of this project whose runner is gone, never a detached one. Return their names."""
        return []

    async def examine(self) -> list[Probe]:
        """Try all that this target needs, for `doctor`. Report every problem and raise none."""
        return []


def open_backend(target: BaseTarget, workspace: Workspace) -> Backend[Any]:
    """Each backend is the package that `backend:` names, imported only when a job needs it."""
    backend: type[Backend[Any]] = importlib.import_module(f"traingate.backends.{target.backend}").BACKEND
    return backend(target, workspace)
