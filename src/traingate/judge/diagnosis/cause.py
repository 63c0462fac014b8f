"""Picks the root cause among the clues: the most specific one that the job did not survive, then the first."""

import re
from collections.abc import Sequence

from traingate.judge.checks.steps import pacing_series
from traingate.judge.diagnosis.advice import named
from traingate.judge.diagnosis.clues import (
    CHAINED,
    FINISHED,
    TRACEBACK,
    Clue,
    by_words,
    clues_of,
    hits_of,
    is_aside,
    signature_of,
)
from traingate.judge.diagnosis.signatures import Tier
from traingate.model.causes import Cause, Fault
from traingate.model.evidence import Case, Evidence, Hit
from traingate.model.outcome import Outcome
from traingate.model.verdict import Diagnosis

# 124 is timeout(1), 126 and 127 are the shell's; above 128 is a signal.
_BY_EXIT_CODE = {
    **dict.fromkeys((129, 130, 137, 143), Cause.KILLED),
    **dict.fromkeys((132, 135, 139), Cause.SEGFAULT),
    **dict.fromkeys((126, 127), Cause.DEPENDENCY),
    124: Cause.TIME_LIMIT,
}
_STEPS_IN_FLIGHT = 2  # that other ranks may still log after one has crashed
_MESSAGE_LINES = 3  # after an exception, beyond which the process has evidently gone on
_LAST_LINES = 100
_LAST_WORDS = 15  # lines
_NOT_FATAL = (Tier.HINT, Tier.NOISE)
_FRACTION = r"(?i)(step|iter(?:ation)?|epoch)?[\s:=\[(]{0,12}(?<![\d.])(\d{1,12}) {0,8}(?:/|of) {0,8}(\d{1,12})\b"


def diagnose(evidence: Evidence, outcome: Outcome) -> Diagnosis:
    """The cause of a job that is known to have failed."""
    everything = _until_stop(clues_of(evidence), outcome)
    clues = _unsurvived(everything, evidence, outcome)
    root = _root(clues, evidence)
    rank, code = next(iter(outcome.failed_ranks.items()), (None, outcome.exit_code))
    if root is None or root.tier > Tier.HINT:
        # Training can limp on for some steps after these.
        earlier = [clue for clue in everything if clue.signature.grave]
        root = earlier[-1] if earlier else root
    if root and root.tier > Tier.HINT and None not in (rank, root.hit.rank) and root.hit.rank != rank:
        root = None  # a peer's echo of the rank that failed first, and silently
    if (root is None or root.tier > Tier.ECHO) and (said := _by_last_words(evidence, outcome)):
        return said
    by_code = _BY_EXIT_CODE.get(128 - code if code and code < 0 else code or 0)
    if root and (root.tier <= Tier.AFTERMATH if by_code is not Cause.SEGFAULT else root.tier <= Tier.ERROR):
        return _named(root, clues)
    if root and by_code is None:
        return _named(root, clues)
    return _from_the_end(by_code or Cause.UNKNOWN, evidence, rank if outcome.ranks > 1 else None, code)


def crash_of_code(evidence: Evidence, outcome: Outcome) -> Diagnosis | None:
    """A fault of the code that came before something else ended the job."""
    clues = _unsurvived(_until_stop(clues_of(evidence), outcome), evidence, outcome)
    root = _root(clues, evidence)
    if root is None or root.tier not in (Tier.SPECIFIC, Tier.ERROR) or root.signature.cause.fault is not Fault.CODE:
        return None
    stopped_first = any(clue.tier is Tier.STOPPED and clue.hit.line < root.hit.line for clue in clues)
    return None if stopped_first or _went_on(root, clues, evidence) else _named(root, clues)


def crash_before_stop(evidence: Evidence, outcome: Outcome) -> Diagnosis | None:
    """A crash of one process, while another got far enough for traingate to stop the job."""
    clues = [clue for clue in _until_stop(clues_of(evidence), outcome) if clue.tier not in _NOT_FATAL]
    if not clues:
        return None
    progress = _last_lines(evidence)
    survived = {clue.hit.text for clue in clues if clue.hit.line < progress.get(clue.hit.rank, 0)}
    fatal = [
        clue
        for clue in clues
        if _is_last(clue.hit, evidence) or (clue.hit.rank is not None and _silent(clue, survived))
    ]
    root = _root(fatal, evidence)
    return _named(root, fatal) if root else None


