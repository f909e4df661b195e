"""A checkpointed write resumes with no committed row redone, repeated or lost."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.core.storage.location import Location
from sunglint.data._checkpoint import ids as id_files
from sunglint.data._sinks.transaction import contents
from sunglint.data.checkpoint import (
    CheckpointConfig,
    InvalidCheckpointingConfig,
    InvalidCheckpointingOperators,
)

in_session = pytest.mark.usefixtures("shared_session")
embedded = pytest.mark.parametrize("engine", ["embedded"], indirect=True, scope="session")

ROWS = 60

# For each number on its input, a fork runs the job and is killed just before that change to a file.
DRIVER = f"""
import os, signal, sys
import pandas
import sunglint as ray, sunglint.data
from sunglint.core.storage.location import Location
from sunglint.data._sinks import transaction
from sunglint.data.checkpoint import CheckpointConfig

out, checkpoint, log = sys.argv[1:]

def work(batch):
    with open(log, "a") as file:
        print(*batch["id"], file=file)
    return {{"id": batch["id"], "square": batch["id"] ** 2}}

def job(steps):
    left = iter(range(steps))
    def fatal(function):
        def call(*arguments):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)
        return call
    transaction._rename = fatal(transaction._rename)
    transaction._delete_file = fatal(transaction._delete_file)
    Location.write, Location.remove = fatal(Location.write), fatal(Location.remove)
    ray.init(num_cpus=1)
    ray.data.DataContext.get_current().checkpoint_config = CheckpointConfig("id", checkpoint)
    rows = ray.data.range({ROWS}, override_num_blocks=4).map_batches(work)
    rows.write_parquet(out, max_rows_per_file=8, mode="overwrite")
    ray.shutdown()

