"""A real writer process behind a real feed, and short ways to make events."""

import itertools
import os
import select
import socket
import subprocess
import sys
import time

import pytest

from sunglint.history import wire
from sunglint.history.events import JobState, TaskAttempt, TaskDefinition, WorkerState
from sunglint.history.feed import Feed
from sunglint.history.home import history_dir
from sunglint.history.limits import Limits
from sunglint.history.reader import History
from sunglint.history.recorder import Recorder


class Make:
    @staticmethod
    def definition(number=1, name="work", kind="NORMAL_TASK", **fields):
        return TaskDefinition(number, kind, name, name, 1, **fields)

    @staticmethod
    def attempt(task_id, state="FINISHED", *, at=1000.0, took=0.5, **fields):
        steps = {"PENDING_ARGS_AVAIL": 0, "PENDING_NODE_ASSIGNMENT": 1, "SUBMITTED_TO_WORKER": 2}
        reached = {**steps, "RUNNING": 3}.get(state, 4)
        times = [at + 1, at + 2, at + 3, at + 3 + took][:reached] + [None] * (4 - reached)
        values = {
            "task_id": task_id,
            "attempt_number": 0,
            "definition_id": 1,
            "state": state,
            "parent_task_id": None,
            "actor_id": None,
            "worker_id": 7 if reached > 1 else None,
            "submitted_at": at,
            **dict(
                zip(("ready_at", "dispatched_at", "started_at", "ended_at"), times, strict=True)
            ),
            "error_type": "TASK_EXECUTION_EXCEPTION" if state == "FAILED" else None,
        }
        return TaskAttempt(**values | fields)

    @staticmethod
    def worker(number=7, *, at=1.0, alive=True, pid=4242, node=3):
        return WorkerState(number, at, alive, 1.0, node, 1, pid)

    @staticmethod
    def job(status="RUNNING", at=1.0):
        return JobState(1, at, status, 1.0, "python program.py", 99, "space")


class Writer:
    """An engine's side of a writer process."""

    def __init__(self, name, limits=None, prelude=""):
        self.folder = os.path.join(history_dir(), name)
        self.warnings = []
        self._tokens = itertools.count()
        ours, theirs = socket.socketpair()
        program = f"{prelude}\nimport runpy\n"
        program += "runpy.run_module('sunglint.history.writer', run_name='__main__')"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), name, "embedded"],
                pass_fds=[theirs.fileno()],
                stderr=subprocess.PIPE,
                text=True,
            )
        self.channel, self.feed = ours, Feed(ours, limits)

    def send(self, events):
        self.feed.send(list(events))
        self.feed.pump()
        self.warnings += self.feed.receive().warnings

    def sync(self):
        self.feed.sync(token := next(self._tokens))
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            has_backlog = self.feed.pump()
            received = self.feed.receive()
            self.warnings += received.warnings
            if token in received.synced:
                return
            select.select([self.feed], [self.feed] * has_backlog, [], 1)
        pytest.fail("the sync was not answered")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def make():
    return Make


@pytest.fixture
def start_writer():
    writers = []

    def start_writer(name="session", **arguments):
        writers.append(Writer(name, **arguments))
        return writers[-1]

    yield start_writer
    for writer in writers:
        writer.process.kill()
        writer.process.communicate()
        writer.channel.close()


@pytest.fixture
def store():
    """`store(*batches, **limits)` commits each batch, and opens the still running session."""
    recorders, readers = [], []

    def store(*batches, ended=False, **limits):
        name = f"session-{len(recorders)}"
        recorders.append(recorder := Recorder(name, "embedded", Limits(**limits)))
        for batch in batches:
            recorder.add(batch if isinstance(batch, wire.Dropped) else wire.Batch(list(batch)))
            assert recorder.commit() is None
        if ended:
            recorder.add(wire.End())
            assert recorder.close() is None
            recorders[-1] = None
        readers.append(History(os.path.join(history_dir(), name)))
        return readers[-1]

    yield store
    for reader in readers:
        reader.__exit__()
    for recorder in filter(None, recorders):
        recorder.close()
