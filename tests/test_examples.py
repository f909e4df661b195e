"""The examples, run as a user runs them."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sunglint.dashboard._api.table import SESSION_ROUTES
from sunglint.history.reader import History
from tests.ports import reserve_port

EXAMPLES = Path(__file__).parent.parent / "examples"


def processes_with(variable, value):
    """Finds a program's descendants by their environment, even after they are orphaned."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(variable) == value:
                found.append(process)
    return found


@pytest.mark.timeout(400)
def test_digits_trains_through_a_crash_scores_and_serves(engine, tmp_path, eventually):
    home = str(tmp_path / "home")
    settings = {"SUNGLINT_HOME": home, "SUNGLINT_ENGINE": engine, "PORT": str(reserve_port())}
    # Ray's processes overwrite their environment with their title, unless told not to.
    settings["SPT_NOENV"] = "1"
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "digits.py"],
        env=os.environ | settings,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as program:
        try:
            eventually(lambda: len(processes_with("SUNGLINT_HOME", home)) > 1, timeout=120)
            output, errors = program.communicate(timeout=270)
        finally:
            program.kill()
    assert program.returncode == 0, errors

    assert re.findall(r"attempt (\d)  (\w+)", output) == [
        ("1", "INITIALIZING"),
        ("1", "SCHEDULING"),
        ("1", "RUNNING"),
        ("1", "RESTARTING"),
        ("2", "SCHEDULING"),
        ("2", "RUNNING"),
        ("2", "SHUTTING_DOWN"),
        ("2", "FINISHED"),
    ]
    assert re.search(r"RESTARTING +Rank 1 died", output)

    correct, total = map(int, re.search(r"accuracy: \S+ \((\d+) of (\d+)\)", output).groups())
    assert total == 360
    assert correct / total >= 0.95

    label, reply = re.search(r"handwritten (\d): (.*)", output).groups()
    assert reply == f"{{'digit': {label}}}"

    eventually(lambda: not processes_with("SUNGLINT_HOME", home))
    [folder] = Path(home, "history").iterdir()
    with History(str(folder)) as history:
        check_that_each_dashboard_page_has_data(history, engine)


def check_that_each_dashboard_page_has_data(history, engine):
    def ask(path, **parameters):
        return SESSION_ROUTES[path](history, **parameters)

    assert (ask("")["engine"], ask("")["state"]) == (engine, "ENDED")
    overview = ask("/overview")
    assert overview["total"]["CPU"] > 0
    assert overview["failures"]
    assert ask("/summary/tasks")["state_counts"]["FINISHED"] > 0
    bar = next(each for each in ask("/timeline")["bars"] if each["state"] == "FINISHED")
    assert ask("/tasks/{id}", id=bar["task_id"])["attempts"][-1]["worker_pid"] > 0

    [listed] = ask("/train")["rows"]
    run = ask("/train/run", id=listed["run_id"])
    assert [each["outcome"] for each in run["attempts"]] == ["RESTARTING", "FINISHED"]
    assert [each["name"] for each in run["metrics"] if each["curve"]["value"]] == ["epoch", "loss"]
    rank = run["attempts"][0]["workers"][1]
    assert ask("/actors/{id}", id=rank["actor_id"])["actor"]["state"] == "DEAD"

    last = ask("/data")["rows"][0]
    assert ask("/data/dataset", id=last["dataset_id"])["operators"][-1]["rows_out"] > 0

    deployment = ask("/serve/deployment", app="default", name="DigitService")
    assert [row["requests"] for row in ask("/serve")["rows"]] == [1]
    assert deployment["traffic"]["latency_ms"]["p50"] > 0


def test_subclusters_keeps_each_kind_of_work_on_its_nodes(tmp_path):
    program = subprocess.run(
        [sys.executable, EXAMPLES / "subclusters.py"],
        env=os.environ | {"SUNGLINT_HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert program.returncode == 0, program.stderr
    assert dict(re.findall(r"(\w+) ran on: (.*)", program.stdout)) == {
        "worker": "training",
        "ingest": "training",
        "validation": "validation",
        "decoding": "inference/memory",
        "scoring": "inference/model",
    }
    assert re.findall(r"kept epoch (\d)", program.stdout) == ["1", "2"]
