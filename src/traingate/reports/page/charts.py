"""Which plots a test gets, and what each shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from traingate.model.baseline import TrendPoint
from traingate.model.curves import Band, Curves
from traingate.model.evidence import Floats, Integers, Series
from traingate.model.result import TestResult
from traingate.model.verdict import CheckStatus
from traingate.reports import phrases
from traingate.reports.page.axes import Axis
from traingate.reports.page.plot import Expected, Plot
from traingate.reports.page.thinning import thin


class Kind(NamedTuple):
    title: str
    unit: str = ""
    log_from: float = math.inf  # the ratio of highest to lowest from which the axis is logarithmic
    is_timing: bool = False  # its warm-up is shaded, and its figure is a median
    factor: float = 1.0


# In the order in which they are shown. The user's own metrics follow.
KINDS = {
    "loss": Kind("Loss", log_from=100),
    "step_time": Kind("Step time", "s", log_from=20, is_timing=True),
    "device_load": Kind("Device load", "%", factor=100),
    "grad_norm": Kind("Gradient norm", log_from=100),
    "lr": Kind("Learning rate"),
    "throughput": Kind("Throughput", is_timing=True),
    "eval_loss": Kind("Evaluation loss", log_from=100),
    "device_memory": Kind("Device memory", "MiB"),
    "device_power": Kind("Device power", "W"),
    "loss_scale": Kind("Loss scale", log_from=20),
}
MOST_PLOTS = 10
TREND_RUNS = 30
_FEWEST_POINTS, _MOST_POINTS = 20, 1200
_LEAD_SHARE = 4  # the first plot is drawn large, and gets as many points as this many others


def kind_of(name: str, typical: float | None = None) -> Kind:
    kind = KINDS.get(name) or Kind(name, log_from=1000)
    return kind._replace(unit="ms", factor=1000) if kind.unit == "s" and typical and typical < 1 else kind


def plotted_metrics(test: TestResult) -> list[str]:
    """The metrics with more than one point. One that a check faults is never left out."""
    names = [name for name in dict.fromkeys([*KINDS, *test.metrics]) if name in test.metrics]
    names = [name for name in names if test.metrics[name].count > 1]
    faulted = {check.metric for check in phrases.unmet(test)}
    kept = set(sorted(names, key=lambda name: name not in faulted)[:MOST_PLOTS])
    return [name for name in names if name in kept]


def metric_plots(test: TestResult, curves: Curves, points: int) -> list[Plot]:
    """The test's plots, with about `points` points among them."""
    names = [name for name in plotted_metrics(test) if len(curves.series.get(name, ())) > 1]
    share = points // (len(names) + _LEAD_SHARE - 1)
    budgets = [min(max(share * (1 if n else _LEAD_SHARE), _FEWEST_POINTS), _MOST_POINTS) for n in range(len(names))]
    return [
        _metric_plot(test, name, curves.series[name], curves.bands.get(name), budget)
        for name, budget in zip(names, budgets, strict=True)
    ]


def _metric_plot(test: TestResult, name: str, series: Series, band: Band | None, budget: int) -> Plot:
    kind = kind_of(name, test.metrics[name].median)
    # Steps that start again (a restart, or one pytest case after another) can't be an axis.
    by_step = series.has_steps and bool((series.steps[1:] > series.steps[:-1]).all())
    wrong = _first_wrong(test, name, series)
    kept = thin(series.values, budget)
    kept = kept if wrong is None else np.union1d(kept, [wrong])

    def x_of(index: int) -> float:
        return float(series.steps[index] if by_step else index + 1)

    xs = [x_of(index) for index in kept.tolist()]
    ys = [value * kind.factor for value in series.values[kept].tolist()]
    expected = _expected(band, (series.steps[kept] if series.has_steps else kept + 1).astype(np.float64), kind.factor)
    extent = ys + ([*expected.low, *expected.high] if expected else []) + ([0, 100] if kind.unit == "%" else [])
    return Plot(
        title=kind.title,
        x_name="step" if by_step else "sample" if name.startswith("device_") else "observation",
        xs=xs,
        ys=ys,
        x=Axis(xs[0], max(xs[-1], xs[0] * (1 + 1e-9))),
        y=Axis.around(extent, kind.log_from),
        unit=kind.unit,
        figure=figure(test, name),
        expected=expected,
        warmup_until=x_of(min(test.warmup, len(series) - 1)) if kind.is_timing and test.warmup else None,
        wrong_at=None if wrong is None else x_of(wrong),
        restarts=frozenset() if by_step else frozenset(map(x_of, _restarts(series, kept))),
    )


