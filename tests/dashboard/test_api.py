"""The API's answers and refusals, over stores written for the purpose and over real sessions."""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace

import sunglint
from sunglint.core.dashboard import Dashboard
from sunglint.dashboard._api import overview
from sunglint.dashboard._api.timeline import timeline
from sunglint.dashboard._server.answers import answer
from sunglint.dashboard._server.app import build_app
from sunglint.dashboard._server.catalog import Catalog
from sunglint.history import events, wire
from sunglint.history.limits import Limits
from sunglint.history.recorder import Recorder

S = "/api/sessions/past"


def _record(name, *batch, **limits):
    recorder = Recorder(name, "embedded", Limits(**limits))
    recorder.add(wire.Batch(list(batch)))
    assert recorder.commit() is None
    recorder.add(wire.End())
    assert recorder.close() is None


def _attempt(number, state="FINISHED", error=(None, None)):
    start = 100.0 * number
    times = (start, start, start, start, start + number)
    return events.TaskAttempt(number, 0, 1, state, None, None, 7, *times, *error)


def _client(url):
    origin, token = re.match(r"(.*)/\?token=([^#\s]+)", url).groups()
    headers = {"authorization": f"Bearer {token}"}
    return httpx.Client(base_url=origin, headers=headers, trust_env=False, timeout=60)


def _is_closed(client):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", client.base_url.port)) != 0


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    home = tmp_path_factory.mktemp("api")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUNGLINT_HOME", str(home))
        _record(
            "past",
            events.TaskDefinition(1, "NORMAL_TASK", "work", "work", 1),
            events.WorkerState(7, 1.0, True, 1.0, 3, 1, 4242),
            _attempt(1, "FAILED", ("TASK_EXECUTION_EXCEPTION", "x" * 999 + "Boom")),
            *map(_attempt, range(2, 6)),
            events.LogChunk(7, "out", 0, 1.0, b"one\ntwo\n\xff\n", 1, 0),
        )
        for name in ("newer", "corrupt", "outside"):
            _record(name)
        _record("damaged", events.LibraryEvent("train.run", "run", 0, 1.0, {}))
        dashboard = Dashboard.bind()
        dashboard.start(None)
    sessions = home / "history"
    with closing(sqlite3.connect(sessions / "newer/history.sqlite3")) as db:
        db.execute("PRAGMA user_version = 99")
    with closing(sqlite3.connect(sessions / "damaged/history.sqlite3")) as db:
        db.executescript("UPDATE library_events SET fields = '{'")
    (sessions / "corrupt/history.sqlite3").write_bytes(b"junk" * 999)
    (sessions / "outside").rename(home / "outside")
    (sessions / "linked").symlink_to(home / "outside")
    (sessions / "holds-link").mkdir()
    (sessions / "holds-link/history.sqlite3").symlink_to(home / "outside/history.sqlite3")
    with _client(dashboard.url) as client:
        yield client
    dashboard.stop()


def test_sessions_are_listed_even_if_unreadable_and_never_through_links(api):
    states = {row["name"]: row["state"] for row in api.get("/api/sessions").json()["rows"]}
    assert states == {
        "past": "ENDED",
        "damaged": "ENDED",
        "newer": "UNREADABLE",
        "corrupt": "UNREADABLE",
    }


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")
def test_a_folder_whose_path_is_not_utf8_is_listed_and_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path / "caf\udce9"))
    _record("d\udce9j\udce0")
    catalog = Catalog(None)
    [row] = json.loads(answer(catalog.page).body)["rows"]
    assert (row["name"], row["state"]) == (r"d\udce9j\udce0", "ENDED")
    with catalog.open(row["name"]) as history:
        assert overview.session(history)["name"] == row["name"]


def test_a_session_warns_once_the_libraries_events_are_dropped(api, tmp_path, monkeypatch):
    assert api.get(S).json()["warning"] is None
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    reports = [events.LibraryEvent("train.report", "run", n, 1.0, {}) for n in range(30)]
    _record("long", *reports, max_library_events=10)
    with Catalog(None).open("long") as history:
        assert "(20 dropped)" in overview.session(history)["warning"]


