"""One page, left open from before a session starts until after its dashboard has gone."""

import pytest
from playwright.sync_api import expect

import sunglint
from sunglint.core.dashboard import Dashboard


@pytest.fixture
def fresh_dashboard(tmp_path, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    dashboard = Dashboard.bind(port=0)
    dashboard.start(None)
    yield dashboard
    dashboard.stop()


def test_a_page_follows_its_session_without_disturbing_the_reader(
    open_page, fresh_dashboard, start
):
    @sunglint.remote
    def tick():
        pass

    page = open_page(fresh_dashboard, "/", tolerate="net::ERR_")
    main, status = page.get_by_role("main"), page.get_by_role("status")
    expect(main).to_contain_text("No sessions yet")
    start()
    page.get_by_role("table", name="Sessions").get_by_role("link").click()
    expect(main).to_contain_text("No task has failed.")
    expect(status).to_have_text("Live")
    page.get_by_role("link", name="Actors").click()
    expect(main).to_contain_text("No actors in this session")
    page.get_by_role("link", name="Tasks").click()
    expect(main).to_contain_text("No tasks in this session")

    sunglint.get([tick.remote() for _ in range(40)])
    page.get_by_role("link", name="Attempts").click()
    expect(main).to_contain_text("Rows 1 to 40 of 40")
    page.get_by_label("Name contains").fill("half typed")
    page.evaluate("scrollTo(0, 150)")
    sunglint.get([tick.remote() for _ in range(3)])
    expect(main).to_contain_text("Rows 1 to 43 of 43")
    expect(page.get_by_label("Name contains")).to_be_focused()
    expect(page.get_by_label("Name contains")).to_have_value("half typed")
    assert page.evaluate("scrollY") == 150

    first = page.locator("tbody a").first
    selected = first.inner_text()
    first.select_text()
    sunglint.get(tick.remote())
    expect(main).to_contain_text("Rows 1 to 44 of 44")
    assert page.evaluate("getSelection().toString()") == selected

    fresh_dashboard.stop()
    expect(page.get_by_role("alert")).to_contain_text("server does not answer")
    expect(main).to_contain_text("Rows 1 to 44 of 44")
    page.get_by_role("link", name="Overview").click()
    expect(main).to_contain_text("No answer")


def test_a_page_shows_that_its_session_has_ended(open_page, fresh_dashboard, start):
    start()
    page = open_page(fresh_dashboard, "/")
    page.get_by_role("table", name="Sessions").get_by_role("link").click()
    expect(page.get_by_role("status")).to_have_text("Live")
    sunglint.shutdown()
    expect(page.get_by_role("status")).to_have_text("Ended")
    expect(page.get_by_role("table", name="Nodes")).to_contain_text("The session was shut down.")
