"""The feed and the writer process together, and their faults."""

import contextlib
import os
import signal
import sqlite3
import stat
import time

import numpy as np
import pytest

from sunglint.cli import main
from sunglint.history.events import FeedCounters, LibraryEvent, LogChunk
from sunglint.history.folders import STORE_FILE
from sunglint.history.limits import Limits
from sunglint.history.query import Query
from sunglint.history.reader import History, HistoryError
from sunglint.history.resources import EVENTS, JOBS, TASKS, WORKERS
from sunglint.history.summaries import summarize_tasks


def counts(writer):
    with History(writer.folder) as history:
        return summarize_tasks(history)["summary"]["work"]["state_counts"]


def rows(writer, resource=TASKS, *filters):
    with History(writer.folder) as history:
        return list(history.rows(resource, Query(filters=filters, detail=True)))


def send_tasks(writer, make, first, count):
    """Every thousandth fails."""
    for start in range(first, first + count, 1000):
        states = ["FAILED"] + ["FINISHED"] * 999
        now = time.time()
        writer.send(make.attempt(start + i, state, at=now) for i, state in enumerate(states))


def test_a_sync_returns_once_what_came_before_it_is_stored(start_writer, make):
    writer = start_writer()
    writer.send([make.definition(), make.attempt(1), make.attempt(2, "RUNNING")])
    writer.sync()
    assert counts(writer) == {"FINISHED": 1, "RUNNING": 1}
    assert writer.feed.counters == FeedCounters(received=3, stored=3, dropped=0)
    assert writer.warnings == []


def test_events_are_stored_without_being_asked_for(start_writer, make, eventually):
    writer = start_writer()
    writer.send([make.definition(), make.attempt(1)])
    eventually(lambda: writer.send([]) or writer.feed.counters.stored == 2)
    assert counts(writer) == {"FINISHED": 1}


def test_closing_stores_everything_in_one_private_file(start_writer, make, home):
    writer = start_writer()
    writer.send([make.definition(), make.job(), make.job("SUCCEEDED", at=2.0)])
    send_tasks(writer, make, 0, 20_000)
    assert writer.feed.close(60)
    assert writer.process.wait(60) == 0
    assert sorted(os.listdir(writer.folder)) == [STORE_FILE, "writer.lock"]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [home, *home.rglob("*")]} == {0}
    assert counts(writer) == {"FINISHED": 19_980, "FAILED": 20}
    assert [job["status"] for job in rows(writer, JOBS)] == ["SUCCEEDED"]


@pytest.mark.parametrize(
    ("how", "state", "error_type"),
    [
        ("closed", "ENDED", "JOB_ENDED"),
        ("engine killed", "KILLED", "NODE_DIED"),
        ("writer killed", "KILLED", "NODE_DIED"),
    ],
)
def test_nothing_stays_running_however_a_session_ends(start_writer, make, how, state, error_type):
    writer = start_writer()
    writer.send([make.definition(), make.job(), make.worker()])
    writer.send(
        [make.attempt(1), make.attempt(2, "RUNNING"), make.attempt(3, "PENDING_ARGS_AVAIL")]
    )
    writer.sync()
    if how == "closed":
        writer.feed.close(60)
    elif how == "engine killed":
        writer.channel.close()
    else:
        writer.process.kill()
    writer.process.wait(60)
    assert counts(writer) == {"FINISHED": 1, "FAILED": 2}
    assert [row["error_type"] for row in rows(writer)] == [None, error_type, error_type]
    assert [row["is_alive"] for row in rows(writer, WORKERS)] == [False]
    assert [row["status"] for row in rows(writer, JOBS)] == ["FAILED"]
    with History(writer.folder) as history:
        assert history.state == state


def test_without_wal_a_store_opens_after_its_writer_was_killed_as_it_wrote(start_writer, make):
    prelude = """
import os
from sunglint.history import folders, store
folders.is_on_network = lambda path: True
def write_and_die(db, attempts, write=store.write_attempts):
    db.execute("PRAGMA cache_size = 1")  # So that the file changes before the commit.
    write(db, attempts)
    if len(attempts) > 2:
        os.kill(os.getpid(), 9)
store.write_attempts = write_and_die
"""
    writer = start_writer(prelude=prelude)
    writer.send([make.definition(), make.attempt(1), make.attempt(2, "RUNNING")])
    writer.sync()
    send_tasks(writer, make, 10, 1000)
    writer.sync()
    assert writer.process.wait(60) == -signal.SIGKILL
    assert f"{STORE_FILE}-journal" in os.listdir(writer.folder)
    assert counts(writer) == {"FINISHED": 1, "FAILED": 1}