def test_a_timeline_ends_open_attempts_at_the_last_write_and_omits_waiting_ones(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    recorder = Recorder("live", "embedded", Limits())
    running = replace(_attempt(2, "RUNNING"), ended_at=None)
    waiting = replace(_attempt(3, "PENDING_NODE_ASSIGNMENT"), started_at=None, ended_at=None)
    unstarted = replace(_attempt(4, "FAILED", ("TASK_CANCELLED", "")), started_at=None)
    recorder.add(wire.Batch([_attempt(1), running, waiting, unstarted]))
    assert recorder.commit() is None
    with Catalog(None).open("live") as history:
        now = 1000 * history.value("SELECT updated_at FROM session")
        whole, late = timeline(history), timeline(history, since_ms=500_000)
    recorder.close()
    spans = [(bar["start_ms"], bar["end_ms"]) for bar in whole["bars"]]
    assert spans == [(100_000, 101_000), (200_000, now)]
    assert (whole["total"], whole["start_ms"], whole["end_ms"]) == (2, 100_000, now)
    assert (late["total"], late["bars"]) == (1, whole["bars"][1:])


def test_tasks_are_filtered_ordered_and_paged_with_an_exact_total(api):
    page = api.get(f"{S}/tasks?filter=state=FINISHED&order_by=-duration_ms&limit=2&offset=1").json()
    assert [row["duration_ms"] for row in page.pop("rows")] == [4000, 3000]
    assert page == {"total": 4, "next_offset": 3, "dropped": 0}
    assert api.get(f"{S}/summary/tasks").json()["state_counts"] == {"FAILED": 1, "FINISHED": 4}


def test_a_task_has_its_whole_traceback_and_the_end_of_its_log(api):
    [attempt] = api.get(f"{S}/tasks/1").json()["attempts"]
    assert attempt["error_message"] == "x" * 999 + "Boom"
    log = api.get(f"{S}/tasks/1/log?tail=2").json()
    assert log == {"text": "two\n\ufffd\n", "truncated": True, "dropped": 0}


def test_a_crowded_timeline_keeps_the_failures_and_the_longest(api):
    timeline = api.get(f"{S}/timeline?limit=2&until_ms=450000").json()
    spans = [(bar["start_ms"], bar["end_ms"]) for bar in timeline["bars"]]
    assert (timeline["total"], spans) == (4, [(100_000, 101_000), (400_000, 404_000)])


@pytest.mark.parametrize(
    ("path", "status", "reason"),
    [
        (f"{S}/tasks?filter=nonsense", 400, "A filter is a column"),
        (f"{S}/tasks?filter=colour=red", 400, "no column 'colour'"),
        (f"{S}/tasks?filter=duration_ms>soon", 400, "is a number"),
        pytest.param(f"{S}/nodes?filter=labels={'[' * 20_000}", 400, "a JSON value", id="nested"),
        (f"{S}/tasks?order_by=", 400, "no column ''"),
        (f"{S}/tasks?limit=1001", 400, "<= 1000"),
        (f"{S}/tasks?limit=1&limit=2", 400, "given 2 times"),
        (f"{S}/tasks?offset={10**30}", 400, "offset cannot be"),
        (f"{S}/tasks?page=2", 400, "no parameter 'page'"),
        (f"{S}/timeline?since_ms=nan", 400, "since_ms"),
        (f"{S}/timeline?since_ms=2&until_ms=1", 400, "later than"),
        (f"{S}/log?stream=../x", 400, "stream cannot be"),
        (f"{S}/train/run", 400, "id is missing"),
        (f"{S}/tasks/%00'", 404, "no task"),
        (f"{S}/tasks/1/log?attempt=3", 404, "no attempt 3"),
        (f"{S}/actors/1", 404, "no actor"),
        ("/api/sessions/%2e%2e/tasks", 404, "no session"),
        ("/api/sessions/%00/changes", 404, "no session"),
        ("/api/sessions/..%2Foutside", 404, "no"),
        ("/static/%2e%2e/__init__.py", 404, "nothing at"),
        ("/static/%00", 404, "nothing at"),
        ("/api/sessions/linked", 403, "symbolic link"),
        ("/api/sessions/holds-link", 403, "symbolic link"),
        ("/api/sessions/newer/overview", 409, "Upgrade Sunglint"),
        ("/api/sessions/corrupt/overview", 409, "cannot be read"),
        ("/api/sessions/damaged/events", 409, "damaged record"),
        ("/api/sessions/damaged/train", 409, "damaged record"),
    ],
)
def test_a_bad_request_is_refused_with_the_reason(api, path, status, reason):
    response = api.get(path)
    assert response.status_code == status
    assert reason in response.json()["error"]


@pytest.mark.parametrize("path", ["/", "/static/plotly.min.js", "/api/sessions"])
def test_a_request_needs_the_token_a_loopback_name_and_a_reading_method(api, path):
    responses = [
        api.head(path, headers={"host": "localhost:9"}),
        api.get(path, headers={"authorization": b"Bearer \xff", "cookie": "sunglint-1=x"}),
        api.get(path, headers={"host": "localhost.example.test"}),
        api.post(path),
    ]
    assert [each.status_code for each in responses] == [200, 401, 403, 405]
    for each in responses:
        assert "script-src 'self';" in each.headers["content-security-policy"]
        assert each.headers["x-content-type-options"] == "nosniff"


def test_the_link_moves_its_token_into_a_cookie(api):
    token = api.headers["authorization"].removeprefix("Bearer ")
    with httpx.Client(base_url=api.base_url, trust_env=False) as browser:
        assert browser.get("/?token=wrong").status_code == 401
        response = browser.get(f"/?token={token}")
        assert (response.headers["location"], response.headers["set-cookie"]) == (
            "/",
            f"sunglint-{api.base_url.port}={token}; HttpOnly; Path=/; SameSite=lax",
        )
        assert browser.get(S).json()["state"] == "ENDED"


def test_the_manual_lists_exactly_the_routes():
    manual = Path(__file__).parents[2].joinpath("docs/dashboard.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", manual.partition("## The API")[2], re.MULTILINE)
    paths = [path.partition("?")[0] for cell in cells for path in re.findall("`(.*?)`", cell)]
    documented = {each if each[0] == "/" else f"/api/sessions/{{session}}/{each}" for each in paths}
    routes = {route.path for route in build_app(Catalog(None)).routes}
    assert documented == {path for path in routes if path.startswith("/api")}


def test_init_serves_its_live_session_until_shutdown(engine, tmp_path, monkeypatch, eventually):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))

    class Holder:
        def ready(self):
            return True

    with sunglint.init("local", engine=engine, num_cpus=2, include_dashboard=True) as context:
        api = _client(context.dashboard_url)
        session = "/api" + context.dashboard_url.partition("#")[2]
        seen = eventually(lambda: api.get(f"{session}/changes").json().get("version"))
        holder = sunglint.remote(num_cpus=1)(Holder).remote()
        sunglint.get(holder.ready.remote())
        assert api.get(f"{session}/changes", params={"seen": seen}).json()["version"] != seen
        eventually(lambda: api.get(f"{session}/overview").json()["used"] == {"CPU": 1})
        [actor] = api.get(f"{session}/actors", params={"filter": "class_name*=Holder"}).json()[
            "rows"
        ]
        assert "is alive" in api.get(f"{session}/actors/{actor['actor_id']}").json()["explanation"]
        api.close()
    assert _is_closed(api)


def test_init_refuses_a_taken_port_or_another_host_and_starts_no_session():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1:{port}"):
            sunglint.init(include_dashboard=True, dashboard_port=port)
    with pytest.raises(ValueError, match="ssh -L"):
        sunglint.init(include_dashboard=True, dashboard_host="0.0.0.0")
    assert not sunglint.is_initialized()


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_the_command_prints_a_link_and_leaves_no_server(tmp_path, eventually, ending, status):
    # A shell makes a background job ignore SIGINT.
    program = (
        "import signal; signal.signal(2, signal.default_int_handler); import sunglint.cli as c"
    )
    with subprocess.Popen(
        [sys.executable, "-c", f"{program}; c.main(['dashboard'])"],
        env={**os.environ, "SUNGLINT_HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            with _client(command.stdout.readline()) as api:
                assert api.get("/api/sessions").json()["rows"] == []
        finally:
            command.send_signal(ending)
    assert command.returncode == status
    eventually(lambda: _is_closed(api))
