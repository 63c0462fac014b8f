"""`history`, for a terminal."""

from collections.abc import Sequence
from typing import TextIO

from traingate.model.baseline import TrendPoint
from traingate.model.trend import History, Shift
from traingate.model.units import duration_text
from traingate.model.verdict import Status
from traingate.reports.terminal.layout import cell, print_table, write

_RECENT = 20
_MARKS = {Status.PASSED: ".", Status.FAILED: "F", Status.ERROR: "E"}


def print_histories(histories: Sequence[History], stream: TextIO, *, each_run: bool) -> None:
    if each_run:
        for history in histories:
            write(stream, f"{cell(history.name)}\n")
            headers = ["run", "commit", "status", "attempts", "final loss", "step time", "on", ""]
            print_table(headers, map(_run_row, history.runs), stream)
            write(stream, "\n")
    headers = ["test", "runs", "passed", "flaky", "flips", "final loss", "step time", "latest results"]
    print_table(headers, map(_test_row, histories), stream)
    lines = [f"{cell(history.name)}: {cell(_shift(shift))}\n" for history in histories for shift in history.shifts]
    write(stream, "\n" + ("".join(lines) or "Neither step time nor final loss has shifted.\n"))


def _run_row(point: TrendPoint) -> list[object]:
    commit = _commit(point.commit, point.dirty)
    return [point.run_id, commit, point.status, point.attempts, *_figures(point), point.hardware, point.flags]


def _test_row(history: History) -> list[object]:
    marks = "".join(_MARKS[point.status] for point in history.runs[-_RECENT:])
    counts = [len(history.runs), history.passed, f"{history.flaky_rate:.0%}", history.flips]
    return [history.name, *counts, *_figures(history.runs[-1]), f"[{marks}]"]


def _figures(point: TrendPoint) -> list[str]:
    return [_value("final_loss", point.final_loss), _value("step_time", point.step_time)]


def _value(metric: str, value: float | None) -> str:
    return "-" if value is None else duration_text(value) if metric == "step_time" else f"{value:.5g}"


def _commit(commit: str | None, dirty: bool = False) -> str:
    return "-" if commit is None else commit[:10] + ("+changes" if dirty else "")


def _shift(shift: Shift) -> str:
    change = f" ({(shift.after - shift.before) / abs(shift.before):+.1%})" if shift.before else ""
    moved = f"{_value(shift.metric, shift.before)} to {_value(shift.metric, shift.after)}{change}"
    where = f"in run {shift.run_id}"
    if shift.commit and shift.commit != shift.previous_commit:
        where = f"at commit {_commit(shift.commit, shift.dirty)}, {where}"
    elif shift.commit:
        where += f", still at commit {_commit(shift.commit, shift.dirty)}"
    return f"{shift.metric.replace('_', ' ')} shifted from {moved} {where}"
