"""What each writer writes, and that it reads back equal."""

import contextlib
import datetime
import decimal
import gzip
import io
import json
import math
import os
import signal
import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sunglint import data
from sunglint.data._sinks import json as json_sink
from sunglint.data._sinks.names import numbered
from sunglint.data.datasource import (
    BlockBasedFileDatasink,
    Datasink,
    FilenameProvider,
    RowBasedFileDatasink,
)

in_session = pytest.mark.usefixtures("shared_session")
embedded = pytest.mark.parametrize("engine", ["embedded"], indirect=True, scope="session")

AWKWARD = pa.table(
    {
        "big": [2**53 + 1, None, -(2**63), 0, 1, 2],
        "x": [math.nan, None, math.inf, 1.0, 0.1 + 0.2, -1e-300],
        "text": ['say "hi", \\', "two\r\nlines\n", "", None, "NA", "é😀\t"],
        "flag": [True, False, None, True, True, True],
    }
)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored_ids(folder):
    return pq.read_table(folder)["id"].to_pylist()


def file_rows(folder):
    return [pq.read_metadata(path).num_rows for path in sorted(folder.iterdir())]


def named(template):
    class Named(FilenameProvider):
        def get_filename_for_task(self, write_uuid, task_index):
            return template.replace("#", str(task_index))

    return Named()


def dying_once(marker, at):
    def die_once(batch):
        if at in batch["id"] and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    dataset = data.range(100, override_num_blocks=4).map_batches(die_once, batch_size=5)
    dataset.context.target_max_block_size = 40
    return dataset


@in_session
def test_parquet_reads_back_in_order_with_its_tensors(tmp_path):
    dataset = data.range(100, override_num_blocks=4)
    dataset = dataset.map_batches(lambda b: {"id": b["id"], "x": np.outer(b["id"], [1, 2])})
    dataset.write_parquet(out := tmp_path / "new" / "out", max_rows_per_file=15, compression="zstd")
    assert file_rows(out) == [15, 10] * 4
    assert pq.read_metadata(next(out.iterdir())).row_group(0).column(0).compression == "ZSTD"
    (batch,) = data.read_parquet(out).iter_batches()
    np.testing.assert_array_equal(batch["x"], np.outer(range(100), [1, 2]), strict=True)


@embedded
@in_session
@pytest.mark.parametrize(
    "least", [{"min_rows_per_file": 40}, {"num_rows_per_file": 40}, {"min_bytes_per_file": 310}]
)
def test_small_blocks_are_joined_to_fill_a_file(tmp_path, least):
    data.range(100, override_num_blocks=10).write_parquet(tmp_path, **least)
    assert file_rows(tmp_path) == [40, 40, 20]


@in_session
def test_all_parquet_files_of_a_write_have_one_schema(tmp_path):
    def uneven(batch):
        return {"x": [0.5], "note": ["hi"]} if batch["id"][0] else {"x": [1], "note": [None]}

    data.range(2, override_num_blocks=2).map_batches(uneven).write_parquet(tmp_path)
    assert len(contents(tmp_path)) == 2
    assert pq.read_table(tmp_path).to_pydict() == {"x": [1, 0.5], "note": [None, "hi"]}


@embedded
@in_session
def test_parquet_options_may_come_from_a_function_and_fix_the_schema(tmp_path):
    schema = pa.schema({"id": pa.int16()})
    data.range(4, override_num_blocks=1).write_parquet(
        tmp_path,
        schema=schema,
        min_rows_per_file=4,
        arrow_parquet_args_fn=lambda: {"row_group_size": 1},
    )
    assert pq.read_table(tmp_path).equals(pa.table({"id": range(4)}, schema))
    assert pq.read_metadata(*tmp_path.iterdir()).num_row_groups == 4


@embedded
@in_session
def test_a_write_that_makes_no_file_says_so(tmp_path, caplog):
    data.range(3).filter(lambda row: False).map_batches(lambda batch: batch).write_parquet(tmp_path)
    assert f"No file is written to {tmp_path}" in caplog.text


@embedded
@in_session
def test_an_empty_dataset_is_written_as_its_schema(tmp_path):
    data.range(0).write_parquet(tmp_path / "parquet")
    assert pq.read_table(tmp_path / "parquet").equals(pa.table({"id": pa.array([], pa.int64())}))
    data.range(9).filter(lambda row: False).write_csv(tmp_path / "csv")
    assert list(contents(tmp_path / "csv").values()) == [b'"id"\n']


