"""Label selectors, and the history's filters, ages and instants."""

import datetime
import math
import os
import re
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sunglint.cli.errors import CommandError
from sunglint.cli.history_options import parse_age, parse_instant
from sunglint.core.labels import Selector, check_labels
from sunglint.history import query, wire
from sunglint.history.events import JobState, LibraryEvent, NodeState, TaskAttempt, TaskDefinition
from sunglint.history.home import history_dir
from sunglint.history.limits import Limits
from sunglint.history.reader import History
from sunglint.history.recorder import Recorder
from sunglint.history.resources import RESOURCES
from tests.fuzz.fuzzing import DEEP, fuzz, may_refuse, spliced, texts, values

SELECTORS = ["a", "!a", "in(a, b)", "!in(b,c-1.x)", ""]
KEYS = ["zone", "example.com/tier"]
LISTED = [RESOURCES[name] for name in ("tasks", "jobs", "nodes", "events")]
COLUMNS = st.sampled_from([(each, column.name) for each in LISTED for column in each.columns()])
OPERATORS = ["=", "!=", "*=", "<", ">=", " = ", "==", "=~"]
WANTED = ["FAILED", "f", "1", "true", '{"CPU": 1}', "0000000000000001", "' OR 1 --", "[" * DEEP]


@fuzz
@given(
    st.sampled_from(KEYS) | spliced(KEYS, texts),
    spliced(SELECTORS, texts | st.sampled_from(["!", ",", "in(", ")", "a", " "])),
)
@example("a." * 126 + "!/b", "a")
def test_a_selector_matches_what_it_lists_and_its_normal_spelling_means_the_same(key, text):
    with may_refuse(ValueError, naming="label_selector: .* is not a valid"):
        selector = Selector.parse({key: text})
        assert Selector.parse(selector.to_dict()) == selector
        listed = re.findall(r"[\w.-]+", text.lstrip("!").removeprefix("in(")) or [""]
        for value in (*listed, "other"):
            is_wanted = (value in listed) != text.startswith("!")
            assert selector.matches(check_labels({key: value})) == is_wanted


@fuzz
@given(values)
def test_any_value_is_a_selector_or_is_refused_by_the_options_name(value):
    with may_refuse(TypeError, ValueError, naming="^label_selector"):
        assert Selector.parse(value).to_dict().keys() == (value or {}).keys()


@pytest.fixture(scope="module")
def history():
    recorder = Recorder("fuzzed", "embedded", Limits())
    events = [
        TaskDefinition(1, "NORMAL_TASK", "f", "f", 1, {"CPU": 1.0}),
        TaskAttempt(1, 0, 1, "FINISHED", None, None, 7, 1.0, 2.0, 3.0, 4.0, 5.0),
        TaskAttempt(2, 0, 1, "FAILED", 1, None, 7, 1.0, 2.0, 3.0, 4.0, 6.0, "ERROR", "é\0"),
        JobState(1, 2.0, "SUCCEEDED", 1.0, "python x.py", 9, "space"),
        NodeState(3, 1.0, "ALIVE", 1.0, "127.0.0.1", True, {"CPU": 1.0}, {"zone": "a"}),
        LibraryEvent("train.report", "run", 0, 1.0, {"loss": math.nan}),
    ]
    recorder.add(wire.Batch(events))
    recorder.add(wire.End())
    assert recorder.close() is None
    with History(os.path.join(history_dir(), "fuzzed")) as opened:
        yield opened


def check_filter(history, resource, column, operator, value):
    def found(*filters):
        question = query.Query(filters=filters, detail=True)
        rows = history.page(resource, question).rows
        assert history.count(resource, question) == len(rows)
        return list(map(repr, rows))

    matching = found((column, operator, value))
    if opposite := {"=": "!=", "!=": "="}.get(operator):
        assert sorted(matching + found((column, opposite, value))) == sorted(found())


@fuzz
@given(COLUMNS, st.sampled_from(OPERATORS) | texts, st.sampled_from(WANTED) | texts)
@example((LISTED[0], "required_resources"), "=", "[" * DEEP)
@example((LISTED[0], "error_message"), "*=", "\ud800")
def test_a_typed_filter_and_its_opposite_share_out_the_rows(history, column, operator, value):
    resource, name = column
    with may_refuse(ValueError, naming=f"{name}|A filter is|no column"):
        check_filter(history, resource, *query.parse_filter(name + operator + value, resource))


@fuzz
@given(COLUMNS, st.sampled_from(OPERATORS[:5]), values)
@example((LISTED[0], "task_id"), "=", 0.5)
def test_a_filter_takes_any_value_or_names_its_column(history, column, operator, value):
    with may_refuse(ValueError, naming=f"{column[1]}|None can be compared"):
        check_filter(history, *column, operator, value)


@fuzz
@given(spliced(["90s", "1.5 h", "7d", "2025-01-31T14:00", "2025-01-31 14:00:05.25+01:00"], texts))
@example("9" * 5000 + "d")
@example("0001-01-01")
@example("9999-12-31T23:59:59")
@example("2025-01-31T14:00\0")
def test_an_instant_is_a_finite_time_or_is_refused_by_the_options_name(text):
    with may_refuse(CommandError, naming="^--since takes"):
        instant = parse_instant("--since", text)
        assert math.isfinite(instant)
        assert parse_age(text) is None or instant <= time.time()


@fuzz
@given(st.integers(0, 2**33), st.integers(-1439, 1439), st.sampled_from("T "))
def test_a_time_with_a_zone_reads_as_the_instant_that_it_was_written_from(instant, minutes, gap):
    zone = datetime.timezone(datetime.timedelta(minutes=minutes))
    text = datetime.datetime.fromtimestamp(instant, zone).isoformat(gap).replace("+00:00", "Z")
    assert parse_instant("--since", text) == instant
