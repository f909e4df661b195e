"""What Train and Data read back from storage: the run index, the journal and checkpoint records."""

import contextlib
import io
import json
import shutil

import msgspec
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sunglint.cli import train as train_command
from sunglint.cli import train_runs
from sunglint.cli.output import Format
from sunglint.core.storage.location import Location
from sunglint.data._checkpoint.store import Checkpoint, Job
from sunglint.data._sinks.transaction import repair
from sunglint.data.checkpoint import CheckpointConfig, InvalidCheckpointingConfig
from sunglint.train._storage.layout import INDEX, JOURNAL
from sunglint.train._storage.ray_folder import RAYS_INDEX
from sunglint.train._storage.story import Story
from tests.fuzz.fuzzing import DEEP, altered, fuzz, may_refuse, spliced

PIECES = st.binary(max_size=2) | st.sampled_from(
    [b"[" * DEEP, b"9" * 5000, b"NaN", b"1e999", b"\\ud800", b"\\u0000", b"\n", b'"', b"../", b"-"]
)
NESTED = b'{"a": ' * 1200 + b"1" + b"}" * 1200
"""With Hypothesis's recursion limit, `json` reads this, and a walk in Python may overflow."""


def damaged(seed):
    text = json.dumps(seed).encode()
    return (
        altered(seed).map(lambda each: json.dumps(each).encode())
        | spliced([text], PIECES)
        | st.binary(max_size=20)
    )


def changed(seed, **changes):
    return json.dumps(seed | changes).encode()


@pytest.fixture(scope="module")
def lay_out(tmp_path_factory):
    """`lay_out(files)` returns a folder that holds these and no others."""
    root = tmp_path_factory.mktemp("records") / "run"

    def lay_out(files):
        shutil.rmtree(root, ignore_errors=True)
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, bytes) else json.dumps(content).encode()
            (root / name).write_bytes(text)
        return root

    return lay_out


ENTRY = {"number": 2, "name": "b", "metrics": {"loss": 1}, "at": 1.0, "files": 1, "size": 1}
RUN_INDEX = {
    "format": 1,
    "ranking": {"metric": "loss", "order": "min"},
    "pages": [".index-1.json"],
    "checkpoints": [ENTRY],
    "discard": ["old"],
}
PAGE = [ENTRY | {"number": 1, "name": "a"}]
SNAPSHOT = {
    "checkpoint_results": [{"checkpoint_dir_name": "a", "metrics": {"loss": 1}}],
    "checkpoint_report_indices": [1],
    "validated_checkpoint_dir_names": ["a"],
}
RUN = {INDEX: RUN_INDEX, ".index-1.json": PAGE, "a/model": b"x", "b/model": b"x"}
FAULT = {"kind": "system", "detail": "memory", "ranks": [0]}
RECORDS = [
    {"at": 2.0, "attempt": 1} | fields
    for fields in (
        {"kind": "state", "state": "RESTARTING", "reason": "why", "fault": FAULT},
        {"kind": "attempt", "workers": [{"pid": 1}]},
        {"kind": "report", "metrics": {"loss": 1}, "checkpoint": "a"},
        {"kind": "failure", "error": "text", "fault": FAULT},
        {"kind": "progress", "goodput": 0.5},
        {"kind": "ingest", "dataset": "train", "dropped_rows": 1},
        {"kind": "validation", "checkpoint": "a", "status": "VALIDATED", "metrics": {"x": 1}},
    )
]