@in_session
def test_any_text_is_safe_as_a_partition_and_reads_back_equal(tmp_path):
    values = ["a/b", "..", "../../up", "100%", "%2F", None, "", "é 😀", "a=b", "x\0\n", "a/b", "*"]
    values += ["__HIVE_DEFAULT_PARTITION__", "null"]
    table = pa.table({"id": range(len(values)), ".k/ey": values, "n": [7] * len(values)})
    data.from_arrow(table).write_parquet(tmp_path / "out", partition_cols=[".k/ey", "n"])
    assert os.listdir(tmp_path) == ["out"]
    assert len(os.listdir(tmp_path / "out")) == len(set(values))
    assert pq.read_schema(next(tmp_path.rglob("*.parquet"))).names == ["id"]
    rows = sorted(data.read_parquet(tmp_path / "out").take_all(), key=lambda row: row["id"])
    assert rows == [{"id": i, ".k/ey": value, "n": "7"} for i, value in enumerate(values)]


@embedded
@in_session
def test_more_partitions_than_can_be_open_keep_their_rows_in_order(tmp_path):
    dataset = data.range(400, override_num_blocks=1)
    dataset.context.target_max_block_size = 1600
    dataset = dataset.map_batches(lambda b: {**b, "k": b["id"] % 100}, batch_size=100)
    dataset.write_parquet(tmp_path, partition_cols=["k"], min_rows_per_file=400)
    assert [stored_ids(tmp_path / f"k={k}") for k in range(100)] == [
        list(range(k, 400, 100)) for k in range(100)
    ]


@in_session
@pytest.mark.parametrize("kind", ["csv", "json"])
def test_text_formats_read_back_equal(tmp_path, kind):
    write, read = getattr(data.from_arrow(AWKWARD), f"write_{kind}"), getattr(data, f"read_{kind}")
    write(tmp_path, arrow_open_stream_args={"compression": "gzip"}, min_rows_per_file=6)
    (file,) = tmp_path.iterdir()
    assert file.name.endswith(f".{kind}.gz")
    assert gzip.decompress(file.read_bytes())
    expected = finite(AWKWARD.to_pylist()) if kind == "json" else AWKWARD.to_pylist()
    assert repr(read(tmp_path).take_all()) == repr(expected)


@embedded
@in_session
def test_text_formats_take_their_libraries_options(tmp_path):
    dataset = data.from_arrow(pa.table({"a": [2**60 + 1, None], "b": ["x", "y"]}))
    options = pyarrow.csv.WriteOptions(delimiter=";", include_header=False)
    dataset.write_csv(tmp_path / "csv", write_options=options, min_rows_per_file=2)
    assert list(contents(tmp_path / "csv").values()) == [b'1152921504606846977;"x"\n;"y"\n']
    dataset.write_json(tmp_path / "json", lines=False, min_rows_per_file=2)
    assert json.loads(*contents(tmp_path / "json").values()) == dataset.take_all()


def json_rows(table):
    json_sink._write_lines(table, file := io.BytesIO())
    return [json.loads(line, parse_constant=pytest.fail) for line in file.getvalue().splitlines()]


def finite(rows):
    """With null for the numbers that JSON lacks."""
    return json.loads(json.dumps(rows), parse_constant=lambda name: None)


def nullable(values):
    return st.none() | values


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                'a"\n': nullable(st.integers(0, 2**64 - 1)),
                "b": nullable(st.lists(nullable(st.floats()), max_size=3)),
                "c": nullable(st.fixed_dictionaries({"d": nullable(st.text())})),
            }
        ),
        max_size=5,
    )
)
def test_json_lines_hold_exactly_the_values_of_any_slice(rows):
    types = [pa.uint64(), pa.list_(pa.float64()), pa.struct({"d": pa.string()})]
    table = pa.Table.from_pylist(rows, pa.schema(zip(['a"\n', "b", "c"], types, strict=True)))
    for part in (table, table[1:]):
        assert repr(json_rows(part)) == repr(finite(part.to_pylist()))


