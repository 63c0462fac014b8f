"""`evidence`: the job showed that it trained."""

import numpy as np

from traingate.judge.checks.bounds import bounded
from traingate.judge.curves import counted
from traingate.model.checks import Checks
from traingate.model.evidence import Evidence, Hits, Pattern, Series
from traingate.model.outcome import Outcome
from traingate.model.verdict import CheckStatus, Finding

# JSON has no NaN, so many writers put `null` in its place.
_NULL_LOSS = Pattern(
    "null loss",
    r"(?i)^(?!.*(?:val|test))(?=.*(?:step|iter|epoch)).*?(?<![\w-])(?:train[_/])?loss['\"]?[ :=]{1,3}(?:null|none)\b",
    ("null", "None"),
)
# Trainer closes so, and with a high throughput, when it had no step to do or every loss was NaN.
_EMPTY_SUMMARY = Pattern("empty summary", r"'train_loss': '?0(?:\.0+)?'?[,}]", ("train_runtime",))
PATTERNS = (_NULL_LOSS, _EMPTY_SUMMARY)


def has_rate(throughput: Series) -> bool:
    return bool((np.isfinite(throughput.values) & (throughput.values > 0)).any())


def evidence_check(checks: Checks, evidence: Evidence, outcome: Outcome) -> Finding:
    if evidence.unreadable:
        return Finding.missing("evidence", "; ".join(evidence.unreadable[:3]))
    if doubt := _doubt(evidence):
        return Finding.missing("evidence", doubt)
    if shown := _shown(evidence):
        return Finding.of("evidence", True, f"the job showed {shown}")
    if waiver := _waiver(checks, outcome):
        return Finding("evidence", CheckStatus.SKIPPED, f"`{waiver}` stands in for a loss")
    if evidence.metric("throughput"):
        return Finding.missing("evidence", "no loss was logged, and the throughput was never above 0")
    what = "no loss, throughput or passing case was found" if evidence.line_count else "the job printed nothing"
    remedy = evidence.hint or "Print the loss, or set `checks: {exit_code: 0}` to judge by the exit code alone."
    return Finding.missing("evidence", f"{what}, so nothing shows that it trained. {remedy}")


def _doubt(evidence: Evidence) -> str:
    """Why what the job showed can't be taken for training."""
    loss = evidence.metric("loss")
    if not loss:
        is_empty = _EMPTY_SUMMARY.key in evidence.hits and not evidence.cases
        return "Trainer's summary has a train_loss of exactly 0: no step ran, or none was finite" if is_empty else ""
    if loss.lines is None or len(loss) < 2:
        return ""
    nulls = [hit.line for hit in evidence.hits.get(_NULL_LOSS.key, Hits()).kept if hit.line > loss.lines[0]]
    # A null between two losses shows a logger that writes one whenever no loss is due.
    if nulls and nulls[0] > loss.lines[-1]:
        return f"the loss is null from line {nulls[0]} on, though the steps go on; some writers put that for a NaN"
    return ""


def _shown(evidence: Evidence) -> str:
    if loss := evidence.series.get("loss"):
        return counted(len(loss), "loss value")
    if (rates := evidence.series.get("throughput")) and has_rate(rates):
        return counted(len(rates), "throughput value")
    passed = sum(case.status == "passed" for case in evidence.cases or ())
    return counted(passed, "passing case") if passed else ""


def _waiver(checks: Checks, outcome: Outcome) -> str:
    """The first check that asks for something to be there."""
    asks = {
        "exit_code": not isinstance(checks.exit_code, bool) and outcome.exit_code is not None,
        "log": checks.log is not None and bool(checks.log.contains or checks.log.matches),
        "files": bool(checks.files),
        "steps": checks.steps is not None,
        **{name: True for name, _ in bounded(checks)},
    }
    return next((name for name, asked in asks.items() if asked), "")
