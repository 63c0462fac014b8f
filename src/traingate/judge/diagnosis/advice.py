"""One sentence on what to try, for each cause."""

from traingate.model.causes import Cause
from traingate.model.verdict import Diagnosis

_ADVICE = {
    Cause.HARDWARE: "Run it on another machine, and have this one's devices checked.",
    Cause.NETWORK: "Run it again; if it recurs, check the links between the nodes, with NCCL_DEBUG=INFO.",
    Cause.PREEMPTED: "Run it again, or use a partition or node pool that is not preempted.",
    Cause.NODE_FAILURE: "Run it again, and report the node to the cluster's administrators.",
    Cause.DOWNLOAD: "Check the address, and fetch the data once in `prepare` so that tests don't depend on it.",
    Cause.IMAGE_PULL: "Check the image's name and tag, and the target's `registry` login.",
    Cause.DRIVER: "Check that the job sees its devices, and that the driver is new enough for the framework.",
    Cause.AUTH: "Check that the token is named under `secrets`, is valid, and has access to this resource.",
    Cause.DISK_FULL: "Free some space, or point caches and checkpoints at a larger disk.",
    Cause.QUEUE_TIMEOUT: "Ask for fewer resources, or raise `queue_timeout`.",
    Cause.KILLED: "Find out what sent the signal; an unexplained SIGKILL is often the kernel, short of memory.",
    Cause.NAN_LOSS: "Look at that step's batch, the learning rate, and any fp16 arithmetic.",
    Cause.DEVICE_OOM: "Lower the batch size or sequence length, or shard or checkpoint more.",
    Cause.HOST_OOM: "Raise `memory` (or shared memory), or use fewer data loader workers.",
    Cause.DEPENDENCY: "Install what is missing, and pin versions that work together.",
    Cause.COMPILE: "Read the compiler's first error, and check that the toolchain supports this device.",
    Cause.CODE: "Start from this line and the traceback above it.",
    Cause.SEGFAULT: "Run it with PYTHONFAULTHANDLER=1, and check that native extensions fit the framework's version.",
    Cause.COLLECTIVE_TIMEOUT: "Find the rank that took another path or stopped early: all must make the same calls.",
    Cause.STALL: "See where the log ends and any stacks there; raise the limit if the job is only slow.",
    Cause.TIME_LIMIT: "Raise `timeout`, or find what made the job slower.",
    Cause.UNKNOWN: "Read the end of the log.",
}
# Where another attempt or a longer wait can't help.
_FOR_GOOD = {
    Cause.NETWORK: "Check the address, and that it can be reached from here.",
    Cause.IMAGE_PULL: "Mend what the reason names: the image, the `registry` login, or the container runtime.",
    Cause.QUEUE_TIMEOUT: "Ask for no more than this partition or queue has, or choose another.",
}


def named(
    cause: Cause, evidence: str, *, line: int | None = None, rank: int | None = None, permanent: bool = False
) -> Diagnosis:
    advice = _FOR_GOOD[cause] if permanent and cause in _FOR_GOOD else _ADVICE[cause]
    return Diagnosis(cause, cause.fault, evidence, line, rank, advice, permanent)
