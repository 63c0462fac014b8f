"""How a job ended, from what its pods said and what the cluster says. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from traingate.backends.kubernetes.frames import Delivery, Record
from traingate.backends.kubernetes.layout import TEST
from traingate.backends.kubernetes.states import JobState, Pod, epoch
from traingate.model.causes import Cause
from traingate.model.launch import Ended
from traingate.model.nested import dig
from traingate.model.units import duration_text

_NEVER_LAUNCHED = {
    "no-dns": Ended(None, Cause.NETWORK, "the pods' names do not resolve in the cluster's DNS"),
    "no-tree": Ended(None, None, "the working tree could not be unpacked in the pod; its log says why"),
}
_LOSSES = {
    "none": "pod {pod} was gone before its output was collected",
    "damaged": "not all the output of pod {pod} could be packed; is its node's disk full?",
    "part": "the log and output of pod {pod} were too large to keep, and were not collected within {hold}; "
    "run `wait` sooner, or raise the target's `hold`",
}
_STOPPED = 143


@dataclass(frozen=True)
class Node:
    pod: Pod
    delivery: Delivery

    @property
    def record(self) -> Record:
        """Where the pod could not say how its test ended, the kubelet may."""
        told = self.delivery.record or Record()
        code = dig(self.pod.state(TEST, "terminated"), "exitCode")
        return replace(told, code=code) if told.code is None and code else told

    @property
    def is_explained(self) -> bool:
        """False while the cluster has yet to say whether memory or the node ended the test."""
        record = self.delivery.record or Record()
        if record.code == 0 or record.why in ("stop", "peer") or self.pod.finished or self.pod.deleted:
            return True
        return record.why != "terminated" and (
            self.pod.started_at() is None or bool(self.pod.state(TEST, "terminated"))
        )


def ending(state: JobState, nodes: Sequence[Node], *, stopped: bool, hold: float) -> Ended:
    """`stopped` says that this process asked for the end."""
    ended = next(_explanations(state, nodes, stopped, hold), Ended(0))
    starts = [node.record.started for node in nodes if node.record.started]
    ends = [node.record.ended for node in nodes if node.record.ended]
    if not (starts and ends and state.workload):
        return ended
    queued = max(starts) - epoch(state.workload["metadata"]["creationTimestamp"])
    return replace(ended, queued_s=max(0.0, queued), ran_s=max(0.0, max(ends) - min(starts)))


def _explanations(state: JobState, nodes: Sequence[Node], stopped: bool, hold: float) -> Iterator[Ended]:
    """The likeliest first. What befalls one pod makes the others' ranks fail too, so it beats their exit codes."""
    cut_short = [node for node in nodes if node.record.why != "own"]
    lost_pods = len(nodes) < state.shape.nodes
    for node in nodes:
        if node.record.code != 0 and dig(node.pod.state(TEST, "terminated"), "reason") == "OOMKilled":
            yield Ended(node.record.code, Cause.HOST_OOM, f"pod {node.pod.name} ran out of memory (OOMKilled)")
    for node in cut_short:
        yield from filter(None, [node.pod.cannot_start(), node.pod.misfortune(), _NEVER_LAUNCHED.get(node.record.why)])
    if (cut_short or lost_pods) and (misfortune := state.misfortune()):
        yield misfortune
    failed = [node.record for node in nodes if node.record.code and node.record.why in ("own", "killed")]
    if not stopped and not state.failed_by_keeper:
        yield from _deletions(state, cut_short, lost_pods)
    for record in sorted(failed, key=lambda record: record.ended or 0):
        yield Ended(record.code)
    if cut_short or lost_pods:
        yield _interruption(cut_short, stopped)
    if loss := first_loss(nodes, hold):
        yield Ended(None, None, f"the test exited with 0, but {loss}")


def _deletions(state: JobState, cut_short: Sequence[Node], lost_pods: bool) -> Iterator[Ended]:
    deleted = [node.pod.name for node in cut_short if node.pod.deleted and node.record.why in ("terminated", "killed")]
    if not state.workload and not state.pods:
        yield Ended(None, None, "the job is no longer on the cluster: it was deleted, or has expired")
    if deleted or lost_pods:
        what = "the job" if not state.workload else f"pod {deleted[0]}" if deleted else "a pod of the job"
        yield Ended(None, Cause.KILLED, f"{what} was deleted by someone else")


def _interruption(cut_short: Sequence[Node], stopped: bool) -> Ended:
    if stopped:
        return Ended(_STOPPED)
    if silent := [node.pod.name for node in cut_short if node.record.why not in ("stop", "peer")]:
        return Ended(None, None, f"pod {silent[0]} ended without saying how")
    return Ended(None, Cause.KILLED, "the job was stopped from outside")


def first_loss(nodes: Sequence[Node], hold: float) -> str | None:
    """What a pod could not hand over. A NaN may be in that, so such a job never passes."""
    for node in nodes:
        if loss := _LOSSES.get(node.delivery.extent):
            return loss.format(pod=node.pod.name, hold=duration_text(hold))
    return None
