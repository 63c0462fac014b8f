"""The shape that every vendor's module fills in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from traingate.model.hardware import Device, Inventory
from traingate.model.units import Arch

Devices = Sequence[Device]


@dataclass(frozen=True)
class Sample:
    """One device at one moment. None is what the tool doesn't know."""

    load: float | None  # 0 to 1
    memory_mib: float | None
    watts: float | None = None

    @classmethod
    def of(cls, percent: float | None, memory_mib: float | None, watts: float | None = None) -> "Sample":
        return cls(None if percent is None else percent / 100, memory_mib, watts)


@dataclass(frozen=True)
class Lister:
    """A way to list devices. Its commands are bash, so that they run on a cluster's node as they do here."""

    program: str
    command: str
    read: Callable[[str, str], Inventory]  # is given what `command` and `details` printed
    details: str = ""  # a second command, which may fail: the devices are then known less well
    installed: Callable[[], bool] | None = None  # where `program` being on PATH says nothing


@dataclass(frozen=True)
class Sampler:
    program: str
    command: str
    read: Callable[[str, Devices], list[Sample]]  # one report's samples of these devices
    interval_s: int | None  # None for a tool that goes on printing a report a line


@dataclass(frozen=True)
class Vendor:
    arch: Arch
    label: str  # names a device whose model can't be learnt
    listers: tuple[Lister, ...]  # alternatives, best first
    samplers: tuple[Sampler, ...]
    variable: str  # names the devices that a process may use
    resources: tuple[str, ...]  # in Kubernetes; the usual one first
    container_flags: Callable[[str, Devices], list[str]]  # is given the engine
    hidden: Mapping[str, str]  # variables that keep a process off every device
    with_variable: Mapping[str, str] = field(default_factory=dict)  # more variables, set whenever that one is
    # Still more, for a process that gets only this many of the machine's devices.
    for_part: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    # Variables that choose among the devices that `variable` left, counting them from 0.
    stacked: tuple[str, ...] = ()
    renumbered_in_container: bool = False
    needs_block: bool = False  # a job's devices must be neighbours, starting at a multiple of their number

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.variable, *self.stacked)
