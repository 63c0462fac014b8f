"""report.html in real Chromium. Every test also fails on a console message, a script error or a request."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.results import HOSTILE, full_of, judged, largest_run, rendered, trend_of, varied_run
from traingate.reports import render_reports
from traingate.reports.text import visible

PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    complaints, pages = [], []

    def open_page(files=None, name="report.html", **settings):
        files = files or rendered(*varied_run(), trends={"llama/fsdp=4": trend_of([1.85, 1.84, 2.6])})
        (tmp_path / name).write_bytes(files[name])
        url = (tmp_path / name).as_uri()
        page = browser.new_page(**settings)
        pages.append(page)
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: request.url == url or complaints.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def card(page, name):
    return page.locator(".test", has=page.get_by_role("heading", name=name, exact=True))


def open_all(page):
    page.evaluate("document.querySelectorAll('details').forEach(test => test.open = true)")


def point_at(plot, share):
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    plot.hover(position={"x": box["width"] * share, "y": box["height"] / 2})


def test_the_verdict_and_its_reasons_are_on_the_first_screen(visit):
    page = visit()
    expect(page.locator("h1")).to_have_text("training failed")
    expect(page.locator("header").get_by_text("loss is NaN at step 75")).to_be_in_viewport()
    assert page.locator(".test[open] h2").all_inner_texts() == ["llama/fsdp=4", "mixtral", "resume"]


def test_a_test_shows_all_that_is_known_of_it_without_javascript(visit):
    page = visit(java_script_enabled=False)
    drifted, broken = card(page, "llama/fsdp=4"), card(page, "mixtral")
    titles = ["Loss", "Step time", "Device load", "Gradient norm", "Final loss", "Median step time"]
    assert drifted.locator("figcaption b").all_inner_texts() == titles
    for shape in ("path.band", "rect.warmup", ".wrong text"):
        expect(drifted.locator(shape)).to_be_visible()
    for text in ("all 300 losses are finite", "baseline of 5 runs", "H100"):
        expect(drifted).to_contain_text(text)
    for text in ("nan_loss, a fault of the code", "the job was preempted", "NaN or infinite", "traingate run mixtral"):
        expect(broken).to_contain_text(text)
    expect(broken.locator(".shows td")).to_have_text("step 75 | loss nan")


def test_the_mark_stands_at_the_step_that_went_wrong(visit):
    plot = card(visit(), "llama/fsdp=4").locator(".plot").first
    mark, grid = (plot.locator(part).evaluate("e => e.getBoundingClientRect()") for part in (".wrong line", ".grid"))
    assert 1 + 299 * (mark["x"] - grid["x"]) / grid["width"] == pytest.approx(140, abs=1)


def test_hovering_shows_the_value_of_the_nearest_step(visit):
    page = visit(rendered(judged("a", series={"loss": [4.25, 3.5, np.nan, 1.125, 1]})))
    for share, text in ((0.27, "step 2 Loss: 3.5"), (0.5, "step 3 Loss: NaN"), (0.7, "step 4 Loss: 1.125")):
        point_at(page.locator(".plot"), share)
        expect(page.locator("#tip")).to_have_text(text)
    page.locator("h1").hover()
    expect(page.locator("#tip")).to_be_hidden()


def test_the_band_and_the_trend_have_values_too_by_pointer_and_by_key(visit):
    page = visit(viewport={"width": 1200, "height": 3000})
    plots = card(page, "llama/fsdp=4").locator(".plot")
    point_at(plots.nth(4), 0.95)
    expect(page.locator("#tip")).to_have_text("2026-01-03 04:00 3f9c2d1 passed Final loss: 2.6")
    plots.first.press("ArrowRight")
    expect(page.locator("#tip")).to_have_text(re.compile(r"step 1\s+Loss: 4\.\d+\s+expected: 4.65 to 4.95"))


def test_the_filter_narrows_the_tests_and_a_link_brings_one_back(visit):
    page = visit()
    names = page.locator(".test:visible h2")
    page.get_by_role("searchbox").fill("LLAMA")
    expect(names).to_have_text(["llama/fsdp=4", "llama/fsdp=1"])
    page.get_by_role("button", name="3 passed").click()
    expect(names).to_have_text(["llama/fsdp=1"])
    page.get_by_role("link", name="mixtral").click()
    expect(card(page, "mixtral")).to_be_in_viewport()


def test_a_tests_packages_are_one_click_away(visit):
    page = visit()
    card(page, "mixtral").get_by_role("link", name="1 listed").click()
    expect(page.get_by_text("torch 2.13.0")).to_be_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_can_be_read_in_both_schemes(visit, scheme):
    page = visit(color_scheme=scheme)

    def luminance(selector, name):
        colour = page.locator(selector).first.evaluate("(e, name) => getComputedStyle(e)[name]", name)
        channels = np.array(re.findall(r"\d+", colour), dtype=float) / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    paper = luminance(".test", "backgroundColor")
    assert (paper > 0.5) == (scheme == "light")
    for selector in ("h2", ".time", "h1 strong", ".error .reason strong", ".passed .reason strong", ".about a"):
        ink = luminance(selector, "color")
        assert max(ink, paper) / min(ink, paper) >= 4.5, selector  # WCAG's level AA


def test_nothing_is_wider_than_a_phone_and_a_tap_shows_values(visit):
    files = rendered(*varied_run(), full_of("x" * 300), name="y" * 200)
    page = visit(files, viewport={"width": 360, "height": 740}, is_mobile=True, has_touch=True)
    open_all(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".plot").first.tap()
    expect(page.locator("#tip")).to_contain_text("Loss:")


def test_users_text_stays_text(visit):
    trends = {text: trend_of([1, 2], commit=text) for text in HOSTILE}
    page = visit(rendered(*map(full_of, HOSTILE), name=HOSTILE[0], trends=trends))
    open_all(page)
    point_at(page.locator(".plot").nth(1), 0.5)
    expect(page.locator("#tip")).to_contain_text(HOSTILE[0])
    assert page.locator("h2").all_text_contents() == [visible(text) for text in HOSTILE]
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.evaluate("window.pwned") is None


def test_the_badge_is_an_image_that_shows_its_label_as_text(visit):
    page = visit(rendered(judged("a"), name=HOSTILE[0][:60]), "badge.svg")
    assert page.locator("text").all_text_contents() == [HOSTILE[0][:60], "1/1 passed"]
    assert page.evaluate("window.pwned") is None


def test_a_page_of_200_long_tests_opens_and_answers(visit):
    page = visit(render_reports(*largest_run(steps=5000)))
    last = page.locator(".test").last
    last.locator("summary").click()
    point_at(last.locator(".plot").first, 0.5)
    expect(page.locator("#tip")).to_contain_text("expected:")
