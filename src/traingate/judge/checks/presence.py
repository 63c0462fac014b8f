"""`evidence`: the job showed that it trained."""

import numpy as np

from traingate.judge.checks.bounds import bounded
from traingate.judge.checks.health import CLOSING_OVERFLOWS
from traingate.model.checks import Checks
from traingate.model.evidence import Evidence, Pattern, Series
from traingate.model.outcome import Outcome
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding

# Trainer closes so, and with a high throughput, when it had no step to do or every loss was NaN.
EMPTY_SUMMARY = Pattern("empty summary", r"'train_loss': '?0(?:\.0+)?'?[,}]", ("train_runtime",))


def has_rate(throughput: Series) -> bool:
    return bool((np.isfinite(throughput.values) & (throughput.values > 0)).any())


def evidence_check(checks: Checks, evidence: Evidence, outcome: Outcome) -> Finding:
    if evidence.unreadable:
        return Finding.missing("evidence", "; ".join(evidence.unreadable[:3]))
    if EMPTY_SUMMARY.key in evidence.hits and not (evidence.metric("loss") or evidence.cases):
        return Finding.missing("evidence", "Trainer's mean loss is exactly 0: no step ran, or no loss was finite")
    if gap := _loss_dropped(evidence) or _never_stepped(evidence):
        return Finding.missing("evidence", gap)
    if shown := _shown(evidence):
        return Finding.of("evidence", True, f"the job showed {shown}")
    if waiver := _waiver(checks, outcome):
        return Finding("evidence", CheckStatus.SKIPPED, f"`{waiver}` stands in for a loss")
    if evidence.metric("throughput"):
        return Finding.missing("evidence", "no loss was logged, and the throughput was never above 0")
    what = "no loss, throughput or passing case was found" if evidence.line_count else "the job printed nothing"
    remedy = evidence.hint or "Print the loss, or set `checks: {exit_code: 0}` to judge by the exit code alone."
    return Finding.missing("evidence", f"{what}, so nothing shows that it trained. {remedy}")


def _loss_dropped(evidence: Evidence) -> str:
    """Megatron prints a mean loss only if it is above 0, which NaN is not. Its other columns go on."""
    loss, pace = evidence.metric("loss"), evidence.metric("step_time") or evidence.metric("throughput")
    if len(loss) < 2 or loss.lines is None or pace.lines is None or pace.lines[-1] <= loss.lines[-1]:
        return ""
    shared = np.flatnonzero(np.isin(pace.lines, loss.lines))
    if len(shared) < len(loss) or not (loss.has_steps and pace.has_steps):
        return ""
    lines_without, steps_without = len(pace) - 1 - shared[-1], pace.steps[-1] - loss.steps[-1]
    if lines_without <= np.diff(shared).max() or steps_without < CLOSING_OVERFLOWS:
        return ""
    return (
        f"no loss was logged after step {loss.steps[-1]}, though the steps go on to {pace.steps[-1]}; "
        "some trainers leave a NaN out"
    )


def _never_stepped(evidence: Evidence) -> str:
    rates = evidence.metric("lr")
    if len(rates) < 2 or rates.values.any() or evidence.metric("loss") or not evidence.metric("throughput"):
        return ""
    return "no loss was logged and the learning rate stayed 0, as when a loss scaler skips every step"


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
