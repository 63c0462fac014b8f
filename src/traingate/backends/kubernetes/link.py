"""Follows one pod to its end: live through `kubectl exec`, or afterwards from its keeper's log."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from traingate.backends import tools
from traingate.backends.kubernetes.frames import BrokenStreamError, Delivery, Parcel
from traingate.backends.kubernetes.kubectl import Kubectl, failure
from traingate.backends.kubernetes.layout import KEEPER, POD_SCRIPT
from traingate.backends.kubernetes.states import JobState, Pod
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError

_QUIET_S = 3
_DELETED_S = 60  # a pod on a dead node is "terminating" for ever


@dataclass
class Link:
    kubectl: Kubectl
    pod: Pod
    delivery: Delivery
    look: Callable[[float], Awaitable[JobState]]  # a fresh state, within so many seconds
    on_reach: Callable[[str | None], Awaitable[None]]  # None while the pod can be read, else why not; may give up
    ended: asyncio.Event = field(default_factory=asyncio.Event)  # its test no longer runs
    _order: bytes = b""
    _process: asyncio.subprocess.Process | None = None

    def order(self, word: str) -> None:
        """Tell the pod `stop` or `stacks`, now or as soon as it is reached."""
        if not self._order:
            self._order = f"{word}\n".encode()
            self._say(self._order)

    def _say(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line)

    async def follow(self) -> None:
        """Return when the pod has handed everything over, or never will."""
        failures, last_kept = 0, time.monotonic()
        while True:
            if self.pod.gone or time.monotonic() - last_kept > _DELETED_S:
                break
            before = self.delivery.offset
            try:
                if await self._attempt():
                    break
            except InfrastructureError as error:
                if error.cause is Cause.AUTH and failures > 2:  # a token may just have expired
                    raise
                await self.on_reach(str(error))
            last_kept = last_kept if self.pod.deleted else time.monotonic()
            failures = 0 if self.delivery.offset > before else failures + 1
            await self.refresh(min(5, 0.5 * failures))
        self.ended.set()
        await self.on_reach(None)

    async def refresh(self, within: float = 0) -> None:
        self.pod = (await self.look(within)).pod(self.pod.name) or self.pod

    async def _attempt(self) -> bool:
        if self.pod.state(KEEPER, "terminated") or self.pod.finished:
            self.ended.set()
            await self._read_parcel()
        elif self.pod.state(KEEPER, "running"):
            await self._stream()
        else:  # it has not started: there is something to wait for only while the job goes on
            return bool(self._order or self.pod.deleted or self.pod.cannot_start())
        return True

    async def _read_parcel(self) -> None:
        try:
            log = await self.kubectl.run("logs", self.pod.name, f"--container={KEEPER}", timeout=120)
        except InfrastructureError as error:
            if error.cause is None:  # the cluster answered that there is no such log
                return
            raise
        await self.on_reach(None)
        with contextlib.suppress(BrokenStreamError):
            async for _ in self.delivery.read(Parcel(log)):
                pass

    async def _stream(self) -> None:
        command = ["exec", "--stdin", self.pod.name, f"--container={KEEPER}", "--", *POD_SCRIPT, "stream"]
        argv = [*self.kubectl.argv, *command, str(self.delivery.offset)]
        self._process = process = await tools.spawn(argv, stdin=asyncio.subprocess.PIPE)
        assert process.stdout
        assert process.stderr
        complaint = asyncio.create_task(process.stderr.read())
        listener = asyncio.create_task(self._notice_silence())
        try:
            self._say(self._order)
            async for kind in self.delivery.read(process.stdout):
                await self.on_reach(None)
                if kind == "end":
                    self.ended.set()
                    # A pod that is being deleted goes as soon as we are done, and takes the reason along.
                    if self.delivery.record and self.delivery.record.why == "terminated":
                        await self.refresh()
            self._say(b"done\n")
            await asyncio.wait([complaint], timeout=5)
        except BrokenStreamError:
            await asyncio.wait([complaint], timeout=1)
            said = complaint.result().decode(errors="replace") if complaint.done() else ""
            raise failure(said or "the connection to the pod broke") from None
        finally:
            self._process = None
            complaint.cancel()
            listener.cancel()
            await asyncio.gather(complaint, listener, return_exceptions=True)
            await tools.kill(process)

    async def _notice_silence(self) -> None:
        """A network that drops packets breaks no connection for a long time, and must not pass for a stalled job."""
        self.delivery.heard = time.monotonic()
        while True:
            await asyncio.sleep(1)
            if time.monotonic() - self.delivery.heard > _QUIET_S:
                await self.on_reach(f"No word from pod {self.pod.name}.")
