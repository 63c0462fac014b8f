"""What a run says about its tests while they run."""

from dataclasses import dataclass
from typing import Literal, Protocol

from traingate.model.result import TestResult


@dataclass(frozen=True)
class Progress:
    label: str
    state: Literal["waiting", "queued", "running", "stopping", "retrying"]
    detail: str = ""  # why it waits, is being stopped or is retried
    attempt: int = 1
    started: float | None = None  # on `time.monotonic`'s clock
    step: int | None = None
    observations: int = 0
    done: float | None = None  # 0 to 1, where `steps`, `stop_after` or `overfit` says how far it will go
    losses: tuple[float, ...] = ()  # a few dozen, spread over the run and ending with the latest
    step_time: float | None = None


class Observer(Protocol):
    """Called on the run's own thread, and only when something changed. Secrets are already masked."""

    def progressed(self, progress: Progress) -> None: ...

    def printed(self, label: str, lines: bytes) -> None:
        """Lines of a job's log as they arrive. An overlong line comes in pieces."""

    def finished(self, result: TestResult) -> None: ...

    def noted(self, message: str) -> None:
        """Something about the run as a whole."""


class Unobserved:
    """The observer of a run that nobody watches."""

    def progressed(self, progress: Progress) -> None:
        pass

    def printed(self, label: str, lines: bytes) -> None:
        pass

    def finished(self, result: TestResult) -> None:
        pass

    def noted(self, message: str) -> None:
        pass