for line in sys.stdin:
    if not (pid := os.fork()):
        job(int(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=sys.stdout, flush=True)
"""


def stored(folder, column="id"):
    files = [name for name in sorted(contents(folder)) if name.endswith(".parquet")]
    tables = [pq.read_table(pa.py_buffer((folder / name).read())) for name in files]
    return [value for table in tables for value in table[column].to_pylist()]


def checkpointed(dataset, tmp_path, id_column="id", **arguments):
    dataset.context.checkpoint_config = CheckpointConfig(id_column, tmp_path / "saved", **arguments)
    return dataset


def logged(path):
    numbers = list(map(int, path.read_text().split())) if path.exists() else []
    path.unlink(missing_ok=True)
    return numbers


SEEDS = range(int(os.environ.get("SUNGLINT_TEST_SEEDS", "1")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_driver_that_is_killed_again_and_again_writes_each_row_once(
    request, tmp_path, store, seed
):
    paths = [tmp_path / "out", tmp_path / "saved"]
    if store == "s3":
        paths = [request.getfixturevalue("s3").new_uri() for _ in paths]
    out, checkpoint = map(Location.parse, paths)
    out.make_folder()
    (out / "old").write(b"")
    moments, skipped = random.Random(seed), 0
    # The first dies after a commit or two. The others may die anywhere, also as they tidy up.
    lives = [moments.randint(9, 13), *(moments.randint(0, 22) for _ in range(6 if seed else 0))]
    command = [sys.executable, "-c", DRIVER, *map(str, paths), tmp_path / "log"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as driver:
        for steps in [*lives, 10**6]:
            done = set(stored(out))
            print(steps, file=driver.stdin, flush=True)
            status = int(driver.stdout.readline())
            assert done.isdisjoint(logged(tmp_path / "log"))
            skipped += len(done)
            written = stored(out)
            assert written == sorted(set(written))
            assert (out / "old").exists() or len(written) == ROWS
            if not (checkpoint / "job.json").exists():
                break
            assert status == -signal.SIGKILL
    assert skipped
    assert stored(out, "square") == [n * n for n in range(ROWS)]
    assert len(contents(out)) == 8
    assert [name for name in checkpoint.names() if not name.startswith(".")] == []


def failing_once_committed(tmp_path, column, at, eventually):
    """A function that logs its rows, and the first time fails at a row once some are committed."""

    def work(batch):
        if at in batch[column] and not (tmp_path / "failed").exists():
            eventually(lambda: list(tmp_path.glob("out/*.parquet")))
            (tmp_path / "failed").touch()
            raise ZeroDivisionError
        with open(tmp_path / "log", "a") as file:
            print(*batch[column], file=file)
        return batch

    return work


@in_session
@pytest.mark.parametrize("generated", [False, True])
def test_a_failed_job_resumes_with_other_blocks_and_does_only_the_rest(
    tmp_path, eventually, generated
):
    numbers = np.random.default_rng(0).permutation(ROWS).tolist()
    (tmp_path / "in").mkdir()
    for file in range(6):
        part = numbers[file * 10 : file * 10 + 10]
        table = pa.table({"n": part, "key": [f"é{n}" for n in part]})
        pq.write_table(table, tmp_path / "in" / f"{file}.parquet", row_group_size=4)
    work = failing_once_committed(tmp_path, "n", numbers[-1], eventually)
    ids = {"id_column": None, "generated_id_column": "row"} if generated else {"id_column": "key"}

    def job(blocks):
        rows = data.read_parquet(tmp_path / "in", override_num_blocks=blocks).map_batches(work)
        checkpointed(rows, tmp_path, **ids).write_parquet(tmp_path / "out", mode="error")

    with pytest.raises(ZeroDivisionError):
        job(blocks=6)
    first = stored(out := Location.parse(tmp_path / "out"), "n")
    assert 0 < len(first) < ROWS
    logged(tmp_path / "log")
    job(blocks=4)
    assert set(logged(tmp_path / "log")) == set(numbers) - set(first)
    assert stored(out, "n") == numbers
    assert not (tmp_path / "saved").exists()


@embedded
@in_session
def test_rows_made_from_one_input_row_are_committed_together(tmp_path, eventually):
    def job():
        rows = data.range(12, override_num_blocks=1)
        rows.context.target_max_block_size = 64
        rows = rows.flat_map(lambda row: [{**row, "n": row["id"] * 5 + i} for i in range(5)])
        work = failing_once_committed(tmp_path, "n", 59, eventually)
        rows = rows.map_batches(work, num_cpus=0.5)
        checkpointed(rows, tmp_path).write_parquet(tmp_path / "out")

    with pytest.raises(ZeroDivisionError):
        job()
    assert len(stored(out := Location.parse(tmp_path / "out"))) % 5 == 0
    assert any(pq.read_metadata(file).num_rows % 5 for file in tmp_path.glob("out/*.parquet"))
    job()
    assert stored(out, "n") == list(range(ROWS))


@embedded
@in_session
def test_a_checkpoint_that_is_kept_lets_later_runs_write_only_new_rows(tmp_path):
    for rows in (4, 4, 9):
        dataset = checkpointed(data.range(rows), tmp_path, delete_checkpoint_on_success=False)
        dataset.write_parquet(tmp_path / "out", mode="overwrite")
        assert stored(Location.parse(tmp_path / "out")) == list(range(rows))


@embedded
@in_session
def test_a_custom_sink_is_not_given_committed_rows_again(tmp_path):
    class Counting(data.Datasink):
        def write(self, blocks, ctx):
            return [n for block in blocks for n in block["id"].to_pylist()]

        def on_write_complete(self, write_result):
            self.ids = [n for ids in write_result.write_returns for n in ids]

    for rows, expected in ((3, [0, 1, 2]), (5, [3, 4])):
        dataset = checkpointed(data.range(rows), tmp_path, delete_checkpoint_on_success=False)
        dataset.write_datasink(sink := Counting())
        assert sink.ids == expected


@embedded
@in_session
def test_a_checkpoint_of_another_job_version_or_output_is_refused(tmp_path):
    dataset = checkpointed(data.range(8), tmp_path, delete_checkpoint_on_success=False)
    dataset.write_parquet(tmp_path / "out")
    with pytest.raises(InvalidCheckpointingConfig, match=r"another job: its output is .*out'"):
        dataset.write_parquet(tmp_path / "other")
    with pytest.raises(InvalidCheckpointingConfig, match="another job: its sink is 'Parquet'"):
        dataset.write_csv(tmp_path / "out")
    with pytest.raises(InvalidCheckpointingConfig, match="in the output folder"):
        dataset.write_csv(tmp_path)
    min(tmp_path.glob("out/*")).unlink()
    with pytest.raises(InvalidCheckpointingConfig, match=r"000000\.parquet, which is gone"):
        dataset.write_parquet(tmp_path / "out")
    (tmp_path / "saved" / "job.json").write_text('{"version": 2}')
    with pytest.raises(InvalidCheckpointingConfig, match="has format 2"):
        dataset.write_parquet(tmp_path / "out")
    (tmp_path / "saved" / "job.json").unlink()
    with pytest.raises(InvalidCheckpointingConfig, match="not a checkpoint"):
        dataset.write_parquet(tmp_path / "out")


@embedded
@in_session
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.limit(3), r"has Limit\(3\)"),
        (lambda rows: rows.sort("id").map(lambda row: row), "has Sort"),
        (lambda rows: rows.random_sample(0.5), "has RandomSample"),
        (lambda rows: rows.map(lambda row: {"x": 1}), r"Map\(<lambda>\) drops it"),
        (lambda rows: rows.map(lambda row: {"id": row["id"] + 99}), "changes its values"),
        (lambda rows: rows.map_batches(lambda b: {"id": np.tile(b["id"], 2)}), "rows together"),
    ],
)
def test_a_plan_that_could_not_be_resumed_is_refused(tmp_path, change, message):
    dataset = checkpointed(change(data.range(40, override_num_blocks=4)), tmp_path)
    with pytest.raises(InvalidCheckpointingOperators, match=message):
        dataset.write_parquet(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    checkpointed(data.range(3), tmp_path).write_parquet(tmp_path / "mended")
    assert stored(Location.parse(tmp_path / "mended")) == [0, 1, 2]


@embedded
@in_session
@pytest.mark.parametrize(
    ("ids", "message"), [([1, 1], "1 more than once"), ([1, None], "nulls"), ([0.5], "is double")]
)
def test_ids_that_cannot_tell_rows_apart_are_refused(tmp_path, ids, message):
    with pytest.raises(InvalidCheckpointingConfig, match=message):
        checkpointed(data.from_arrow(pa.table({"id": ids})), tmp_path).write_csv(tmp_path / "out")


@in_session
@pytest.mark.parametrize("copies", [1, 3])
def test_an_id_that_repeats_in_another_file_fails_a_resumed_job(tmp_path, copies):
    def job(**files):
        for name, ids in files.items():
            pq.write_table(pa.table({"id": ids}), tmp_path / f"{name}.parquet")
        rows = data.read_parquet(tmp_path / "*.parquet")
        rows.context.target_max_block_size = 16
        if copies > 1:
            rows = rows.flat_map(lambda row: [row] * copies).map_batches(lambda b: b, num_cpus=0.5)
        checkpointed(rows, tmp_path, delete_checkpoint_on_success=False).write_csv(tmp_path / "out")

    job(a=[1, 2, 3])
    job(b=[4])
    assert data.read_csv(tmp_path / "out").count() == 4 * copies
    with pytest.raises(InvalidCheckpointingConfig, match="'id' is not unique: 4 rows are commit"):
        job(c=[2])


@pytest.mark.parametrize("kind", [pa.int64(), pa.string()], ids=str)
def test_stored_ids_are_found_exactly_whatever_their_order(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(id_files, "_IDS_PER_FILE", 50)
    rng, folder = np.random.default_rng(0), Location.parse(tmp_path)
    done = np.concatenate([np.arange(100), rng.choice(np.arange(-500, 500), 300)])
    blocks = [pa.table({"id": pa.array(part).cast(kind)}) for part in np.split(done, 8)]
    list(id_files.IdLog(folder, "id").noting(blocks, noted := id_files.TaskIds()))
    asked = rng.permutation(np.arange(-600, 600))
    ids = id_files.ids_of(pa.table({"id": pa.array(asked).cast(kind)}), "id")
    found = id_files.DoneIds(folder, noted.ranges, noted.count).among(ids)
    np.testing.assert_array_equal(found, np.isin(asked, done))
    assert len(folder.names()) == (6 if kind == pa.int64() else 8)