def show(folder):
    """Everything that `sunglint train show` prints of a run."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        train_command._show_story(train_runs.describe(folder))
        train_command._show_reports(train_runs.reports(folder, None), Format.table)
    return shown.getvalue()


def test_the_run_that_the_others_damage_is_valid(lay_out, caplog):
    journal = b"".join(changed(each) + b"\n" for each in RECORDS)
    run = train_runs.describe(Location(str(lay_out(RUN | {JOURNAL: journal}))))
    assert [each["name"] for each in run["checkpoints"]] == ["a", "b"]
    assert (run["timeline"][0]["fault"], run["goodput"], caplog.text) == (FAULT, 0.5, "")


@fuzz
@given(
    st.tuples(st.just(INDEX), damaged(RUN_INDEX))
    | st.tuples(st.just(".index-1.json"), damaged(PAGE))
    | st.tuples(st.just(RAYS_INDEX), damaged(SNAPSHOT))
)
@example((".index-1.json", b"[]"))
@example((INDEX, changed(RUN_INDEX, pages=["a"])))
@example((INDEX, changed(RUN_INDEX, pages=[".index-\ud800"])))
@example((INDEX, changed(RUN_INDEX, checkpoints=[ENTRY | {"at": float("nan")}])))
@example((INDEX, changed(RUN_INDEX, checkpoints=[ENTRY | {"at": 1e18}])))
@example((INDEX, changed(RUN_INDEX).replace(b'{"loss": 1}', NESTED)))
def test_a_damaged_index_is_shown_or_named_and_leads_nowhere_else(lay_out, case):
    name, content = case
    files = {k: v for k, v in RUN.items() if (k, name) != (INDEX, RAYS_INDEX)}
    folder = Location(str(lay_out(files | {name: content})))
    with may_refuse(ValueError, naming=r"\.json (is damaged|has format)"):
        assert folder.path in show(folder)
        index = train_runs.require_index(folder)
        for each in index:
            assert len(list(index.updated(each))) == len(list(index))
        for each in (*(entry.name for entry in index), *index.discard, *index.writing):
            assert Location.parse(f"{folder}/{each}").path.startswith(f"{folder}/")


@fuzz
@given(st.one_of(*map(damaged, RECORDS)))
@example(b"[" * DEEP)
@example(changed(RECORDS[0], at=float("inf")))
@example(changed(RECORDS[0], at=1e18))
@example(changed(RECORDS[2]).replace(b'{"loss": 1}', NESTED))
@example(changed(RECORDS[4], goodput="high"))
@example(changed(RECORDS[4], goodput=10**400))
@example(changed(RECORDS[6], metrics=[1]))
def test_a_damaged_line_of_a_journal_costs_no_other_line(lay_out, line):
    first = {"kind": "state", "at": 1.0, "attempt": 1, "state": "RUNNING"}
    last = {"kind": "state", "at": 3.0, "attempt": 1, "state": "FINISHED"}
    journal = b"\n".join([changed(first), line, changed(last), b""])
    folder = Location(str(lay_out(RUN | {JOURNAL: journal})))
    timeline = [
        str(each).split()[3] for each in Story.read(folder).timeline if each.state.isalpha()
    ]
    assert (timeline[0], timeline[-1]) == ("RUNNING", "FINISHED")
    assert "FINISHED" in show(folder)


JOB = {"source": "ReadRange", "id_column": "id", "sink": "parquet", "output": "out"}
STATE = {"version": 1, "job": JOB, "finished": False}
COMMIT = {"files": ["1.parquet"], "ids": [[2, 3, None]], "inputs": 2, "rows": 2, "next_task": 2}
LAST = "checkpoint/commits/00000001.json"
JOB_FOLDER = {
    "checkpoint/job.json": STATE,
    "checkpoint/commits/00000000.json": COMMIT | {"files": ["0.parquet"], "ids": [[0, 1, None]]},
    LAST: COMMIT,
    **dict.fromkeys(["out/0.parquet", "out/1.parquet", "precious"], b"x"),
}


def committed_ids(root):
    config = CheckpointConfig("id", root / "checkpoint")
    with contextlib.closing(Checkpoint(config, Job(**JOB), Location(f"{root}/out"))) as checkpoint:
        checkpoint.resume()
        return checkpoint.finished or checkpoint.done.among(pa.array(range(5))).tolist()


def test_the_checkpoint_that_the_others_damage_is_valid(lay_out):
    assert committed_ids(lay_out(JOB_FOLDER)) == [True] * 4 + [False]


@fuzz
@given(
    st.tuples(st.just("checkpoint/job.json"), damaged(STATE))
    | st.tuples(st.just(LAST), damaged(COMMIT))
)
@example((LAST, changed(COMMIT, files=["../precious", "missing"])))
@example((LAST, changed(COMMIT, files=["\0"])))
@example((LAST, changed(COMMIT, files=["9" * 300])))
@example((LAST, changed(COMMIT, ids=[["a", "b", None]])))
@example((LAST, changed(COMMIT, ids=[[2, 2**63, None]])))
@example((LAST, changed(COMMIT, ids=[[2, 3, ""]])))
@example((LAST, changed(COMMIT).replace(b"1.parquet", b"\xff")))
@example((LAST, b'{"other": ' + b"[" * DEEP))
def test_a_damaged_checkpoint_resumes_or_is_named_and_deletes_nothing_else(lay_out, case):
    root = lay_out(JOB_FOLDER | dict([case]))
    with may_refuse(InvalidCheckpointingConfig, naming="checkpoint"):
        done = committed_ids(root)
        assert done is True or done[:2] == [True, True]
    assert (root / "precious").exists()
    assert (root / "out/0.parquet").exists()


WRITE = {"phase": "deleting", "moves": [["a", "0.parquet", False]], "old": ["1.parquet"]}


def packed(**changes):
    return msgspec.msgpack.encode(WRITE | changes)


@fuzz
@given(spliced([packed(), packed(phase="moving")], st.sampled_from([b"../", b"\0", b"\xff"])))
@example(packed(old=["../precious"]))
@example(packed(phase="moving", moves=[["a", "../precious", False]]))
@example(packed(phase="moving", moves=[["../../../precious", "b", True]]))
@example(packed().replace(b"1.parquet", b"\xff.parquet"))
def test_a_dead_writes_damaged_journal_is_settled_or_named_and_deletes_nothing_else(lay_out, data):
    root = lay_out({f"out/_sunglint_staging_{'0' * 32}/journal": data, "precious": b"x"})
    with may_refuse(ValueError, naming="journal is damaged"):
        repair(Location(f"{root}/out"))
    assert (root / "precious").exists()
