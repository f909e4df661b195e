"""`sunglint train`, after a real program has exited and while one runs."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sunglint.cli import main
from sunglint.core.storage.location import Location

FOLDERS = Path(__file__).parent.parent / "train" / "run_folders"
AWKWARD = "=cmd|' \x1b[2J [bold]"
PROGRAM = f"""
import os, sys, tempfile
from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

def failing_once():
    if train.get_checkpoint() is None:
        print("first try")
        train.report({{"loss": float("nan"), "attempt": "mine", {AWKWARD!r}: {AWKWARD!r}}})
        with tempfile.TemporaryDirectory() as folder:
            train.report({{"loss": 0.5}}, train.Checkpoint(folder), "half-way")
        raise ValueError({AWKWARD!r})
    print("second try")
    train.report({{"loss": 1e-05}})

class Pause(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        print("paused", flush=True)
        sys.stdin.read()

def fit(loop, name, **run):
    DataParallelTrainer(loop, run_config=train.RunConfig(name, sys.argv[1], **run)).fit()

fit(failing_once, "past", failure_config=train.FailureConfig(1))
fit(lambda: train.report({{}}), "live", callbacks=[Pause()])
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """It has finished the run "past", and is within the run "live"."""
    home = tmp_path_factory.mktemp("train-home")
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, home / "runs"],
        env=os.environ | {"SUNGLINT_HOME": str(home)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert b"paused\n" in iter(process.stdout.readline, b"")
        process.home = home
        yield process
        process.kill()


@pytest.fixture
def command(program, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SUNGLINT_HOME", str(program.home))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(["train", *map(str, arguments)])
        output = capsys.readouterr()
        assert (ending.value.code or 0) == status, output.err
        # As with `sunglint logs`, a log that goes to a pipe is given byte for byte.
        assert "--log" in arguments or "\x1b" not in output.out + output.err
        command.notes = output.err
        return output.out

    return command


@pytest.fixture
def past(program):
    return program.home / "runs" / "past"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_runs_are_found_in_the_history_and_the_default_folder(command, past, tmp_path, eventually):
    shutil.copytree(FOLDERS / "ray-2.61", tmp_path / "ray_results" / "rays")
    (tmp_path / "ray_results" / "broken").mkdir()
    (tmp_path / "ray_results" / "broken" / "run.json").write_text("{")
    eventually(lambda: "live" in command("list"))
    rows = strict_json(command("list", "--format", "json"))
    assert [(r["name"], r["attempts"], r["reports"], r["checkpoints"]) for r in rows] == [
        ("live", 1, 1, 0),
        ("past", 2, 3, 1),
        ("rays", None, None, 3),
    ]
    assert "broken is left out" in command.notes
    assert command("show", "past") == command("show", past)
    assert "third" in command("show", "rays")


def test_a_run_shows_its_attempts_and_whose_fault_ended_them(command, past):
    run = strict_json(command("show", past, "--format", "json"))
    assert run == yaml.safe_load(command("show", past, "--format", "yaml"))
    assert [(a["outcome"], a["fault"] and a["fault"]["kind"]) for a in run["attempts"]] == [
        ("RESTARTING", "training_code"),
        ("FINISHED", None),
    ]
    assert AWKWARD in run["attempts"][0]["errors"][0]
    text = command("show", past)
    for part in ("Last report: loss=1e-05", "training_code (ValueError)", "half-way", "Traceback"):
        assert part in text


def test_every_report_is_shown_and_its_text_stays_text(command, past):
    rows = list(csv.DictReader(io.StringIO(command("show", past, "--reports", "--format", "csv"))))
    assert [(r["attempt"], r["checkpoint"], r["metrics/loss"]) for r in rows] == [
        ("1", "", "NaN"),
        ("1", "half-way", "0.5"),
        ("2", "", "1e-05"),
    ]
    assert not any(cell.startswith("=") for pair in rows[0].items() for cell in pair)
    assert "METRICS/ATTEMPT" in command("show", past, "--reports")
    second = strict_json(command("show", past, "--reports", "--attempt", 2, "--format", "json"))
    assert [row["metrics"] for row in second] == [{"loss": 1e-05}]


def test_a_ranks_log_is_shown_for_all_attempts_or_one(command, past):
    whole = command("show", past, "--log", 0)
    assert whole.index("first try") < whole.index("second try")
    assert "first try" not in command("show", past, "--log", 0, "--attempt", 2)
    assert command("show", past, "--log", 7) == ""
    assert "no log of rank 7" in command.notes


def test_runs_on_s3_are_shown_without_credentials(command, past, s3):
    uri = s3.new_uri()
    Location(str(past)).copy_into(Location.parse(uri) / "copy")
    listed = command("list", uri)
    shown = command("show", uri.replace("?", "/copy?"))
    for text in (listed, shown):
        assert "FINISHED" in text
        assert f"s3://{s3.bucket}/" in text
        assert s3.secret_key not in text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["show", "nothing"], 1, "There is no run named 'nothing'"),
        (["show", "./"], 1, "is not a run's folder"),
        (["list", "nowhere"], 1, "There is no folder"),
        (["show", "past", "--format", "csv"], 2, "add --reports"),
        (["show", "past", "--attempt", "1"], 2, "needs --reports or --log"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, status, message):
    assert command(*arguments, status=status) == ""
    assert message in command.notes


def test_a_live_run_shows_as_running_and_then_as_aborted_when_killed(command, program, past):
    def state():
        return strict_json(command("list", past.parent, "--format", "json"))[0]["state"]

    assert state() == "RUNNING"
    program.kill()
    program.wait()
    assert state() == "ABORTED"
