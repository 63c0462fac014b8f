"""What differs between accelerator vendors."""

from traingate.devices.discovery import broken_tool, discover
from traingate.devices.vendors import arch_of_target, container_flags, copy_variable, kubernetes_resource

__all__ = ["arch_of_target", "broken_tool", "container_flags", "copy_variable", "discover", "kubernetes_resource"]
