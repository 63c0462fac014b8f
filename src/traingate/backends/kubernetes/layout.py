"""The names and the figures that the objects on the cluster and the code that reads them agree on."""

import math
from dataclasses import dataclass

from traingate.devices.tpu_slices import TpuSlice, tpu_slice
from traingate.model.job import Job
from traingate.model.target import KubernetesTarget

RUN, LAUNCH, PROJECT, USER, DETACHED = (f"traingate/{key}" for key in ("run", "launch", "project", "user", "detached"))
HEARTBEAT = "traingate/heartbeat"

TEST, KEEPER = "test", "keeper"  # the containers of a pod
WORK, INPUT = "/traingate", "/traingate-in"  # their folders
POD_SCRIPT = ("bash", f"{INPUT}/pod.sh")

JOBS, JOBSETS = "jobs.batch", "jobsets.jobset.x-k8s.io"
KINDS = {"Job": JOBS, "JobSet": JOBSETS}

KEPT_S = 24 * 3600  # how long a finished job, with its logs, waits for `wait`
FAIL_JOB = 42  # a keeper that can't tell its peers of a failure exits with this, and Kubernetes deletes them
PARCEL_BYTES = 6 * 2**20  # in base64, and with the runtime's line headers, this stays under a log's 10 MiB


def tpu_of(target: KubernetesTarget) -> TpuSlice | None:
    return tpu_slice(target.accelerator) if target.accelerator else None


def workload_kind(target: KubernetesTarget) -> str:
    return JOBSETS if target.slices > 1 or tpu_of(target) else JOBS


def deadline_s(job: Job, target: KubernetesTarget) -> int:
    """The backstop behind the limits that the runner and the launch script keep."""
    return math.ceil(job.queue_timeout + job.timeout + target.hold) + 120


@dataclass(frozen=True)
class Shape:
    """How a job's nodes are spread over Kubernetes Jobs: one, or one for each slice of a JobSet."""

    jobs: tuple[str, ...]
    hosts: int  # pods of each

    @classmethod
    def of(cls, launch_id: str, job: Job, target: KubernetesTarget) -> "Shape":
        if workload_kind(target) == JOBS:
            return cls((launch_id,), job.nodes)
        return cls(tuple(f"{launch_id}-slice-{index}" for index in range(target.slices)), job.nodes // target.slices)

    @property
    def nodes(self) -> int:
        return len(self.jobs) * self.hosts