def test_json_has_a_form_for_times_tensors_categories_and_maps():
    row = {
        "time": [datetime.datetime(2024, 1, 2, 3, 4, 5, 6)],
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.25")],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[[1, 2], [3, np.nan]]])),
        "kind": pa.array(["a"]).dictionary_encode(),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    expected = ["2024-01-02T03:04:05.000006", "2024-01-02", 1.25, [[1, 2], [3, None]], "a"]
    expected.append([{"key": "k", "value": 1}])
    assert json_rows(pa.table(row)) == [dict(zip(row, expected, strict=True))]


@in_session
def test_arrays_are_written_as_numpy_files_and_as_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    dataset = data.from_numpy(pixels)
    dataset.write_numpy(tmp_path / "npy", column="data")
    arrays = [np.load(path) for path in sorted((tmp_path / "npy").glob("*.npy"))]
    np.testing.assert_array_equal(np.concatenate(arrays), pixels, strict=True)
    dataset.write_images(tmp_path / "png", "data")
    images = [Image.open(io.BytesIO(p.read_bytes())) for p in sorted(tmp_path.glob("png/*.png"))]
    np.testing.assert_array_equal(np.stack(images), pixels, strict=True)
    dataset.write_images(tmp_path / "jpg", "data", "jpg")
    assert [file[:2] for file in contents(tmp_path / "jpg").values()] == [b"\xff\xd8"] * 3


@in_session
def test_sql_values_are_parameters(tmp_path):
    def connect():
        return sqlite3.connect(tmp_path / "db", timeout=60)

    rows = [(2**62 + 1, "'); DROP TABLE t; --"), (None, "?"), (3, None)]
    connection = connect()
    connection.execute("CREATE TABLE t (n, s)")
    dataset = data.from_items([{"n": n, "s": s} for n, s in rows])
    dataset.write_sql("INSERT INTO t VALUES (?, ?)", connect, concurrency=1)
    assert connection.execute("SELECT * FROM t").fetchall() == rows
    connection.close()


@in_session
def test_a_custom_sink_hears_of_its_start_and_of_each_task_once(tmp_path):
    class Summing(Datasink):
        def on_write_start(self, schema=None):
            self.column = schema.names[0]

        def write(self, blocks, ctx):
            return ctx.task_idx, sum(sum(block[self.column].to_pylist()) for block in blocks)

        def on_write_complete(self, write_result):
            self.result = write_result

        supports_distributed_writes = False
        min_rows_per_write = 50

    data.range(100, override_num_blocks=4).write_datasink(sink := Summing())
    assert sink.result.num_rows == 100
    assert sink.result.write_returns == [(0, sum(range(50))), (1, sum(range(50, 100)))]


@embedded
@in_session
def test_a_sink_cannot_hide_the_failure_of_a_step_before_it():
    class Careless(Datasink):
        def write(self, blocks, ctx):
            try:
                list(blocks)
            except Exception:
                return

        def on_write_failed(self, error):
            self.error = error

    with pytest.raises(ZeroDivisionError) as caught:
        data.range(8, override_num_blocks=8).map_batches(lambda b: 1 // 0).write_datasink(
            sink := Careless()
        )
    assert sink.error is caught.value


@in_session
def test_each_row_is_written_once_when_a_worker_dies_between_files(tmp_path):
    dying_once(tmp_path / "died", at=99).write_parquet(tmp_path / "out", max_rows_per_file=5)
    assert (tmp_path / "died").exists()
    assert stored_ids(tmp_path / "out") == list(range(100))
    assert len(contents(tmp_path / "out")) == 20


@embedded
@in_session
def test_users_file_sinks_write_each_row_once_despite_a_death(tmp_path):
    class Rows(RowBasedFileDatasink):
        def write_row_to_file(self, row, file):
            file.write(b"%d " % row["id"])

    class Blocks(BlockBasedFileDatasink):
        def write_block_to_file(self, block, file):
            file.write(b"".join(b"%d " % n for n in block.to_numpy("id")))

    for sink in (Rows, Blocks):
        out = tmp_path / sink.__name__
        dying_once(out.with_suffix(".died"), at=99).write_datasink(sink(out, file_format="txt"))
        text = "".join(path.read_text() for path in sorted(out.iterdir()))
        assert list(map(int, text.split())) == list(range(100))


@in_session
def test_each_mode_treats_old_files_as_it_says(tmp_path):
    data.range(2).write_parquet(tmp_path, mode="error")
    data.range(1).write_parquet(tmp_path)
    data.range(9).write_parquet(tmp_path, mode="ignore")
    with pytest.raises(ValueError, match="already exists"):
        data.range(9).write_parquet(tmp_path, mode=data.SaveMode.ERROR)
    assert stored_ids(tmp_path) == [0, 1, 0]
    in_place = data.read_parquet(tmp_path).map_batches(lambda batch: {"id": batch["id"] + 5})
    in_place.write_parquet(tmp_path, mode="overwrite")
    assert stored_ids(tmp_path) == [5, 6, 5]


@in_session
def test_a_failed_write_leaves_the_old_output_whole_and_nothing_else(tmp_path):
    def fail_late(batch):
        if 99 in batch["id"]:
            raise ZeroDivisionError
        return batch

    data.range(3).write_parquet(tmp_path / "old")
    before = contents(tmp_path)
    failing = data.range(100, override_num_blocks=8).map_batches(fail_late)
    for folder in ("old", "new"):
        with pytest.raises(ZeroDivisionError):
            failing.write_parquet(tmp_path / folder, mode="overwrite")
    assert contents(tmp_path) == before


@embedded
@in_session
def test_a_users_file_names_never_replace_rows_or_leave_the_folder(tmp_path):
    out, dataset = tmp_path / "out", data.range(4, override_num_blocks=4)
    dataset.write_csv(out, filename_provider=named("100%{x} #.csv"))
    assert sorted(os.listdir(out)) == [f"100%{{x}} {n}.csv" for n in range(4)]
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="write_uuid"):
        dataset.write_csv(out, filename_provider=named("100%{x} #.csv"))
    with pytest.raises(ValueError, match="task_index"):
        dataset.write_csv(out, filename_provider=named("same.csv"))
    for name in ("../#.csv", f"{tmp_path}/#.csv"):
        with pytest.raises(ValueError, match="inside the output folder"):
            dataset.write_csv(out, filename_provider=named(name))
    assert contents(tmp_path) == before


