"""What the cluster's objects say about a job: why it waits, why it can't start, and what ended a pod. Pure."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from traingate.backends.kubernetes.layout import FAIL_JOB, KEEPER, TEST, Shape
from traingate.model.causes import Cause
from traingate.model.launch import Ended
from traingate.model.nested import dig

Json = dict[str, Any]

# The reasons of a pod's condition DisruptionTarget.
_DISRUPTIONS = {
    "EvictionByEvictionAPI": (Cause.PREEMPTED, "was evicted"),
    "PreemptionByScheduler": (Cause.PREEMPTED, "was preempted"),
    "TerminationByKubelet": (Cause.PREEMPTED, "was evicted by its node"),
    "DeletionByTaintManager": (Cause.NODE_FAILURE, "lost its node"),
    "DeletionByPodGC": (Cause.NODE_FAILURE, "lost its node"),
}
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_LASTING_PULL_FAILURE = re.compile(
    r"InvalidImageName|NeverPull|not found|manifest unknown|denied|unauthorized|forbidden|no match for platform",
    re.IGNORECASE,
)
_START_FAILURES = ("CreateContainerConfigError", "RunContainerError", "StartError", "ContainerCannotRun")


def condition(holder: Json, *types: str, status: str = "True") -> Json | None:
    conditions = dig(holder, "status", "conditions") or ()
    return next((one for one in conditions if one["type"] in types and one["status"] == status), None)


def epoch(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


@dataclass(frozen=True)
class Pod:
    raw: Json
    gone: bool = False  # `raw` is then as it was last seen

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def deleted(self) -> bool:
        return self.gone or "deletionTimestamp" in self.raw["metadata"]

    @property
    def finished(self) -> bool:
        return self.gone or dig(self.raw, "status", "phase") in ("Succeeded", "Failed")

    def state(self, container: str, state: str) -> Json | None:
        """A container's state `waiting`, `running` or `terminated`, if it is in it."""
        statuses = dig(self.raw, "status", "containerStatuses") or ()
        return next((dig(one, "state", state) for one in statuses if one["name"] == container), None)

    def started_at(self, container: str = TEST) -> float | None:
        since = dig(self.state(container, "running") or self.state(container, "terminated"), "startedAt")
        return epoch(since) if since else None

    def cannot_start(self) -> Ended | None:
        status = self.raw.get("status", {})
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
            state = dig(container, "state", "waiting") or dig(container, "state", "terminated") or {}
            reason, message = state.get("reason"), state.get("message", "").strip()
            if reason in _PULL_FAILURES:
                lasting = bool(_LASTING_PULL_FAILURE.search(f"{reason} {message}"))
                detail = f"the image {container['image']} can't be pulled: {message or reason}"
                return Ended(None, Cause.IMAGE_PULL, detail, permanent=lasting)
            if reason in _START_FAILURES or (container["name"] == KEEPER and state.get("exitCode") == 127 and message):
                hint = "; the image must have bash" if '"bash"' in message else ""
                return Ended(None, None, f"pod {self.name} can't start: {message or reason}{hint}", permanent=True)
            if state.get("exitCode") and container in status.get("initContainerStatuses", ()) and not self.started_at():
                detail = f"the init container {container['name']} of pod {self.name} exited with {state['exitCode']}"
                return Ended(None, None, detail, permanent=True)
        return None

    def misfortune(self) -> Ended | None:
        """What the cluster did to this pod, short of deleting it."""
        reason, message = dig(self.raw, "status", "reason"), dig(self.raw, "status", "message") or ""
        if reason == "Evicted" and re.search(r"exceed\w* (the|its) (total|local|limit)", message):
            return Ended(None, Cause.DISK_FULL, f"pod {self.name} was evicted for the disk that it used: {message}")
        if mark := condition(self.raw, "DisruptionTarget"):
            cause, what = _DISRUPTIONS.get(mark.get("reason", ""), (Cause.PREEMPTED, "was evicted"))
            return Ended(None, cause, f"pod {self.name} {what}: {mark.get('message') or mark.get('reason')}")
        if reason == "DeadlineExceeded":
            return Ended(None, Cause.TIME_LIMIT, f"pod {self.name} reached its deadline (activeDeadlineSeconds)")
        if reason:  # the kubelet turned it away or shut down: OutOfcpu, UnexpectedAdmissionError, NodeShutdown, …
            cause = Cause.PREEMPTED if reason in ("Evicted", "Preempting") else Cause.NODE_FAILURE
            return Ended(None, cause, f"pod {self.name} was ended by its node ({reason}): {message}")
        return None


