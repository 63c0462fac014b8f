"""Carries the working tree to the pods in ConfigMaps, which wait with a queued or detached job."""

import asyncio
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from traingate.backends.kubernetes import layout
from traingate.backends.kubernetes.kubectl import Kubectl
from traingate.backends.kubernetes.manifests import Manifests, owned_by
from traingate.backends.kubernetes.podspec import Json
from traingate.backends.tree import pack_tree
from traingate.model.errors import InfrastructureError
from traingate.model.launch import Launch
from traingate.model.target import KubernetesTarget

LARGEST_TREE = 200 * 2**20  # packed; it lies in the cluster's etcd, which has 2 GiB unless it was given more
_INLINE = 256 * 2**10  # a smaller one travels in each job's own ConfigMap
_PART = 1_000_000  # a ConfigMap holds 1 MiB
_PARTS_A_CALL = 20
_SPARE_S = 6 * 3600  # so that the run's later jobs can use the same timer


@dataclass
class _Timer:
    """A Job that owns what would otherwise never expire: a tree that many jobs share, and a job in a queue."""

    job: Json
    expires: float
    parts: dict[Path, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Shipment:
    inline: bytes = b""
    parts: tuple[str, ...] = ()
    owner: Json | None = None  # of the workload


class Shipper:
    def __init__(self, kubectl: Kubectl, manifests: Manifests, create: Callable[[Json], Awaitable[Json]]) -> None:
        self._kubectl, self._manifests, self._create = kubectl, manifests, create
        self._packed: dict[Path, bytes] = {}
        self._timer: _Timer | None = None
        self._lock = asyncio.Lock()

    async def ship(self, launch: Launch, target: KubernetesTarget) -> Shipment:
        """Each tree is packed once in a run, and a large one is sent once, before any pod holds an accelerator."""
        async with self._lock:
            if launch.tree not in self._packed:
                self._packed[launch.tree] = await asyncio.to_thread(_pack, launch.tree)
            packed = self._packed[launch.tree]
            if len(packed) <= _INLINE and not target.queue:
                return Shipment(packed)
            # A suspended Job's own deadline does not run.
            needed = layout.deadline_s(launch.job, target) + (layout.KEPT_S if target.queue else 0)
            timer = await self._timer_for(launch, needed)
            owner = timer.job if target.queue else None
            if len(packed) <= _INLINE:
                return Shipment(packed, owner=owner)
            if launch.tree not in timer.parts:
                timer.parts[launch.tree] = await self._upload(packed, timer.job)
            return Shipment(parts=tuple(timer.parts[launch.tree]), owner=owner)

    async def _timer_for(self, launch: Launch, needed: int) -> _Timer:
        if self._timer is None or self._timer.expires < time.time() + needed:
            expires = time.time() + needed + _SPARE_S
            manifest = self._manifests.timer(self._new_name("timer"), needed + _SPARE_S, launch.job.image)
            self._timer = _Timer(await self._create(manifest), expires)
        return self._timer

    async def _upload(self, packed: bytes, owner: Json) -> list[str]:
        stem, count = self._new_name("tree"), -(-len(packed) // _PART)
        names = [f"{stem}-{index}" for index in range(count)]
        for first in range(0, count, _PARTS_A_CALL):
            parts = [
                self._manifests.tree_part(names[index], index, packed[index * _PART : (index + 1) * _PART])
                for index in range(first, min(count, first + _PARTS_A_CALL))
            ]
            await self._kubectl.create(owned_by(owner, parts))
        return names

    def _new_name(self, what: str) -> str:
        return f"traingate-{what}-{self._manifests.workspace.run_id}-{secrets.token_hex(3)}"


def _pack(root: Path) -> bytes:
    with tempfile.TemporaryDirectory(prefix="traingate-") as folder:
        archive = Path(folder, "tree.tar.gz")
        pack_tree(root, archive)
        if (size := archive.stat().st_size) > LARGEST_TREE:
            raise InfrastructureError(
                f"The working tree {root} packs to {size >> 20} MiB, and Kubernetes takes {LARGEST_TREE >> 20} MiB. "
                "List its large files in .gitignore, and bring data in through `mounts` or `prepare`."
            )
        return archive.read_bytes()
