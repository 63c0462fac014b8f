"""A runner signs its jobs and renews the signature, so that those of a dead one can be told and ended."""

import asyncio
import contextlib
import hashlib
import time
from collections import defaultdict

from traingate.backends.kubernetes import layout
from traingate.backends.kubernetes.kubectl import Kubectl
from traingate.backends.kubernetes.states import Json
from traingate.backends.limits import ORPHAN
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError
from traingate.model.launch import Workspace
from traingate.model.nested import dig

_BEAT_S = 30


class Signature:
    def __init__(self, kubectl: Kubectl, workspace: Workspace, kinds: str) -> None:
        self._kubectl, self._workspace, self._kinds = kubectl, workspace, kinds
        self._beat_s = min(_BEAT_S, max(1, ORPHAN.seconds() / 4))
        self._user: asyncio.Task[bytes] | None = None
        self._beating: asyncio.Task[None] | None = None

    async def user(self) -> str:
        """Who the cluster takes us for, since on CI runners everybody has the same local name."""
        self._user = self._user or asyncio.create_task(self._kubectl.whoami())
        return hashlib.sha256(await asyncio.shield(self._user)).hexdigest()[:16]

    async def signed(self, manifest: Json) -> Json:
        metadata = manifest["metadata"]
        labels = {layout.USER: await self.user(), layout.DETACHED: str(self._workspace.detached).lower()}
        annotations = metadata.get("annotations", {}) | {layout.HEARTBEAT: str(int(time.time()))}
        return manifest | {"metadata": metadata | {"labels": metadata["labels"] | labels, "annotations": annotations}}

    def keep_alive(self, *, at_once: bool) -> None:
        """`at_once` is for a run that is being picked up, whose signature may be old."""
        self._beating = self._beating or asyncio.create_task(self._beat(at_once))

    def close(self) -> None:
        for task in filter(None, (self._beating, self._user)):
            task.cancel()

    async def _beat(self, at_once: bool) -> None:
        pause = 0 if at_once else self._beat_s
        selector = f"--selector={layout.RUN}={self._workspace.run_id},{layout.DETACHED}=false"
        while not self._workspace.detached:
            await asyncio.sleep(pause)
            pause = self._beat_s
            with contextlib.suppress(InfrastructureError):  # the jobs' followers report an outage
                beat = f"{layout.HEARTBEAT}={int(time.time())}"
                await self._kubectl.run("annotate", self._kinds, selector, "--overwrite", beat)

    async def cancel_orphans(self) -> list[str]:
        wanted = {layout.PROJECT: self._workspace.project, layout.USER: await self.user(), layout.DETACHED: "false"}
        selector = "--selector=" + ",".join(f"{label}={value}" for label, value in wanted.items())
        found = await self._kubectl.items(layout.JOBS, selector)
        try:  # a single test may have asked for slices
            found += await self._kubectl.items(layout.JOBSETS, selector)
        except InfrastructureError as error:
            if error.cause is Cause.NETWORK or layout.JOBSETS in self._kinds:
                raise
        runs = defaultdict(list)
        for item in found:
            runs[item["metadata"]["labels"][layout.RUN]].append(item)
        orphans = [
            item
            for items in runs.values()
            if max(map(_last_beat, items)) < time.time() - ORPHAN.seconds()
            for item in items
        ]
        if orphans:
            names = [f"{layout.KINDS[item['kind']]}/{item['metadata']['name']}" for item in orphans]
            await self._kubectl.run("delete", *names, "--ignore-not-found", "--wait=false")
        return [item["metadata"]["name"] for item in orphans if layout.LAUNCH in item["metadata"]["labels"]]


def _last_beat(item: Json) -> float:
    beat = dig(item, "metadata", "annotations", layout.HEARTBEAT) or ""
    return int(beat) if beat.isdecimal() else time.time()
