"""The history commands, after a real program has exited."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from sunglint.cli import main

AWKWARD = "=cmd|' /C \"100%\"'!A0 \x1b[2J\x9b [bold]"
PROGRAM = f"""
import sys, sunglint

@sunglint.remote(max_retries=0)
def work(number):
    print("out", number)
    if number == 2:
        print("about to fail", file=sys.stderr)
        raise ValueError({AWKWARD!r})

sunglint.init(num_cpus=2)
refs = [work.remote(number) for number in range(5)] + [work.options(name={AWKWARD!r}).remote(9)]
sunglint.wait(refs, num_returns=len(refs))
"""


@pytest.fixture(scope="module")
def recorded_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("recorded")
    variables = os.environ | {"SUNGLINT_HOME": str(home)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=variables, check=True, capture_output=True)
    return home


@pytest.fixture
def command(recorded_home, tmp_path, monkeypatch, capsys):
    shutil.copytree(recorded_home / "history", tmp_path / "history")
    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        output = capsys.readouterr()
        assert (ending.value.code or 0) == status, output.err
        assert not {"\x1b", "\x9b"} & set(output.out + output.err)
        command.notes = output.err
        return output.out

    return command


@pytest.fixture
def failed_id(command):
    [task] = json.loads(command("list", "tasks", "-f", "state=FAILED", "--format", "json"))
    return task["task_id"]


def test_tasks_are_listed_one_a_line_with_the_way_to_the_rest(command):
    header, *lines = command("list", "tasks", "--limit", "4", "--since", "1h").splitlines()
    assert header.split()[:4] == ["TASK_ID", "ATTEMPT_NUMBER", "NAME", "STATE"]
    assert [line.split()[3] for line in lines] == ["FINISHED", "FINISHED", "FAILED", "FINISHED"]
    assert command.notes == "4 of 6 rows. --offset 4 shows the next, and --limit 0 all.\n"
    assert command("list", "tasks", "--until", "2000-01-01") == ""
    assert command.notes.startswith("No tasks to show")


def test_a_misspelt_state_is_answered_with_those_that_there_are(command):
    assert command("list", "tasks", "-f", "state=FAILD") == ""
    assert command.notes.endswith("the state 'FAILD'. Their states are: FAILED, FINISHED.\n")


def test_an_awkward_name_stays_text_in_every_format(command):
    listing = ("list", "tasks", "-f", f"name={AWKWARD}", "--format")
    spelled_out = AWKWARD.replace("\x1b", "\\x1b").replace("\x9b", "\\x9b")
    rows = json.loads(command(*listing, "json"))
    assert [row["name"] for row in rows] == [AWKWARD]
    assert yaml.safe_load(command(*listing, "yaml")) == rows
    assert spelled_out in command(*listing, "table")
    for text in (command(*listing, "csv"), command("summary", "--format", "csv")):
        assert f"'{spelled_out}" in [row["name"] for row in csv.DictReader(io.StringIO(text))]


def test_a_doubled_equals_sign_before_text_is_pointed_out(command):
    assert command("list", "tasks", "-f", "name==work") == ""
    assert "the text '=work' in name" in command.notes


def test_the_summary_counts_by_state(command):
    rows = csv.DictReader(io.StringIO(command("summary", "tasks", "--format", "csv")))
    [work] = [row for row in rows if row["name"] == "work"]
    assert (work["FINISHED"], work["FAILED"]) == ("4", "1")
    assert 0 < float(work["p50_ms"]) <= float(work["max_ms"])


def test_a_failure_is_shown_explained_and_has_its_log(command, failed_id):
    assert AWKWARD in yaml.safe_load(command("get", "task", failed_id))["error_message"]
    explanation = command("explain", failed_id)
    assert "its code raised an exception" in explanation
    assert "ValueError: =cmd" in explanation
    assert command("logs", "task", failed_id, "--out") == "out 2\n"
    assert command("logs", "task", "--id", failed_id, "--err", "--follow") == "about to fail\n"
    assert sorted(command("logs", "--out").splitlines()) == [f"out {n}" for n in (0, 1, 2, 3, 4, 9)]


def test_the_timeline_has_every_attempt(command, tmp_path):
    assert command("timeline", "-o", "trace.json") == "Wrote 6 attempts to trace.json.\n"
    events = json.loads((tmp_path / "trace.json").read_text())
    assert sorted(event["name"] for event in events) == [AWKWARD] + ["work"] * 5


@pytest.mark.parametrize("resource", ["jobs", "nodes", "workers", "cluster-events"])
def test_the_other_resources_are_listed(command, resource):
    assert len(command("list", resource).splitlines()) > 1
    assert yaml.safe_load(command("list", resource, "--detail"))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["list", "tusks"], 2, "Choose from: tasks, actors"),
        (["list", "tasks", "-f", "status=FAILED"], 2, "Choose from: actor_id"),
        (["list", "tasks", "-f", "state~FAILED"], 2, "Choose from: =, !="),
        (["list", "tasks", "-f", "state==FAILED"], 2, "Choose from: =, !="),
        (["list", "tasks", "-f", "FAILED"], 2, "such as state=FAILED"),
        (["list", "tasks", "--since", "yesterday"], 2, "--since takes an age"),
        (["list", "tasks", "--session", "nowhere"], 1, "no history of a session 'nowhere'"),
        (["list", "objects"], 1, "is not running"),
        (["get", "actor", "\x1b[2J"], 1, "among the actors"),
        (["explain", "ffff"], 1, "no task, actor or placement group ffff"),
        (["logs", "task"], 2, "Say whose log"),
        (["sessions", "prune"], 2, "Say what to remove"),
        (["sessions", "prune", "../history"], 1, "Nothing was removed"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(command, arguments, status, message):
    assert command(*arguments, status=status) == ""
    assert message in command.notes
    assert command.notes.count("\n") == 1


def test_sessions_are_listed_and_pruned_but_never_a_live_one(command, start):
    [past] = json.loads(command("sessions", "list", "--format", "json"))
    assert (past["state"], past["attempts"], past["failed"]) == ("ENDED", 6, 1)
    assert command("sessions", "prune", "--older-than", "1d") == ""
    assert command("sessions", "prune", "--keep", "2") == ""
    assert command("sessions", "prune", "--all", "--dry-run") == f"{past['name']}\n"
    start()
    command("list", "nodes")
    assert command("sessions", "prune", "--all") == f"{past['name']}\n"
    assert [row["state"] for row in json.loads(command("sessions", "--format", "json"))] == [
        "RUNNING"
    ]
