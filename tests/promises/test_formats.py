"""What Sunglint 0.1.0 left on disk, in format 1, is read by every later release.

Never change these fixtures. A new format gets new ones beside them.
"""

import contextlib
import csv
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from sunglint import data, train
from sunglint.cli import main
from sunglint.dashboard._api.table import SESSION_ROUTES
from sunglint.data.checkpoint import CheckpointConfig
from sunglint.history.reader import History
from sunglint.util import state

FORMAT_1 = Path(__file__).parent / "format_1"
RUN_FOLDER = Path(__file__).parents[1] / "train/run_folders/format-1"


@pytest.fixture
def history(tmp_path):
    """The folder of a session that ran tasks, an actor, a dataset, a training run and Serve."""
    folder = tmp_path / "shop"
    folder.mkdir()
    with contextlib.closing(sqlite3.connect(folder / "history.sqlite3")) as store:
        store.executescript((FORMAT_1 / "history.sql").read_text(encoding="utf-8"))
    return str(folder)


def without_new_fields(actual, expected):
    """A later release may say more about a record, but nothing else."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {k: without_new_fields(v, expected[k]) for k, v in actual.items() if k in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(without_new_fields, actual, expected))
    return actual


def test_a_history_of_format_1_gives_the_answers_that_it_gave(history):
    recorded = (FORMAT_1 / "history_answers.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(recorded) == 16
    with History(history) as opened:
        for route, parameters, expected in map(json.loads, recorded):
            actual = json.loads(json.dumps(SESSION_ROUTES[route](opened, **parameters)))
            assert without_new_fields(actual, expected) == expected, route


def test_the_state_api_reads_a_history_of_format_1(history):
    tasks = state.list_tasks(filters=[("type", "=", "NORMAL_TASK")], session=history, detail=True)
    assert sorted((each.name, each.attempt_number, each.state) for each in tasks) == [
        *[("ReadRange->Filter(<lambda>)", 0, "FINISHED")] * 2,
        ("broken", 0, "FAILED"),
        ("broken", 1, "FAILED"),
        *[("square", 0, "FINISHED")] * 2,
    ]
    squares = [each.task_id for each in tasks if each.name == "square"]
    logs = ["".join(state.get_log(task_id=each, session=history)) for each in sorted(squares)]
    assert logs == ["squaring 2 ²\n", "squaring 3 ²\n"]
    [till] = state.list_actors(filters=[("name", "=", "till")], session=history)
    assert (till.class_name, till.state, till.ray_namespace) == ("Till", "DEAD", "shop")
    assert list(state.get_log(actor_id=till.actor_id, suffix="err", session=history)) == ["ding\n"]


def test_a_run_folder_of_format_1_is_read_whole(tmp_path, capsys):
    """tests/train/test_storage.py also resumes it."""
    folder = shutil.copytree(RUN_FOLDER, tmp_path / "run")
    result = train.Result.from_path(folder)
    kept = [
        (Path(checkpoint.path).name, Path(checkpoint.path, "a").read_text(), json.dumps(metrics))
        for checkpoint, metrics in result.best_checkpoints
    ]
    assert kept == [
        ("epoch-2", "third", '{"text": "third", "val": {"score": 1}, "loss": NaN}'),
        ("epoch-0", "first", '{"text": "first", "val": {"score": 5}, "loss": NaN}'),
        ("epoch-1", "second", '{"text": "second", "val": {"score": 9}, "loss": NaN}'),
    ]
    assert (result.checkpoint.path, result.metrics["text"]) == (str(folder / "epoch-2"), "third")
    assert [(each.at, each.attempt, each.state) for each in result.timeline] == [
        (1798187315.1384554, 1, "INITIALIZING"),
        (1798187315.14178, 1, "SCHEDULING"),
        (1798187315.228322, 1, "RUNNING"),
        (1798187315.2664058, 1, "SHUTTING_DOWN"),
        (1798187315.2721653, 1, "FINISHED"),
    ]
    with pytest.raises(SystemExit, match="0"):
        main(["train", "show", str(folder), "--log", "0"])
    assert capsys.readouterr().out == "training\n"


def test_a_batch_job_resumes_from_a_checkpoint_of_format_1(session, tmp_path, monkeypatch):
    """It holds a range of ids without a gap, 0 to 2, and a file of the ids 4, 6 and 9."""
    job = shutil.copytree(FORMAT_1 / "data_job", tmp_path / "job")
    record = job / "checkpoint/job.json"
    record.write_text(record.read_text().replace("/jobs", str(job)))
    config = CheckpointConfig("id", job / "checkpoint")
    monkeypatch.setattr(data.DataContext.get_current(), "checkpoint_config", config)

    rows = data.from_items([{"id": number} for number in range(11)], override_num_blocks=1)
    rows.map(lambda row: {"id": row["id"], "by": "today"}).write_csv(job / "output")

    files = [file.read_text().splitlines() for file in (job / "output").glob("*.csv")]
    written = [(int(row["id"]), row["by"]) for lines in files for row in csv.DictReader(lines)]
    earlier = {0, 1, 2, 4, 6, 9}
    assert sorted(written) == [(n, "format 1" if n in earlier else "today") for n in range(11)]