def test_status_answers_from_the_history_while_its_writer_is_frozen(start_writer, make, capsys):
    writer = start_writer()  # As on Ray, no engine takes the command's questions.
    writer.send([make.definition(), make.attempt(1, "PENDING_NODE_ASSIGNMENT")])
    writer.sync()
    writer.process.send_signal(signal.SIGSTOP)
    with pytest.raises(SystemExit) as ending:
        main(["status", "--session", "session"])
    assert not ending.value.code
    shown = capsys.readouterr().out
    assert "is running. This is from its history, as of 2" in shown
    assert "1 PENDING_NODE_ASSIGNMENT" in shown


def test_the_writer_outlives_the_signals_that_end_its_engine(start_writer, make):
    writer = start_writer()
    writer.sync()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        writer.process.send_signal(number)
    writer.send([make.definition(), make.attempt(1)])
    writer.sync()
    assert counts(writer) == {"FINISHED": 1}


def test_a_frozen_writer_costs_successes_and_never_counts_or_failures(start_writer, make):
    writer = start_writer(limits=Limits(buffer_bytes=200_000))
    writer.send([make.definition(), make.attempt(10**6, "RUNNING")])
    writer.sync()
    writer.process.send_signal(signal.SIGSTOP)
    sent = 0
    while writer.feed.counters.dropped < 5000:
        send_tasks(writer, make, sent, 1000)
        sent += 1000
    writer.send([make.attempt(10**6), make.attempt(10**6 + 1, "RUNNING", at=time.time())])
    dropped = writer.feed.counters.dropped
    writer.send([LogChunk(7, "out", 0, 1.0, b"lost\n", None, 0)])
    writer.process.send_signal(signal.SIGCONT)
    writer.sync()

    failed = sent // 1000
    assert counts(writer) == {"FINISHED": sent - failed + 1, "FAILED": failed, "RUNNING": 1}
    assert len(rows(writer, TASKS, ("state", "=", "FAILED"))) == failed
    with History(writer.folder) as history:
        assert history.dropped(TASKS, Query()) == dropped
        assert history.count(TASKS, Query()) == sent + 2 - dropped
        assert history.other_drops() == {"logs": 1}
    assert ["fallen" in warning for warning in writer.warnings] == [True]


def test_closing_does_not_wait_for_ever_on_a_frozen_writer(start_writer, make):
    writer = start_writer()
    writer.sync()
    writer.process.send_signal(signal.SIGSTOP)
    writer.send([make.definition(), make.attempt(1)])
    assert writer.feed.close(0.05) is False
    writer.process.send_signal(signal.SIGCONT)
    assert writer.process.wait(60) == 0
    assert counts(writer) == {"FINISHED": 1}


def test_events_that_a_frozen_writer_never_took_are_not_lost_in_silence(start_writer):
    writer = start_writer()
    writer.process.send_signal(signal.SIGSTOP)
    writer.send([LogChunk(7, "out", 0, 1.0, bytes(16 * 2**20), None, 0)])
    assert writer.feed.close(0.05) is False
    assert ["has stopped" in each for each in writer.feed.receive().warnings] == [True]


def test_a_dead_writer_is_one_warning_and_counted_drops(start_writer, make):
    writer = start_writer()
    writer.send([make.definition()])
    writer.sync()
    writer.process.kill()
    writer.process.wait()
    send_tasks(writer, make, 0, 2000)
    writer.sync()
    assert writer.feed.receive().gone
    assert writer.feed.counters == FeedCounters(received=2001, stored=1, dropped=2000)
    assert writer.warnings == ["The history writer has stopped. The program goes on without it."]


def test_a_locked_store_loses_nothing_once_it_is_free(start_writer, make, eventually):
    writer = start_writer()
    writer.send([make.definition()])
    writer.sync()
    with contextlib.closing(sqlite3.connect(os.path.join(writer.folder, STORE_FILE))) as other:
        other.execute("BEGIN IMMEDIATE")
        send_tasks(writer, make, 0, 1000)
        writer.sync()
        with History(writer.folder) as history:
            assert "may lack the latest events" in history.warning(is_live=True)
    eventually(lambda: writer.send([]) or writer.feed.counters.stored == 1001)
    with History(writer.folder) as history:
        assert history.warning(is_live=True) is None
    assert counts(writer) == {"FINISHED": 999, "FAILED": 1}
    assert ["locked" in warning for warning in writer.warnings] == [True]


