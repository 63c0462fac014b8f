"""Jobs on Kubernetes, through the user's own `kubectl`."""

from traingate.backends.kubernetes.backend import KubernetesBackend

BACKEND = KubernetesBackend
