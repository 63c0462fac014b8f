"""Picks the root cause among clues: the most specific, then the first."""

import re
from collections.abc import Sequence

from traingate.judge.diagnosis.clues import CHAINED, REPORTED_RANK, TRACEBACK, Clue, hits_of
from traingate.judge.diagnosis.signatures import Tier
from traingate.model.causes import Cause, Fault
from traingate.model.evidence import Evidence, Hit

_MESSAGE_LINES = 3  # after an exception, beyond which the process has evidently gone on
LAST_WORDS = 15  # lines before the end, or before a launcher's report, that may say why

# Errors that only follow from a cause, or wrap it, where the log shows that cause too.
_FOLLOWS_FROM = {
    Cause.HARDWARE: r"CUDA error: (?!device-side|out of memory|invalid|no )|CUDA_ERROR_ILLEGAL",
    Cause.DRIVER: r"(?i)(?:requires?|needs?|n[o']t support) .{0,20}\b(?:cuda|gpus?)\b|(?:cuda|gpu) is not avail",
    Cause.DOWNLOAD: r"\(from versions: none\)",
    Cause.DEVICE_OOM: r"BackendCompilerFailed|InductorError|^MemoryError:\s*$",
    Cause.DISK_FULL: r"BackendCompilerFailed|InductorError",
}


def root_of(clues: Sequence[Clue], evidence: Evidence) -> Clue | None:
    if _one_died_silently(clues, evidence):
        clues = [clue for clue in clues if clue.tier not in (Tier.ECHO, Tier.TRACEBACK)]
    root = _most_telling([clue for clue in clues if clue.tier < Tier.ASIDE], evidence)
    if root is None or root.tier in (Tier.EXIT, Tier.TRACEBACK):
        end = root.hit.line if root else evidence.line_count
        asides = (clue for clue in reversed(clues) if clue.tier is Tier.ASIDE and 0 <= end - clue.hit.line < LAST_WORDS)
        return next(asides, root)
    return next((clue for clue in clues if _explains(clue, root)), root)


def _one_died_silently(clues: Sequence[Clue], evidence: Evidence) -> bool:
    """Whether torchrun names a first rank to fail that printed no error. The others then only lost their peer."""
    reported = hits_of(REPORTED_RANK, evidence)
    launchers = sum("failed (exitcode" in clue.hit.text for clue in clues)
    if not reported or reported[-1].rank is not None or launchers != 1:
        return False  # with several nodes in one log, a line's rank may be its node's
    first = re.match(REPORTED_RANK.regex, reported[-1].text)
    speakers = {clue.hit.rank for clue in clues if clue.tier is Tier.ECHO}
    return first is not None and None not in speakers and int(first[1]) not in speakers


def _explains(clue: Clue, error: Clue) -> bool:
    follows = _FOLLOWS_FROM.get(clue.signature.cause)
    if follows is None or error.is_mistake or clue.signature.cause is error.signature.cause:
        return False
    return bool(re.search(follows, error.hit.text))


def _most_telling(clues: Sequence[Clue], evidence: Evidence) -> Clue | None:
    # Once something outside has stopped the job, timeouts, kills and broken connections follow from that.
    stop = next((clue.hit.line for clue in clues if clue.tier is Tier.STOPPED), None)
    clues = [clue for clue in clues if stop is None or clue.hit.line <= stop or clue.tier <= Tier.HINT]
    last_errors = {clue.hit.rank: clue for clue in clues if clue.is_error}
    clues = [clue for clue in clues if not _handled(clue, last_errors.get(clue.hit.rank), evidence)]
    root = min(clues, key=_precedence, default=None)
    if root and root.tier is Tier.SCHEDULER:
        before = min(root.hit.line, stop or root.hit.line)
        errors = [clue for clue in clues if clue.hit.line < before and _came_first(clue, root, evidence)]
        return min(errors, key=_precedence, default=root)
    return root


def _precedence(clue: Clue) -> tuple[int, int]:
    return Tier.STOPPED if clue.tier is Tier.EXIT else clue.tier, clue.hit.line


def _came_first(clue: Clue, word: Clue, evidence: Evidence) -> bool:
    """Whether a job had already crashed when the scheduler ended it, as when its other ranks hang."""
    if not clue.is_error or word.signature.cause in (Cause.HOST_OOM, Cause.IMAGE_PULL):
        return False
    if clue.signature.cause.fault is Fault.INFRASTRUCTURE and word.signature.cause is not Cause.TIME_LIMIT:
        return False
    return bool(evidence.observations) or not clue.signature.survivable


def _handled(clue: Clue, last_error: Clue | None, evidence: Evidence) -> bool:
    """Whether the process that printed this error went on, and raised another that has nothing to do with it."""
    if last_error is None or last_error.hit.line <= clue.hit.line or last_error.hit.text == clue.hit.text:
        return False
    if not clue.signature.survivable:
        only_reported = clue.tier is Tier.SPECIFIC and not (clue.signature.grave or clue.is_exception)
        return only_reported and last_error.is_mistake and clue.signature.cause in (Cause.DRIVER, Cause.COMPILE)

    def between(hits: tuple[Hit, ...]) -> list[int]:
        return [
            hit.line for hit in hits if hit.rank == clue.hit.rank and clue.hit.line < hit.line < last_error.hit.line
        ]

    starts, chained = between(hits_of(TRACEBACK, evidence)), between(hits_of(CHAINED, evidence))
    # Without ranks, a traceback that follows at once is another process's.
    gap = _MESSAGE_LINES if clue.hit.rank is None and clue.signature.cause is not Cause.DEPENDENCY else 1
    return len(starts) > len(chained) and starts[0] - clue.hit.line > gap