def _restarts(series: Series, kept: Integers) -> list[int]:
    """The kept points whose step is lower than that of the kept point before."""
    return list(kept[1:][np.diff(series.steps[kept]) < 0].tolist()) if series.has_steps else []


def figure(test: TestResult, name: str) -> str:
    """The number that sums a metric up."""
    kind, summary = kind_of(name), test.metrics[name]
    if name == "step_time" and (median := phrases.step_time(test)):
        return f"median {median}"
    if (kind.is_timing or name.startswith("device_")) and summary.median is not None:
        value = summary.steady_median if kind.is_timing and summary.steady_median is not None else summary.median
        return f"median {phrases.number(value * kind.factor)} {kind.unit}".replace(" %", "%").strip()
    last = phrases.number(summary.last[1])
    return last if summary.count == 1 else f"{phrases.number(summary.first[1])} → {last}"


def _first_wrong(test: TestResult, name: str, series: Series) -> int | None:
    """The index of the earliest point that a failed check names."""
    indices = []
    for check in test.checks:
        if check.status is not CheckStatus.FAILED or check.metric != name:
            continue
        if check.name == "finite" and not (finite := np.isfinite(series.values)).all():
            indices.append(int(finite.argmin()))  # right even where steps repeat, or none were printed
        elif check.step is not None and series.has_steps:
            indices.append(int(np.abs(series.steps - check.step).argmin()))
        elif check.step is not None:
            indices.append(min(max(check.step - 1, 0), len(series) - 1))
    return min(indices, default=None)


def _expected(band: Band | None, steps: Floats, factor: float) -> Expected | None:
    if band is None or not len(band.steps):
        return None

    def at_steps(values: Floats) -> list[float]:
        if band.means is None:
            found = np.interp(steps, band.steps, values, math.nan, math.nan)
        else:
            found = _by_window(steps, band.steps, values)
        return [value * factor for value in found.tolist()]

    means = None if band.means is None else at_steps(band.means)
    return Expected(band.label, at_steps(band.centre), at_steps(band.low), at_steps(band.high), means)


def _by_window(steps: Floats, middles: Integers, values: Floats) -> Floats:
    """A mean holds for its whole window, so it is drawn flat. The outer windows are as wide as their neighbours."""
    reach = np.diff(middles).max() / 2 + 1 if len(middles) > 1 else math.inf
    nearest = np.searchsorted((middles[1:] + middles[:-1]) / 2, steps, side="right")
    return np.where(np.abs(steps - middles[nearest]) <= reach, values[nearest], math.nan)


def trend_plots(trend: Sequence[TrendPoint]) -> list[Plot]:
    """The final loss and the step time of the test's latest runs, where they changed."""
    plots = []
    for title, metric, values in (
        ("Final loss", "loss", [point.final_loss for point in trend]),
        ("Median step time", "step_time", [point.step_time for point in trend]),
    ):
        known = [(run, value) for run, value in enumerate(values) if value is not None]
        if len({value for _, value in known}) > 1:
            kind = kind_of(metric, known[-1][1])
            ys = [value * kind.factor for _, value in known]
            points = [trend[run] for run, _ in known]
            plots.append(
                Plot(
                    title=title,
                    x_name="run",
                    xs=[run + 1 for run, _ in known],
                    ys=ys,
                    x=Axis(1, len(trend)),
                    y=Axis.around(ys, kind.log_from),
                    unit=kind.unit,
                    statuses=[str(point.status) for point in points],
                    names=[trend_name(point) for point in points],
                )
            )
    return plots


def trend_name(point: TrendPoint) -> str:
    return " ".join(filter(None, (point.started_at[:16].replace("T", " "), (point.commit or "")[:7], point.status)))
