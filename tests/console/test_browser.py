"""The console in Chromium. A test fails if a page logs an error or requests anything from another origin."""

from contextlib import contextmanager
from urllib.parse import urljoin

import pytest

from flowsieve.console import ConsoleServer, ConsoleSettings
from flowsieve.console.pages.urls import build_alert_url
from flowsieve.store import (
    StoreUnavailableError,
    get_incident,
    list_history,
    list_silences,
    open_store,
    set_triage_state,
    write_records,
)
from tests.browser import launch_browser
from tests.console.page_samples import DOMAIN, ESCAPED_MARKUP, INFECTED_HOST, MARKUP, fill_store, store_markup
from tests.console.support import PASSWORD
from tests.store.support import get_future_timestamp, make_incident

expect = pytest.importorskip("playwright.sync_api").expect
TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as launched_browser:
        yield launched_browser


@pytest.fixture
def store(tmp_path):
    """SQLite only: test_pages.py covers both databases."""
    with open_store(str(tmp_path / "incidents.db"), create=True) as opened_store:
        yield opened_store


@pytest.fixture(scope="module")
def page(browser):
    """One page for the tests that need no context of their own, because opening one takes over a CPU-second."""
    return browser.new_page()


@contextmanager
def serve_console(page, store, password=None, expects_failed_requests=False):
    """Yield a function that opens a path of a console on `store` in `page`."""
    messages, urls = [], []
    listeners = {
        "console": lambda message: messages.append(message.text),
        "pageerror": lambda error: messages.append(str(error)),
        "request": lambda request: urls.append(request.url),
    }
    page.set_default_timeout(TIMEOUT_MS)
    page.set_viewport_size({"width": 1000, "height": 500})
    page.emulate_media(media="screen", color_scheme="light")
    page.context.set_offline(False)
    with ConsoleServer(store, ConsoleSettings(port=0, password=password)) as server:
        for event, listener in listeners.items():
            page.on(event, listener)
        try:
            yield lambda path: page.goto(urljoin(server.url, path))
        finally:
            for event, listener in listeners.items():
                page.remove_listener(event, listener)
            page.goto("about:blank")
        assert [url for url in urls if not url.startswith(server.url)] == []
        assert [text for text in messages if not (expects_failed_requests and "Failed to load" in text)] == []


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_search_and_triage_work_without_javascript(browser, store):
    ids = fill_store(store)
    with browser.new_page(java_script_enabled=False) as page, serve_console(page, store, PASSWORD) as open_path:
        open_path("/")
        page.get_by_label("Your name").fill("night shift")
        page.get_by_label("Password").fill(PASSWORD)
        click_button(page, "Sign in")
        page.get_by_label("Search incidents").fill(DOMAIN)
        page.keyboard.press("Enter")
        expect(page.locator("#results tbody tr")).to_have_count(1)
        page.get_by_role("link", name="Beacon").click()

        page.get_by_label("Comment").fill("Vendor agent\nsecond line")
        click_button(page, "Acknowledge")
        expect(page.locator("#history")).to_contain_text("night shift set it to acknowledged")
        assert page.inner_text("#history blockquote") == "Vendor agent\nsecond line"
        page.get_by_text("Silence this behavior").click()
        page.get_by_label("Or until").fill("2999-01-31")
        click_button(page, "Silence")
        expect(page.locator("#triage")).to_contain_text("until 2999-01-31 00:00")
        click_button(page, "Undo: back to acknowledged")
        expect(page.locator(".notice")).to_contain_text("Restored")
        assert (get_incident(store, ids["beacon"]).state, list_silences(store)) == ("acknowledged", [])

        open_path("/incidents")
        expect(page.locator(".notice, .bulk-actions:visible")).to_have_count(0)
        page.check(f"#row-{ids['weak_beacon']} input")
        click_button(page, "False positive")
        expect(page.locator("#results tbody tr")).to_have_count(3)
        assert get_incident(store, ids["weak_beacon"]).state == "false_positive"