def test_a_tasks_further_files_sort_after_its_first_and_keep_their_extension():
    names = ["a.csv.gz", *(numbered("a.csv.gz", n) for n in (2, 10))]
    assert names == sorted(names) == ["a.csv.gz", "a_000002.csv.gz", "a_000010.csv.gz"]


@embedded
@in_session
def test_an_object_store_is_overwritten_partition_by_partition(s3):
    uri = s3.uri(path := s3.new_path())
    data.from_items([{"k": k, "v": 1} for k in ("a/", "b")]).write_parquet(
        uri, partition_cols=["k"]
    )
    new = [{"v": 2, "k": "a/"}, {"v": 3, "k": "c"}]
    data.from_items(new).write_parquet(uri, partition_cols=["k"], mode="overwrite")
    assert data.read_parquet(uri).take_all() == new
    folders = s3.filesystem.get_file_info(pa.fs.FileSelector(path))
    assert sorted(folder.base_name for folder in folders) == ["k=a%2F", "k=c"]


@embedded
@in_session
@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        ("parquet", {"partition_cols": ["tex"]}, "'tex', which the dataset does not have.*'text'"),
        ("parquet", {"partition_cols": ["items"]}, "cannot name a folder"),
        ("parquet", {"partition_cols": ["text"]}, "longer than the 255 bytes"),
        ("parquet", {"schema": pa.schema({"text": pa.string()})}, "'items' is not in schema"),
        ("parquet", {"compresion": "zstd"}, "compresion"),
        ("parquet", {"min_rows_per_file": 5, "max_rows_per_file": 4}, "at least 5"),
        ("csv", {}, "'items' is list<item: int64>, which CSV cannot hold"),
        ("csv", {"sep": ";"}, "sep"),
        ("json", {}, "'raw' is binary, which JSON cannot hold"),
        ("json", {"orient": "sideways"}, "orient"),
        ("numpy", {"column": "nope"}, "'nope'"),
        ("images", {"column": "text"}, "cannot be saved as PNG"),
        ("images", {"column": "text", "file_format": "doc"}, "file_format='doc'"),
    ],
)
def test_a_write_that_cannot_be_made_says_why(tmp_path, call, arguments, message):
    dataset = data.from_arrow(pa.table({"text": ["é" * 99], "items": [[1]], "raw": [b"\xff"]}))
    with pytest.raises(ValueError, match=message):
        getattr(dataset, f"write_{call}")(tmp_path / "out", **arguments)
    assert os.listdir(tmp_path) == []


@embedded
@in_session
def test_columns_in_another_order_never_reach_a_database_unnoticed(tmp_path):
    def connect():
        return sqlite3.connect(tmp_path / "db", timeout=60)

    def swapping(batch):
        return {"b": [2], "a": [1]} if batch["id"][0] else {"a": [1], "b": [2]}

    def write(blocks):
        rows = data.range(2, override_num_blocks=blocks).map_batches(swapping, batch_size=1)
        rows.write_sql("INSERT INTO t VALUES (?, ?)", connect)

    with contextlib.closing(connect()) as database:
        database.execute("CREATE TABLE t (a, b)")
        write(blocks=1)
        assert database.execute("SELECT * FROM t").fetchall() == [(1, 2), (1, 2)]
    with pytest.raises(ValueError, match=r"columns \['a', 'b'\] while others have \['b', 'a'\]"):
        write(blocks=2)


@embedded
@in_session
def test_csv_takes_bytes_that_are_text_and_names_a_column_of_others(tmp_path):
    data.from_items([{"raw": "é".encode()}]).write_csv(tmp_path / "text")
    assert data.read_csv(tmp_path / "text").take_all() == [{"raw": "é"}]
    with pytest.raises(ValueError, match="'raw' has bytes that are not UTF-8"):
        data.from_items([{"raw": b"\xff"}]).write_csv(tmp_path / "other")