def _silent(clue: Clue, survived: set[str]) -> bool:
    """Whether no rank that printed this line trained on. Often only one rank logs its steps."""
    return clue.tier is not Tier.TRACEBACK and clue.hit.text not in survived


def ends_in_crash(evidence: Evidence) -> Diagnosis | None:
    """Where the exit code is unknown: a crash, a kill or a time limit that came before training finished."""
    clues = _unsurvived(clues_of(evidence), evidence, Outcome())
    fatal = [clue for clue in clues if clue.tier not in _NOT_FATAL]
    if not fatal:
        return None
    if _finished(evidence, fatal[0].hit.line):
        clues = fatal = [clue for clue in fatal if clue.tier is Tier.SCHEDULER]
    if not fatal or _went_on(fatal[-1], fatal, evidence):
        return None
    root = _root(clues, evidence)
    return _named(root, clues) if root else None


def diagnose_cases(broken: Sequence[Case], from_log: Diagnosis | None) -> Diagnosis:
    """The infrastructure is at fault only if it explains every failed case."""
    found = ((signature_of(case.message[:2000]), case) for case in broken)
    own = next((pair for pair in found if pair[0].cause.fault is Fault.CODE), None)
    signature, case = own or (signature_of(broken[0].message[:2000]), broken[0])
    cause = Cause.CODE if signature.cause is Cause.UNKNOWN else signature.cause
    if from_log and from_log.cause is cause:
        return from_log
    first_line = case.message.strip().partition("\n")[0][:400]
    return named(cause, first_line or case.name, permanent=signature.permanent)


def _until_stop(clues: list[Clue], outcome: Outcome) -> list[Clue]:
    """What a job prints while traingate shuts it down says nothing, unless that rank had failed by itself."""
    stop = outcome.stop_line
    return [clue for clue in clues if stop is None or clue.hit.line <= stop or clue.hit.rank in outcome.failed_ranks]


def _last_lines(evidence: Evidence) -> dict[int | None, int]:
    """The line of each rank's last training value."""
    last: dict[int | None, int] = {}
    for curve in evidence.curves:
        if len(curve) and (line := curve.line(-1)):
            last[curve.rank] = max(line, last.get(curve.rank, 0))
    return last


def _is_last(hit: Hit, evidence: Evidence) -> bool:
    return hit.line >= evidence.last_observation_line or hit.observations >= evidence.observations


def _unsurvived(clues: list[Clue], evidence: Evidence, outcome: Outcome) -> list[Clue]:
    """The clues after which training did not go on."""
    progress = _last_lines(evidence) if clues else {}

    def ended(hit: Hit) -> bool:
        if _is_last(hit, evidence):
            return True
        if hit.rank is None or hit.line < progress.get(hit.rank, 0):
            return False
        in_flight = hit.observations > 0 and evidence.observations - hit.observations <= _STEPS_IN_FLIGHT
        return in_flight or hit.rank in outcome.failed_ranks

    return [clue for clue in clues if ended(clue.hit)]


def _went_on(clue: Clue, clues: Sequence[Clue], evidence: Evidence) -> bool:
    """With no training step to go by, a job has survived an error if much else, or its own end, came after."""
    if evidence.observations or clue.tier is Tier.SCHEDULER:
        return False
    finished = any(hit.line > clues[-1].hit.line for hit in hits_of(FINISHED, evidence))
    return finished or evidence.line_count - clues[-1].hit.line > _LAST_LINES


def _finished(evidence: Evidence, before: int) -> bool:
    last = evidence.last_observation_line
    if any(last <= hit.line < before for hit in hits_of(FINISHED, evidence)):
        return True
    text = next((hit.text for hit in evidence.tail if hit.line == last), "")
    series = pacing_series(evidence)
    short = 1 if series and series.point(0)[0] == 0 else 0  # a counter from 0 ends one short of its total
    fractions = [(word.lower(), int(total) - int(done)) for word, done, total in re.findall(_FRACTION, text)]
    counters = {word for word, _ in fractions} - {""}
    if not counters or ("epoch" in text.lower() and "epoch" not in counters):
        return False
    return last < before and all(0 <= left <= short for _, left in fractions)


