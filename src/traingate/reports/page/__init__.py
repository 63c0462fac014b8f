"""`report.html`: one page that holds all it needs."""

import base64
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from traingate.model.baseline import TrendPoint
from traingate.model.curves import Curves
from traingate.model.hardware import Provenance
from traingate.model.result import Result, TestResult
from traingate.reports import phrases
from traingate.reports.page import charts
from traingate.reports.page.plot import Plot
from traingate.reports.text import visible

_HERE = Path(__file__).parent
# What all tests share, so that the page stays under 10 MB.
_POINTS = 90_000
_CASES = 5_000
_OPEN_AT_FIRST = 5
_POINTS_WHEN_OPEN = 3_000  # the tests that are seen first keep their detail however many others there are


class Card(NamedTuple):
    test: TestResult
    is_open: bool
    plots: list[Plot]
    figures: list[tuple[str, str]]  # the metrics that have no plot
    trend: Sequence[TrendPoint]
    trend_plots: list[Plot]


def report_html(
    result: Result, curves_of: Callable[[TestResult], Curves], trends: Mapping[str, Sequence[TrendPoint]]
) -> str:
    tests = phrases.worst_first(result.tests)
    counts = Counter(test.status for test in tests)
    # Most tests share theirs, so each list is shown once, at the end.
    package_lists = {listed: n for n, listed in enumerate(dict.fromkeys(filter(None, map(_packages, tests))), 1)}
    style, script = _read("report.css"), _read("report.js")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        auto_reload=False,
        optimized=False,
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(duration=phrases.seconds, link=_link)
    return templates.get_template("report.html.jinja").render(
        result=result,
        cards=_cards(tests, curves_of, trends),
        troubled=phrases.to_explain(tests),
        package_lists=package_lists,
        counts=counts,
        most_cases=max(_CASES // max(sum(bool(test.case_results) for test in tests), 1), 5),
        phrases=phrases,
        trend_name=charts.trend_name,
        setting=_setting,
        packages=_packages,
        style=Markup(style),
        script=Markup(script),
        # Whatever got past the escaping could still neither run nor fetch anything.
        policy=f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'",
    )


def _cards(
    tests: Sequence[TestResult], curves_of: Callable[[TestResult], Curves], trends: Mapping[str, Sequence[TrendPoint]]
) -> Iterator[Card]:
    """One at a time, so that only one test's curves are ever in memory."""
    plotted = [bool(charts.plotted_metrics(test)) for test in tests]
    points = _POINTS // max(sum(plotted), 1)
    for place, (test, has_plots) in enumerate(zip(tests, plotted, strict=True)):
        is_open = place == 0 or (place < _OPEN_AT_FIRST and bool(phrases.to_explain([test])))
        own_points = max(points, _POINTS_WHEN_OPEN) if is_open else points
        plots = charts.metric_plots(test, curves_of(test), own_points) if has_plots else []
        titles = {name: charts.kind_of(name).title for name in test.metrics}
        drawn = {plot.title for plot in plots}
        figures = [(title, charts.figure(test, name)) for name, title in titles.items() if title not in drawn]
        trend = trends.get(test.name, ())[-charts.TREND_RUNS :]
        yield Card(test, is_open, plots, figures[:40], trend, charts.trend_plots(trend))


def _setting(test: TestResult) -> list[tuple[str, str]]:
    """Where and on what a test ran, as names and values."""
    facts = {
        "Target": test.target,
        "Seed": test.seed,
        "Exit code": test.exit_code,
        "Queued": phrases.seconds(test.queued_s) if test.queued_s >= 1 else None,
        "Accelerator time": phrases.seconds(test.accelerator_s),
        **(_machine(test.environment) if test.environment else {}),
    }
    return [(name, str(value)) for name, value in facts.items() if value not in (None, "")]


def _machine(machine: Provenance) -> dict[str, str | None]:
    devices = Counter(device.name for device in machine.devices)
    return {
        "Architecture": machine.arch,
        "Devices": ", ".join(f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in devices.items()),
        "Driver": machine.driver,
        "Python": machine.python,
        "Commit": machine.commit and machine.commit[:12] + ", with changes" * machine.dirty,
    }


def _packages(test: TestResult) -> tuple[tuple[str, str], ...]:
    return tuple(test.environment.packages.items()) if test.environment else ()


def _shown(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return visible(value)
    return value


def _link(path: str) -> str:
    """A link within the run's folder; nothing for a path outside it."""
    return "" if os.path.isabs(path) else quote(path, errors="replace")


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
