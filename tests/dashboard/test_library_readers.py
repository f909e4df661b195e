"""What the libraries' pages are told of long stories, of killed ones, and of last moments."""

import asyncio
import itertools
import json
import math
import os

import pytest

import sunglint
from sunglint import serve
from sunglint.cli import train_runs
from sunglint.core import session as core_session
from sunglint.dashboard._libraries import datasets, serving, traffic, training
from sunglint.history import wire
from sunglint.history.events import JobState, LibraryEvent
from sunglint.history.home import history_dir
from sunglint.history.limits import Limits
from sunglint.history.reader import History
from sunglint.history.recorder import Recorder
from sunglint.serve._ids import DeploymentID, ReplicaID
from sunglint.serve._telemetry.replica import ReplicaTelemetry
from sunglint.serve.exceptions import BackPressureError
from sunglint.util import state

JOB = "0000000000000001"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A live history, with `add(*events)` and `end()`."""
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    recorder, is_open = Recorder("session", "embedded", Limits()), [True]

    def add(*events):
        recorder.add(wire.Batch(list(events)))
        assert recorder.commit() is None

    def end():
        if is_open:
            is_open.clear()
            recorder.add(wire.End())
            assert recorder.close() is None

    add(job("RUNNING"))
    with History(os.path.join(history_dir(), "session")) as history:
        history.add, history.end = add, end
        yield history
    end()


def job(status):
    return JobState(1, 1.0 if status == "RUNNING" else 50.0, status, 1.0, "program", 99, "space")


def of_run(sequence, kind, **fields):
    return LibraryEvent(f"train.{kind}", "run", sequence, 10.0 + sequence, {"attempt": 1, **fields})


BEGUN = [
    of_run(0, "run", name="long", path="/runs/long", job_id=JOB),
    of_run(1, "state", state="RUNNING", reason=None, fault=None),
]


def reports(first, values):
    return [
        of_run(first + index, "report", metrics={"loss": value}, checkpoint=None)
        for index, value in enumerate(values)
    ]


def test_a_long_curve_is_thinned_and_keeps_its_peaks_as_it_grows(stored):
    losses = [1.0] * 20_000
    losses[123], losses[7_001], losses[15_555] = 50.0, -3.0, 9.0
    stored.add(*BEGUN, *reports(2, losses[:9_000]))
    assert training.describe_run(stored, "run", None)["totals"]["reports"] == 9_000
    stored.add(*reports(9_002, losses[9_000:]))
    [loss] = training.describe_run(stored, "run", None)["metrics"]
    times, values = loss["curve"]["time_ms"], loss["curve"]["value"]
    assert (loss["count"], loss["min"], loss["max"]) == (20_000, -3, 50)
    assert (len(times) <= 1000, times == sorted(times)) == (True, True)
    assert (times[0], times[-1]) == (12_000, 20_011_000)
    assert [value for value in values if value != 1] == [50, -3, 9]


def test_a_run_that_diverged_and_was_killed_says_both(stored):
    stored.add(*BEGUN, *reports(2, [0.5, math.inf, math.nan]))
    stored.add(job("FAILED"))
    run = training.describe_run(stored, "run", None)
    json.dumps(run, allow_nan=False)
    [loss], [attempt] = run["metrics"], run["attempts"]
    assert (loss["last"], loss["max"], loss["not_finite_ms"]) == (None, 0.5, [13_000, 14_000])
    assert (attempt["outcome"], attempt["fault"]["detail"]) == ("ABORTED", "killed")
    [listed] = training.list_runs(stored, 10, 0)["rows"]
    assert (listed["state"], listed["end_time_ms"]) == ("ABORTED", 50_000)


def test_a_runs_attempts_are_those_that_the_command_line_reads_from_its_folder(live):
    told = train_runs.describe(train_runs.find_run(live.facts["run_path"]))
    with History(str(live.folder)) as history:
        [listed] = training.list_runs(history, 10, 0)["rows"]
        run = training.describe_run(history, listed["run_id"], None)

    def essence(story):
        names = ("attempt", "reports", "outcome", "fault", "reason", "errors")
        attempts = [[each[name] for name in names] for each in story["attempts"]]
        return story["goodput"], attempts, [each["status"] for each in story["validations"]]

    assert essence(run) == essence(told)


def test_a_dataset_whose_program_was_killed_is_not_running(stored):
    fields = dict.fromkeys(("name", "slowest", "error", "label_selector"))
    fields |= {"state": "RUNNING", "started_at": 2, "wall_s": 0, "operators": [], "job_id": JOB}
    stored.add(LibraryEvent("data.state", "dataset", 0, 2.0, fields))
    assert datasets.list_executions(stored, 10, 0)["rows"][0]["state"] == "RUNNING"
    stored.add(job("FAILED"))
    assert datasets.list_executions(stored, 10, 0)["rows"][0]["state"] == "ABORTED"


def test_a_deployment_that_was_cut_off_has_no_replicas(stored):
    names = {"application": "a/b", "deployment": "d", "message": ""}
    replica = {**names, "replica": "d#1", "state": "RUNNING", "node_id": None}
    stored.add(
        LibraryEvent(
            "serve.deployment", "serve/a/b", 0, 1.0, names | {"status": "HEALTHY", "target": 1}
        ),
        LibraryEvent("serve.replica", "serve/a/b", 1, 2.0, replica),
    )

    def shown():
        [row] = serving.list_deployments(stored)["rows"]
        return row["status"], row["replicas"]

    assert shown() == ("HEALTHY", 1)
    stored.end()
    assert shown() == ("ENDED", 0)


def test_hours_of_traffic_keep_their_sum_and_their_peaks():
    def record(start, **fields):
        return {"start": start, "step_s": 10, "steps": 1, **fields}

    records = [record(start, requests=10, running_s=20) for start in range(0, 86_400, 10)]
    records += [record(500, requests=990), record(500, most_queued=4), record(500, most_queued=3)]
    records.append(record(900, requests=1, steps=60))
    series = traffic.over_time(records, 10, 0, 86_400)
    assert len(series["time_ms"]) <= 400
    spans = itertools.pairwise([*series["time_ms"], series["end_time_ms"]])
    rates = zip(series["requests_per_s"], spans, strict=True)
    total = sum(rate * (end - start) / 1000 for rate, (start, end) in rates)
    assert total == pytest.approx(86_400 + 990 + 1, abs=0.5)
    assert (max(series["peak_requests_per_s"]), max(series["most_queued"])) == (100, 7)
    assert set(series["running"]) == {2}


def test_the_last_requests_before_a_shutdown_are_counted(start):
    start()
    folder = os.path.join(history_dir(), core_session.engine().session.name)

    @serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
    async def slow(seconds):
        await asyncio.sleep(seconds)

    serve.start(proxy_location="Disabled")
    handle, refused = serve.run(slow.bind(), route_prefix=None), 0
    for response in [handle.remote(0.2) for _ in range(20)]:
        try:
            response.result()
        except BackPressureError:
            refused += 1
    with pytest.raises(TypeError):
        handle.remote("no number").result()
    sunglint.shutdown()
    with History(folder) as history:
        [row] = serving.list_deployments(history)["rows"]
    assert refused > 0
    assert (row["requests"], row["errors"], row["turned_away"]) == (21 - refused, 1, refused)


def test_a_busy_replica_counts_each_call_once_and_writes_nothing_when_idle(session):
    async def serve_calls():
        telemetry = ReplicaTelemetry(ReplicaID("d#1", DeploymentID("d")), slots=1)
        for status in [200] * 5000 + [404, 503]:
            telemetry.ended(telemetry.began(), "id", "/", "GET", "/", status, None)
        while telemetry._traffic.is_open:
            await asyncio.sleep(0.02)

    asyncio.run(asyncio.wait_for(serve_calls(), 60))
    [event] = state.list_events(filters=[("kind", "=", "serve.traffic")])
    assert event.fields["totals"] == {"requests": 5002, "errors": 1}
    assert sum(count for _, count in event.fields["durations"]) == 5002
