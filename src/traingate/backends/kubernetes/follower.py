"""Follows one job from the queue to its end, and tells its story as events."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator
from pathlib import Path

from traingate.backends.kubernetes.ending import Node, ending, first_loss
from traingate.backends.kubernetes.frames import Delivery
from traingate.backends.kubernetes.layout import Shape
from traingate.backends.kubernetes.link import Link
from traingate.backends.kubernetes.session import Session
from traingate.backends.kubernetes.states import JobState, Pod
from traingate.backends.limits import RECONNECT
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError
from traingate.model.launch import Connection, Ended, Event, Launch, Output, Queued, Started
from traingate.model.target import KubernetesTarget
from traingate.model.units import duration_text

_EXPLANATION_S = 60  # how long the kubelet may take to say why a container ended
_OBEY_S = 2.5  # how long pods may take to stop before their job is deleted
_API = -1  # stands beside the nodes' numbers, for the API server


class Follower:
    def __init__(self, launch: Launch, target: KubernetesTarget, session: Session) -> None:
        self._launch, self._target, self._session = launch, target, session
        self._poller = session.poller
        self._patience = RECONNECT.seconds()
        self._shape = Shape.of(launch.id, launch.job, target)
        self._events: asyncio.Queue[Event | BaseException] = asyncio.Queue(16)
        self._links: list[Link] = []
        self._outages: dict[int, float] = {}
        self._not_before: float | None = None  # the last moment at which the job was known to wait
        self._is_queued = False
        self.stopped = False
        self.told_all = False
        self.loss: str | None = None

    def just_submitted(self) -> None:
        self._not_before = time.monotonic()

    def archives(self) -> dict[int, Path]:
        """The outputs that have arrived, by node."""
        return {node: path for node in range(self._shape.nodes) if (path := self._archive(node)).exists()}

    def discard_archives(self) -> None:
        for path in self._launch.output.parent.glob(f".pod-{self._launch.id}-*"):
            path.unlink(missing_ok=True)

    def _archive(self, node: int) -> Path:
        """Beside the output folder, so that it is on the same disk, and outlasts a runner that is killed."""
        return self._launch.output.with_name(f".pod-{self._launch.id}-{node}.tar")

    async def state(self) -> JobState:
        return await self._poller.look(self._launch.id, self._shape)

    async def events(self) -> AsyncIterator[Event]:
        self._events = asyncio.Queue(16)
        teller = asyncio.create_task(self._tell())
        try:
            while not isinstance(event := await self._events.get(), Ended):
                if isinstance(event, BaseException):
                    raise event
                yield event
            self.told_all = True
            yield event
        finally:
            teller.cancel()
            await asyncio.wait([teller])
            self._links = []

    async def stop(self, *, stacks: bool) -> None:
        """Ask the pods themselves where they can be reached: to delete the job would take finished pods' logs along."""
        self.stopped = True
        if self.told_all:
            return
        if self._links:
            await self._end_pods("stacks" if stacks else "stop")
        elif self._is_queued or not (await self.state()).over:
            await self._session.delete(self._launch.id)

    async def _end_pods(self, word: str) -> None:
        self._order_all(word)
        try:
            async with asyncio.timeout(_OBEY_S):
                for link in self._links:
                    await link.ended.wait()
        except TimeoutError:
            await self._session.delete(self._launch.id)

    async def _tell(self) -> None:
        try:
            ended = await self._story()
        except Exception as error:  # noqa: BLE001 - it is raised again in the task that reads the events
            await self._events.put(error)
        else:
            await self._events.put(ended)

    async def _story(self) -> Ended:
        state = await self._wait_in_queue()
        if refusal := state.cannot_start():
            return refusal
        pods = state.by_node()
        self._links = links = [self._link(node, pod) for node, pod in sorted(pods.items())]
        if starts := [start for pod in pods.values() if (start := pod.started_at())]:
            await self._events.put(Started(self._age(state, max(starts))))
        await self._follow_pods(links)
        give_up = time.monotonic() + _EXPLANATION_S
        state = self._poller.last(self._launch.id, self._shape)
        while True:
            nodes = [Node(state.pod(link.pod.name) or link.pod, link.delivery) for link in links]
            if self.stopped or time.monotonic() > give_up or all(node.is_explained for node in nodes):
                self.loss = first_loss(nodes, self._target.hold)
                return ending(state, nodes, stopped=self.stopped, hold=self._target.hold)
            state = await self._look(0.5)

    async def _wait_in_queue(self) -> JobState:
        began, reason = time.monotonic(), ""
        state = await self._look(0)
        while state.waiting and not state.cannot_start():
            self._is_queued, self._not_before = True, time.monotonic()
            if reason != (reason := state.why_waiting()):
                await self._events.put(Queued(reason))
            waited = time.monotonic() - began
            # Events are a second call, which a job that starts in the usual few seconds has no need of.
            state = await self._look(min(10, 0.7 + waited / 8), events=waited > (10 if state.pods else 1))
        self._is_queued = False
        return state

    def _age(self, state: JobState, started: float) -> float:
        """The node's clock may differ from ours, so what we saw ourselves bounds it."""
        age = time.time() - started
        if state.over:
            age = min(age, (state.finished_at or time.time()) - started)
        if self._not_before is not None:
            age = min(age, time.monotonic() - self._not_before)
        return max(0.0, age)

    def _link(self, node: int, pod: Pod) -> Link:
        async def on_log(data: bytes) -> None:
            await self._events.put(Output(data, node))

        delivery = Delivery(self._archive(node), on_log)
        return Link(self._session.kubectl, pod, delivery, self._look, functools.partial(self._reach, node))

    async def _follow_pods(self, links: list[Link]) -> None:
        async def end_the_rest_after(link: Link) -> None:
            await link.ended.wait()
            while not link.delivery.record and not followers[links.index(link)].done():
                await asyncio.sleep(0.1)  # a finished pod's record comes after its log
            record = link.delivery.record
            if not record or (record.code != 0 and (record.why != "own" or not self._launch.job.copies)):
                self._order_all("stop")

        followers = [asyncio.create_task(link.follow()) for link in links]
        guards = [asyncio.create_task(end_the_rest_after(link)) for link in links]
        try:
            if len(links) < self._shape.nodes:
                self._order_all("stop")
            await asyncio.gather(*followers)
        finally:
            for task in followers + guards:
                task.cancel()
            await asyncio.gather(*followers, *guards, return_exceptions=True)

    def _order_all(self, word: str) -> None:
        for link in self._links:
            link.order(word)

    async def _look(self, within: float, *, events: bool = False) -> JobState:
        refusals = 0
        while True:
            try:
                state = await self._poller.look(self._launch.id, self._shape, within, events=events)
            except InfrastructureError as error:
                # A server that is starting refuses everyone for a moment, and so does a token that is being renewed.
                refusals += error.permanent
                if refusals > 2:
                    raise
                await self._reach(_API, str(error))
                within = min(10, within * 1.5 + 1)
            else:
                await self._reach(_API, None)
                return state

    async def _reach(self, party: int, trouble: str | None) -> None:
        """Keep account of what is out of reach, and give up on what has been so for too long."""
        was_up = not self._outages
        if trouble is None:
            self._outages.pop(party, None)
        elif time.monotonic() - self._outages.setdefault(party, time.monotonic()) > self._patience:
            message = f"The job {self._launch.id} has been out of reach for {duration_text(self._patience)}. {trouble}"
            raise InfrastructureError(message, Cause.NETWORK)
        if was_up != (not self._outages):
            await self._events.put(Connection(not self._outages, trouble or ""))
