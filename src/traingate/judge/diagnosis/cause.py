"""The cause of a failure, for each way in which a job can have ended."""

from collections.abc import Sequence

from traingate.judge.diagnosis import survival
from traingate.judge.diagnosis.advice import named
from traingate.judge.diagnosis.clues import Clue, by_words, clues_of, is_aside, signature_of
from traingate.judge.diagnosis.ranking import LAST_WORDS, root_of
from traingate.judge.diagnosis.signatures import Tier
from traingate.model.causes import Cause, Fault
from traingate.model.evidence import Case, Evidence
from traingate.model.outcome import Outcome
from traingate.model.verdict import Diagnosis

# 124 is timeout(1), 126 and 127 are the shell's; above 128 is a signal.
_BY_EXIT_CODE = {
    **dict.fromkeys((129, 130, 137, 143), Cause.KILLED),
    **dict.fromkeys((132, 135, 139), Cause.SEGFAULT),
    **dict.fromkeys((126, 127), Cause.DEPENDENCY),
    124: Cause.TIME_LIMIT,
}


def diagnose(evidence: Evidence, outcome: Outcome) -> Diagnosis:
    """The cause of a job that is known to have failed."""
    everything = _clues(evidence, outcome)
    clues = survival.unsurvived(everything, evidence, outcome)
    root = root_of(clues, evidence)
    rank, code = next(iter(outcome.failed_ranks.items()), (None, outcome.exit_code))
    if root is None or root.tier > Tier.HINT:
        root = root_of([clue for clue in everything if _slow_to_kill(clue, evidence)], evidence) or root
    if root and root.tier > Tier.HINT and None not in (rank, root.hit.rank) and root.hit.rank != rank:
        root = None  # a peer's echo of the rank that failed first, and silently
    if (root is None or root.tier > Tier.ECHO) and (said := _by_last_words(evidence, outcome)):
        return said
    by_code = _BY_EXIT_CODE.get(128 - code if code and code < 0 else code or 0)
    if root and (by_code is None or root.tier <= (Tier.ERROR if by_code is Cause.SEGFAULT else Tier.AFTERMATH)):
        return _named(root, clues)
    if root and root.signature.cause is by_code:
        return _named(root, clues)
    return _from_the_end(by_code or Cause.UNKNOWN, evidence, rank if outcome.ranks > 1 else None, code)


def _slow_to_kill(clue: Clue, evidence: Evidence) -> bool:
    """Training can limp on after some faults, and lines of different processes arrive out of order."""
    return clue.signature.grave or (clue.is_error and survival.near_last_step(clue.hit, evidence))


def crash_of_code(evidence: Evidence, outcome: Outcome) -> Diagnosis | None:
    """A fault of the code that came before something else ended the job."""
    clues = survival.unsurvived(_clues(evidence, outcome), evidence, outcome)
    root = root_of(clues, evidence)
    if root is None or not root.is_error or root.signature.cause.fault is not Fault.CODE:
        return None
    stopped_first = any(clue.tier is Tier.STOPPED and clue.hit.line < root.hit.line for clue in clues)
    return None if stopped_first or survival.went_on(clues[-1], evidence) else _named(root, clues)


def crash_before_stop(evidence: Evidence, outcome: Outcome) -> Diagnosis | None:
    """A crash of one process, while another got far enough for traingate to stop the job."""
    clues = [clue for clue in _clues(evidence, outcome) if clue.is_fatal]
    if not clues or not evidence.last_observation_line:
        return None
    # Often only one rank logs its steps. An error is harmless if any process that printed it trained on.
    progress = survival.last_lines(evidence)
    harmless = {clue.hit.text for clue in clues if clue.hit.line < progress.get(clue.hit.rank, 0)}
    unexplained = [clue for clue in clues if clue.hit.text not in harmless]
    fatal = [
        clue
        for clue in unexplained
        if survival.after_last_step(clue.hit, evidence) or (clue.hit.rank is not None and clue.is_error)
    ]
    root = root_of(fatal, evidence)
    return _named(root, fatal) if root else None


def ends_in_crash(evidence: Evidence) -> Diagnosis | None:
    """A crash, a kill or a time limit that came before training finished, by the log alone."""
    clues = survival.unsurvived(clues_of(evidence), evidence, Outcome())
    fatal = [clue for clue in clues if clue.is_fatal]
    if fatal and survival.finished_before(fatal[0].hit.line, evidence):
        clues = fatal = [clue for clue in fatal if clue.tier is Tier.SCHEDULER]
    if not fatal or survival.went_on(fatal[-1], evidence):
        return None
    root = root_of(clues, evidence)
    return _named(root, clues) if root else None


def diagnose_cases(broken: Sequence[Case], from_log: Diagnosis | None) -> Diagnosis:
    """The infrastructure is at fault only if it explains every failed case."""
    found = ((signature_of(case.message[:2000]), case) for case in broken)
    own = next((pair for pair in found if pair[0].cause.fault is Fault.CODE), None)
    signature, case = own or (signature_of(broken[0].message[:2000]), broken[0])
    cause = Cause.CODE if signature.cause is Cause.UNKNOWN else signature.cause
    if from_log and from_log.cause in (cause, Cause.SEGFAULT):
        return from_log
    first_line = case.message.strip().partition("\n")[0][:400]
    return named(cause, first_line or case.name, permanent=signature.permanent)


def _clues(evidence: Evidence, outcome: Outcome) -> list[Clue]:
    """What a job prints while traingate shuts it down says nothing, unless that rank had failed by itself."""
    clues, stop = clues_of(evidence), outcome.stop_line
    return [clue for clue in clues if stop is None or clue.hit.line <= stop or clue.hit.rank in outcome.failed_ranks]


def _named(root: Clue, clues: Sequence[Clue]) -> Diagnosis:
    cause = root.signature.cause
    permanent = any(clue.signature.permanent and clue.signature.cause is cause for clue in (root, *clues))
    return named(cause, root.hit.text.strip()[:1000], line=root.hit.line, rank=root.hit.rank, permanent=permanent)


def _by_last_words(evidence: Evidence, outcome: Outcome) -> Diagnosis | None:
    end = outcome.stop_line or evidence.line_count
    for hit in evidence.tail:
        recent = max(evidence.last_observation_line, end - LAST_WORDS) < hit.line <= end
        if recent and not is_aside(hit.text) and (cause := by_words(hit.text)):
            return named(cause, hit.text.strip(), line=hit.line, rank=hit.rank)
    return None


def _from_the_end(cause: Cause, evidence: Evidence, rank: int | None, code: int | None) -> Diagnosis:
    """With no signature to go by, the last words of the job or of its failed rank are the best evidence."""
    said = [hit for hit in evidence.tail if hit.text.strip() and rank in (None, hit.rank)]
    if said and cause is Cause.UNKNOWN and said[-1].line > evidence.last_observation_line:
        return named(cause, said[-1].text.strip()[:1000], line=said[-1].line, rank=said[-1].rank)
    return named(cause, f"exit code {code}", rank=rank)
