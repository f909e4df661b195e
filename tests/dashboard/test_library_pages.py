"""The pages for Train, Data and Serve, in Chromium, against the scenario's true values."""

import pytest

from .scenario import (
    APP,
    BAD_REQUESTS,
    CHECKPOINT_EVERY,
    CRASH_AT,
    DATASET_NAME,
    HOSTILE,
    REQUESTS,
    ROWS,
    RUN_NAME,
    STEPS,
)

RESUMED_AT = CRASH_AT - CRASH_AT % CHECKPOINT_EVERY + 1
REPORTED = [*range(1, CRASH_AT), *range(RESUMED_AT, STEPS + 1)]


def rows(page, label, *columns):
    """A table's text, as a tuple of these columns for each row."""
    table = page.get_by_role("table", name=label, exact=True)
    table.wait_for()
    heads, *lines = table.evaluate(
        "t => [...t.rows].map(r => [...r.cells].map(c => c.textContent))"
    )
    return [tuple(line[heads.index(column)] for column in columns) for line in lines]


def tiles(page):
    labels, values = page.locator(".tile dt"), page.locator(".tile .value")
    return dict(zip(labels.all_text_contents(), values.all_text_contents(), strict=True))


def drawn(page, label):
    """What Plotly holds of a chart, by the names of its series."""
    plot = page.get_by_role("img", name=label, exact=True)
    plot.locator(".main-svg").first.wait_for()
    traces = plot.evaluate(
        "plot => plot.data.map(({name, x, y, hovertext}) => ({name, x, y, hovertext}))"
    )
    return {trace["name"]: trace for trace in traces}


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    page.get_by_role("heading", level=1, name=name, exact=True).wait_for()


def assert_text_stayed_text(page):
    """`visit` looks for markup in the page, and this in its charts."""
    assert page.locator("main tspan[style*=bold], main tspan[style*=italic]").count() == 0


def test_a_run_shows_its_crash_and_its_recovery(visit):
    page = visit("train")
    assert rows(page, "Runs", "Run", "State", "Restarts") == [(RUN_NAME, "Finished", "1")]
    follow(page, RUN_NAME)
    assert rows(page, "Attempts", "Outcome", "Workers", "Reports", "Whose fault") == [
        ("Restarted", "2", str(CRASH_AT - 1), "The system (SIGKILL), on rank 1"),
        ("Finished", "2", str(STEPS - RESUMED_AT + 1), "\N{EN DASH}"),
    ]
    shown = tiles(page)
    assert (shown["Reports"], shown["Checkpoints"]) == (str(len(REPORTED)), "4")
    assert 0 < float(shown["Goodput"].removesuffix("%")) < 100
    states = drawn(page, "Controller states")
    assert {name: len(trace["x"]) for name, trace in states.items()} == {
        "Initializing": 1,
        "Scheduling": 2,
        "Running": 2,
        "Restarting": 1,
        "Shutting down": 1,
        "Finished": 1,
        "Checkpoint": 4,
        "Restart": 1,
    }
    loss = drawn(page, "Metric loss")
    expected = [1 / step for step in REPORTED]
    assert loss["loss"]["y"] == [*expected[: CRASH_AT - 1], None, *expected[CRASH_AT - 1 :]]
    assert (len(loss["Checkpoint"]["x"]), len(loss["Restart"]["x"])) == (4, 1)
    assert len(drawn(page, f"Metric {HOSTILE}")["Not finite"]["x"]) == 2
    assert rows(page, "Metrics", "Metric", "Last", "Highest") == [
        ("loss", "0.04167", "1"),
        ("eval/accuracy", "0.96", "0.96"),
        (HOSTILE, "4", "4"),
    ]
    fast_ms, slow_ms = drawn(page, "Step time by rank")["Mean"]["y"]
    assert (fast_ms >= 10, slow_ms >= 30) == (True, True)
    assert rows(page, "Validations", "Status", "Result") == [("Validated", "score=0.75")]
    assert_text_stayed_text(page)


def test_each_rank_of_each_attempt_has_its_log(visit):
    page = visit("train")
    follow(page, RUN_NAME)
    log = page.get_by_role("group", name="The log of rank 0")
    assert f"rank 0 starts at step {RESUMED_AT} {HOSTILE}" in log.text_content()
    page.get_by_role("link", name="Rank 1", exact=True).click()
    page.get_by_text(f"rank 1 starts at step {RESUMED_AT} {HOSTILE}").wait_for()
    page.get_by_role("link", name="Attempt 1", exact=True).click()
    page.get_by_text(f"rank 1 starts at step 1 {HOSTILE}").wait_for()
    assert_text_stayed_text(page)


