"""Filters, order, paging and summaries."""

import itertools
import random

import pytest

from sunglint.dashboard._api.paging import page_and_total
from sunglint.history.events import GroupState, PendingReason
from sunglint.history.query import Query
from sunglint.history.reader import History, HistoryError, Page
from sunglint.history.resources import OBJECTS, PLACEMENT_GROUPS, RESOURCES, TASKS
from sunglint.history.summaries import summarize_tasks

AWKWARD = "100% o'clock\"; DROP TABLE attempts; --_"


@pytest.fixture
def history(store, make):
    return store(
        [
            make.definition(1, "Work", label_selector={"zone": "a"}, required_resources={"CPU": 1}),
            make.definition(2, AWKWARD),
            make.definition(3, "Ärger", "ACTOR_TASK"),
            make.worker(7, pid=70),
            make.worker(8, pid=80, node=4),
            PendingReason(1, 5.0, "All CPUs are in use."),
            PendingReason(1, 4.0, "An older reason."),
            make.attempt(1, at=100.0, took=0.3),
            make.attempt(2, "FAILED", at=200.0, took=0.1, worker_id=8, error_message="No Luck"),
            make.attempt(3, "PENDING_NODE_ASSIGNMENT", at=300.0),
            make.attempt(4, at=400.0, took=0.2, definition_id=2, parent_task_id=1),
            make.attempt(5, "RUNNING", at=500.0, definition_id=3, actor_id="ab" * 16),
        ]
    )


def ids(history, **question):
    return [int(row["task_id"], 16) for row in history.rows(TASKS, Query(**question))]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (("state", "=", "finished"), [1, 4]),
        (("state", "!=", "FINISHED"), [2, 3, 5]),
        (("state", "!=", "FAILED"), [1, 3, 4, 5]),
        (("state", "*=", "n"), [1, 3, 4, 5]),
        (("name", "=", "wORK"), [1, 2, 3]),
        (("name", "=", "äRGER"), [5]),
        (("name", "=", AWKWARD), [4]),
        (("name", "=", "%"), []),
        (("name", "*=", "%"), [4]),
        (("name", "*=", "_"), [4]),
        (("name", "=", "\udcff"), []),
        (("type", "=", "ACTOR_TASK"), [5]),
        (("error_type", "=", "TASK_EXECUTION_EXCEPTION"), [2]),
        (("error_type", "!=", "TASK_EXECUTION_EXCEPTION"), [1, 3, 4, 5]),
        (("error_type", "=", None), [1, 3, 4, 5]),
        (("error_type", "!=", None), [2]),
        (("error_message", "*=", "luck"), [2]),
        (("pending_reason", "=", "All CPUs are in use."), [3]),
        (("task_id", "=", "0000000000000002"), [2]),
        (("parent_task_id", "=", "0000000000000001"), [4]),
        (("actor_id", "=", "AB" * 16), [5]),
        (("node_id", "=", "0000000000000004"), [2]),
        (("worker_pid", "=", "80"), [2]),
        (("worker_pid", "!=", 80), [1, 3, 4, 5]),
        (("worker_pid", "=", None), [3]),
        (("duration_ms", ">", 150), [1, 4]),
        (("creation_time_ms", "<=", 200_000), [1, 2]),
        (("label_selector", "=", {"zone": "a"}), [1, 2, 3]),
        (("required_resources", "=", '{"CPU": 1}'), [1, 2, 3]),
    ],
    ids=ascii,
)
def test_a_filter_selects_its_rows(history, condition, expected):
    assert ids(history, filters=[condition]) == expected
    assert history.count(TASKS, Query(filters=[condition], limit=1)) == len(expected)


def test_filters_combine_and_apply_before_the_limit(history):
    filters = [("name", "=", "work"), ("state", "!=", "FINISHED"), ("worker_id", "=", None)]
    assert ids(history, filters=filters, limit=1) == [3]


def test_a_time_range_holds_its_start_and_not_its_end(history):
    assert ids(history, since=200, until=400) == [2, 3]


@pytest.mark.parametrize(
    ("order_by", "expected"),
    [("-task_id", [5, 4, 3, 2, 1]), ("-duration_ms", [1, 4, 2, 5, 3]), ("name", [4, 1, 2, 3, 5])],
)
def test_pages_cover_each_row_once_in_order(history, order_by, expected):
    seen, offset = [], 0
    while offset is not None:
        page = history.page(TASKS, Query(order_by=order_by, limit=2, offset=offset))
        seen, offset = seen + [int(row["task_id"], 16) for row in page.rows], page.next_offset
    assert seen == expected


@pytest.mark.parametrize("resource", RESOURCES.values(), ids=RESOURCES)
def test_every_column_can_filter_and_order(history, resource):
    if resource is OBJECTS:
        history.load_objects([("01", 5, "inline", 1)])
    everything = history.count(resource, Query())
    for column in resource.columns():
        halves = [
            history.page(resource, Query(filters=[condition], order_by=column.name, detail=True))
            for condition in ((column.name, "=", "1"), (column.name, "!=", "1"))
        ]
        assert sum(len(page.rows) for page in halves) == everything


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (
            {"filters": [("status", "=", "x")]},
            "no column 'status' in tasks. Choose from: actor_id,",
        ),
        (
            {"filters": [("state", ">", "x")]},
            r"'>' does not apply to state. Choose from: =, !=, \*=",
        ),
        ({"filters": ("state", "=", "FAILED")}, r"a list of \(column, operator, value\)"),
        ({"filters": [("worker_pid", "=", "x")]}, "worker_pid is a number, not 'x'"),
        ({"filters": [("duration_ms", "<", None)]}, "None can be compared by = and != only"),
        ({"filters": [("label_selector", "=", "zone")]}, "can equal only a JSON value"),
        ({"order_by": "name; DROP TABLE attempts"}, "There is no column"),
        ({"limit": 0}, "limit must be a whole number of at least 1"),
        ({"offset": -1}, "offset must be a whole number of at least 0"),
    ],
)
def test_a_bad_question_is_refused_with_the_valid_choices(history, question, message):
    with pytest.raises(ValueError, match=message):
        history.page(TASKS, Query(**question))


