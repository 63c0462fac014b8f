"""Which errors a job outlived, and whether its training had finished."""

import re
from collections.abc import Sequence

from traingate.judge.checks.steps import pacing_series
from traingate.judge.diagnosis.clues import EPOCH_HEADING, FINISHED, Clue, hits_of
from traingate.judge.diagnosis.signatures import Tier
from traingate.model.evidence import Evidence, Hit
from traingate.model.outcome import Outcome

_STEPS_IN_FLIGHT = 2  # that other ranks may still log after one has crashed
_LAST_LINES = 100
_FRACTION = r"(?i)(step|iter(?:ation)?|epoch)?[\s:=\[(]{0,12}(?<![\d.])(\d{1,12}) {0,8}(?:/|of) {0,8}(\d{1,12})\b"
_OPEN_BAR = r"(?<!100)%\|[^|]*\| *\d+/\d+ \["
_PART = r"(?:epoch|fold|stage|round|phase|trial)"
_NOT_THE_END = rf"(?i)\b(?:{_PART}\W{{0,3}}\d+|when|once|if|until|before)\b.{{0,40}}training|training(?: \w+)? {_PART}"


def last_lines(evidence: Evidence) -> dict[int | None, int]:
    """The line of each rank's last value."""
    last: dict[int | None, int] = {}
    for curve in evidence.curves:
        if len(curve) and (line := curve.line(-1)):
            last[curve.rank] = max(min(line, evidence.last_observation_line), last.get(curve.rank, 0))
    return last


def after_last_step(hit: Hit, evidence: Evidence) -> bool:
    # An exception closes a progress bar, which is then drawn once more, with a count that it had not yet shown.
    if (
        re.search(_OPEN_BAR, evidence.last_observation)
        and 0 < _steps_before(hit, evidence) >= evidence.observations - 1
    ):
        return True
    return hit.line >= evidence.last_observation_line or hit.observations >= evidence.observations


def near_last_step(hit: Hit, evidence: Evidence) -> bool:
    return 0 < _steps_before(hit, evidence) >= evidence.observations - _STEPS_IN_FLIGHT


def _steps_before(hit: Hit, evidence: Evidence) -> int:
    """With those on its own line: a message is glued to the end of all the draws of a bar."""
    lines = evidence.metric("loss").lines
    return hit.observations + (0 if lines is None else int((lines == hit.line).sum()))


def unsurvived(clues: Sequence[Clue], evidence: Evidence, outcome: Outcome) -> list[Clue]:
    """The clues after which the job, or the rank that printed them, trained no more."""
    progress = last_lines(evidence) if clues else {}
    last_words = (clue.hit for clue in clues if clue.signature.winds_down and near_last_step(clue.hit, evidence))
    ending = next(last_words, None)

    def ended(hit: Hit) -> bool:
        if after_last_step(hit, evidence) or (ending and hit.line >= ending.line):
            return True
        if hit.rank is None or hit.line < progress.get(hit.rank, 0):
            return False
        return hit.rank in progress or hit.rank in outcome.failed_ranks or near_last_step(hit, evidence)

    return [clue for clue in clues if ended(clue.hit)]


def went_on(last: Clue, evidence: Evidence) -> bool:
    """With no step in the log to go by, a job has survived its last error if much else, or its own end, came after."""
    if evidence.last_observation_line or last.tier is Tier.SCHEDULER:
        return False
    # The tail has no blank lines, which is all that a table's rows are to the log.
    is_in_tail = any(hit.line <= last.hit.line for hit in evidence.tail)
    much_followed = not is_in_tail and evidence.line_count - last.hit.line > _LAST_LINES
    return much_followed or any(line > last.hit.line for line in _ends(evidence))


def finished_before(line: int, evidence: Evidence) -> bool:
    last, left = evidence.last_observation_line, steps_left(evidence)
    # With steps left, words just above a traceback are those of a `finally`.
    said_so = any(last <= end < line - bool(left) for end in _ends(evidence))
    return said_so or (last < line and left is False)


def steps_left(evidence: Evidence) -> bool | None:
    """What the last step's line and its epoch's heading say, as in `step 40/200`. None with no total for the run."""
    text = evidence.last_observation
    if re.search(_OPEN_BAR, text):
        return True
    headings = hits_of(EPOCH_HEADING, evidence)
    if headings and "epoch" not in text.lower() and re.search(_FRACTION, text):
        if headings[-1].line > evidence.last_observation_line:
            return True
        text = f"{headings[-1].text} {text}"
    series = pacing_series(evidence)
    short = 1 if series and series.point(0)[0] == 0 else 0  # a counter from 0 ends one short of its total
    fractions = [(word.lower(), int(total) - int(done)) for word, done, total in re.findall(_FRACTION, text)]
    counters = {word for word, _ in fractions} - {""}
    if any(word and left > short for word, left in fractions):
        return True
    whole = counters and ("epoch" in counters or "epoch" not in text.lower())
    return False if whole and all(0 <= left <= short for _, left in fractions) else None


def _ends(evidence: Evidence) -> list[int]:
    return [hit.line for hit in hits_of(FINISHED, evidence) if not re.search(_NOT_THE_END, hit.text)]
