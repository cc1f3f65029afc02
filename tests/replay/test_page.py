"""The replay report and the service's live page, rendered in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.events import as_json_lines, build_file_service_config, generate_events
from tests.processes import require_programs, wait_until

SCRIPT_LABEL = "<script>"
MARKUP_FEATURE = "</script><a href='#x'>go</a><img src=x onerror=alert(1)>"
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def open_page():
    """Return a function that loads a URL, and fails on any dialog, error or further request."""
    require_programs(["chromium"], "install Debian's chromium package")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        )

        def load_url(url):
            page, violations = browser.new_page(), []
            page.on("dialog", violations.append)
            page.on("pageerror", violations.append)
            page.on(
                "console",
                lambda message: message.type == "error" and violations.append(message.text),
            )
            page.on(
                "request", lambda request: request.url != url and violations.append(request.url)
            )
            page.goto(url)
            page.wait_for_function(
                "document.querySelectorAll('.chart .main-svg .trace').length > 5"
            )
            assert violations == []
            return page

        yield load_url
        browser.close()


def assert_page_rendered_and_escaped(page):
    assert page.locator(".chart.js-plotly-plot").count() == 4
    ticks = [text.strip() for text in page.locator(".ytick text").all_text_contents()]
    assert {SCRIPT_LABEL, MARKUP_FEATURE[:40].strip()} <= set(ticks)
    assert page.locator("a, img").count() == 0
    assert f"{MARKUP_FEATURE} moved up" in page.inner_text("body")
    assert {"drift alarm", "repeat the last label", "majority"} <= set(
        page.locator(".legendtext").all_text_contents()
    )


def test_labels_and_feature_names_are_escaped_in_report_and_live_page(
    open_page, streamens, start_service, tmp_path
):
    rows = [
        {
            MARKUP_FEATURE: row["a"] + 3 * (row["id"] > 2000),
            "b": row["b"],
            "label": SCRIPT_LABEL if row["label"] == "up" else "other",
        }
        for row in generate_events(4000)
    ]
    (tmp_path / "rows.jsonl").write_text(as_json_lines(rows))
    assert (
        streamens("replay", "rows.jsonl", "--model", "forest", "--report", "page.html").status == 0
    )
    assert_page_rendered_and_escaped(open_page((tmp_path / "page.html").as_uri()))

    service = start_service(build_file_service_config("rows.jsonl", source={"follow": True}))
    wait_until(lambda: service.get_metric("rows_total") == 4000)
    assert_page_rendered_and_escaped(open_page(f"http://127.0.0.1:{service.port}/"))
