"""The objects that make up a job on the cluster. Pure."""

import base64
import json
import math
import os
import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from traingate.backends.kubernetes import layout
from traingate.backends.kubernetes.layout import Shape
from traingate.backends.kubernetes.podspec import Json, pod_spec
from traingate.backends.launch import launch_script, packaged_script
from traingate.backends.registries import DOCKER_HUB, split_registry
from traingate.model.errors import UsageError
from traingate.model.launch import Launch, Workspace
from traingate.model.target import KubernetesTarget

SECRET_KEY = "secret-"  # before each variable's name, in the Secret and as a file
_FAILURE_RULES = [
    # The Job then names the eviction, which the pod can't do once it is gone.
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {
        "action": "FailJob",
        "onExitCodes": {"containerName": layout.KEEPER, "operator": "In", "values": [layout.FAIL_JOB]},
    },
]


@dataclass(frozen=True)
class Manifests:
    target: KubernetesTarget
    workspace: Workspace

    def workload(self, launch: Launch, tree_parts: Sequence[str] = ()) -> Json:
        """The Job or the JobSet. `tree_parts` name the ConfigMaps of a tree too large for the job's own."""
        self._refuse_the_impossible(launch)
        metadata = self._metadata(launch.id, launch)
        metadata["annotations"] = {"traingate/suite": self.workspace.name, "traingate/test": launch.job.name}
        lifetime: Json = {"ttlSecondsAfterFinished": layout.KEPT_S}
        if self.target.queue:
            metadata["labels"]["kueue.x-k8s.io/queue-name"] = self.target.queue
            lifetime["suspend"] = True  # so that it never jumps the queue, even if Kueue's webhook is missing
        job_spec = self._job_spec(launch, tree_parts)
        if layout.workload_kind(self.target) == layout.JOBS:
            return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": lifetime | job_spec}
        if layout.tpu_of(self.target):  # each slice is a node pool
            metadata["annotations"]["alpha.jobset.sigs.k8s.io/exclusive-topology"] = "cloud.google.com/gke-nodepool"
        template = {"metadata": {"labels": self._labels(launch)}, "spec": job_spec}
        spec = {
            "failurePolicy": {"maxRestarts": 0},
            "network": {"enableDNSHostnames": True, "subdomain": launch.id},
            "replicatedJobs": [{"name": "slice", "replicas": self.target.slices, "template": template}],
        }
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": metadata,
            "spec": lifetime | spec,
        }

    def _job_spec(self, launch: Launch, tree_parts: Sequence[str]) -> Json:
        shape = Shape.of(launch.id, launch.job, self.target)
        # A Job that fails deletes its running pods, and their logs. Counted by index, it waits for all of them.
        no_retries = "backoffLimit" if shape.nodes == 1 else "backoffLimitPerIndex"
        return {
            "completionMode": "Indexed",
            "completions": shape.hosts,
            "parallelism": shape.hosts,
            no_retries: 0,
            "podFailurePolicy": {"rules": _FAILURE_RULES},
            "activeDeadlineSeconds": layout.deadline_s(launch.job, self.target),
            "template": {
                "metadata": {"labels": self._labels(launch)},
                "spec": pod_spec(launch, self.target, tree_parts),
            },
        }

    def belongings(self, launch: Launch, secrets: Mapping[str, str], tree: bytes = b"") -> list[Json]:
        """What the workload owns. The pods can't start without the ConfigMap, so with it, last, all are there."""
        headless = {"clusterIP": "None", "selector": {layout.LAUNCH: launch.id}, "publishNotReadyAddresses": True}
        objects = [self._object("Service", launch.id, launch, spec=headless)]
        if launch.job.secrets:
            data = {SECRET_KEY + name: _base64(secrets.get(name, "")) for name in launch.job.secrets}
            objects.append(self._object("Secret", launch.id, launch, immutable=True, data=data))
        if registry := self.target.registry:
            login = {"auth": _base64(f"{registry.username}:{secrets.get(registry.password_secret, '')}")}
            host = split_registry(launch.job.image or "")[0] or DOCKER_HUB[0]
            data = {".dockerconfigjson": _base64(json.dumps({"auths": {host: login}}))}
            fields = {"type": "kubernetes.io/dockerconfigjson", "immutable": True, "data": data}
            objects.append(self._object("Secret", f"{launch.id}-registry", launch, **fields))
        scripts = {"pod.sh": self._pod_script(launch), "launch.sh": launch_script(launch)}
        files: Json = {"data": scripts, "binaryData": {"tree-000": _base64(tree)}} if tree else {"data": scripts}
        return [*objects, self._object("ConfigMap", launch.id, launch, immutable=True, **files)]

    def tree_part(self, name: str, index: int, data: bytes) -> Json:
        return self._object("ConfigMap", name, None, immutable=True, binaryData={f"tree-{index:03}": _base64(data)})

    def timer(self, name: str, seconds: int, image: str | None) -> Json:
        """A Job that starts no pod, and deletes itself, with all that it owns, after so many seconds."""
        pod = {"restartPolicy": "Never", "containers": [{"name": "never-started", "image": image}]}
        spec = {
            "parallelism": 0,
            "completions": 1,
            "activeDeadlineSeconds": seconds,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": pod},
        }
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": self._metadata(name, None), "spec": spec}

    def _object(self, kind: str, name: str, launch: Launch | None, **fields: object) -> Json:
        return {"apiVersion": "v1", "kind": kind, "metadata": self._metadata(name, launch), **fields}

    def _metadata(self, name: str, launch: Launch | None) -> Json:
        namespace = {"namespace": self.target.namespace} if self.target.namespace else {}
        return {"name": name, **namespace, "labels": self._labels(launch)}

    def _labels(self, launch: Launch | None) -> dict[str, str]:
        labels = {
            "app.kubernetes.io/managed-by": "traingate",
            layout.PROJECT: self.workspace.project,
            layout.RUN: self.workspace.run_id,
        }
        return labels | {layout.LAUNCH: launch.id} if launch else labels

    def _pod_script(self, launch: Launch) -> str:
        shape = Shape.of(launch.id, launch.job, self.target)
        settings = {
            "id": launch.id,
            "slices": len(shape.jobs),
            "hosts": shape.hosts,
            "together": "" if launch.job.copies else "1",
            # Below the ranks' port and the ephemeral ones, and spread out for pods that use their host's network.
            "port": 20000 + zlib.crc32(launch.id.encode()) % 8000,
            "fail_job": layout.FAIL_JOB,
            "hold": math.ceil(self.target.hold),
            "parcel": layout.PARCEL_BYTES,
            "cache": self.target.data_dir or "",
            "work": layout.WORK,
            "in": layout.INPUT,
        }
        lines = [f"tg_{name}={shlex.quote(str(value))}" for name, value in settings.items()]
        lines += [f"tg_jobs=({shlex.join(shape.jobs)})", f"tg_secrets=({shlex.join(launch.job.secrets)})"]
        return "\n".join([*lines, packaged_script(Path(__file__).with_name("pod.sh"))])

    def _refuse_the_impossible(self, launch: Launch) -> None:
        job, target = launch.job, self.target
        tpu = layout.tpu_of(target)
        refusals = {
            "has no image; set `image` on the test or the target": not job.image,
            "asks for `devices: all`, but a pod must ask for a number": job.devices == "all",
            "asks for `devices`, but the target doesn't say which kind; give it an `accelerator` or an `arch`": (
                job.devices and job.arch == "cpu" and not (target.accelerator or target.arch)
            ),
            "shares $TRAINGATE_SCRATCH with another test, but pods share no disk; "
            "hand files over through a volume in `mounts`, or make one test of the two": launch.shares_scratch,
            f"has {job.nodes} nodes, which is not the number of hosts in its slices": (
                job.nodes != tpu.hosts * target.slices if tpu else job.nodes % target.slices
            ),
            f"has the `data_dir` {target.data_dir!r}, which must be an absolute path": (
                target.data_dir and not target.data_dir.startswith("/")
            ),
            f"has the `queue` {target.queue!r}, which is not a valid name": (
                target.queue and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", target.queue)
            ),
        }
        for problem, applies in refusals.items():
            if applies:
                raise UsageError(f"Test {job.name!r} on the Kubernetes target {job.target_name!r} {problem}.")


def owned_by(owner: Json, objects: Sequence[Json]) -> list[Json]:
    """Kubernetes deletes an object when its owner is gone. `owner` is as the API server returned it."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: owner["metadata"][key] for key in ("name", "uid")
    }
    return [one | {"metadata": one["metadata"] | {"ownerReferences": [reference]}} for one in objects]


def _base64(data: str | bytes) -> str:
    return base64.b64encode(os.fsencode(data)).decode()
