"""Merging, retention and the stored format."""

import contextlib
import os
import random
import sqlite3
from collections import Counter
from pathlib import Path

import pytest

from sunglint.history import folders, sessions
from sunglint.history.events import ActorState, LibraryEvent, LogChunk
from sunglint.history.overflow import Overflow
from sunglint.history.query import Query
from sunglint.history.reader import History, HistoryError
from sunglint.history.resources import ACTORS, EVENTS, JOBS, TASKS, WORKERS
from sunglint.history.summaries import attempt_counters, summarize_tasks

LIFE = ("PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "SUBMITTED_TO_WORKER", "RUNNING")


def stories(make, chance, tasks=150):
    """Each attempt's snapshots in order, and how many end in each state."""
    events, last_states = [], Counter()
    for task in range(tasks):
        task_id = task if task % 2 else f"{task:048x}"
        for attempt_number in range(chance.choice([1, 1, 2])):
            states = [*LIFE, chance.choice(["FINISHED", "FAILED"])][
                : chance.choice([1, 2, 4, 5, 5])
            ]
            events += [
                make.attempt(task_id, state, at=1000.0 + task, attempt_number=attempt_number)
                for state in states
            ]
            last_states[states[-1]] += 1
    return events, last_states


def state_counts(history):
    return summarize_tasks(history)["summary"]["work"]["state_counts"]


def everything(history):
    tables = (TASKS, ACTORS, JOBS, WORKERS, EVENTS)
    return [list(history.rows(each, Query(detail=True))) for each in tables], summarize_tasks(
        history
    )


@pytest.mark.parametrize("seed", range(8))
def test_events_that_come_late_twice_or_out_of_order_give_the_same_record(store, make, seed):
    chance = random.Random(seed)
    events, last_states = stories(make, chance)
    events += [make.definition(), make.job(), make.job("SUCCEEDED"), make.worker()]
    events += [make.worker(at=2.0, alive=False), LibraryEvent("a.b", "run", 1, 1.0, {})]
    events += [
        ActorState(5, at, state, "A", 1, 1, None, "space", False, 0, 7, None)
        for at, state in enumerate(["PENDING_CREATION", "ALIVE", "RESTARTING", "ALIVE"])
    ]
    # Two producers disagree about how this one ended.
    events += [make.attempt(999, "FAILED", took=0.1), make.attempt(999, "FINISHED", took=0.2)]
    in_order = store(events)
    assert state_counts(in_order) == last_states + Counter(FINISHED=1)

    events += chance.sample(events, 200)
    chance.shuffle(events)
    size = chance.choice([7, 100, 300])
    shuffled = store(*(events[start : start + size] for start in range(0, len(events), size)))
    assert everything(shuffled) == everything(in_order)


@pytest.mark.parametrize("seed", range(8))
def test_counts_stay_exact_wherever_an_overflow_begins_and_ends(store, make, seed):
    chance = random.Random(seed)
    events, last_states = stories(make, chance)
    # Interleave the stories, keeping each one's order.
    events.sort(key=lambda each: each.submitted_at + 20 * (*LIFE, each.state).index(each.state))
    begin, end = sorted(chance.sample(range(1, len(events)), 2))
    overflow = Overflow(max(each.submitted_at for each in events[:begin]), allowance_bytes=4000)
    overflow.add(events[begin:end])
    kept, dropped = overflow.messages()
    history = store([make.definition(), *events[:begin]], kept.events, dropped, events[end:])
    assert state_counts(history) == last_states
    assert history.count(TASKS, Query()) == last_states.total() - overflow.dropped


def test_past_the_limit_the_oldest_successes_go_first(store, make):
    states = ["FAILED" if task < 30 else "FINISHED" for task in range(500)]
    attempts = [make.attempt(task, state, at=float(task + 1)) for task, state in enumerate(states)]
    history = store([make.definition(), make.attempt(900, "RUNNING")], attempts, max_attempts=100)
    kept = [int(row["task_id"], 16) for row in history.rows(TASKS, Query())]
    assert kept == [*range(30), *range(430, 500), 900]
    assert [tuple(row.values())[1:] for row in attempt_counters(history)] == [
        ("FAILED", 30, 30, 0),
        ("FINISHED", 470, 70, 400),
        ("RUNNING", 1, 1, 0),
    ]
    assert summarize_tasks(history)["dropped_rows"] == 400


def test_an_answer_counts_only_the_dropped_rows_that_might_have_matched(store, make):
    attempts = [make.attempt(task, definition_id=1 + task % 2) for task in range(200)]
    history = store([make.definition(), make.definition(2, "other")], attempts, max_attempts=100)

    def dropped(*filters):
        return history.page(TASKS, Query(filters=filters)).dropped

    assert dropped() == dropped(("worker_pid", "=", 1)) == 100
    assert dropped(("name", "=", "other")) == 50
    assert dropped(("state", "=", "FAILED")) == dropped(("error_type", "=", "WORKER_DIED")) == 0


def test_failures_go_too_when_there_is_nothing_else(store, make):
    attempts = [make.attempt(task, "FAILED") for task in range(300)]
    history = store([make.definition(), *attempts], max_attempts=100)
    assert (history.count(TASKS, Query()), state_counts(history)) == (100, {"FAILED": 300})


def test_logs_and_library_events_have_limits_that_spare_rare_kinds(store):
    chunks = [LogChunk(7, "out", 100 * i, float(i), b"x" * 100, None, 0) for i in range(50)]
    story = LibraryEvent("train.state", "run", 0, 0.0, {})
    chatter = [LibraryEvent("serve.load", "app", i, 1.0 + i, {}) for i in range(50)]
    history = store([*chunks, story, *chatter], max_log_bytes=1000, max_library_events=11)
    assert history.value("SELECT min(at) FROM logs") == 40
    assert [row["sequence"] for row in history.rows(EVENTS, Query())] == [*range(40, 50), 0]
    assert history.other_drops() == {"logs": 40, "library_events": 40}


@pytest.mark.parametrize("gone", ["job", "worker", "session"])
def test_a_training_run_ends_with_its_caller_unless_it_has_ended_itself(store, make, gone):
    def run(name, caller, state):
        return [
            LibraryEvent("train.run", name, 0, 1.0, caller),
            LibraryEvent("train.state", name, 1, 2.0, {"attempt": 3, "state": state}),
            LibraryEvent("train.report", name, 2, 3.0, {}),
        ]

    job, worker = {"job_id": f"{1:016x}"}, {"worker_id": f"{7:016x}"}
    runs = [*run("job", job, "RUNNING"), *run("worker", worker, "RUNNING")]
    callers = [
        make.job("FAILED" if gone == "job" else "RUNNING"),
        make.worker(alive=gone != "worker"),
    ]
    history = store([*runs, *run("done", job, "FINISHED"), *callers], ended=gone == "session")
    added = [row for row in history.rows(EVENTS, Query()) if row["sequence"] == 3]
    assert {row["subject"] for row in added} == ({"job", "worker"} if gone == "session" else {gone})
    for fields in (row["fields"] for row in added):
        assert (fields["state"], fields["attempt"], fields["fault"]["detail"]) == (
            "ABORTED",
            3,
            "killed",
        )


@pytest.mark.parametrize("gone", ["job", "worker", "session"])
def test_a_datasets_execution_ends_with_its_process_unless_it_ends_itself(store, make, gone):
    def began(name, **caller):
        fields = {"state": "RUNNING", **caller}
        return [
            LibraryEvent("data.state", name, 0, 1.0, fields | {"wall_s": 0}),
            LibraryEvent("data.progress", name, 1, 2.0, fields | {"wall_s": 1}),
        ]

    def ended(name):
        return LibraryEvent("data.state", name, 2, 3.0, {"state": "FINISHED", "wall_s": 2})

    job, worker = {"job_id": f"{1:016x}"}, {"worker_id": f"{7:016x}"}
    callers = [
        make.job("FAILED" if gone == "job" else "RUNNING"),
        make.worker(alive=gone != "worker"),
    ]
    history = store(
        [*began("job", **job), *began("worker", **worker), *began("done", **job), ended("done")],
        began("heard late", **job),
        callers,
        [ended("heard late")],
        ended=gone == "session",
    )
    last = {row["subject"]: row["fields"] for row in history.rows(EVENTS, Query())}
    assert {name: (fields["state"], fields["wall_s"]) for name, fields in last.items()} == {
        "done": ("FINISHED", 2),
        "heard late": ("FINISHED", 2),
        "job": ("RUNNING" if gone == "worker" else "ABORTED", 1),
        "worker": ("RUNNING" if gone == "job" else "ABORTED", 1),
    }


def test_past_the_total_size_ended_sessions_go_and_then_rows(store, make):
    def batches(count):
        yield [make.definition(), make.attempt(10**6, "FAILED", at=1.0)]
        for first in range(0, count, 1000):
            yield [make.attempt(task) for task in range(first, first + 1000)]

    old, live = store(*batches(2000), ended=True), store(*batches(1000))
    new = store(*batches(30_000), total_bytes=1_500_000, ended=True)
    assert [os.path.exists(each.folder) for each in (old, live, new)] == [False, True, True]
    assert Path(new.folder, folders.STORE_FILE).stat().st_size < 1_500_000
    assert state_counts(new) == {"FINISHED": 30_000, "FAILED": 1}
    assert new.count(TASKS, Query(filters=[("state", "=", "FAILED")])) == 1


def test_only_so_many_sessions_are_kept(store, make):
    for _ in range(4):
        store([make.job()], ended=True, max_sessions=2)
    assert [row["name"] for row in sessions.describe_all()] == ["session-3", "session-2"]


def test_the_default_session_is_the_live_one_and_else_the_last(store, make):
    with pytest.raises(HistoryError, match="no history in"):
        sessions.find_folder(None)
    first, last = store([make.job()], ended=True), store([make.job()], ended=True)
    os.utime(Path(first.folder, folders.STORE_FILE), (1, 1))
    assert sessions.find_folder(None) == last.folder
    live = store([make.job()])
    os.utime(Path(live.folder, folders.STORE_FILE), (2, 2))
    assert sessions.find_folder(None) == live.folder
    for spelling in (first.name, first.folder, os.path.join(first.folder, folders.STORE_FILE)):
        assert sessions.find_folder(spelling) == first.folder


def test_the_values_of_environment_variables_are_never_stored(store, make):
    environment = {"env_vars": {"TOKEN": "hunter2"}}
    history = store([make.definition(runtime_env=environment), make.attempt(1)], ended=True)
    content = Path(history.folder, folders.STORE_FILE).read_bytes()
    assert (b"TOKEN" in content, b"hunter2" in content) == (True, False)


def test_the_credentials_in_a_package_s_url_are_never_stored(store, make):
    environment = {"pip": ["git+https://me:hunter2@git.invalid/a.git@v1"]}
    history = store([make.definition(runtime_env=environment), make.attempt(1)], ended=True)
    content = Path(history.folder, folders.STORE_FILE).read_bytes()
    assert (b"https://***@git.invalid/a.git@v1" in content, b"hunter2" in content) == (True, False)


def test_a_huge_traceback_keeps_both_its_ends(store, make):
    message = "Traceback" + "x" * 10**6 + "ValueError: the cause"
    [task] = store([make.attempt(1, "FAILED", error_message=message)]).find(TASKS, "1")
    assert len(task["error_message"]) <= 32_000
    assert task["error_message"].startswith("Traceback")
    assert task["error_message"].endswith("ValueError: the cause")


def test_a_newer_format_is_refused(store, make):
    folder = store([make.job()], ended=True).folder
    with contextlib.closing(sqlite3.connect(os.path.join(folder, folders.STORE_FILE))) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(HistoryError, match=r"has format 2.*Upgrade Sunglint"):
        History(folder)
    assert [row["state"] for row in sessions.describe_all()] == ["UNREADABLE"]


@pytest.mark.parametrize(
    ("file_system", "journal"), [("nfs4", "delete"), ("fuse.sshfs", "delete"), ("ext4", "wal")]
)
def test_a_network_home_gets_no_wal(store, make, home, monkeypatch, file_system, journal):
    mounts = [("/", "nfs"), (str(home.resolve()), file_system), (f"{home}-other", "cifs")]
    monkeypatch.setattr(folders, "mounts", lambda: mounts)
    history = store([make.definition(), make.attempt(1)])
    assert history.value("PRAGMA journal_mode") == journal
    assert state_counts(history) == {"FINISHED": 1}


def test_this_machine_s_mounts_are_read():
    assert "/" in dict(folders.mounts())


def test_a_killed_session_that_cannot_be_written_still_reads_as_closed(start_writer, make):
    writer = start_writer()
    writer.send([make.definition(), make.attempt(1, "RUNNING")])
    writer.sync()
    writer.process.kill()
    writer.process.wait()
    with contextlib.closing(sqlite3.connect(os.path.join(writer.folder, folders.STORE_FILE))) as db:
        db.execute("BEGIN IMMEDIATE")
        with History(writer.folder, timeout=0.3) as history:
            assert (history.state, state_counts(history)) == ("KILLED", {"FAILED": 1})