def test_list_updates_without_losing_input(page, store):
    with serve_console(page, store) as open_path:
        open_path("/incidents")
        expect(page.get_by_text("No incidents yet")).to_be_visible()
        ids = fill_store(store)
        rows = page.locator("#results tbody tr")
        expect(rows).to_have_count(4)

        page.get_by_label("Search incidents").fill("not submitted")
        page.check(f"#row-{ids['beacon']} input")
        page.get_by_label("Comment").fill("half a sentence")
        page.get_by_label("Comment").press("Enter")
        page.check(f"#row-{ids['weak_beacon']} input")
        page.evaluate("scrollTo(0, 60)")
        # The focused row moves to the top, a selected row leaves the filter, and another row arrives.
        escalated = make_incident(2, second=4000, severity="critical", src_ip="10.0.0.20")
        set_triage_state(store, [ids["beacon"]], "resolved", None, "another analyst")
        write_records(store, [escalated, make_incident(severity="informational", src_ip="10.0.0.77")])
        expect(rows).to_have_count(5)
        expect(page.locator(f"#row-{ids['weak_beacon']} input")).to_be_focused()
        expect(page.get_by_label("Search incidents")).to_have_value("not submitted")
        expect(page.locator(".bulk-actions")).to_contain_text("2 selected")
        assert page.evaluate("scrollY") == 60

        page.uncheck(f"#row-{ids['beacon']} input")
        expect(rows.locator(".severity")).to_have_text(["critical", "critical", "medium", "informational"])
        expect(rows.first).to_contain_text("10.0.0.20")
        page.get_by_label("Select all").check()
        click_button(page, "Resolve")
        expect(page.get_by_text("Everything is triaged")).to_be_visible()
        assert [event.comment for event in list_history(store, ids["weak_beacon"])] == ["half a sentence"]
        click_button(page, "Undo")
        expect(rows).to_have_count(4)


def test_incident_updates_without_losing_input(page, store):
    incident = make_incident(summary="first summary")
    write_records(store, [incident])
    with serve_console(page, store, expects_failed_requests=True) as open_path:
        open_path(f"/incidents/{incident.id}")
        page.get_by_text("Silence this behavior").click()
        page.get_by_label("Comment").fill("half a sentence")
        page.get_by_label("Or until").evaluate("(input) => Object.assign(input, { min: '', value: '2001-01-01' })")
        click_button(page, "Silence")
        expect(page.locator(".form-error")).to_contain_text("in the past")
        page.get_by_role("combobox").select_option("30d")
        page.get_by_label("Comment").focus()
        set_triage_state(store, [incident.id], "acknowledged", "on it", "another analyst")
        expect(page.locator("#history")).to_contain_text("on it")
        expect(page.get_by_label("Comment")).to_be_focused()
        expect(page.get_by_label("Comment")).to_have_value("half a sentence")
        expect(page.get_by_role("combobox")).to_have_value("30d")

        page.locator(".lead").select_text()
        write_records(store, [make_incident(2, summary="second summary", severity="critical")])
        expect(page.locator(".page-header .severity")).to_have_text("critical")
        assert page.evaluate("getSelection().toString()") == incident.summary
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator(".lead")).to_contain_text("second summary")


