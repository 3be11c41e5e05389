"""The report in Chromium, at desktop and phone width."""

import shutil
from importlib.resources import files

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import gradcast

MARKUP = "</style><script>alert(1)</script><img src=x onerror=alert(1)>\"'{{ 7 * 7 }}"
# JavaScript: returns each pair of overlapping labels in a plot, and each label outside the viewport.
FIND_OVERLAPS = """() => [...document.querySelectorAll(".plot")].flatMap(plot => {
    const texts = [...plot.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
    const overlaps = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
    return texts.flatMap(([name, a], index) => a.left < 0 || a.right > innerWidth ? [[name]]
        : texts.slice(index + 1).filter(([, b]) => overlaps(a, b)).map(([other]) => [name, other]));
})"""


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on the PATH; .ci/run installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Return the report's path and the backtest's result, by period count."""
    markup_log = gradcast.simulate(periods=14, rows=500, truth=True).with_columns(pl.format("{}<b>", "slot"))
    markup_log = markup_log.rename({"slot": MARKUP, "site": "W" * 300, "true_p": "<i>p", "label": "</title><i>"})
    flights = pl.read_parquet(str(files("gradcast") / "data" / "flights.parquet")).gather_every(10)
    logs = {
        14: (
            markup_log,
            {"time": "time", "label": "</title><i>", "baseline": "<i>p", "slice": [MARKUP], "group": "user"},
        ),
        365: (flights, {"time": "date", "label": "late", "compare_period": "3d"}),
    }
    results = {}
    for period_count, (log, options) in logs.items():
        out = tmp_path_factory.mktemp("report")
        policies = "lookahead,iu,bu-3,fgd-linear-3,frozen"
        results[period_count] = (
            out / "report.html",
            gradcast.backtest(log, policies=policies, lr=0.1, warmup=6, out=out, **options),
        )
    return results


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("period_count", [14, 365])
def test_page_renders_offline_without_overflow_or_overlap(browser, reports, period_count, width):
    path, result = reports[period_count]
    page = browser.new_page(viewport={"width": width, "height": 720})
    requests = []
    console_messages = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))  # a bad SVG coordinate, a blocked load
    page.goto(path.as_uri())

    assert result.summary["periods"] == period_count
    assert (requests, console_messages) == ([path.as_uri()], [])
    assert path.stat().st_size < 200_000
    verdict = page.locator("h1")
    assert verdict.inner_text() == result.verdict
    assert verdict.bounding_box()["y"] + verdict.bounding_box()["height"] < 360
    for selector in (
        "#over-time path.c0",
        "#cost circle",
        "#importance .sparkline",
        "#resources dd",
        "#staleness path.line",
        ".attribution td",
        "#lags i",
        "#calibration circle",
        "#fields .sparkline",
    ):
        assert page.locator(selector).first.is_visible(), selector
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(FIND_OVERLAPS) == []


def test_column_names_and_values_are_escaped(browser, reports):
    page = browser.new_page()
    page.goto(reports[14][0].as_uri())
    assert page.locator("script, img, .name *").count() == 0
    assert MARKUP in page.locator("#fields .name").all_text_contents()
    assert MARKUP in page.locator(".slices h2").text_content()
    assert sorted(page.locator(".slices tbody th").all_text_contents()) == ["0<b>", "1<b>", "2<b>", "3<b>"]
    assert page.locator("header .name").all_text_contents() == ["</title><i>", "<i>p"]
    assert "Group AUC" in page.locator("#policies thead").text_content()


def test_the_notebook_frame_shows_the_report_in_isolation(browser, reports):
    result = reports[14][1]
    page = browser.new_page()
    page.set_content(f"<h1>notebook</h1>{result._repr_html_()}")
    assert page.frame_locator("iframe[sandbox='']").locator("h1").inner_text() == result.verdict
    assert page.locator("h1, style, script, img").all_inner_texts() == ["notebook"]
