"""Jobs on a Slurm cluster, from its login node or through the user's own `ssh`."""

from traingate.backends.slurm.backend import SlurmBackend

BACKEND = SlurmBackend
