"""Intel GPUs, through xpu-smi."""

from traingate.devices.parsing import document, number, whole
from traingate.devices.vendor import Devices, Lister, Sample, Sampler, Vendor
from traingate.model.hardware import Device, Inventory
from traingate.model.units import MIB


def _read_listing(listing: str, first_card: str) -> Inventory:
    # The list has neither memory nor driver. Card 0's memory stands for all cards of its model.
    first = document(first_card) if first_card else {}
    memory = {first.get("device_name"): whole(first.get("memory_physical_size_byte"), MIB)}
    devices = tuple(
        Device(
            card["device_name"],
            memory.get(card["device_name"]),
            str(card["device_id"]),
            int(card["device_id"]),
            card.get("uuid"),
        )
        for card in document(listing)["device_list"] or ()
    )
    return Inventory("xpu", devices, first.get("driver_version"))


def _read_samples(report: str, devices: Devices) -> list[Sample]:
    lines = [[cell.strip() for cell in line.split(",")] for line in report.splitlines() if "," in line]
    cards = [dict(zip(lines[0], cells, strict=True)) for cells in lines[1:]]
    ids = {device.id for device in devices}
    return [
        Sample.of(
            number(card.get("GPU Utilization (%)")),
            number(card.get("GPU Memory Used (MiB)")),
            number(card.get("GPU Power (W)")),
        )
        for card in cards
        if card["DeviceId"] in ids
    ]


INTEL = Vendor(
    arch="xpu",
    label="Intel GPU",
    listers=(Lister("xpu-smi", "xpu-smi discovery -j", _read_listing, details="xpu-smi discovery -d 0 -j"),),
    # Device -1 is all of them. Metrics 0, 1 and 18 are load, power and memory in use.
    samplers=(Sampler("xpu-smi", "xpu-smi dump -d -1 -m 0,1,18 -n 1", _read_samples, interval_s=1),),
    variable="ZE_AFFINITY_MASK",
    resources=("gpu.intel.com/i915", "gpu.intel.com/xe"),
    container_flags=lambda engine, devices: ["--device", "/dev/dri"],
    hidden={"ONEAPI_DEVICE_SELECTOR": "!*:gpu"},  # an empty mask would show them all
    stacked=("ONEAPI_DEVICE_SELECTOR",),
)
