"""Jobs as processes on this machine."""

from traingate.backends.local.backend import LocalBackend

BACKEND = LocalBackend
