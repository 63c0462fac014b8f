"""Jobs in Docker or Podman containers on this machine."""

from traingate.backends.container.backend import ContainerBackend

BACKEND = ContainerBackend
