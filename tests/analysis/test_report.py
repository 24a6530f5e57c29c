import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve import InputError
from flowsieve.analysis import analyze_inputs, load_settings
from flowsieve.analysis.report import check_report_path, render_report, write_report
from flowsieve.presentation import build_timeline_chart, format_measurement
from flowsieve.records import FlowSample, Timeline, Timestamp
from tests.alerts.samples import make_finding
from tests.analysis.samples import BEACON_IP, SCANNER_IP, START_TIME, build_result
from tests.browser import launch_browser
from tests.store.support import add_llm_summary

MARKUP_NAME = "<img src=x><script>document.title=1</script>\u202e.example"


@pytest.fixture
def browser():
    with launch_browser() as launched_browser:
        yield launched_browser


def test_report_in_a_browser(browser, conn_log, probe_model, tmp_path):
    result = analyze_inputs(conn_log, load_settings(model=probe_model))
    result.incidents += build_result([make_finding(1, summary=MARKUP_NAME, names=[MARKUP_NAME])]).incidents
    result.incidents[-1] = add_llm_summary(result.incidents[-1], what_happened=MARKUP_NAME)
    report_path = tmp_path / "report.html"
    write_report(report_path, result, [MARKUP_NAME], None)

    page = browser.new_page()
    requested_urls, console_messages = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(report_path.as_uri())
    assert (requested_urls, console_messages) == ([report_path.as_uri()], [])
    assert {SCANNER_IP, BEACON_IP} <= set(page.locator("#ranking a").all_inner_texts())
    assert page.locator("script, img, a:not([href^='#'])").count() == 0
    assert MARKUP_NAME.replace("\u202e", r"\u202e") in page.inner_text("#evidence")
    assert "<script>" in page.get_by_role("note", name="LLM summary").inner_text()
    assert page.locator("article", has_text="Model alerts").count() > 0
    for card in page.locator("article").all():
        assert card.locator(".timeline path").bounding_box()["height"] > 20

    backgrounds = set()
    for color_scheme, width in [("light", 1280), ("dark", 360)]:
        page.emulate_media(color_scheme=color_scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_report_lists_sample_flows_without_empty_columns():
    result = build_result([make_finding(1)])
    flow = FlowSample(time=Timestamp(START_TIME * 10**6), src_ip=BEACON_IP, name="<b>.example", sent_bytes=4900)
    result.incidents[0].sample_flows = (flow,)
    table = render_report(result, ["conn.log"]).partition('<table class="flows">')[2]
    assert re.findall(r"<th\b[^>]*>([^<]+)", table) == ["Time (UTC)", "Source", "Name", "Sent"]
    assert all(text in table for text in ("2026-01-05 09:00:00", "&lt;b&gt;.example", "4.9 kB"))


def test_report_size_is_bounded():
    findings = [
        make_finding(index, src_ip=f"10.0.{index // 250}.{index % 250}", severity=("high", "low")[index % 2])
        for index in range(3000)
    ]
    page = render_report(build_result(findings), ["conn.log"])
    assert len(page) < 1_500_000
    assert "1,500 hosts" in page
    assert "1,300 more hosts not shown" in page


def test_report_path_is_checked_before_the_run(conn_log, tmp_path):
    for path, expected_message in [
        (conn_log, "is not a report"),
        (tmp_path, "not a regular file"),
        (tmp_path / "absent" / "report.html", "does not exist"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            check_report_path(path)
    write_report(tmp_path / "report", build_result([]), [], None)
    check_report_path(tmp_path / "report")


def test_chart_places_bars_and_ticks_on_one_scale():
    chart = build_timeline_chart(Timeline(Timestamp(START_TIME * 10**6), 3600, (0,) * 15 + (301,) + (0,) * 8))
    assert chart.bar_path == "M15.08 100v-75.2h0.84V100z"
    assert [tick.label for tick in chart.count_ticks] == ["400", "200", "0"]
    assert chart.time_ticks == [(12.5, "12:00"), (37.5, "18:00"), (62.5, "Jan 06"), (87.5, "06:00")]


@given(st.integers(0, 2**32), st.integers(1, 10**7), st.lists(st.integers(0, 2**50), min_size=1, max_size=400))
def test_chart_always_has_a_readable_time_axis(start_seconds, step_seconds, counts):
    chart = build_timeline_chart(Timeline(Timestamp(start_seconds * 10**6), step_seconds, tuple(counts)))
    assert 1 <= len(chart.time_ticks) <= 6
    assert all(0 <= tick.percent <= 100 for tick in chart.time_ticks)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("interval_seconds", 900.0, ("Interval", "15 min")),
        ("sent_bytes", 2_500_000, ("Sent", "2.5 MB")),
        ("failed_share", 0.975, ("Failed", "97.5%")),
        ("flows_per_second", 1234.6, ("Flows per second", "1,235")),
        ("success_time", "2026-01-05T13:53:32.015170Z", ("Success time", "2026-01-05 13:53:32 UTC")),
        ("list", "feed.txt", ("List", "feed.txt")),
    ],
)
def test_measurement_is_shown_in_the_unit_of_its_name(name, value, expected):
    assert format_measurement(name, value) == expected