def test_a_dataset_shows_its_bottleneck_and_where_it_ran(visit):
    page = visit("data")
    failed, _, finished = rows(page, "Executions", "Dataset", "State", "Rows")
    assert (failed[1:], finished) == (("Failed", "0"), (DATASET_NAME, "Finished", f"{ROWS:,}"))
    follow(page, DATASET_NAME)
    assert "Embed" in page.locator(".bottleneck h3").text_content()
    assert (
        page.locator(".pipeline progress").evaluate_all("all => all.map(p => p.position)")[0] == 1
    )
    assert set(rows(page, "Places", "Labels")) == {("ray-subcluster=ingest",)}
    assert set(rows(page, "Steps", "Rows out")) == {(f"{ROWS:,}",)}
    for trace in drawn(page, "Throughput").values():
        assert max(trace["y"]) > 0
    assert_text_stayed_text(page)

    page.go_back()
    follow(page, failed[0])
    assert HOSTILE in page.get_by_role("group", name="The error").text_content()
    assert_text_stayed_text(page)


def test_a_pipeline_with_a_union_and_a_join_shows_what_feeds_what(visit):
    page = visit("data")
    follow(page, "branched")
    branches = page.locator(".branches > div").evaluate_all(
        "all => all.map(each => [...each.querySelectorAll('p, h3')].map(part => part.textContent))"
    )
    assert branches == [
        ["Branch 1", "ReadRange"],
        ["Branch 2", "ReadRange", "Map(decode)"],
        ["Branch 3, from branches 1 and 2", "Union"],
        ["Branch 4", "ReadRange"],
        ["Branch 5, from branches 3 and 4", "Join", "Limit(9)"],
    ]


def test_a_narrow_window_keeps_charts_readable_and_nothing_overflows_it(visit):
    page = visit("train", viewport={"width": 380, "height": 700})
    look = """plots => plots.map(plot => {
        const boxes = selector =>
            [...plot.querySelectorAll(selector)].map(each => each.getBoundingClientRect());
        const ticks = boxes(".xtick text").filter(box => box.width);
        const [tops, bottoms] = ["top", "bottom"].map(side => boxes(".nsewdrag").map(b => b[side]));
        return {
            label: plot.ariaLabel,
            roomy: Math.max(...bottoms) - Math.min(...tops) >= 130,
            upright: !plot.querySelector(".xtick text[transform*=rotate]"),
            apart: ticks.every((box, at) => at === 0 || box.left >= ticks[at - 1].right),
        };
    })"""
    for section, name in [("Train", RUN_NAME), ("Data", DATASET_NAME), ("Serve", "Model")]:
        page.get_by_label("Pages", exact=True).get_by_role("link", name=section).click()
        follow(page, name)
        page.locator("[aria-busy]").first.wait_for(state="detached")
        charts = page.locator(".plot").evaluate_all(look)
        assert len(charts) >= 2
        assert [chart for chart in charts if not all(chart.values())] == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, name


def test_an_autoscaled_deployment_shows_its_queue_and_why_it_grew(visit):
    page = visit("serve")
    assert rows(
        page, "Deployments", "Application", "Deployment", "Replicas", "Requests", "Failed"
    ) == [
        (APP, "Front", "1 of 1", str(REQUESTS + BAD_REQUESTS), str(BAD_REQUESTS)),
        (APP, "Model", "3 of 3", str(REQUESTS), "0"),
    ]
    follow(page, "Model")
    load = drawn(page, "Load and replicas")
    assert load["Replicas"]["y"] == [0, 1, 2, 3, 3]
    assert max(load["Most queued"]["y"]) >= 8 - 3 * 2
    assert sum(load["Running"]["y"][:-1]) >= REQUESTS * 0.09
    decisions = rows(page, "Scaling decisions", "Replicas", "Reason")
    assert (decisions[-1][0][0], decisions[0][0][-1]) == ("1", "3")
    assert len(load["Scaled up"]["x"]) == len(decisions)
    assert all("ongoing" in text for text in load["Scaled up"]["hovertext"])
    assert min(filter(None, drawn(page, "Latency")["p50"]["y"])) >= 95


def test_a_deployment_of_fixed_size_has_its_rates_and_its_queue_too(visit):
    page = visit(f"serve/Front?app={APP}", color_scheme="dark")
    rates = drawn(page, "Requests and errors")
    assert sum(rates["Requests"]["y"][:-1]) == pytest.approx(REQUESTS + BAD_REQUESTS, abs=0.01)
    assert sum(rates["Errors"]["y"][:-1]) == pytest.approx(BAD_REQUESTS, abs=0.01)
    load = drawn(page, "Load and replicas")
    assert (load["Replicas"]["y"], max(load["Most queued"]["y"]) > 0) == ([0, 1, 1], True)
    assert page.get_by_text("The autoscaler has not resized this deployment.").is_visible()
