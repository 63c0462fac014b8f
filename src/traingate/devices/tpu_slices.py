"""The TPU slices of Google Kubernetes Engine: what each type's name means in node labels, hosts and chips."""

import math
from dataclasses import dataclass

from traingate.model.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class TpuSlice:
    accelerator: str  # the value of the node label `cloud.google.com/gke-tpu-accelerator`
    topology: str  # likewise for `cloud.google.com/gke-tpu-topology`
    chips_per_host: int

    @property
    def hosts(self) -> int:
        return _chips(self.topology) // self.chips_per_host


_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16")
_SQUARES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
# The number in a name counts cores for v4 and v5p, which have two on a chip, and chips for the others.
_GENERATIONS = {
    "v4": ("tpu-v4-podslice", _CUBES, 2),
    "v5p": ("tpu-v5p-slice", _CUBES, 2),
    "v5litepod": ("tpu-v5-lite-podslice", _SQUARES, 1),
    "v6e": ("tpu-v6e-slice", _SQUARES, 1),
}


def _chips(topology: str) -> int:
    return math.prod(int(side) for side in topology.split("x"))


def _all_slices() -> dict[str, TpuSlice]:
    slices = {}
    for generation, (accelerator, topologies, per_chip) in _GENERATIONS.items():
        for topology in topologies:
            chips = _chips(topology)
            slices[f"{generation}-{chips * per_chip}"] = TpuSlice(accelerator, topology, min(chips, 4))
            if topology == "2x4":  # two hosts of four chips, or one of the machine type that ends in `8t`
                slices[f"{generation}-8t"] = TpuSlice(accelerator, topology, 8)
    return slices


SLICES = _all_slices()


def tpu_slice(name: str) -> TpuSlice | None:
    """The slice that a TPU type such as `v6e-4` names, or None for a resource such as `nvidia.com/gpu`."""
    if "/" in name:  # Kubernetes requires a domain in the name of every accelerator resource
        return None
    if name not in SLICES:
        raise UsageError(
            f"accelerator {name!r} is neither a resource, such as nvidia.com/gpu, nor a TPU type."
            f"{did_you_mean(name, SLICES)} The TPU types are {', '.join(SLICES)}."
        )
    return SLICES[name]