def _root(clues: Sequence[Clue], evidence: Evidence) -> Clue | None:
    clues = [clue for clue in clues if clue.tier is not Tier.NOISE]
    # Once something outside has stopped the job, timeouts, kills and broken connections follow from that.
    stop = next((clue.hit.line for clue in clues if clue.tier is Tier.STOPPED), None)
    clues = [clue for clue in clues if stop is None or clue.hit.line <= stop or clue.tier <= Tier.HINT]
    last_errors = {clue.hit.rank: clue for clue in clues if clue.tier in (Tier.SPECIFIC, Tier.ERROR)}
    clues = [clue for clue in clues if not _handled(clue, last_errors.get(clue.hit.rank), evidence)]
    root = min(clues, key=_precedence, default=None)
    if root and root.tier is Tier.SCHEDULER:
        before = min(root.hit.line, stop or root.hit.line)
        errors = [clue for clue in clues if clue.hit.line < before and _came_first(clue, root, evidence)]
        return min(errors, key=_precedence, default=root)
    return root


def _precedence(clue: Clue) -> tuple[int, int]:
    return clue.tier, clue.hit.line


def _came_first(clue: Clue, word: Clue, evidence: Evidence) -> bool:
    """Whether a job had already crashed when the scheduler ended it, as when its other ranks hang."""
    if clue.tier not in (Tier.SPECIFIC, Tier.ERROR) or word.signature.cause in (Cause.HOST_OOM, Cause.IMAGE_PULL):
        return False
    if clue.signature.cause.fault is Fault.INFRASTRUCTURE and word.signature.cause is not Cause.TIME_LIMIT:
        return False
    return bool(evidence.observations) or not clue.signature.survivable


def _handled(clue: Clue, last_error: Clue | None, evidence: Evidence) -> bool:
    """Whether the process that printed this error went on, and raised another that has nothing to do with it."""
    if last_error is None or not clue.signature.survivable or last_error.hit.line <= clue.hit.line:
        return False
    if last_error.hit.text == clue.hit.text:
        return False

    def between(hits: tuple[Hit, ...]) -> list[int]:
        return [
            hit.line for hit in hits if hit.rank == clue.hit.rank and clue.hit.line < hit.line < last_error.hit.line
        ]

    starts, chained = between(hits_of(TRACEBACK, evidence)), between(hits_of(CHAINED, evidence))
    # Without ranks, a traceback that follows at once is another process's.
    gap = _MESSAGE_LINES if clue.hit.rank is None and clue.signature.cause is not Cause.DEPENDENCY else 1
    return len(starts) > len(chained) and starts[0] - clue.hit.line > gap


def _named(root: Clue, clues: Sequence[Clue]) -> Diagnosis:
    cause = root.signature.cause
    permanent = any(clue.signature.permanent and clue.signature.cause is cause for clue in (root, *clues))
    return named(cause, root.hit.text.strip()[:1000], line=root.hit.line, rank=root.hit.rank, permanent=permanent)


def _by_last_words(evidence: Evidence, outcome: Outcome) -> Diagnosis | None:
    end = outcome.stop_line or evidence.line_count
    for hit in evidence.tail:
        recent = max(evidence.last_observation_line, end - _LAST_WORDS) < hit.line <= end
        if recent and not is_aside(hit.text) and (cause := by_words(hit.text)):
            return named(cause, hit.text.strip(), line=hit.line, rank=hit.rank)
    return None


def _from_the_end(cause: Cause, evidence: Evidence, rank: int | None, code: int | None) -> Diagnosis:
    """With no signature to go by, the last words of the job or of its failed rank are the best evidence."""
    said = [hit for hit in evidence.tail if hit.text.strip() and rank in (None, hit.rank)]
    if said and cause is Cause.UNKNOWN and said[-1].line > evidence.last_observation_line:
        return named(cause, said[-1].text.strip()[:1000], line=said[-1].line, rank=said[-1].rank)
    return named(cause, f"exit code {code}", rank=rank)
