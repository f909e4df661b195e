"""One live session, one dashboard and one Chromium, which the dashboard's tests share."""

import contextlib
import os
import shutil

import pytest

from sunglint.core.dashboard import Dashboard

from . import scenario

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-gpu",
]
PATIENCE_MS = 30_000


@pytest.fixture(scope="package")
def live(private_home, tmp_path_factory):
    """The scenario's session, still running."""
    with scenario.running(tmp_path_factory.mktemp("scenario"), metrics=True) as live:
        yield live


@pytest.fixture(scope="package")
def live_dashboard(live):
    dashboard = Dashboard.bind(port=0)
    dashboard.start(None)
    yield dashboard
    dashboard.stop()


@pytest.fixture(scope="package")
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        reason = "needs the program chromium (Debian's package; .ci/run installs it)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return program


@pytest.fixture(scope="module")
def browser(chromium):
    """Playwright runs an event loop in this thread, so it must not outlast its tests."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_page(browser):
    """`open_page(dashboard, fragment)` gives Playwright's page, once it and its charts are drawn.

    The test fails if a page logs an error, which a breach of its security policy does, runs the
    scenario's hostile text, or asks anything of another server. `tolerate` is the text of an error
    that the test means to cause. Other keywords are those of Playwright's `new_context`.
    """
    complaints = []

    def open_page(dashboard, fragment, tolerate=None, **options):
        def on_console(message):
            if message.type == "error" and not (tolerate and tolerate in message.text):
                complaints.append(message.text)

        def on_request(request):
            if not request.url.startswith(f"{dashboard.origin}/"):
                complaints.append(f"asked for {request.url}")

        def check(page):
            if page.evaluate("window.hacked") or page.locator("main :is(img, b, i)").count():
                complaints.append("a user's text became markup")

        context = browser.new_context(**{"viewport": {"width": 1280, "height": 900}, **options})
        pages.callback(context.close)
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        pages.callback(check, page)
        page.on("console", on_console)
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", on_request)
        page.goto(f"{dashboard.origin}/?token={dashboard.token}#{fragment}")
        page.locator("[aria-busy]").first.wait_for(state="detached")
        return page

    with contextlib.ExitStack() as pages:
        yield open_page
    assert complaints == []


@pytest.fixture
def visit(open_page, live, live_dashboard):
    """`visit("tasks?show=list")` opens that view of the scenario's session, as `open_page` does."""

    def visit(view, **options):
        return open_page(live_dashboard, f"/sessions/{live.name}/{view}", **options)

    return visit