def test_hidden_tab_does_not_poll(browser, store):
    with browser.new_page() as page, serve_console(page, store) as open_path:
        page.clock.install()
        page.add_init_script(
            """Object.defineProperty(document, "hidden", { value: true, writable: true });
            const originalFetch = fetch;
            window.fetchCount = 0;
            window.fetch = (...parameters) => (window.fetchCount++, originalFetch(...parameters));"""
        )
        open_path("/")
        expect(page.get_by_text("Live", exact=True)).to_be_visible()
        fill_store(store)
        page.clock.run_for(60_000)
        assert page.evaluate("fetchCount") == 1
        page.evaluate("document.hidden = false; document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator("#hosts-at-risk")).to_contain_text(INFECTED_HOST)
        expect(page).to_have_title("(4) Overview · flowsieve")


def test_outages_are_shown_and_end_without_a_reload(page, store, monkeypatch):
    def refuse_read():
        raise StoreUnavailableError("the store is down")

    fill_store(store)
    with serve_console(page, store, expects_failed_requests=True) as open_path:
        open_path("/hosts")
        page.context.set_offline(True)
        expect(page.get_by_text("The connection to the console is lost")).to_be_visible()
        monkeypatch.setattr(store, "begin_read", refuse_read)
        page.context.set_offline(False)
        expect(page.get_by_text("The store is unavailable")).to_be_visible()
        expect(page.get_by_text("Live", exact=True)).to_be_hidden()
        assert page.reload().status == 503
        monkeypatch.undo()
        expect(page.locator("#results")).to_contain_text(INFECTED_HOST)


def test_hostile_text_stays_text_and_fits_a_phone(page, store):
    from_findings, from_alerts = store_markup(store)
    set_triage_state(store, [from_findings.id], "silenced", MARKUP, MARKUP, get_future_timestamp())
    paths = ["/", "/hosts", f"/hosts/{INFECTED_HOST}", "/incidents?state=all", "/silences", "/report"]
    paths += [f"/incidents/{from_findings.id}", f"/incidents/{from_alerts.id}", build_alert_url(from_alerts.note_alert)]
    with serve_console(page, store) as open_path:
        page.set_viewport_size({"width": 375, "height": 500})
        for path in paths:
            open_path(path)
            page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
            text = page.text_content("main")
            assert ESCAPED_MARKUP in text, path
            assert not {"\u202e", "\x1b"} & set(text + page.title()), path
            assert page.locator("main script, img:not([src^='/static/']), a:not([href^='/'], [href^='#'])").count() == 0
            assert page.get_by_role("link", name="evil.example").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 375, path


def test_text_has_contrast_and_controls_have_labels(page, store):
    ids = fill_store(store)
    with serve_console(page, store) as open_path:
        backgrounds = set()
        for path in ("/", "/incidents", f"/incidents/{ids['alerts']}", f"/hosts/{INFECTED_HOST}"):
            open_path(path)
            for color_scheme in ("light", "dark"):
                page.emulate_media(color_scheme=color_scheme)
                assert page.evaluate(LIST_LOW_CONTRAST_TEXT) == [], (path, color_scheme)
                backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert page.locator("input, select, textarea").evaluate_all(LIST_UNLABELLED_CONTROLS) == [], path
        assert len(backgrounds) == 2


def test_report_prints_without_the_controls(page, store):
    fill_store(store)
    with serve_console(page, store) as open_path:
        open_path("/report")
        page.emulate_media(media="print", color_scheme="dark")
        expect(page.locator("nav:visible, form:visible, button:visible")).to_have_count(0)
        expect(page.locator("#report-hosts")).to_contain_text(INFECTED_HOST)
        assert (
            page.evaluate("getComputedStyle(document.querySelector('.card')).backgroundColor") == "rgb(255, 255, 255)"
        )


LIST_UNLABELLED_CONTROLS = """(controls) => controls
  .filter((control) => control.type !== "hidden" && !control.labels.length && !control.ariaLabel)
  .map((control) => control.outerHTML)"""

# WCAG 2's contrast ratio, for which level AA requires 4.5.
LIST_LOW_CONTRAST_TEXT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const getLuminance = (colors) => {
    for (const color of colors) {
      canvas.fillStyle = color;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((value) => (value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const listBackgrounds = (element) =>
    element ? [...listBackgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : [];
  return [...document.querySelectorAll("body *")]
    .filter((element) => [...element.childNodes].some((node) => node.nodeValue?.trim()))
    .filter((element) => {
      const luminances = [getLuminance([getComputedStyle(element).color]), getLuminance(listBackgrounds(element))];
      return (Math.max(...luminances) + 0.05) / (Math.min(...luminances) + 0.05) < 4.5;
    })
    .map((element) => element.outerHTML);
}"""