def test_a_home_that_cannot_be_written_keeps_exact_counts_until_it_can(
    start_writer, make, home, monkeypatch
):
    monkeypatch.setenv("SUNGLINT_HISTORY_BUFFER_BYTES", "100000")
    home.write_text("a file where the folder should be")
    writer = start_writer(limits=Limits())
    writer.send([make.definition()])
    writer.sync()
    send_tasks(writer, make, 0, 5000)
    writer.sync()
    assert writer.feed.counters == FeedCounters(received=5001, stored=0, dropped=4995)
    home.unlink()
    writer.sync()
    assert counts(writer) == {"FINISHED": 4995, "FAILED": 5}
    assert len(rows(writer)) == 5
    assert [str(home) in warning for warning in writer.warnings] == [True]


def test_a_short_session_that_cannot_be_stored_says_so_as_it_ends(start_writer, make, home):
    home.write_text("a file where the folder should be")
    writer = start_writer(prelude="import time; time.monotonic = lambda: 1.0")  # No timed commit.
    writer.send([make.definition(), make.attempt(1)])
    writer.feed.close(60)
    [warning] = writer.feed.receive().warnings
    assert warning.endswith("2 events were dropped.")
    assert writer.process.stderr.read() == f"{warning}\n"


def test_a_full_disk_is_one_warning_and_leaves_the_store_readable(start_writer, make, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HISTORY_BUFFER_BYTES", "100000")
    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))"
    writer = start_writer(limits=Limits(), prelude=small_files)
    writer.send([make.definition()])
    for first in range(0, 15_000, 1000):
        send_tasks(writer, make, first, 1000)
        writer.sync()
    assert writer.feed.counters.dropped > 0
    assert ["cannot be written" in warning for warning in writer.warnings] == [True]
    assert writer.feed.close(60)
    assert counts(writer)["FINISHED"] >= 999


def test_a_store_corrupted_under_the_writer_is_one_warning(start_writer, make):
    writer = start_writer()
    writer.send([make.definition()])
    writer.sync()
    path = os.path.join(writer.folder, STORE_FILE)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with open(path, "r+b") as file:
        file.write(b"\xff" * os.path.getsize(path))
    for first in (0, 1000):
        send_tasks(writer, make, first, 1000)
        writer.sync()
    assert ["cannot be written" in warning for warning in writer.warnings] == [True]
    assert writer.feed.close(60)
    assert writer.process.wait(60) == 0
    with pytest.raises(HistoryError, match="cannot be read"):
        History(writer.folder)


def test_odd_values_are_stored_and_a_malformed_event_spares_its_batch(start_writer, make):
    cycle = []
    cycle.append(cycle)
    fields = {"loss": np.float32(0.5), "nan": float("nan"), "path": "a\udcff", "big": 10**30}
    writer = start_writer()
    writer.send([LibraryEvent("train.report", "run", 1, 5.0, fields | {"keys": {(1, 2): 3}})])
    writer.send([LibraryEvent("train.report", "run", 2, 5.0, {"cycle": cycle})])
    writer.send([make.definition(), make.attempt(1), make.attempt(None), make.attempt(2**63)])
    writer.sync()
    stored, cyclic = rows(writer, EVENTS)
    assert stored["fields"] == {
        "loss": 0.5,
        "nan": None,
        "path": "a\\udcff",
        "big": str(10**30),
        "keys": {"(1, 2)": 3},
    }
    assert "..." in str(cyclic["fields"])
    assert counts(writer) == {"FINISHED": 1}
    assert writer.feed.counters == FeedCounters(received=6, stored=4, dropped=2)


@pytest.mark.parametrize("text", ["0", "-5", "1.5", "64MB"])
def test_a_bad_limit_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("SUNGLINT_HISTORY_BATCH_SIZE", text)
    with pytest.raises(ValueError, match="SUNGLINT_HISTORY_BATCH_SIZE must be a whole number"):
        Limits.from_environment()
