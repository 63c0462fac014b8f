"""Which architecture a target has: as given, as its keys imply, or as found on this machine."""

from traingate import devices
from traingate.model.errors import InfrastructureError
from traingate.model.target import ContainerTarget, LocalTarget, Target
from traingate.model.units import Arch


class Architectures:
    """Tells each target's architecture, and remembers what was found out about this machine."""

    def __init__(self, given: Arch | None) -> None:
        self._given = given
        self.only_cpu_found = False
        self.cpu_assumed = False  # for a cluster, which can't be asked before a job runs there
        self.error: InfrastructureError | None = None
        self.broken_tool: InfrastructureError | None = None  # of another vendor than the one that was found

    def is_discovered(self, target: Target) -> bool:
        return not (self._given or target.arch) and isinstance(target, LocalTarget | ContainerTarget)

    def is_assumed(self, target: Target) -> bool:
        return not (self._given or devices.arch_of_target(target) or self.is_discovered(target))

    def of(self, target: Target) -> Arch:
        if not self.is_discovered(target):
            self.cpu_assumed |= self.is_assumed(target)
            return self._given or devices.arch_of_target(target) or "cpu"
        try:
            arch = "cpu" if self.error else devices.discover().arch
        except InfrastructureError as error:
            self.error = error
            return "cpu"
        self.only_cpu_found = arch == "cpu"
        self.broken_tool = devices.broken_tool()
        return arch
