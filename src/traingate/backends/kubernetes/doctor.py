"""Tries all that a Kubernetes target needs."""

import json
from collections.abc import Awaitable
from typing import Literal

from traingate.backends.kubernetes import layout
from traingate.backends.kubernetes.kubectl import Kubectl
from traingate.backends.kubernetes.podspec import node_selector
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError, TraingateError
from traingate.model.hardware import Probe
from traingate.model.nested import dig
from traingate.model.target import KubernetesTarget

OLDEST_MINOR = 29  # the first with `backoffLimitPerIndex`
_WORKLOAD_VERBS = ("create", "list", "patch", "delete", "deletecollection")
PERMISSIONS = {
    layout.JOBS: _WORKLOAD_VERBS,
    layout.JOBSETS: _WORKLOAD_VERBS,
    "pods": ("get", "list"),
    "pods/log": ("get",),
    "pods/exec": ("create", "get"),
    "configmaps": ("create", "list"),
    "secrets": ("create", "get"),
    "services": ("create",),
    "events": ("list",),
}


async def examine(kubectl: Kubectl, target: KubernetesTarget) -> list[Probe]:
    probes = [await _probe("cluster", _cluster(kubectl))]
    if probes[0].status == "failed":
        return probes
    probes.append(await _probe("permissions", _permissions(kubectl, target)))
    if layout.workload_kind(target) == layout.JOBSETS:
        probes.append(await _probe("jobset", _jobset(kubectl)))
    # Running needs none of these permissions, so where they are refused the probe is skipped.
    named = {
        "namespace": ("namespace", target.namespace),
        "service account": ("serviceaccount", target.service_account),
        "queue": ("localqueues.kueue.x-k8s.io", target.queue),
    }
    for probe, (kind, name) in named.items():
        if name:
            probes.append(await _probe(probe, _exists(kubectl, probe, kind, name), if_refused="skipped"))
    if target.accelerator or target.node_selector:
        probes.append(await _probe("nodes", _nodes(kubectl, target), if_refused="skipped"))
    return probes


async def _probe(name: str, attempt: Awaitable[str], if_refused: Literal["failed", "skipped"] = "failed") -> Probe:
    try:
        return Probe(name, "passed", await attempt)
    except TraingateError as error:
        if if_refused == "skipped" and isinstance(error, InfrastructureError) and error.cause is Cause.AUTH:
            return Probe(name, "skipped", "you may not look this up, and don't need to")
        return Probe(name, "failed", str(error))


async def _cluster(kubectl: Kubectl) -> str:
    user = await kubectl.whoami()
    version = json.loads(await kubectl.run("get", "--raw=/version"))
    if int(version["minor"].rstrip("+")) < OLDEST_MINOR:
        raise InfrastructureError(
            f"The cluster runs {version['gitVersion']}; traingate needs 1.{OLDEST_MINOR} or newer."
        )
    return f"Kubernetes {version['gitVersion']}, as {user.decode(errors='replace')}"


async def _permissions(kubectl: Kubectl, target: KubernetesTarget) -> str:
    own = await kubectl.run("config", "view", "--minify", "--output=jsonpath={..namespace}")
    namespace = target.namespace or own.decode() or "default"
    kinds = [kind for kind in PERMISSIONS if kind != layout.JOBSETS or kind == layout.workload_kind(target)]
    asked = [(verb, kind) for kind in kinds for verb in PERMISSIONS[kind]]
    answers = await kubectl.create([_review(namespace, verb, kind) for verb, kind in asked], echo=True)
    refused = [" ".join(one) for one, answer in zip(asked, answers, strict=False) if not answer["status"]["allowed"]]
    if refused:
        raise InfrastructureError(
            f"In the namespace {namespace} you may not {', '.join(refused)}. Ask for the Role in docs/kubernetes.md."
        )
    return f"all that is needed in the namespace {namespace}"


def _review(namespace: str, verb: str, kind: str) -> dict[str, object]:
    kind, _, subresource = kind.partition("/")
    resource, _, group = kind.partition(".")
    what = {"namespace": namespace, "verb": verb, "group": group, "resource": resource, "subresource": subresource}
    return {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": what},
    }


async def _jobset(kubectl: Kubectl) -> str:
    await kubectl.items(layout.JOBSETS, f"--selector={layout.RUN}=none")
    return "the cluster serves JobSets"


async def _exists(kubectl: Kubectl, what: str, kind: str, name: str) -> str:
    try:
        await kubectl.run("get", "--output=name", kind, "--", name)
    except InfrastructureError as error:
        if error.cause:
            raise
        raise InfrastructureError(f"There is no {what} {name!r}; create it, or correct the target. {error}") from None
    return f"{name} exists"


async def _nodes(kubectl: Kubectl, target: KubernetesTarget) -> str:
    selector = ",".join(f"{label}={value}" for label, value in node_selector(target).items())
    nodes = await kubectl.items("nodes", f"--selector={selector}")
    resource = "google.com/tpu" if layout.tpu_of(target) else target.accelerator
    if resource:
        nodes = [node for node in nodes if dig(node, "status", "allocatable", resource) not in (None, "0")]
    wanted = " and ".join(filter(None, (resource, selector)))
    if not nodes:
        raise InfrastructureError(
            f"No node has {wanted}, so jobs will wait unless the cluster scales up; "
            "check `accelerator`, `node_selector` and the vendor's device plugin."
        )
    return f"{len(nodes)} with {wanted}"
