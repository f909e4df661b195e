"""The endpoint's process, fed as an engine feeds it."""

import http.client
import itertools
import select
import socket
import urllib.parse

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sunglint.history.events import (
    FeedCounters,
    JobState,
    MetricReport,
    MetricSeries,
    NodeState,
    NodeUsage,
    TaskAttempt,
    TaskDefinition,
    WorkerState,
)
from sunglint.history.feed import Feed
from sunglint.metrics.launch import start_endpoint


class Running:
    def __init__(self):
        self.endpoint = start_endpoint(0, "the-session")
        self.feed = Feed(self.endpoint.channel, reader="metrics endpoint")
        self._sequence = itertools.count(1)

    def send(self, *events):
        self.feed.send(list(events))
        self.feed.sync(1)
        while self.feed.pump() or not self.feed.receive().synced:
            select.select([self.feed], [], [], 1)

    def report(self, worker_id, *series):
        self.send(MetricReport(worker_id, "job", "node", next(self._sequence), list(series)))

    def request(self, path="/metrics", **headers):
        port = urllib.parse.urlsplit(self.endpoint.url).port
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def values(self, name, *labels):
        families = text_string_to_metric_families(self.request()[1])
        samples = [each for family in families for each in family.samples if each.name == name]
        assert all(sample.labels["SessionName"] == "the-session" for sample in samples)
        values = {tuple(each.labels[label] for label in labels): each.value for each in samples}
        assert len(values) == len(samples)
        return values


@pytest.fixture
def running(monkeypatch, request):
    monkeypatch.setenv("SUNGLINT_METRICS_TOKEN", getattr(request, "param", ""))
    running = Running()
    yield running
    assert running.feed.close(60)
    assert running.endpoint.process.wait(60) == 0


def worker(worker_id, alive):
    return WorkerState(worker_id, 1.0, alive, 1.0, "node", "job", 1)


def attempt(task_id, state, number=0):
    return TaskAttempt(task_id, number, 1, state, None, None, None, 1.0, None, None, None, None)


def test_a_dead_process_s_gauges_go_and_its_counts_stay(running):
    running.send(worker("a", True), worker("b", True))
    for name, value in (("a", 1), ("b", 2), ("b", 4), ("driver", 8)):
        running.report(
            name,
            MetricSeries("counter", "rows", "", {}, value),
            MetricSeries("gauge", "depth", "", {}, value),
            MetricSeries(
                "histogram", "wait", "", {}, value, [2.0], [1, 0] if value <= 2 else [0, 1]
            ),
        )
    assert running.values("ray_depth", "WorkerId") == {("a",): 1, ("b",): 4, ("driver",): 8}

    running.send(worker("a", False), JobState("job", 2.0, "SUCCEEDED", 1.0, "", 1, ""))
    running.report("a", MetricSeries("gauge", "depth", "", {}, 5))
    assert running.values("ray_depth", "WorkerId") == {("b",): 4}
    assert running.values("ray_rows_total") == {(): 15}
    assert running.values("ray_wait_bucket", "le") == {("2.0",): 2, ("+Inf",): 4}
    assert running.values("ray_wait_sum") == {(): 15}


def test_awkward_tags_stay_text_and_clashing_names_cannot_break_a_scrape(running):
    text = 'a "quoted"\nline \\ é'
    running.report(
        "a",
        MetricSeries("counter", "hits_total", "two\nlines", {"the-key": text}, 1),
        MetricSeries("gauge", "hits", "", {}, 1),
        MetricSeries("gauge", "hits_total", "", {}, 1),
        MetricSeries("gauge", "tasks", "", {}, 1),
    )
    assert running.values("ray_hits_total", "the_key") == {(text,): 1}
    assert running.values("ray_tasks") == {}
    assert running.values("sunglint_metrics_refused_total") == {(): 3}


def test_tags_cannot_make_a_series_appear_twice_or_hide_another(running):
    running.report(
        "a",
        *(MetricSeries("counter", "rows", "", tags, 1) for tags in ({}, {"table": ""})),
        *(MetricSeries("histogram", "wait", "", {"le": tag}, 1, [], [1]) for tag in "xy"),
        *(MetricSeries("gauge", "depth", "", {"WorkerId": tag}, 1) for tag in "xy"),
    )
    assert running.values("ray_rows_total") == {(): 2}
    assert running.values("ray_wait_bucket", "tag_le", "le") == {("x", "+Inf"): 1, ("y", "+Inf"): 1}
    assert running.values("ray_depth", "tag_WorkerId", "WorkerId") == {("x", "a"): 1, ("y", "a"): 1}


def test_the_engine_s_metrics_have_ray_s_names(running):
    running.send(
        TaskDefinition(1, "NORMAL_TASK", "work", "work", 1),
        *(attempt(1, "RUNNING"), attempt(1, "FAILED"), attempt(1, "RUNNING", 1)),
        *(attempt(2, "FINISHED"), attempt(2, "RUNNING"), attempt(2, "FINISHED")),
        NodeState(3, 1.0, "ALIVE", 1.0, "127.0.0.1", True, {"CPU": 4.0}, {}),
        NodeUsage(3, {"CPU": 3.0}, object_store_bytes=100, spilled_bytes=5),
        FeedCounters(10, 7, 3),
    )
    assert running.values("ray_tasks", "Name", "State", "IsRetry") == {
        ("work", "RUNNING", "0"): 0,
        ("work", "FAILED", "0"): 1,
        ("work", "RUNNING", "1"): 1,
        ("work", "FINISHED", "0"): 1,
    }
    assert running.values("ray_resources", "State") == {("AVAILABLE",): 3, ("USED",): 1}
    memory = running.values("ray_object_store_memory", "Location")
    assert memory == {("MMAP_SHM",): 100, ("SPILLED",): 5}
    assert running.values("sunglint_history_events_dropped_total") == {(): 3}


def test_it_listens_on_loopback_and_answers_only_local_names(running):
    assert running.endpoint.url.startswith("http://127.0.0.1:")
    assert running.request("/")[0] == running.request(Host="localhost:9")[0] == 200
    assert running.request(Host="pages.invalid")[0] == 403
    assert running.request("/other")[0] == 404


@pytest.mark.parametrize("running", ["sesame"], indirect=True)
def test_with_a_token_set_a_scrape_needs_it(running):
    assert running.request()[0] == 401
    assert running.request(Authorization="Bearer sesamé")[0] == 401
    assert running.request(Authorization="Bearer sesame")[0] == 200


def test_another_address_is_refused_without_a_token(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    monkeypatch.setenv("SUNGLINT_METRICS_HOST", "0.0.0.0")
    monkeypatch.delenv("SUNGLINT_METRICS_TOKEN", raising=False)
    with pytest.raises(ValueError, match="Set SUNGLINT_METRICS_TOKEN"):
        start_endpoint(0, "session")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(
            OSError, match=f"cannot listen on 127.0.0.1:{port}.*metrics_export_port"
        ):
            start_endpoint(port, "session")
