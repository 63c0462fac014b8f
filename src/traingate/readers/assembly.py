"""Puts together what the log and the files gave."""

from dataclasses import replace

import numpy as np

from traingate.model.evidence import Case, Evidence, FileMatches, Hit, Hits, Series
from traingate.readers.choice import Reading, best_series
from traingate.readers.console.log import TAIL_LINES, LogReader
from traingate.readers.tracks import Source

_COUNTED_FIRST = ("loss", "step_time", "throughput", "grad_norm")
_NO_OBSERVATION = frozenset({"eval_loss", "lr", "loss_scale"})


def assemble(
    logs: list[LogReader], readings: list[Reading], sources: list[Source], files: dict[str, FileMatches]
) -> Evidence:
    series = best_series(readings)
    offered = [offer.series for reading in readings for offer in reading.offers.values()]
    in_log = _observed([each for each in offered if each.lines is not None])
    anywhere = _observed(offered)
    reports = [source for source in sources if source.cases is not None]
    hits: dict[str, Hits] = {}
    for log in logs:
        for key, found in log.search.found.items():
            earlier, later = hits.get(key, Hits()), found.hits()
            hits[key] = Hits(earlier.count + later.count, earlier.kept + _placed(later.kept, in_log))
    curves = tuple(curve for reading in readings for curve in reading.curves)
    ends = (each.lines[-1] for each in curves if each.lines is not None and each.name not in _NO_OBSERVATION)
    last_line = int(max(ends, default=0))
    return Evidence(
        series=series,
        curves=curves,
        cases=_cases(reports) if reports else None,
        cases_complete=all(report.complete for report in reports),
        hits=hits,
        case_hits={key: case for report in reports for key, case in report.case_hits.items()},
        files=files,
        tail=_placed(tuple(hit for log in logs for hit in log.tail())[-TAIL_LINES:], in_log),
        line_count=logs[-1].line_count if logs else 0,
        observations=len(anywhere) if anywhere else 0,
        last_observation_line=last_line,
        last_observation=next((log.text_of(last_line) for log in logs if 0 < last_line <= log.line_count), ""),
        hint="" if "loss" in series else next(filter(None, (log.near_misses.hint() for log in logs)), ""),
        unreadable=tuple(f"{source.name} {source.problem}" for source in sources if source.problem),
        exit_code=next((source.exit_code for source in sources if source.exit_code), None),
    )


def _observed(series: list[Series]) -> Series | None:
    """The series whose points are the training's observations."""
    for name in _COUNTED_FIRST:
        if named := [each for each in series if each.name == name]:
            return max(named, key=len)
    return max((each for each in series if each.name not in _NO_OBSERVATION), key=len, default=None)


def _placed(hits: tuple[Hit, ...], observed: Series | None) -> tuple[Hit, ...]:
    """Add to each line how far training was."""
    if not hits or observed is None or observed.lines is None:
        return hits
    lines = observed.lines
    if (lines[1:] < lines[:-1]).any():
        lines = np.maximum.accumulate(lines)  # one rank's lines may lag behind another's
    before = np.searchsorted(lines, [hit.line for hit in hits]).tolist()
    return tuple(
        replace(hit, observations=count, step=observed.point(count - 1)[0]) if count else hit
        for hit, count in zip(hits, before, strict=True)
    )


def _cases(reports: list[Source]) -> tuple[Case, ...]:
    """A session that wrote both a JUnit file and a report log counts once."""
    junit = [case for report in reports if not report.repeats_junit for case in report.cases or ()]
    known = {(case.classname, case.name, case.status) for case in junit}
    others = [case for report in reports if report.repeats_junit for case in report.cases or ()]
    return (*junit, *(case for case in others if (case.classname, case.name, case.status) not in known))
