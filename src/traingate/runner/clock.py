"""One attempt's time: how long it queued and ran, and which of its limits has passed."""

import time

from traingate.model.causes import Cause
from traingate.model.job import Job
from traingate.model.outcome import Outcome, Stop
from traingate.model.units import duration_text
from traingate.runner.marks import over_time

# A job that is picked up late may have ended long ago. Its old log and its end get this long to arrive.
_CATCH_UP_S = 15.0


class Clock:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._submitted = time.monotonic()
        self._deadline = float("inf")
        self._ended: float | None = None
        self._quiet_since: float | None = None  # None until `setup` is done
        self._observed = False
        self._connected = True
        self.started: float | None = None

    def start(self, ago_s: float = 0.0) -> None:
        if self.started is None:
            now = time.monotonic()
            self.started = now - ago_s
            self._deadline = max(self.started + self._job.timeout, now + min(ago_s, _CATCH_UP_S))

    def begin_test(self) -> None:
        self._quiet_since = time.monotonic()

    def observe(self) -> None:
        self._observed = True
        self._quiet_since = time.monotonic()

    def connect(self, up: bool) -> None:
        self._connected = up
        if up:
            now = time.monotonic()
            self._deadline = max(self._deadline, now + _CATCH_UP_S)
            self._quiet_since = None if self._quiet_since is None else now

    def end(self) -> None:
        self._ended = self._ended or time.monotonic()

    @property
    def queued_s(self) -> float:
        return max(0.0, (self._now() if self.started is None else self.started) - self._submitted)

    @property
    def ran_s(self) -> float:
        return 0.0 if self.started is None else self._now() - self.started

    def passed_limit(self, waiting_for: str, step: int | None) -> Outcome | None:
        job, now = self._job, time.monotonic()
        if not self._connected:
            return None
        if self.started is None:
            if self.queued_s <= job.queue_timeout:
                return None
            why = f": {waiting_for}" if waiting_for else ""
            return _limit(Cause.QUEUE_TIMEOUT, "not started within its queue_timeout of {}", job.queue_timeout, why)
        if now > self._deadline:
            return over_time(job)
        quiet_s = 0.0 if self._quiet_since is None else now - self._quiet_since
        if not self._observed and job.startup_timeout and quiet_s > job.startup_timeout:
            return _limit(Cause.STALL, "no first observation within its startup_timeout of {}", job.startup_timeout)
        if self._observed and job.stall_timeout and quiet_s > job.stall_timeout:
            where = "" if step is None else f" after step {step}"
            return _limit(Cause.STALL, "stalled: no new observation for {}", job.stall_timeout, where)
        return None

    def _now(self) -> float:
        return self._ended or time.monotonic()


def _limit(cause: Cause, sentence: str, seconds: float, ending: str = "") -> Outcome:
    return Outcome(stop=Stop.LIMIT, cause=cause, detail=sentence.format(duration_text(seconds)) + ending)
