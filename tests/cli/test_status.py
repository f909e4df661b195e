import json
import os
import re
import time

import psutil
import pytest

import sunglint
from sunglint.cli import main
from sunglint.util import state


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))

    def command(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        output = capsys.readouterr()
        assert not ending.value.code, output.err
        return output.out

    return command


def test_status_shows_what_is_in_use_and_what_waits_and_later_how_it_ended(
    command, start, eventually
):
    start(num_cpus=1, labels={"zone": "a"})
    sleep = sunglint.remote(lambda: time.sleep(600))
    refs = [sleep.options(name="first").remote()]
    eventually(lambda: state.get_task(refs[0]).state == "RUNNING")
    refs += [sleep.options(name="second", num_cpus=0.5).remote() for _ in range(3)]

    [pending] = eventually(lambda: json.loads(command("status", "--format", "json"))["pending"])
    assert (pending["kind"], pending["name"], pending["count"]) == ("task", "second", 3)
    table = command("status", "--address", sunglint.get_runtime_context().gcs_address)
    assert all(text in table for text in ("is running", "1 / 1", "zone=a", pending["reason"]))
    assert pending["reason"] in command("explain", refs[1].task_id().hex())

    # Given by its folder, a live session is read from its history, as one on Ray is.
    folder = state.list_sessions()[0]["path"]
    assert json.loads(command("status", "-s", folder, "--format", "json"))["pending"] == [pending]

    sunglint.shutdown()
    ended = r"has ended\. This is from its history, as of 2.*\.\nAttempts: 4 FAILED\n"
    assert re.search(ended, command("status"))


def test_a_resource_s_name_stays_text(command, start):
    start(resources={"red\x1b[31m": 1, "time_ms": 2})
    header, row = command("status").split("total):\n")[1].splitlines()[:2]
    assert "RED\\x1b[31M  TIME_MS" in header
    assert "0 / 2" in row


def test_a_session_whose_engine_is_frozen_is_read_from_its_history(command, start, monkeypatch):
    start()
    worker_pid = sunglint.get(sunglint.remote(lambda: os.getpid()).remote())
    state.summarize_tasks()
    node = psutil.Process(worker_pid)
    while node.ppid() != os.getpid():
        node = node.parent()
    node.suspend()
    try:
        with monkeypatch.context() as patch:
            patch.setattr("sunglint.engines.embedded.client.endpoint._ANSWER_S", 0.1)
            report = json.loads(command("status", "--format", "json"))
    finally:
        node.resume()
    assert (report["source"], report["attempts"]) == ("history", {"FINISHED": 1})


def test_a_live_session_s_objects_are_listed(command, start):
    start()
    ref = sunglint.put(bytes(2**20))
    [row] = state.list_objects(filters=[("object_size", ">=", 2**20)])
    assert (row.object_id, row.location) == (ref.hex(), "shared memory")
    assert state.get_objects(ref.hex()) == [row]
    assert state.summarize_objects()["cluster"]["total_size_mb"] >= 1
    assert ref.hex() in command("list", "objects")
