"""AMD GPUs, through amd-smi or the older rocm-smi."""

import re
from typing import Any

from traingate.devices.parsing import document, number, whole
from traingate.devices.vendor import Devices, Lister, Sample, Sampler, Vendor
from traingate.model.hardware import Device, Inventory
from traingate.model.nested import dig
from traingate.model.units import MIB

_LABEL = "AMD GPU"


def _amd_cards(text: str) -> list[dict[str, Any]]:
    cards = document(text)
    return list(cards["gpu_data"] if isinstance(cards, dict) else cards)  # a bare list in older releases


def _read_amd_listing(listing: str, _: str) -> Inventory:
    cards = _amd_cards(listing)
    devices = tuple(
        Device(
            dig(card, "asic", "market_name") or _LABEL,
            whole(dig(card, "vram", "size")),  # its unit says MB, but it is MiB
            str(card["gpu"]),
            int(card["gpu"]),
        )
        for card in cards
    )
    driver = dig(cards[0], "driver", "version") if cards else None
    # With the kernel's own driver, the version is the whole of /proc/version.
    return Inventory("rocm", devices, driver and driver.partition("(")[0].strip())


def _read_amd_samples(report: str, devices: Devices) -> list[Sample]:
    indexes = {device.index for device in devices}
    return [
        Sample.of(
            number(dig(card, "usage", "gfx_activity")),
            number(dig(card, "mem_usage", "used_vram")),
            number(dig(card, "power", "socket_power")),
        )
        for card in _amd_cards(report)
        if card["gpu"] in indexes
    ]


def _rocm_cards(text: str) -> dict[int, dict[str, str]]:
    """Keys are in lower case here: ROCm 6.1 changed theirs."""
    return {
        int(key.removeprefix("card")): {name.lower(): value for name, value in card.items()}
        for key, card in document(text).items()
        if re.fullmatch(r"card\d+", key)
    }


def _read_rocm_listing(listing: str, _: str) -> Inventory:
    devices = tuple(
        Device(card.get("card series", _LABEL), whole(card.get("vram total memory (b)"), MIB), str(index), index)
        for index, card in sorted(_rocm_cards(listing).items())
    )
    return Inventory("rocm", devices, dig(document(listing), "system", "Driver version"))


def _read_rocm_samples(report: str, devices: Devices) -> list[Sample]:
    indexes = {device.index for device in devices}
    return [
        Sample.of(
            number(card.get("gpu use (%)")),
            whole(card.get("vram total used memory (b)"), MIB),
            number(
                card.get("current socket graphics package power (w)", card.get("average graphics package power (w)"))
            ),
        )
        for index, card in _rocm_cards(report).items()
        if index in indexes
    ]


AMD = Vendor(
    arch="rocm",
    label=_LABEL,
    listers=(
        Lister("amd-smi", "amd-smi static --asic --vram --driver --json", _read_amd_listing),
        Lister(
            "rocm-smi", "rocm-smi --showproductname --showmeminfo vram --showdriverversion --json", _read_rocm_listing
        ),
    ),
    samplers=(
        Sampler("amd-smi", "amd-smi metric --usage --mem-usage --power --json", _read_amd_samples, interval_s=2),
        Sampler(
            "rocm-smi", "rocm-smi --showuse --showmeminfo vram --showpower --json", _read_rocm_samples, interval_s=2
        ),
    ),
    variable="ROCR_VISIBLE_DEVICES",
    resources=("amd.com/gpu",),
    container_flags=lambda engine, devices: ["--device", "/dev/kfd", "--device", "/dev/dri", "--group-add", "video"],
    hidden={"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"},
    stacked=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
)