def test_a_row_has_each_state_with_its_time(history):
    [task] = history.find(TASKS, "0000000000000002")
    assert task["events"] == [
        {"state": "PENDING_ARGS_AVAIL", "created_ms": 200_000},
        {"state": "PENDING_NODE_ASSIGNMENT", "created_ms": 201_000},
        {"state": "SUBMITTED_TO_WORKER", "created_ms": 202_000},
        {"state": "RUNNING", "created_ms": 203_000},
        {"state": "FAILED", "created_ms": 203_100},
    ]


def test_a_group_s_bundles_have_ray_s_shape(store):
    bundles, selectors = [{"CPU": 1.0}, {"GPU": 2.0}], [{"zone": "a"}, {}]
    group = GroupState(9, 1.0, "RESCHEDULING", "g", 1, "PACK", False, bundles, selectors, [3, None])
    [row] = store([group]).find(PLACEMENT_GROUPS, "9")
    assert row["bundles"] == [
        {
            "bundle_id": {"placement_group_id": "0000000000000009", "bundle_index": index},
            "unit_resources": bundles[index],
            "node_id": node_id,
            "label_selector": selectors[index],
        }
        for index, node_id in enumerate(["0000000000000003", None])
    ]


def test_percentiles_are_within_one_percent(store, make):
    chance = random.Random(0)
    seconds = sorted(chance.lognormvariate(-4, 2) for _ in range(1000))
    attempts = [make.attempt(task, took=took) for task, took in enumerate(seconds)]
    summary = summarize_tasks(store([make.definition(), *attempts[::2]], attempts[1::2]))
    exact = {"p50": seconds[499], "p90": seconds[899], "p99": seconds[989], "max": seconds[999]}
    assert summary["duration_ms"]["work"] == pytest.approx(
        {label: 1000 * value for label, value in exact.items()}, rel=0.011
    )


def test_a_query_stops_at_its_timeout(history):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with (
        History(history.folder, timeout=0.2) as hurried,
        pytest.raises(HistoryError, match="its timeout"),
    ):
        hurried.value(endless)


@pytest.mark.parametrize("filters", [[], [("worker_id", "=", "7")], [("state", "!=", "FINISHED")]])
def test_a_page_from_either_end_is_that_slice_of_the_whole_order(store, make, monkeypatch, filters):
    monkeypatch.setattr("sunglint.history.query._SAMPLE", 25)
    monkeypatch.setattr("sunglint.dashboard._api.paging._FAR", 25)
    chance = random.Random(0)
    states = ["FINISHED"] * 5 + ["FAILED", "RUNNING", "PENDING_ARGS_AVAIL"]
    history = store(
        make.attempt(
            task // 3 if task < 90 else f"{task:x}",
            chance.choice(states),
            at=task // 2,
            took=chance.randrange(30),
            attempt_number=task % 3,
        )
        for task in range(120)
    )
    columns = ("duration_ms", "creation_time_ms", "error_type")
    for order_by in (None, *columns, *(f"-{column}" for column in columns)):
        whole = list(history.rows(TASKS, Query(filters=filters, order_by=order_by)))
        for limit, offset in itertools.product((9, None), (0, 15, 28, 70, len(whole) - 4, 120)):
            question = Query(filters=filters, order_by=order_by, limit=limit, offset=offset)
            end = offset + (limit or 120)
            wanted = Page(whole[offset:end], end if end < len(whole) else None, 0)
            assert history.page(TASKS, question) == wanted, question
            assert page_and_total(history, TASKS, question) == (wanted, len(whole)), question


@pytest.mark.parametrize("order_by", ["name", "-name"])
@pytest.mark.parametrize("filters", [[], [("state", "!=", "FAILED")], [("name", "!=", "b")]])
def test_a_page_by_name_is_that_slice_of_the_whole_order(
    store, make, monkeypatch, order_by, filters
):
    monkeypatch.setattr("sunglint.history.stretches._CHEAP_TO_SORT", 12)
    names = {1: "c", 2: "a", "03": "c", 4: "b", 5: "d"}  # The definition 6 never arrives.
    mix = [1, 1, "03", 1, 2, 4, 1, 5, 6, "03", 1]
    states = ["FINISHED", "FAILED", "RUNNING"]
    history = store(
        [make.definition(*each) for each in names.items()],
        [make.attempt(n, states[n % 3], definition_id=mix[n % 11]) for n in range(1, 67)],
        max_attempts=35,
    )
    whole = list(history.rows(TASKS, Query(filters=filters, order_by=order_by)))
    assert history.count(TASKS, Query(filters=filters)) == len(whole)
    for offset in range(0, 70, 3):
        page = history.page(
            TASKS, Query(filters=filters, order_by=order_by, limit=9, offset=offset)
        )
        assert page.rows == whole[offset : offset + 9]
