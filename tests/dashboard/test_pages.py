"""The pages for sessions, tasks and actors, in Chromium, over the scenario's live session."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from .scenario import HOSTILE, SQUARES


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def title(page):
    return page.get_by_role("heading", level=1)


def test_the_list_of_sessions_leads_to_an_overview_by_subcluster(open_page, live_dashboard, live):
    page = open_page(live_dashboard, "/")
    expect(rows(page, "Sessions").filter(has_text=live.name)).to_contain_text("Live")
    link(page, live.name).click()
    for name, node_id in live.facts["nodes"].items():
        expect(rows(page, f"Subcluster {name}")).to_contain_text([node_id])
        expect(rows(page, f"Subcluster {name}")).to_contain_text(["0 of 2"])
    expect(rows(page, "Pending")).to_have_text([re.compile("stranded1 task.*absent")])
    expect(rows(page, "Recent failures").filter(has_text="broken")).to_contain_text(
        f"ValueError: {HOSTILE}"
    )
    expect(page).to_have_title(f"Overview · {live.name} · Sunglint")


def test_counts_are_exact_and_lead_to_a_task_with_its_attempts(visit):
    page = visit("tasks")

    def counts(name):
        row = rows(page, "Counts by function").filter(has=link(page, name))
        head = page.get_by_role("columnheader").all_inner_texts()
        cells = dict(zip(head, row.get_by_role("cell").all_inner_texts(), strict=True))
        return [int(cells[column]) for column in ("Total", "Pending", "Finished", "Failed")]

    assert [counts(name) for name in ("square", "flaky", "stranded", HOSTILE)] == [
        [SQUARES, 0, SQUARES, 0],
        [2, 0, 1, 1],
        [1, 1, 0, 0],
        [1, 0, 1, 0],
    ]
    link(page, "flaky").click()
    rows(page, "Attempts").filter(has_text="Finished").get_by_role("link").click()
    expect(title(page)).to_have_text("flaky")
    expect(rows(page, "Attempts")).to_contain_text(["Failed", "Finished"])
    expect(page.get_by_label("Traceback")).to_have_count(0)
    link(page, "Attempt 0").click()
    expect(page.get_by_label("Traceback")).to_contain_text("ConnectionError: The first try fails.")


def test_hostile_names_tracebacks_and_logs_stay_text(visit, live):
    page = visit(f"tasks/{live.facts['tasks']['broken']}")
    expect(page.get_by_label("Traceback")).to_contain_text(f"ValueError: {HOSTILE}")
    expect(page.get_by_role("group", name="Log")).to_have_text("about to break")
    link(page, "Standard error").click()
    expect(page.get_by_role("region", name="Log")).to_contain_text("Nothing was printed")

    page = visit(f"tasks/{live.facts['tasks'][HOSTILE]}")
    expect(title(page)).to_have_text(HOSTILE)
    link(page, "Actors").click()
    link(page, "Keeper").click()
    rows(page, "Actors").filter(has_text=HOSTILE).get_by_role("link").click()
    expect(page.get_by_role("region", name="Actor", exact=True)).to_contain_text(HOSTILE)
    expect(page.get_by_role("group", name="Log")).to_have_text(HOSTILE)
    expect(rows(page, "Calls")).to_contain_text(["Keeper.speak"])
    expect(rows(page, "Starts")).to_contain_text(["Finished"])


def test_filters_order_and_page_are_in_the_address_and_back_works(visit):
    page = visit("tasks?show=list")
    link(page, "Next").click()
    expect(page.get_by_label("Pages of rows")).to_contain_text("Rows 51 to ")
    page.get_by_label("Name contains").fill("squa")
    page.get_by_label("State").select_option("Finished")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_label("Pages of rows")).to_contain_text(f"1 to {SQUARES} of {SQUARES}")
    link(page, "Duration").click()
    expect(page.locator("[aria-sort=descending]")).to_have_text("Duration")
    shown = rows(page, "Attempts").all_inner_texts()
    assert page.url.endswith("?show=list&contains=squa&state=FINISHED&order_by=-duration_ms")

    page.reload()
    expect(rows(page, "Attempts")).to_have_text(shown, use_inner_text=True)
    expect(page.get_by_label("Name contains")).to_have_value("squa")
    page.go_back()
    page.go_back()
    expect(page.get_by_label("Pages of rows")).to_contain_text("Rows 51 to ")
    expect(page.get_by_label("Name contains")).to_have_value("")
    expect(page.get_by_label("State")).to_have_value("")


def test_the_timeline_keeps_its_zoom_in_the_address_and_has_a_table(visit):
    page = visit("tasks?show=timeline")
    expect(page.locator(".legendtext").filter(has_text="Failed")).to_be_visible()
    page.get_by_text("Show as table").click()
    spans = rows(page, "Task attempts by worker")
    expect(spans.filter(has_text="Finished: square")).to_have_count(SQUARES)
    expect(spans.filter(has_text=HOSTILE)).not_to_have_count(0)

    area = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + area["width"] * 0.7, area["y"] + 30)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * 0.95, area["y"] + 30, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"since_ms=\d+&until_ms=\d+$"))
    expect(spans.filter(has_text="Finished: square")).to_have_count(0)
    page.evaluate("location.hash = location.hash.replace(/since_ms.*/, 'since_ms=1&until_ms=2')")
    expect(page.get_by_role("main")).to_contain_text("No task ran in this stretch of time.")
    link(page, "Whole session").click()
    page.get_by_text("Show as table").click()
    expect(spans.filter(has_text="Finished: square")).to_have_count(SQUARES)
    link(page, "Failed: broken").press("Enter")
    expect(title(page)).to_have_text("broken")


def test_back_returns_to_the_row_that_the_reader_left(visit):
    page = visit("tasks?show=list")
    task = rows(page, "Attempts").nth(40).get_by_role("link")
    task.click()
    expect(page.get_by_role("region", name="Steps")).to_be_visible()
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(task).to_be_in_viewport()


def test_numbers_errors_and_terminal_output_are_made_readable(visit):
    page = visit("overview")
    frame = '  File "a.py", line 1, in f\n    f()\n'
    group = '  + Traceback:\n    |   File "a.py"\n    |     f()\n    | OSError: x\n    +---\n'
    cases = [
        ("number", 7e30, "7.00e+30"),
        ("number", 1000.17, "1,000.17"),
        ("number", 12_345_678, "12,345,678"),
        ("duration", 0.00287, "2.87 \N{MICRO SIGN}s"),
        ("number", 1 / 24, "0.04167"),
        ("gist", f"f() failed:\n{frame}KeyError: 1\n\nSo:\n{frame}OSError: x\nhint", "OSError: x"),
        ("gist", f"{frame}OSError: x\n", "OSError: x"),
        ("gist", group, "OSError: x"),
        ("gist", "It ran out of memory.\nAsk for more.", "It ran out of memory."),
        ("printed", "\x1b[1;31ma\x1b[0m\r\n1%\r2%\x1b[A\r", "a\n2%"),
    ]
    shown = page.evaluate(
        """async cases => {
            const format = await import("/static/format.js");
            return cases.map(([name, value]) => format[name](value));
        }""",
        cases,
    )
    assert shown == [expected for *_, expected in cases]


def test_a_chart_draws_markup_as_text_and_keeps_its_zoom_when_redrawn(visit):
    page = visit("tasks?show=timeline")
    name = "<b>a</b>&lt;%{x}$y$<br>"
    draw = """async ([name, y]) => {
        const { chart } = await import("/static/charts.js");
        const { patch } = await import("/static/dom.js");
        if (!window.holder) document.body.prepend(window.holder = document.createElement("aside"));
        patch(holder, chart({
            label: "Test", x: { title: name }, y: { title: name },
            series: [{ name, x: y.map((_, index) => index), y }],
            markers: [{ x: 0, name, text: name }],
        }));
    }"""
    page.evaluate(draw, [name, [1, 1, 1]])
    chart = page.locator("aside")
    expect(chart.locator(".legendtext, .xtitle, .ytitle")).to_have_text([name] * 4)
    chart.locator(".point").nth(1).hover(force=True)
    expect(chart.locator(".hovertext .line")).to_have_text([f"{name}: 1", "1"])

    x_range = "document.querySelector('aside .plot').layout.xaxis.range"
    area = chart.locator(".nsewdrag").first.bounding_box()
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * 0.8, area["y"] + area["height"] / 2, steps=3)
    page.mouse.up()
    expect(chart.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoomed = page.evaluate(x_range)
    page.evaluate(draw, [name, [1] * 9])
    page.wait_for_function("() => document.querySelector('aside .plot').data[0].y.length === 9")
    assert page.evaluate(x_range) == zoomed
    chart.get_by_role("button", name="Reset zoom").click()
    page.wait_for_function(f"() => {x_range}[1] >= 8")


def test_the_times_under_a_narrow_timeline_stay_apart_however_long_it_is(visit):
    page = visit("tasks?show=timeline", viewport={"width": 380, "height": 700})
    draw = """async (length) => {
        const { timeline } = await import("/static/charts.js");
        const { patch } = await import("/static/dom.js");
        if (!window.holder) document.body.prepend(window.holder = document.createElement("aside"));
        const [lane, start] = ["A lane with a long name", 1_800_000_000_000];
        const spans = [{ lane, name: lane, start, end: start + length }];
        patch(holder, timeline({ label: "Test", spans }));
    }"""
    is_drawn = "length => document.querySelector('aside .plot').data?.[0].x[0] === length"
    look = "labels => labels.map(each => each.getBoundingClientRect()).filter(box => box.width)"
    for length_ms in [5, 14, 58, 590, 1_400, 2_900, 5_900, 14_000, 29_000, 170_000, 10_000_000]:
        page.evaluate(draw, length_ms)
        page.wait_for_function(is_drawn, arg=length_ms)
        page.locator("aside [aria-busy]").wait_for(state="detached")
        boxes = page.locator("aside .xtick text").evaluate_all(look)
        assert len(boxes) >= 2, length_ms
        assert all(a["right"] <= b["left"] for a, b in pairwise(boxes)), length_ms


def test_a_keyboard_reaches_a_task_and_the_other_sessions(visit):
    page = visit("overview")

    def tab_to(target, key="Tab"):
        for _ in range(40):
            page.keyboard.press(key)
            if target.evaluate("element => element === document.activeElement"):
                expect(target).to_have_css("outline-style", "solid")
                return
        pytest.fail(f"{key} never reaches {target}")

    page.keyboard.press("Tab")
    expect(link(page, "Skip to content")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_be_focused()
    tab_to(link(page, "Tasks"), "Shift+Tab")
    page.keyboard.press("Enter")
    tab_to(link(page, "Attempts"))
    page.keyboard.press("Enter")
    expect(page.get_by_label("Name contains")).to_be_visible()
    tab_to(page.get_by_label("Name contains"))
    page.keyboard.type("broken\n")
    expect(rows(page, "Attempts")).to_have_count(1)
    expect(page.get_by_label("Name contains")).to_be_focused()
    tab_to(rows(page, "Attempts").get_by_role("link"))
    page.keyboard.press("Enter")
    expect(title(page)).to_have_text("broken")
    tab_to(page.locator("#switcher summary"), "Shift+Tab")
    page.keyboard.press("Enter")
    tab_to(link(page, "All sessions…"))
    page.keyboard.press("Enter")
    expect(title(page)).to_have_text("Sessions")


def test_the_theme_follows_the_system_until_the_reader_chooses(visit):
    page = visit("tasks?show=timeline", color_scheme="dark")

    def expect_surfaces(colour):
        for surface in (".card", ".main-svg"):
            expect(page.locator(surface).first).to_have_css("background-color", colour)

    expect_surfaces("rgb(23, 27, 35)")
    page.get_by_role("button", name="Dark theme", pressed=True).click()
    expect_surfaces("rgb(255, 255, 255)")
    link(page, "Overview").click()
    page.reload()
    expect(page.locator(".card").first).to_have_css("background-color", "rgb(255, 255, 255)")


def test_no_table_overflows_a_narrow_window(visit):
    page = visit("overview", viewport={"width": 380, "height": 700})
    for name in ("Tasks", "Actors", "Overview"):
        page.get_by_label("Pages", exact=True).get_by_role("link", name=name).click()
        expect(page.locator("#pages [aria-current]")).to_have_text(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, name


def test_a_page_says_that_its_token_is_wrong_and_recovers_once_the_link_is_opened(
    visit, live_dashboard
):
    page = visit("overview", tolerate="status of 401")
    page.context.clear_cookies()
    page.evaluate("location.hash += '?again'")
    expect(page.get_by_role("main")).to_contain_text("This link needs its token")
    other = page.context.new_page()
    other.goto(f"{live_dashboard.origin}/?token=stale")
    expect(other.locator("body")).to_have_text(re.compile("^The token is missing or wrong"))
    other.goto(live_dashboard.url)
    other.close()
    expect(title(page)).to_have_text("Overview")


def test_a_bad_link_says_why_and_offers_a_way_on(visit, live):
    page = visit("tasks/00000000000000ff", tolerate="status of 40")
    expect(page.get_by_role("main")).to_contain_text(re.compile("Not found.*00000000000000ff"))
    for view, reason in [("nowhere", 'no page "nowhere"'), ("tasks?show=list&order_by=hue", "hue")]:
        page.evaluate("to => location.hash = to", f"/sessions/{live.name}/{view}")
        expect(page.get_by_role("main")).to_contain_text(reason)
    link(page, "Back to Tasks").click()
    expect(title(page)).to_have_text("Tasks")
