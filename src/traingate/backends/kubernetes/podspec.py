"""The pod that runs one node of a job."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from traingate import devices
from traingate.backends.kubernetes.layout import INPUT, KEEPER, POD_SCRIPT, TEST, WORK, Shape, tpu_of
from traingate.model.errors import UsageError
from traingate.model.job import Job
from traingate.model.launch import Launch
from traingate.model.target import KubernetesTarget

Json = dict[str, Any]

# It asks for nothing, so that a test can have a whole node. A ResourceQuota may insist that these are spelled out.
_KEEPER_RESOURCES = {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "1", "memory": "256Mi"}}


def pod_spec(launch: Launch, target: KubernetesTarget, tree_parts: Sequence[str]) -> Json:
    job = launch.job
    shape = Shape.of(launch.id, job, target)
    sources: list[Json] = [{"configMap": {"name": name}} for name in (launch.id, *tree_parts)]
    if job.secrets:
        sources.append({"secret": {"name": launch.id}})
    own_mounts = [{"name": "traingate", "mountPath": WORK}, {"name": "traingate-in", "mountPath": INPUT}]
    volumes, mounts = _user_volumes(job, target)
    common = {"image": job.image, "env": _slice_variables(launch.id, shape, target)}
    test = {
        "name": TEST,
        **common,
        "command": [*POD_SCRIPT, "test"],
        "resources": _resources(job, target),
        "volumeMounts": [*own_mounts, {"name": "shm", "mountPath": "/dev/shm"}, *mounts],
    }
    keeper = {
        "name": KEEPER,
        **common,
        "command": [*POD_SCRIPT, "keep"],
        "resources": _KEEPER_RESOURCES,
        "volumeMounts": own_mounts,
    }
    spec = {
        "restartPolicy": "Never",
        "subdomain": launch.id,
        "enableServiceLinks": False,
        "serviceAccountName": target.service_account,
        "imagePullSecrets": target.registry and [{"name": f"{launch.id}-registry"}],
        **_placement(job, target),
        "containers": [_without_empty(test), _without_empty(keeper)],
        "volumes": [
            {"name": "traingate", "emptyDir": {}},
            {"name": "traingate-in", "projected": {"sources": sources}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # the runtime's own has 64 MiB
            *volumes,
        ],
    }
    return _with_user_spec(_without_empty(spec), job, target)


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value or value is False}


def accelerator_resource(job: Job, target: KubernetesTarget) -> str | None:
    if tpu_of(target):
        return "google.com/tpu"
    return (target.accelerator or devices.kubernetes_resource(job.arch)) if job.devices else None


def _resources(job: Job, target: KubernetesTarget) -> Json:
    limits = {"memory": f"{job.memory_mib}Mi"} if job.memory_mib else {}
    if resource := accelerator_resource(job, target):
        tpu = tpu_of(target)
        limits[resource] = str(tpu.chips_per_host if tpu else job.devices)
    # No limit on CPUs: throttling would show in the step time.
    return _without_empty({"requests": limits | ({"cpu": str(job.cpus)} if job.cpus else {}), "limits": limits})


def node_selector(target: KubernetesTarget) -> dict[str, str]:
    if not (tpu := tpu_of(target)):
        return target.node_selector
    slice_labels = {
        "cloud.google.com/gke-tpu-accelerator": tpu.accelerator,
        "cloud.google.com/gke-tpu-topology": tpu.topology,
    }
    return slice_labels | target.node_selector


def _placement(job: Job, target: KubernetesTarget) -> Json:
    placement: Json = {"nodeSelector": node_selector(target)}
    if resource := accelerator_resource(job, target):  # clouds taint accelerator nodes with the resource's name
        placement["tolerations"] = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}]
    if tpu_of(target):
        placement |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    return placement


def _slice_variables(launch_id: str, shape: Shape, target: KubernetesTarget) -> list[Json]:
    def field(name: str, path: str) -> Json:
        return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}

    if target.slices == 1:
        return []
    variables = [field("TRAINGATE_JOB_NAME", "metadata.labels['batch.kubernetes.io/job-name']")]
    if tpu_of(target):
        variables += [
            {"name": "MEGASCALE_NUM_SLICES", "value": str(target.slices)},
            field("MEGASCALE_SLICE_ID", "metadata.annotations['jobset.sigs.k8s.io/job-index']"),
            {"name": "MEGASCALE_COORDINATOR_ADDRESS", "value": f"{shape.jobs[0]}-0.{launch_id}"},
        ]
    return variables


def _user_volumes(job: Job, target: KubernetesTarget) -> tuple[list[Json], list[Json]]:
    """As for Docker: a source that is a path lies on the node, and a bare name is a volume (here, a claim)."""
    volumes: list[Json] = []
    mounts: list[Json] = []
    for index, mount in enumerate(target.mounts):
        source, place, mode = (*mount.split(":", 2), "", "")[:3]
        place = place or source
        if not place.startswith("/") or mode not in ("", "ro", "rw") or not source or _is_relative(source):
            raise UsageError(
                f"targets.{job.target_name}.mounts: {mount!r} is neither /PATH/ON/NODE:/PATH[:ro] nor CLAIM:/PATH[:ro]."
            )
        if source.startswith("/"):
            volume: Json = {"hostPath": {"path": source}}
        else:
            volume = {"persistentVolumeClaim": {"claimName": source}}
        # The kubelet hangs on a claim that a pod lists twice.
        name = next((known["name"] for known in volumes if volume.items() <= known.items()), f"mount-{index}")
        if name == f"mount-{index}":
            volumes.append({"name": name, **volume})
        mounts.append({"name": name, "mountPath": place, "readOnly": mode == "ro"})
    return volumes, mounts


def _is_relative(source: str) -> bool:
    return not source.startswith("/") and ("/" in source or source.startswith((".", "~")))


def _with_user_spec(spec: Json, job: Job, target: KubernetesTarget) -> Json:
    extra = dict(target.pod)
    containers = _list_of_maps(extra, "containers", job)
    _list_of_maps(extra, "volumes", job)
    for container in containers:
        _list_of_maps(container, "volumeMounts", job)
    # An entry with no image can't be a container of its own, so whatever it is called, it amends the test's.
    extra["containers"] = [
        container if "image" in container or container.get("name") == KEEPER else container | {"name": TEST}
        for container in containers
    ]
    merged: Json = _merge(spec, extra)
    test, keeper = merged["containers"][:2]
    # The keeper must read the test's files, pass the same admission policies and find the same image.
    for key in ("securityContext", "imagePullPolicy"):
        if key in test:
            keeper.setdefault(key, test[key])
    if target.data_dir and not any(_holds(mount, target.data_dir) for mount in test["volumeMounts"]):
        folder = {"name": "traingate-data", "hostPath": {"path": target.data_dir, "type": "DirectoryOrCreate"}}
        merged["volumes"] = [*merged["volumes"], folder]
        test["volumeMounts"] = [*test["volumeMounts"], {"name": "traingate-data", "mountPath": target.data_dir}]
    return merged


def _list_of_maps(holder: Json, key: str, job: Job) -> list[Json]:
    """The lists that traingate has entries of its own in. The API server checks the rest."""
    entries = holder.get(key, [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"targets.{job.target_name}.pod: {key} must be a list of maps.")
    return entries


def _holds(mount: Json, path: str) -> bool:
    return PurePosixPath(path).is_relative_to(str(mount.get("mountPath")))


def _merge(ours: Any, theirs: Any) -> Any:
    """Maps merge, and null removes a key. Lists of maps add up, but entries of the same name merge."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = {key: _merge(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in (ours | merged).items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list) and all(isinstance(one, dict) for one in ours + theirs):
        entries = list(ours)
        for entry in theirs:
            same = [index for index, own in enumerate(entries) if _key(own) is not None and _key(own) == _key(entry)]
            if same:
                entries[same[0]] = _merge(entries[same[0]], entry)
            else:
                entries.append(entry)
        return entries
    return theirs


def _key(entry: Json) -> Any:
    return entry.get("mountPath") or entry.get("name")  # one volume may be mounted twice
