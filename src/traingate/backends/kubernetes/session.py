"""What all jobs of a run in one namespace share: the poll, the tree, the heartbeat and the clearing up."""

import asyncio
import contextlib
import time
import weakref
from urllib.parse import urlencode

from traingate.backends.kubernetes import layout
from traingate.backends.kubernetes.kubectl import Kubectl
from traingate.backends.kubernetes.manifests import Manifests
from traingate.backends.kubernetes.orphans import Signature
from traingate.backends.kubernetes.podspec import Json
from traingate.backends.kubernetes.poller import Poller
from traingate.backends.kubernetes.shipping import Shipper
from traingate.model.errors import InfrastructureError
from traingate.model.launch import Workspace
from traingate.model.target import KubernetesTarget

_MANY = 5
_COLLECTIONS = {
    layout.JOBS: "/apis/batch/v1/namespaces/{}/jobs",
    layout.JOBSETS: "/apis/jobset.x-k8s.io/v1alpha2/namespaces/{}/jobsets",
}
_TIDY_S = 10  # how long to watch the cluster's garbage collector at the end


class Session:
    # A test that overrides one key of its target gets a backend of its own, which should not mean another upload.
    _open: "weakref.WeakValueDictionary[tuple[object, ...], Session]" = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, target: KubernetesTarget, workspace: Workspace) -> "Session":
        key = (id(workspace), target.context, target.namespace, layout.workload_kind(target))
        session = cls._open.get(key)
        if session is None or session._closed:
            session = cls._open[key] = cls(target, workspace)
        return session

    def __init__(self, target: KubernetesTarget, workspace: Workspace) -> None:
        self._kind = layout.workload_kind(target)
        self._kinds = ",".join(dict.fromkeys((self._kind, layout.JOBS)))
        self._run = f"--selector={layout.RUN}={workspace.run_id}"
        self.kubectl = Kubectl(target)
        self.poller = Poller(self.kubectl, self._kind, workspace.run_id)
        self.signature = Signature(self.kubectl, workspace, self._kinds)
        self.shipper = Shipper(self.kubectl, Manifests(target, workspace), self.create)
        self._doomed: set[str] = set()
        self._deleted: set[str] = set()
        self._deletions: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self._deleting = asyncio.Lock()
        self._has_written = False
        self._closed = False

    async def create(self, manifest: Json, *, strict: bool = False) -> Json:
        """Create a Job or a JobSet unless it exists, and return it as the cluster has it."""
        signed = await self.signature.signed(manifest)
        self._has_written = True
        self.signature.keep_alive(at_once=False)
        made = await self.kubectl.create([signed], echo=True, strict=strict)
        name = manifest["metadata"]["name"]
        for found in made or await self.kubectl.items(
            layout.KINDS[manifest["kind"]], f"--field-selector=metadata.name={name}"
        ):
            return found
        raise InfrastructureError(f"The job {name} was deleted while it was being submitted.")

    async def delete(self, launch_id: str) -> None:
        """One call deletes all jobs that were asked for meanwhile. The garbage collector takes what they own."""
        if launch_id in self._deleted:
            return
        self._has_written = True
        self._doomed.add(launch_id)
        # A caller that runs out of time must not cut short what the others asked for.
        task = asyncio.create_task(self._delete_doomed(launch_id))
        self._deletions.add(task)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to ask
        await asyncio.shield(task)

    async def _delete_doomed(self, launch_id: str) -> None:
        async with self._deleting:
            if launch_id not in self._doomed:
                return
            await asyncio.sleep(0.05)
            names = sorted(self._doomed)
            if not await self._delete_as_collection(names):
                await self.kubectl.run("delete", self._kind, *names, "--ignore-not-found", "--wait=false")
            self._doomed.difference_update(names)
            self._deleted.update(names)

    async def _delete_as_collection(self, names: list[str]) -> bool:
        """kubectl sends a few requests a second, one for each name, and a cancelled run has only seconds."""
        if len(names) < _MANY or not self.poller.namespace:
            return False
        # Without a policy, the API leaves a Job's pods running.
        query = {"labelSelector": f"{layout.LAUNCH} in ({','.join(names)})", "propagationPolicy": "Background"}
        path = _COLLECTIONS[self._kind].format(self.poller.namespace)
        try:
            await self.kubectl.run("delete", f"--raw={path}?{urlencode(query)}")
        except InfrastructureError as error:
            if error.permanent:  # such as a Role without `deletecollection`
                return False
            raise
        return True

    async def close(self, *, finished: bool) -> None:
        if self._closed:
            return
        self._closed = True
        self.poller.close()
        self.signature.close()
        if finished and self._has_written:
            await self.kubectl.run("delete", self._kinds, self._run, "--ignore-not-found", "--wait=false")
            # All is on its way out, so a caller in a hurry loses nothing by cutting this short.
            with contextlib.suppress(InfrastructureError, asyncio.CancelledError):
                await self._see_it_go()

    async def _see_it_go(self) -> None:
        give_up = time.monotonic() + _TIDY_S
        # As a table, for which the server leaves out the ConfigMaps' contents.
        while await self.kubectl.run("get", "pods,configmaps", self._run, "--no-headers"):
            if time.monotonic() > give_up:
                return
            await asyncio.sleep(0.7)
