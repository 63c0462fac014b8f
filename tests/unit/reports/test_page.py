import math
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.results import HOSTILE, band_around, failed_check, full_of, judged, largest_run, rendered, trend_of
from traingate.model.curves import Band, Curves
from traingate.model.evidence import Series
from traingate.reports import render_reports
from traingate.reports.page.axes import SIZE, Axis
from traingate.reports.page.charts import metric_plots, trend_plots
from traingate.reports.page.thinning import thin

REPEATABLE = settings(derandomize=True, deadline=None)


def plots_of(test, points=2000):
    return {plot.title: plot for plot in metric_plots(test.result, test.curves, points)}


def elements(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page.decode())
    return found


@REPEATABLE
@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(5, 40))
def test_thinning_keeps_the_ends_the_extremes_and_the_first_nan(values, budget):
    values = np.array(values)
    kept, finite = thin(values, budget), np.isfinite(values)
    assert len(kept) <= budget
    assert (np.diff(kept) > 0).all()
    assert {0, len(values) - 1, int(finite.argmin())} <= set(kept)
    if finite.any():
        assert {values[finite].min(), values[finite].max()} <= set(values[kept])


def test_lone_spikes_and_nans_survive_in_a_long_series():
    loss = np.linspace(4, 1, 100_000)
    loss[[12_345, 40_001, 77_777, 90_000]] = 9, 0.2, np.nan, np.inf
    plot = plots_of(judged("a", series={"loss": loss}), 200)["Loss"]
    assert {12_346, 40_002, 77_778, 90_001} <= set(plot.xs)
    assert len(plot.xs) <= 200
    assert (plot.not_finite, plot.line.count("M")) == ("M778 0h0M900 0h0", 3)


@REPEATABLE
@given(st.lists(st.floats(), min_size=2, max_size=5), st.sampled_from([20, math.inf]))
def test_an_axis_holds_any_numbers_in_order(values, log_from):
    axis = Axis.around(values, log_from)
    places = [axis.place(value) for value in sorted(filter(math.isfinite, values))]
    labels = [label for _, label in axis.ticks()]
    assert places == sorted(places)
    assert all(0 <= place <= SIZE for place in places)
    assert len(set(labels)) == len(labels) <= 7


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([1.8, 4.9], ["2", "3", "4", "5"]),
        ([0, 3e-4], ["0", "1e-4", "2e-4", "3e-4"]),
        ([2, 1e9], ["1", "100", "10k", "1M", "100M"]),
        ([0, 95_000], ["0", "50k", "100k"]),
    ],
)
def test_ticks_are_round_numbers(values, labels):
    assert [label for _, label in Axis.around(values, 100).ticks()] == labels


def test_the_step_that_went_wrong_is_marked_even_where_thinning_would_drop_it():
    loss = np.linspace(4, 1, 50_000)
    test = judged("a", "failed", series={"loss": loss}, checks=(failed_check("baseline", metric="loss", step=31_415),))
    plot = plots_of(test, 100)["Loss"]
    assert plot.wrong_at == 31_415
    assert 31_415 in plot.xs


def test_a_band_is_drawn_only_where_it_is_known():
    steps, centre = np.array([2, 4]), np.array([3.0, 1.0])
    band = Band("baseline", steps, centre, centre - 1, centre + 1)
    plot = plots_of(judged("a", series={"loss": [5, 4, 3, 2, 1]}, bands={"loss": band}))["Loss"]
    assert (plot.hover["data-low"], plot.hover["data-high"]) == ("nan 2 1 0 nan", "nan 4 3 2 nan")
    assert plot.y.low <= 0


def test_a_band_of_means_is_flat_over_each_window_with_the_means_that_it_judged():
    middles, centre = np.array([2, 5]), np.array([3.0, 1.0])
    band = Band("baseline", middles, centre, centre - 1, centre + 1, means=centre + 0.5)
    plot = plots_of(judged("a", series={"loss": [1] * 9}, bands={"loss": band}))["Loss"]
    assert plot.expected.means[:6] == [3.5, 3.5, 3.5, 1.5, 1.5, 1.5]
    assert plot.hover["data-low"].endswith("0 nan nan")


def test_warm_up_is_shaded_on_timings_and_load_is_a_percentage():
    series = {"loss": [3, 2, 1, 1], "step_time": [9, 2, 1, 1], "device_load": [0.5, 0.7]}
    plots = plots_of(judged("a", series=series, warmup=2))
    assert (plots["Loss"].warmup_until, plots["Step time"].warmup_until) == (None, 3)
    assert (plots["Step time"].figure, plots["Device load"].figure) == ("median 1s", "median 60%")


def test_quick_steps_and_their_band_are_in_milliseconds():
    test = judged("a", series={"step_time": [0.25, 0.5]}, bands={"step_time": band_around([0.5, 0.5], 0.25)})
    plot = plots_of(test)["Step time"]
    assert (plot.unit, plot.ys, plot.expected.high) == ("ms", [250, 500], [750, 750])


def test_steps_that_start_again_are_plotted_in_the_order_seen():
    values = [3, 2, 3, math.nan]
    test = judged("a", "failed", series={"loss": values}, checks=(failed_check("finite", metric="loss", step=2),))
    (plot,) = metric_plots(test.result, Curves({"loss": Series.of("loss", values, [1, 2, 1, 2])}), 100)
    assert (plot.x_name, plot.xs, plot.wrong_at) == ("observation", [1, 2, 3, 4], 4)
    assert plot.line.count("M") == 2, "the two curves are not joined"


def test_a_faulted_metric_is_plotted_however_many_there_are():
    series = {f"m{n}": [1, 2] for n in range(30)}
    assert "m29" in plots_of(judged("a", "failed", series=series, checks=(failed_check("metrics", metric="m29"),)))


def test_the_trend_leaves_out_runs_that_gave_no_figure():
    loss, _ = trend_plots(trend_of([2.0, None, 1.5]))
    assert (loss.xs, loss.ys, loss.names[1]) == ([1, 3], [2.0, 1.5], "2026-01-03 04:00 3f9c2d1 passed")


@settings(REPEATABLE, max_examples=15)
@given(st.lists(st.floats(), min_size=2, max_size=4))
def test_any_numbers_give_a_page_whose_shapes_are_finite(values):
    series = dict.fromkeys(("loss", "step_time", "device_load"), values)
    page = rendered(judged("a", series=series, bands={"loss": band_around(values, 1)}, warmup=9))["report.html"]
    shapes = "".join(attributes.get("d", "") for _, attributes in elements(page))
    assert "nan" not in shapes
    assert "inf" not in shapes


@pytest.mark.parametrize("text", HOSTILE)
def test_users_text_adds_no_element_and_no_attribute(text):
    def page(text):
        trends = {text: trend_of([1, 2], commit=text)}
        return elements(rendered(full_of(text), name=text, id=text, commit=text, trends=trends)["report.html"])

    assert [(tag, list(names)) for tag, names in page(text)] == [(tag, list(names)) for tag, names in page("harmless")]
    assert not [attributes for tag, attributes in page(text) if tag == "a" and ":" in attributes["href"]]


def test_200_tests_of_100_000_steps_stay_under_10_mb():
    page = render_reports(*largest_run())["report.html"]
    assert page.count(b'aria-label="Loss by step"') == 200
    assert len(page) < 10_000_000