@dataclass(frozen=True)
class JobState:
    """All that was seen of one launch."""

    shape: Shape
    workload: Json | None = None
    jobs: Sequence[Json] = ()  # the workload itself, or a JobSet's Jobs
    pods: Sequence[Pod] = ()
    warnings: Sequence[Json] = ()  # events, oldest first

    @property
    def suspended(self) -> bool:
        return bool(dig(self.workload, "spec", "suspend"))

    def pod(self, name: str) -> Pod | None:
        return next((pod for pod in self.pods if pod.name == name), None)

    def by_node(self) -> dict[int, Pod]:
        """Each node's latest pod: a queue that takes a job back and admits it again makes new ones."""
        nodes = {}
        for pod in sorted(self.pods, key=lambda pod: (pod.raw["metadata"]["creationTimestamp"], not pod.deleted)):
            labels = pod.raw["metadata"]["labels"]
            job = labels.get("batch.kubernetes.io/job-name")
            if job in self.shape.jobs:
                index = int(labels["batch.kubernetes.io/job-completion-index"])
                nodes[self.shape.jobs.index(job) * self.shape.hosts + index] = pod
        return nodes

    @property
    def waiting(self) -> bool:
        """Whether the job has yet to start. One that is over, or has lost a pod for good, doesn't wait."""
        if self.workload is None or "deletionTimestamp" in self.workload["metadata"]:
            return False
        if any(condition(one, "Failed", "FailureTarget", "Complete", "Completed") for one in self._holders()):
            return False
        if any(dig(job, "status", "failedIndexes") for job in self.jobs):
            return False
        pods = [pod for pod in self.by_node().values() if not pod.deleted]
        return sum(bool(pod.started_at() and pod.started_at(KEEPER)) for pod in pods) < self.shape.nodes

    @property
    def over(self) -> bool:
        """Whether no test of the job runs, or ever will."""
        pods = self.by_node().values()
        return not self.waiting and all(pod.finished or pod.state(TEST, "terminated") for pod in pods)

    @property
    def finished_at(self) -> float | None:
        ends = (dig(pod.state(TEST, "terminated"), "finishedAt") for pod in self.pods)
        return max((epoch(end) for end in ends if end), default=None)

    @property
    def failed_by_keeper(self) -> bool:
        """Whether Kubernetes deleted the other pods because one of them asked it to."""
        return any(dig(pod.state(KEEPER, "terminated"), "exitCode") == FAIL_JOB for pod in self.pods)

    def _holders(self) -> list[Json]:
        return [*self.jobs, *([self.workload] if self.workload else ())]

    def cannot_start(self) -> Ended | None:
        if stuck := next(filter(None, (pod.cannot_start() for pod in self.pods if not pod.deleted)), None):
            return stuck
        if len(self.by_node()) == self.shape.nodes:
            return None
        # A pod that is refused shows nowhere but in the Job's events. A new namespace soon gets its `default`.
        for message in self._messages("FailedCreate"):
            if account := re.search(r'serviceaccount "(.+?)" not found', message):
                if account[1] != "default":
                    detail = f"the service account {account[1]!r} does not exist in this namespace"
                    return Ended(None, Cause.AUTH, detail, permanent=True)
            elif re.search(r"is forbidden|is invalid|denied the request", message) and "exceeded quota" not in message:
                return Ended(None, None, f"the cluster refuses the job's pods: {message}", permanent=True)
        return None

    def why_waiting(self) -> str:
        if self.suspended:
            queue = dig(self.workload, "metadata", "labels", "kueue.x-k8s.io/queue-name")
            why = f"waiting in the queue {queue!r} for Kueue to admit it" if queue else "the job is suspended"
            return ": ".join([why, *self._messages("Pending")][:2])
        pods = [pod for pod in self.by_node().values() if not pod.deleted]
        for pod in pods:
            if unplaced := condition(pod.raw, "PodScheduled", status="False"):
                return f"{unplaced.get('reason', 'Unschedulable')}: {unplaced.get('message', '')}"
        if len(pods) < self.shape.nodes:
            default = "waiting for its pods" if self.jobs else "waiting for the JobSet controller to create its Jobs"
            return next(self._messages("FailedCreate"), default)
        # The job's own files can only be made after the job, so a first attempt to mount them may fail.
        troubles = self._messages("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
        held_up = filter(None, (dig(pod.state(TEST, "waiting"), "message") for pod in pods))
        reasons = [*held_up, *(one for one in troubles if '"traingate-in"' not in one)]
        return reasons[0] if reasons else "pulling the image and starting"

    def _messages(self, *reasons: str) -> Iterator[str]:
        events: Iterable[Json] = reversed(self.warnings)
        return (str(event.get("message", "")) for event in events if event.get("reason") in reasons)

    def misfortune(self) -> Ended | None:
        """What the cluster did to the job as a whole. It still knows when the pods are gone."""
        for failed in filter(None, (condition(one, "Failed", "FailureTarget") for one in self._holders())):
            if failed.get("reason") == "DeadlineExceeded":
                if not self.pods:  # had it started in time, its pods would have kept the timeout, and still be there
                    return Ended(None, Cause.QUEUE_TIMEOUT, "the Job reached its deadline while it waited to start")
                return Ended(None, Cause.TIME_LIMIT, "the Job reached its deadline (activeDeadlineSeconds)")
            if evicted := re.search(r"Pod \S+/(\S+) has condition DisruptionTarget", failed.get("message", "")):
                return Ended(None, Cause.PREEMPTED, f"pod {evicted[1]} was evicted")
        if self.suspended and any(pod.deleted for pod in self.pods):
            return Ended(None, Cause.PREEMPTED, "the job was suspended, as its queue does to preempt it")
        return None
