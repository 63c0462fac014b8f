"""One poll of the cluster for all jobs of a run."""

import asyncio
import contextlib
import time
from collections import defaultdict

from traingate.backends.kubernetes import layout
from traingate.backends.kubernetes.kubectl import Kubectl
from traingate.backends.kubernetes.layout import Shape
from traingate.backends.kubernetes.states import JobState, Json, Pod
from traingate.model.errors import InfrastructureError
from traingate.model.nested import dig

_REST_S = 0.4  # between polls, however many ask


class Poller:
    def __init__(self, kubectl: Kubectl, workload_kind: str, run_id: str) -> None:
        self._kubectl = kubectl
        self._kinds = ",".join(dict.fromkeys((workload_kind, layout.JOBS, "pods")))
        self._workload = "JobSet" if workload_kind == layout.JOBSETS else "Job"
        self._selector = f"--selector={layout.RUN}={run_id}"
        self.namespace: str | None = None  # as the cluster names it, once anything was seen there
        self._holders: dict[str, list[Json]] = {}
        self._pods: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._warnings: list[Json] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._due = float("inf")
        self._with_events = False
        self._asked = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def look(self, launch_id: str, shape: Shape, within: float = 0, *, events: bool = False) -> JobState:
        """The job's state by a poll that begins after this call, in `within` seconds or when another job needs one."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._due = min(self._due, time.monotonic() + within)
        self._with_events |= events
        self._asked.set()
        self._task = self._task or asyncio.create_task(self._serve())
        await waiter
        return self.last(launch_id, shape)

    def last(self, launch_id: str, shape: Shape) -> JobState:
        holders = self._holders.get(launch_id, [])
        return JobState(
            shape,
            workload=next((one for one in holders if one["kind"] == self._workload), None),
            jobs=[one for one in holders if one["kind"] == "Job"],
            pods=list(self._pods[launch_id].values()),
            # The names of its pods, of a JobSet's Jobs and of Kueue's Workload all hold the id.
            warnings=[one for one in self._warnings if f"-{launch_id}-" in f"-{dig(one, 'involvedObject', 'name')}-"],
        )

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _serve(self) -> None:
        while True:
            while (wait := self._due - time.monotonic()) > 0:
                self._asked.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._asked.wait(), min(wait, 60))
            waiters, with_events = self._waiters, self._with_events
            self._waiters, self._with_events, self._due = [], False, float("inf")
            (outcome,) = await asyncio.gather(self._poll(with_events), return_exceptions=True)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_exception(outcome) if outcome else waiter.set_result(None)
            await asyncio.sleep(_REST_S)

    async def _poll(self, with_events: bool) -> None:
        holders = defaultdict(list)
        found = await self._kubectl.items(self._kinds, self._selector)
        for pods in self._pods.values():
            pods.update({name: Pod(pod.raw, gone=True) for name, pod in pods.items()})
        for item in found:
            self.namespace = item["metadata"].get("namespace")
            launch_id = item["metadata"]["labels"].get(layout.LAUNCH)
            if item["kind"] == "Pod":
                self._pods[launch_id][item["metadata"]["name"]] = Pod(item)
            else:
                holders[launch_id].append(item)
        self._holders = holders
        if with_events:
            with contextlib.suppress(InfrastructureError):  # they only explain; `queue_timeout` holds without them
                events = await self._kubectl.items("events", "--field-selector=type=Warning")
                self._warnings = sorted(events, key=lambda event: event.get("lastTimestamp") or "")
