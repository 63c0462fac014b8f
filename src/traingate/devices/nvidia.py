"""NVIDIA GPUs, through nvidia-smi."""

import re

from traingate.devices.parsing import number, rows, whole
from traingate.devices.vendor import Devices, Lister, Sample, Sampler, Vendor
from traingate.model.hardware import Device, Inventory

_LISTED = "index,uuid,name,memory.total,driver_version,utilization.gpu,mig.mode.current"
_SAMPLED = "index,utilization.gpu,memory.used,power.draw"
_QUERY = "nvidia-smi --query-gpu={} --format=csv,noheader,nounits"
_SLICE = re.compile(r"^\s+MIG (\S+?\.(\d+)gb\S*)\s+Device\s+\d+: \(UUID: (\S+)\)", re.MULTILINE)


def _read_listing(listing: str, tree: str) -> Inventory:
    cards = rows(listing, _LISTED)
    sections = {section.partition(":")[0]: section for section in re.split(r"(?m)^GPU ", tree)}
    devices: list[Device] = []
    for card in cards:
        index, name = card["index"], card["name"]
        if card["mig.mode.current"] == "Enabled":
            # CUDA can use only the slices of such a card. A profile's name rounds its memory.
            found = _SLICE.findall(sections.get(index, ""))
            devices += [
                Device(f"{name} MIG {kind}", int(gb) * 1024, uuid, int(index), uuid) for kind, gb, uuid in found
            ]
            if found:
                continue
        devices.append(Device(name, whole(card["memory.total"]), index, int(index), card["uuid"]))
    return Inventory("cuda", tuple(devices), cards[0]["driver_version"] if cards else None)


def _read_samples(report: str, devices: Devices) -> list[Sample]:
    # By id, so that a MIG slice gets no sample: its card's figures include other jobs.
    ids = {device.id for device in devices}
    return [
        Sample.of(number(card["utilization.gpu"]), number(card["memory.used"]), number(card["power.draw"]))
        for card in rows(report, _SAMPLED)
        if card["index"] in ids
    ]


def _container_flags(engine: str, devices: Devices) -> list[str]:
    if engine == "podman":  # it ignores --gpus without a word
        return [f"--device=nvidia.com/gpu={device.id}" for device in devices]
    # Docker reads this value as CSV, so a list needs quotes of its own.
    return ["--gpus", '"device={}"'.format(",".join(device.id for device in devices))]


NVIDIA = Vendor(
    arch="cuda",
    label="NVIDIA GPU",
    listers=(Lister("nvidia-smi", _QUERY.format(_LISTED), _read_listing, details="nvidia-smi -L"),),
    samplers=(Sampler("nvidia-smi", _QUERY.format(_SAMPLED), _read_samples, interval_s=1),),
    variable="CUDA_VISIBLE_DEVICES",
    resources=("nvidia.com/gpu", "nvidia.com/mig-"),
    container_flags=_container_flags,
    hidden={"CUDA_VISIBLE_DEVICES": ""},
    # nvidia-smi counts cards in bus order; left alone, CUDA counts the fastest first.
    with_variable={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
    renumbered_in_container=True,
)
