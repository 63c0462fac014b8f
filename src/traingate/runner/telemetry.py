"""Samples of a job's devices while it runs, and the record of what it ran on."""

import contextlib
import shlex
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from msgspec.structs import replace

from traingate.devices import remote
from traingate.devices.discovery import discover, read_listing, unlisted_devices
from traingate.devices.parsing import UNREADABLE
from traingate.devices.vendor import Sample
from traingate.devices.vendors import VENDORS
from traingate.devices.visibility import visible
from traingate.environments.software import LISTING, local_software, pythons_of, read_software
from traingate.model.errors import InfrastructureError
from traingate.model.evidence import Series
from traingate.model.hardware import Device, Inventory, Provenance
from traingate.model.job import Job
from traingate.model.target import KubernetesTarget, LocalTarget

SOURCE = "monitor"
# Each series: the field of a sample that it takes, and how the devices of one moment become one point.
_SERIES: dict[str, tuple[str, Callable[[Sequence[float]], float]]] = {
    "device_load": ("load", fmean),
    "device_memory": ("memory_mib", max),
    "device_power": ("watts", sum),
}


@dataclass
class _Node:
    reports: remote.Reports = field(default_factory=remote.Reports)
    said: dict[str, str] = field(default_factory=dict)  # by tag; all but samples
    inventory: Inventory | None = None
    points: "dict[str, array[float]]" = field(default_factory=lambda: defaultdict(lambda: array("d")))
    loads_before_training: int = 0


class Telemetry:
    """One attempt's. `monitor` and `describe` go into its launch script, and what they print comes to `feed`."""

    def __init__(self, job: Job, on_this_machine: bool, devices: tuple[Device, ...] = ()) -> None:
        self._job = job
        self._leased = devices if on_this_machine else None
        self._nodes: dict[int, _Node] = defaultdict(_Node)
        if not job.devices and job.copies != "per_device":
            self._vendors = []
        elif job.arch != "cpu":
            self._vendors = [VENDORS[job.arch]]
        else:  # a cluster's target need not say what it has
            self._vendors = [] if on_this_machine or job.target.arch else list(VENDORS.values())
        self.monitor = remote.script(remote.sampling_commands(self._vendors))
        self.describe = remote.script(
            "" if self._runs_own_python() else self._software_command(),
            "" if on_this_machine else 'tg_say count "$TRAINGATE_DEVICES"',
            "" if on_this_machine else remote.listing_commands(self._vendors),
        )

    def feed(self, node: int, line: str, training: bool = True) -> None:
        """Take one line. `training` is whether the job has logged an observation yet."""
        source = self._nodes[node]
        report = source.reports.feed(line)
        if report is None:
            return
        tag, text = report
        if not tag.startswith("sample:"):
            source.said[tag], source.inventory = text, None
            return
        # A report that can't be read is no sample, and a check with none is missing.
        with contextlib.suppress(*UNREADABLE):
            _, arch, number = tag.split(":")
            inventory = self._inventory(source)
            if arch == inventory.arch:
                _record(source, VENDORS[inventory.arch].samplers[int(number)].read(text, inventory.devices))
            if not training:
                source.loads_before_training = len(source.points["device_load"])

    def series(self) -> dict[str, Series]:
        found = {}
        for name, (_, combine) in _SERIES.items():
            rows = [_points(node, name) for node in self._nodes.values() if node.points[name]]
            if len(rows) > 1:  # nodes sample at the same pace, so their nth samples are of one moment
                moments = range(max(map(len, rows)))
                rows = [array("d", (combine([row[at] for row in rows if at < len(row)]) for at in moments))]
            if rows:
                found[name] = Series.of(name, rows[0], source=SOURCE)
        return found

    def provenance(self, commit: str | None, dirty: bool) -> Provenance:
        heard = [node for _, node in sorted(self._nodes.items()) if node.said] or [_Node()]
        inventories = [self._inventory(node) for node in heard]
        if self._leased is None:  # a node that was never heard from is taken to be like the first
            inventories += inventories[:1] * (self._job.nodes - len(inventories))
        if self._runs_own_python():
            python, packages = local_software(pythons_of(self._job))
        else:
            python, packages = read_software(heard[0].said.get("python", ""))
        return Provenance(
            arch=inventories[0].arch,
            devices=self._leased or tuple(device for inventory in inventories for device in inventory.devices),
            driver=inventories[0].driver,
            python=python,
            packages=packages,
            commit=commit,
            dirty=dirty,
        )

    def _runs_own_python(self) -> bool:
        """Whether the job's Python is one that this process sees just as the job will."""
        job = self._job
        changed = job.prelude or job.setup or "PATH" in job.env or "PYTHONPATH" in job.env
        return isinstance(job.target, LocalTarget) and not changed and "/" not in pythons_of(job)[0]

    def _software_command(self) -> str:
        asks = (f'tg_ask python {shlex.quote(python)} -c "$tg_listing"' for python in pythons_of(self._job))
        return f"tg_listing={shlex.quote(LISTING)}\n{' || '.join(asks)}"

    def _inventory(self, node: _Node) -> Inventory:
        if node.inventory is None:
            node.inventory = self._allotted(node.said) if self._leased is None else self._local(self._leased)
        return node.inventory

    def _local(self, devices: tuple[Device, ...]) -> Inventory:
        with contextlib.suppress(InfrastructureError):  # counted devices have no tool to ask
            if devices:
                return replace(discover(self._job.arch), devices=devices)
        return Inventory(self._job.arch, devices)

    def _allotted(self, said: dict[str, str]) -> Inventory:
        """The devices that a scheduler gave to one node of the job."""
        job = self._job
        told = said.get("count", "")
        count = job.devices if isinstance(job.devices, int) else int(told) if told.isdigit() else 0
        environ = {tag.removeprefix("set:"): text for tag, text in said.items() if tag.startswith("set:")}
        for vendor in self._vendors:
            for number, lister in enumerate(vendor.listers):
                with contextlib.suppress(*UNREADABLE):
                    key = f"{vendor.arch}:{number}"
                    listed = read_listing(lister, said[f"list:{key}"], said.get(f"details:{key}", ""))
                    # Where a cgroup hides the node's other devices, the variable may still hold the node's numbers.
                    own = listed.devices if len(listed.devices) == count else visible(vendor, listed.devices, environ)
                    if own:
                        return replace(listed, devices=own[: count or None])
        return _unlisted(job, count)


def _unlisted(job: Job, count: int) -> Inventory:
    """With no tool in the job's image, its devices are known by number, and by the type that was asked for."""
    inventory = unlisted_devices(job.arch, count)
    if isinstance(job.target, KubernetesTarget) and job.target.accelerator and job.arch == "tpu":
        generation = job.target.accelerator.partition("-")[0].replace("v5litepod", "v5e")
        if "/" not in generation:
            return replace(inventory, devices=tuple(replace(d, name=f"TPU {generation}") for d in inventory.devices))
    return inventory


def _record(node: _Node, samples: list[Sample]) -> None:
    for name, (attribute, combine) in _SERIES.items():
        if values := [value for sample in samples if (value := getattr(sample, attribute)) is not None]:
            node.points[name].append(combine(values))


def _points(node: _Node, name: str) -> "array[float]":
    # Devices idle while a job loads and compiles. Those samples count only where there are no others.
    points = node.points[name]
    return (points[node.loads_before_training :] or points[:]) if name == "device_load" else points[:]
