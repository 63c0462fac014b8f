"""Submits a run's jobs to one cluster, and clears them away."""

import asyncio
import base64
import contextlib
import functools
import io
import os
import time
from collections.abc import AsyncIterator, Mapping

from traingate.backends.base import Backend
from traingate.backends.kubernetes import doctor, layout
from traingate.backends.kubernetes.follower import Follower
from traingate.backends.kubernetes.kubectl import Kubectl
from traingate.backends.kubernetes.manifests import SECRET_KEY, Manifests, owned_by
from traingate.backends.kubernetes.orphans import Signature
from traingate.backends.kubernetes.outputs import merge_outputs
from traingate.backends.kubernetes.podspec import Json
from traingate.backends.kubernetes.poller import Poller
from traingate.backends.kubernetes.shipping import Shipper
from traingate.model.errors import InfrastructureError
from traingate.model.hardware import Probe
from traingate.model.launch import Event, Launch, Workspace
from traingate.model.target import KubernetesTarget

_TIDY_S = 10  # how long `close` waits to see the cluster's garbage collector finish


class KubernetesBackend(Backend[KubernetesTarget]):
    outlives_runner = True

    def __init__(self, target: KubernetesTarget, workspace: Workspace) -> None:
        super().__init__(target, workspace)
        self._kind = layout.workload_kind(target)
        self._kinds = ",".join(dict.fromkeys((self._kind, layout.JOBS)))
        self._kubectl = Kubectl(target)
        self._manifests = Manifests(target, workspace)
        self._poller = Poller(self._kubectl, self._kind, workspace.run_id)
        self._signature = Signature(self._kubectl, workspace, self._kinds)
        self._shipper = Shipper(self._kubectl, self._manifests, self._create)
        self._followers: dict[str, Follower] = {}
        self._untouched: set[str] = set()  # launches that this process tried to submit, and that never got there
        self._doomed: set[str] = set()
        self._deleting = asyncio.Lock()

    def plan(self, launch: Launch) -> str:
        from ruamel.yaml import YAML
        from ruamel.yaml.scalarstring import walk_tree

        objects = [self._manifests.workload(launch), *self._manifests.belongings(launch, {})]
        for secret in (one for one in objects if one["kind"] == "Secret"):
            secret["data"] = dict.fromkeys(secret["data"], "")
        walk_tree(objects)
        yaml, text = YAML(), io.StringIO()
        yaml.representer.ignore_aliases = lambda *_: True
        yaml.width = 4096
        yaml.dump_all(objects, text)
        return "# Submitting adds the working tree, the secrets' values, owners and a heartbeat.\n" + text.getvalue()

    async def submit(self, launch: Launch) -> None:
        follower = self._follower(launch)
        self._untouched.add(launch.id)
        workload = (await follower.state()).workload
        if workload:
            self._untouched.discard(launch.id)
            if await self._kubectl.run("get", "configmaps", f"--selector={layout.LAUNCH}={launch.id}", "--output=name"):
                return
        shipment = await self._shipper.ship(launch)
        if not workload:
            manifest = self._manifests.workload(launch, shipment.parts)
            await self._signature.user()
            self._untouched.discard(launch.id)
            self._signature.keep_alive(at_once=False)
            follower.just_submitted()
            workload = await self._create(owned_by(shipment.owner, [manifest])[0] if shipment.owner else manifest)
        belongings = self._manifests.belongings(launch, self.workspace.secrets, shipment.inline)
        await self._kubectl.create(owned_by(workload, belongings))

    async def _create(self, manifest: Json) -> Json:
        """Create a Job or a JobSet, and return it as the cluster has it."""
        made = await self._kubectl.create([await self._signature.signed(manifest)], echo=True)
        name = manifest["metadata"]["name"]
        kind = layout.JOBS if manifest["kind"] == "Job" else layout.JOBSETS
        for found in made or await self._kubectl.items(kind, f"--field-selector=metadata.name={name}"):
            return found
        raise InfrastructureError(f"The job {name} was deleted while it was being submitted.")

    def follow(self, launch: Launch) -> AsyncIterator[Event]:
        self._signature.keep_alive(at_once=True)
        return self._follower(launch).events()

    async def stop(self, launch: Launch, *, stacks: bool = False) -> None:
        if launch.id not in self._untouched:
            await self._follower(launch).stop(stacks=stacks)

    async def collect(self, launch: Launch) -> None:
        if launch.id in self._untouched:
            return
        try:
            await asyncio.to_thread(merge_outputs, self._follower(launch).archives(), launch.output)
        except OSError as error:
            raise InfrastructureError(f"The job's output could not be put in {launch.output}: {error}.") from None
        finally:
            await self._delete(launch.id)

    async def _delete(self, launch_id: str) -> None:
        """One call deletes all jobs that were asked for meanwhile. The garbage collector takes what they own."""
        self._doomed.add(launch_id)
        async with self._deleting:
            await asyncio.sleep(0)
            if launch_id in self._doomed:
                names = sorted(self._doomed)
                await self._kubectl.run("delete", self._kind, *names, "--ignore-not-found", "--wait=false")
                self._doomed.difference_update(names)

    async def close(self, *, finished: bool) -> None:
        self._poller.close()
        self._signature.close()
        for follower in self._followers.values():
            follower.discard_archives()
        if finished and (self._followers.keys() - self._untouched or self._shipper.has_sent):
            with contextlib.suppress(InfrastructureError):  # whatever is left has a deadline
                await self._tidy()

    async def _tidy(self) -> None:
        selector = f"--selector={layout.RUN}={self.workspace.run_id}"
        give_up = time.monotonic() + _TIDY_S
        # As a table, for which the server leaves out the ConfigMaps' contents.
        while left := await self._kubectl.run("get", f"{self._kinds},pods,configmaps", selector, "--no-headers"):
            if any(line.startswith(b"job") for line in left.splitlines()):
                await self._kubectl.run("delete", self._kinds, selector, "--ignore-not-found", "--wait=false")
            if time.monotonic() > give_up:
                return
            await asyncio.sleep(1)

    async def recall_secrets(self, launch: Launch) -> Mapping[str, str]:
        if not launch.job.secrets:
            return {}
        found = await self._kubectl.items(f"secret/{launch.id}", "--ignore-not-found")
        data = found[0].get("data", {}) if found else {}
        return {key.removeprefix(SECRET_KEY): os.fsdecode(base64.b64decode(value)) for key, value in data.items()}

    async def cancel_orphans(self) -> list[str]:
        return await self._signature.cancel_orphans()

    async def examine(self) -> list[Probe]:
        return await doctor.examine(self._kubectl, self.target)

    def _follower(self, launch: Launch) -> Follower:
        if launch.id not in self._followers:
            delete = functools.partial(self._delete, launch.id)
            self._followers[launch.id] = Follower(launch, self.target, self._kubectl, self._poller, delete)
        return self._followers[launch.id]
