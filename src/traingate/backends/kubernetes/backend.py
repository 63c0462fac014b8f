"""Submits a run's jobs to one cluster, and clears them away."""

import asyncio
import base64
import contextlib
import io
import os
from collections.abc import AsyncIterator, Mapping

from traingate.backends.base import Backend
from traingate.backends.kubernetes import doctor, layout
from traingate.backends.kubernetes.follower import Follower
from traingate.backends.kubernetes.manifests import SECRET_KEY, Manifests, owned_by
from traingate.backends.kubernetes.outputs import merge_outputs
from traingate.backends.kubernetes.session import Session
from traingate.model.errors import InfrastructureError
from traingate.model.hardware import Probe
from traingate.model.launch import Event, Launch, Workspace
from traingate.model.target import KubernetesTarget


class KubernetesBackend(Backend[KubernetesTarget]):
    outlives_runner = True

    def __init__(self, target: KubernetesTarget, workspace: Workspace) -> None:
        super().__init__(target, workspace)
        self._manifests = Manifests(target, workspace)
        self._session = Session.of(target, workspace)
        self._kubectl = self._session.kubectl
        self._followers: dict[str, Follower] = {}
        self._unsent: set[str] = set()  # launches that this process tried to submit, and that never got there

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
        self._unsent.add(launch.id)
        await self._session.signature.user()
        if workload := (await follower.state()).workload:
            self._unsent.discard(launch.id)
            if await self._kubectl.run("get", "configmaps", f"--selector={layout.LAUNCH}={launch.id}", "--output=name"):
                return
        shipment = await self._session.shipper.ship(launch, self.target)
        if not workload:
            manifest = self._manifests.workload(launch, shipment.parts)
            self._unsent.discard(launch.id)
            follower.just_submitted()
            if shipment.owner:
                (manifest,) = owned_by(shipment.owner, [manifest])
            workload = await self._session.create(manifest, strict=bool(self.target.pod))
        belongings = self._manifests.belongings(launch, self.workspace.secrets, shipment.inline)
        await self._kubectl.create(owned_by(workload, belongings))

    def follow(self, launch: Launch) -> AsyncIterator[Event]:
        self._session.signature.keep_alive(at_once=True)
        return self._follower(launch).events()

    async def stop(self, launch: Launch, *, stacks: bool = False) -> None:
        if launch.id not in self._unsent:
            await self._follower(launch).stop(stacks=stacks)

    async def collect(self, launch: Launch) -> None:
        if launch.id in self._unsent:
            return
        try:
            await asyncio.to_thread(merge_outputs, self._follower(launch).archives(), launch.output)
        except OSError as error:
            raise InfrastructureError(f"The job's output could not be put in {launch.output}: {error}.") from None
        finally:
            # The output is here, so a failure to delete is no reason to doubt the test. `close` tries again.
            with contextlib.suppress(InfrastructureError):
                await self._session.delete(launch.id)
        if loss := self._follower(launch).loss:  # also for a job that was stopped because it had done enough
            raise InfrastructureError(loss)

    async def close(self, *, finished: bool) -> None:
        for follower in self._followers.values():
            follower.discard_archives()
        await self._session.close(finished=finished)

    async def recall_secrets(self, launch: Launch) -> Mapping[str, str]:
        if not launch.job.secrets:
            return {}
        found = await self._kubectl.items(f"secret/{launch.id}", "--ignore-not-found")
        data = found[0].get("data", {}) if found else {}
        return {key.removeprefix(SECRET_KEY): os.fsdecode(base64.b64decode(value)) for key, value in data.items()}

    async def cancel_orphans(self) -> list[str]:
        return await self._session.signature.cancel_orphans()

    async def examine(self) -> list[Probe]:
        return await doctor.examine(self._kubectl, self.target)

    def _follower(self, launch: Launch) -> Follower:
        if launch.id not in self._followers:
            self._followers[launch.id] = Follower(launch, self.target, self._session)
        return self._followers[launch.id]
