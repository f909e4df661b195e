"""Every reader from end to end: once on each engine, and its many cases on the embedded one."""

import datetime
import gzip
import io
import sqlite3
import sys

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.data._plan.nodes import TASK_BYTES
from sunglint.data._plan.pushdown import Pushdown
from sunglint.data._sources import streams
from sunglint.data.block import BlockMetadata
from sunglint.data.datasource import FileBasedDatasource, Partitioning, PathPartitionFilter
from sunglint.data.expressions import col

pytestmark = pytest.mark.usefixtures("shared_session")


one_engine = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path, **options)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def column(dataset, name):
    return [row[name] for row in dataset.take_all()]


def partitions_of(dataset, source=None):
    plan = dataset._plan
    return (source or plan.source).partitions(dataset._submitter(), plan.request, None)


def really_read(dataset, source):
    """What a source gives, before any step of the plan has seen it."""
    return pa.concat_tables(b for each in partitions_of(dataset, source) for b in each.read())


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def picture(mode, height, width, form="PNG"):
    encoded = io.BytesIO()
    PIL.Image.new(mode, (width, height), "white").save(encoded, form)
    return encoded.getvalue()


def test_each_format_is_read_with_its_folders_and_paths(tmp_path):
    folder = tmp_path / "year=2024"
    save(folder / "a.JSONL.GZ", gzip.compress(b'{"x": 1}\n'))
    save(folder / "b.json", '[{"x": 0.5}]')
    text = save(folder / "c.txt", "one\n\ntwo\n")
    np.save(folder / "d.npy", np.arange(6).reshape(3, 2))
    save(folder / "e.JPG", picture("L", 5, 7, "JPEG"))
    typed = Partitioning("hive", field_types={"year": int})
    found = data.read_json(tmp_path, partitioning=typed).take_all()
    assert repr(found) == "[{'x': 1.0, 'year': 2024}, {'x': 0.5, 'year': 2024}]"
    assert data.read_text(text).take_all() == [{"text": "one"}, {"text": "two"}]
    found = data.read_binary_files(tmp_path / "*" / "a.*", include_paths=True).take_all()
    assert found == [{"bytes": b'{"x": 1}\n', "path": str(folder / "a.JSONL.GZ")}]
    assert data.read_numpy(tmp_path).take_batch()["data"].tolist() == [[0, 1], [2, 3], [4, 5]]
    images = data.read_images(tmp_path, size=(2, 3), mode="RGB").take_batch()["image"]
    np.testing.assert_array_equal(images, np.full((1, 2, 3, 3), 255, np.uint8), strict=True)


def test_a_custom_source_is_asked_for_its_tasks_only_when_it_runs():
    class Squares(data.Datasource):
        asked = ()

        def get_read_tasks(self, parallelism):
            self.asked += (parallelism,)
            unknown = BlockMetadata(None, None, None, None)
            reads = [lambda n=n: [{"n": np.array([n * n])}] for n in range(parallelism)]
            return [data.ReadTask(read, unknown) for read in reads]

        supports_distributed_reads = False

    source = Squares()
    dataset = data.read_datasource(source, override_num_blocks=3)
    assert source.asked == ()
    assert (column(dataset, "n"), source.asked) == ([0, 1, 4], (3,))


@one_engine
def test_a_custom_file_format_gets_listing_decompression_and_paths(tmp_path):
    class Words(FileBasedDatasource):
        def _read_stream(self, f, path):
            yield pa.table({"word": f.readall().decode().split()})

    class Reversed(Words):
        def get_read_tasks(self, parallelism, per_task_row_limit=None):
            return super().get_read_tasks(parallelism, per_task_row_limit=1)[::-1]

    paths = [save(tmp_path / "a.gz", gzip.compress(b"a b")), save(tmp_path / "c", "c d")]
    assert column(data.read_datasource(Words(tmp_path)), "word") == [*"abcd"]
    assert data.read_datasource(Reversed(tmp_path, include_paths=True)).take_all() == [
        {"word": "c", "path": str(paths[1])},
        {"word": "a", "path": str(paths[0])},
    ]
    with pytest.raises(TypeError, match=r"needs a Datasource.*Call it"):
        data.read_datasource(Words)


@one_engine
def test_three_million_integers_and_then_a_half_are_one_float_column(tmp_path):
    path = save(tmp_path / "a.csv", "x\n" + "1\n" * 3_000_000 + "0.5\n")
    batches = data.read_csv(path).iter_batches(batch_size=None, batch_format="pyarrow")
    table = pa.concat_tables(batches)
    assert (table.schema.types, pc.sum(table["x"]).as_py()) == ([pa.float64()], 3_000_000.5)


ROWS = "".join(f"{n};word;{n}\n" for n in range(300))
LARGE_FILES = {
    "a late float": ("csv", f"Title\n\nn;s;x\n{ROWS}1;;0.5\n;;\n", True),
    "a late decimal comma": ("csv", f"\ufeffn;s;x\r\n{ROWS}1;NA;0,5".replace("\n", "\r\n"), True),
    "a late word": ("csv", f"n;s;x\n{ROWS}1;w;many\n", False),
    "quoted rows in the last column": ("csv", f'n;s;x\n1;a;b\n2;c;"\n{ROWS}"\n', False),
    "quoted rows in the first": ("csv", f'n;s;x\na;a;1\n"\n{ROWS}";c;2\n', False),
    "utf-16 csv": ("csv", f"n;s;x\n{ROWS}".encode("utf-16"), False),
    "json lines": ("json", '{"x": 1}\n' * 400 + '{"x": 0.5, "y": "2024-01-15"}', True),
    "pretty objects": ("json", '{\n"x": [\n{"y": 1},\n{"y": 2}\n]\n}\n' * 100, True),
    "an array": ("json", "[" + '{"x": 1},\n' * 400 + '{"x": 0.5}]', False),
    "text": ("text", f"\ufeff{ROWS}é", True),
    "utf-16 text": ("text", ROWS.encode("utf-16"), True),
}


@one_engine
@pytest.mark.parametrize("case", LARGE_FILES)
def test_a_large_file_read_in_spans_equals_the_file_read_whole(tmp_path, monkeypatch, case):
    kind, content, is_divided = LARGE_FILES[case]
    read, path = getattr(data, f"read_{kind}"), save(tmp_path / f"a.{kind}", content)
    whole = really_read(read(path), None)
    monkeypatch.setattr(streams, "SPAN_BYTES", 500)
    dataset = read(path)
    assert really_read(dataset, None).equals(whole)
    assert (len(partitions_of(dataset)) > 1) == is_divided
    ids = really_read(dataset, dataset._plan.source.with_row_ids("id"))["id"]
    assert len(ids.unique()) == len(whole)


@one_engine
@pytest.mark.parametrize("inspected", [2**20, 1], ids=["all inspected", "the first inspected"])
def test_json_files_that_clash_name_the_file_the_column_and_both_types(tmp_path, inspected):
    save(tmp_path / "a.json", '{"x": 1}')
    save(tmp_path / "b.json", '{"x": "one"}')
    (dataset := data.read_json(tmp_path)).context.type_inference_bytes = inspected
    with pytest.raises(ValueError, match=r"'x' has types.*b\.json: int64 and string"):
        dataset.take_all()


@one_engine
@pytest.mark.parametrize(
    ("kind", "first", "late", "message"),
    [
        ("csv", "x\n1\n", "x\n0.5\n", r"'x' is double in .*b\.csv, and int64 in the first"),
        ("csv", "x,y\n1,\n", "x,y\n1,hi\n", r"'y' is string in .*b\.csv, and null in the first"),
        ("json", '{"x": 1}', '{"y": 2}', r"'y' is int64 in .*b\.json, and missing in the first"),
    ],
)
def test_a_file_past_those_that_gave_the_types_cannot_change_the_schema_midway(
    tmp_path, kind, first, late, message
):
    save(tmp_path / "in" / f"a.{kind}", first)
    save(tmp_path / "in" / f"b.{kind}", late)
    (dataset := getattr(data, f"read_{kind}")(tmp_path / "in")).context.type_inference_bytes = 1
    for use in (
        dataset.take_all,
        dataset.to_pandas,
        lambda: list(dataset.iter_batches(batch_size=1)),
        lambda: dataset.write_parquet(tmp_path / "out"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*type_inference_bytes = None"):
            use()
    dataset.context.type_inference_bytes = None
    one, other = dataset.iter_batches(batch_size=1, batch_format="pyarrow")
    assert one.schema == other.schema


@one_engine
def test_later_files_that_are_narrower_or_in_new_folders_take_the_schema(tmp_path):
    save(tmp_path / "a.csv", "x,y\n0.5,hi\n")
    save(tmp_path / "k=v" / "b.csv", "x\n1\n")
    (dataset := data.read_csv(tmp_path)).context.type_inference_bytes = 1
    expected = [{"x": 0.5, "y": "hi", "k": None}, {"x": 1.0, "y": None, "k": "v"}]
    assert repr(dataset.take_all()) == repr(expected)


@pytest.fixture
def years(tmp_path):
    for year in (2023, 2024):
        ids = np.arange(6) + 6 * (year - 2023)
        at = pa.array(ids + 10**18, pa.timestamp("ns"))
        content = {"id": ids, "text": ids.astype(str), "at": at}
        save(tmp_path / f"year={year}" / "a.parquet", content, row_group_size=2)
    return tmp_path


@one_engine
def test_parquet_reads_only_the_columns_row_groups_and_folders_that_are_used(years):
    dataset = data.read_parquet(years)
    source = dataset._plan.source.with_row_ids("row")

    def read(columns, *conditions):
        return really_read(dataset, source.narrowed(Pushdown(frozenset(columns), conditions)))

    assert read(["id"], col("id") > 2, col("year") == "2023").to_pydict() == {
        "id": [2, 3, 4, 5],
        **dict.fromkeys(["text", "at", "year"], [None] * 4),
        "row": [f"{years}/year=2023/a.parquet#{n}" for n in (2, 3, 4, 5)],
    }
    instant = pa.scalar(10**18 + 9, pa.timestamp("ns"))
    assert read(["id"], col("at") > instant)["id"].to_pylist() == [10, 11]
    assert read([]).num_rows == 12
    assert read(["id"], col("year") == "1999").shape == (0, 5)
    assert column(dataset.filter(expr=col("id") > 8).select_columns("text"), "text") == [
        *("9", "10", "11")
    ]
    assert dataset.filter(expr=col("id") > 99).schema().names == ["id", "text", "at", "year"]


@one_engine
def test_parquets_own_arguments_choose_rows_columns_and_types(years):
    expected = [{"text": "10"}, {"text": "11"}]
    for condition in ((pc.field("id") > 9) & (pc.field("year") == "2024"), col("id") > 9):
        dataset = data.read_parquet(years, columns=["text"], filter=condition, use_threads=True)
        assert (dataset.take_all(), dataset.count()) == (expected, 2)
    typed = data.read_parquet(years, schema=pa.schema({"text": pa.float32()}))
    assert (typed.schema().types, typed.take(1)) == ([pa.float32()], [{"text": 0.0}])
    recent = PathPartitionFilter.of(lambda values: values["year"] > 2023, field_types={"year": int})
    assert data.read_parquet(years, partition_filter=recent).count() == 6
    hashes = column(data.read_parquet(years, columns=["id"], include_row_hash=True), "row_hash")
    later = data.read_parquet(years, include_row_hash=True).filter(expr=col("id") > 7)
    assert (len(set(hashes)), column(later, "row_hash")) == (12, hashes[8:])


@one_engine
def test_a_schema_gives_folders_their_types_too(years):
    dataset = data.read_parquet(years, schema=pa.schema({"id": pa.int8(), "year": pa.int16()}))
    assert dataset.schema().types == [pa.int8(), pa.int16()]
    assert dataset.filter(expr=col("year") > 2023).take(1) == [{"id": 6, "year": 2024}]
    with pytest.raises(ValueError, match=r"'year' of .*year=2023.* does not fit schema="):
        data.read_parquet(years, schema=pa.schema({"year": pa.int8()})).count()


@one_engine
@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/*"])
def test_a_link_to_a_missing_file_is_not_passed_over(years, pattern):
    (years / "year=2023" / "notes.txt").symlink_to("gone")
    assert data.read_parquet(years / pattern).count() == 12
    (years / "year=2023" / "b.parquet").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"b\.parquet links to gone, which is missing"):
        data.read_parquet(years / pattern).count()
    assert data.read_parquet(years / pattern, ignore_missing_paths=True).count() == 12


@one_engine
def test_a_column_that_only_an_empty_file_has_is_null(tmp_path):
    pq.write_table(pa.schema({"a": pa.string(), "z": pa.int8()}).empty_table(), tmp_path / "0.pq")
    save(tmp_path / "1.pq", {"a": [1]})
    assert data.read_parquet(tmp_path).take_all() == [{"a": 1, "z": None}]


@one_engine
def test_an_empty_files_guessed_types_do_not_clash(tmp_path):
    save(tmp_path / "a.parquet", {"x": np.array([])})
    assert data.read_parquet(tmp_path).schema().types == [pa.float64()]
    save(tmp_path / "b.parquet", {"x": ["text"]})
    assert data.read_parquet(tmp_path).take_all() == [{"x": "text"}]


@one_engine
def test_parquet_bytes_become_tensors(tmp_path):
    arrays = np.arange(12, dtype=np.int16).reshape(2, 3, 2)
    save(tmp_path / "a.parquet", {"x": [array.tobytes() for array in arrays]})
    dataset = data.read_parquet(tmp_path, tensor_column_schema={"x": (np.int16, (3, 2))})
    np.testing.assert_array_equal(dataset.take_batch()["x"], arrays, strict=True)
    with pytest.raises(ValueError, match=r"a\.parquet has a row in 'x' that is not 4 bytes"):
        data.read_parquet(tmp_path, tensor_column_schema={"x": (np.int16, (2,))}).take()


@one_engine
def test_a_parquet_file_that_is_replaced_meanwhile_is_not_half_read(tmp_path):
    dataset = data.read_parquet(save(tmp_path / "a.parquet", {"id": [1, 2]}))
    assert dataset.count() == 2
    save(tmp_path / "a.parquet", {"id": [1]})
    with pytest.raises(ValueError, match=r"a\.parquet has changed"):
        dataset.take_all()


@one_engine
def test_shuffled_files_repeat_with_a_seed_and_differ_between_executions(tmp_path):
    for n in range(12):
        save(tmp_path / f"{n:02}.txt", f"{n:02}")
    one, other = (data.read_text(tmp_path, shuffle=data.FileShuffleConfig(7)) for _ in range(2))
    first = column(one, "text")
    assert sorted(first) != first == column(other, "text") != column(one, "text")
    assert sorted(first) == [f"{n:02}" for n in range(12)]


@one_engine
def test_images_of_any_size_and_mode_keep_their_shapes_and_folders_name_their_class(tmp_path):
    save(tmp_path / "cat" / "a.png", picture("RGB", 2, 3))
    save(tmp_path / "cat" / "b.PNG", picture("L", 4, 5))
    save(tmp_path / "dog" / "c.tif", picture("RGBA", 1, 1, "TIFF"))
    classes = Partitioning("dir", base_dir=tmp_path, field_names=["class"])
    batch = data.read_images(tmp_path, partitioning=classes, override_num_blocks=1).take_batch()
    assert [image.shape for image in batch["image"]] == [(2, 3, 3), (4, 5), (1, 1, 4)]
    assert batch["class"].tolist() == ["cat", "cat", "dog"]


@one_engine
def test_tasks_are_sized_by_decoded_images_and_not_by_their_files(tmp_path):
    content = picture("L", 4000, 4000)
    for n in range(200):
        save(tmp_path / f"{n}.png", content)
    most_images = max(each.rows for each in partitions_of(data.read_images(tmp_path)))
    assert most_images * 4000**2 < 2 * TASK_BYTES


@one_engine
@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (data.read_images, "a.png", b"<html>", "is not an image"),
        (data.read_images, "a.jpg", picture("RGB", 99, 99, "JPEG")[:-30], "cannot be decoded"),
        (data.read_numpy, "a.npy", b"<html>", "cannot be read as a .npy file"),
        (data.read_numpy, "a.NPY", npy([1, 2])[:-1], "cannot be read .* ends before"),
        (data.read_numpy, "a.npy", npy([1]) + npy([2]), "cannot be read .* more follows"),
        (data.read_parquet, "a.PARQUET", b"", "cannot be read as Parquet"),
        (data.read_binary_files, "a.gz", gzip.compress(b"abc" * 99)[:-9], "cannot be read"),
    ],
    ids=[
        "not an image",
        "a cut image",
        "not an array",
        "a cut array",
        "two arrays",
        "no bytes",
        "a cut archive",
    ],
)
def test_a_corrupt_file_is_named(tmp_path, read, name, content, message):
    with pytest.raises((ValueError, OSError), match=f"{tmp_path / name} {message}") as caught:
        read(save(tmp_path / name, content).parent).take_all()
    assert "Traceback" not in str(caught.value)


@one_engine
def test_numpy_files_of_every_layout_are_read_and_pickles_only_on_request(tmp_path):
    def read(array, cut=None, **options):
        np.save(tmp_path / "a.npy", array)
        save(tmp_path / "a.npy", (tmp_path / "a.npy").read_bytes()[:cut])
        return data.read_numpy(tmp_path, **options).take_batch()["data"].tolist()

    grid = np.arange(6).reshape(2, 3)
    assert read(np.asfortranarray(grid)) == read(grid.astype(">i4")) == grid.tolist()
    assert read(np.array([(1, 0.5)], [("n", "i4"), ("x", "f8")])) == [{"n": 1, "x": 0.5}]
    days = np.array([datetime.timezone.utc], object)
    assert read(days, allow_pickle=True) == days.tolist()
    with pytest.raises(ValueError, match=r"a\.npy .*allow_pickle"):
        read(days)
    with pytest.raises(ValueError, match=r"a\.npy .*ends before the last of its 2 rows"):
        read(grid, cut=-1)


@pytest.fixture
def connect(tmp_path):
    def connect():
        connection = sqlite3.connect(tmp_path / "db")
        connection.create_function("MOD", 2, lambda a, b: None if a is None else a % b)
        connection.create_function("HALF", 1, lambda a: None if a is None else a / 2)
        return connection

    with (connection := connect()):
        connection.execute("CREATE TABLE t (n, key)")
        rows = [(n, None if n % 7 == 0 else n) for n in range(300)]
        connection.executemany("INSERT INTO t VALUES (?, ?)", rows)
    connection.close()
    return connect


def test_shards_hold_each_row_once_even_with_null_keys(connect):
    dataset = data.read_sql(
        "SELECT * FROM t WHERE n >= ? -- a comment",
        connect,
        sql_params=[10],
        shard_keys=["key"],
        shard_hash_fn="ABS",
        override_num_blocks=3,
    )
    numbers = column(dataset, "n")
    assert numbers != sorted(numbers) == list(range(10, 300))


@one_engine
@pytest.mark.parametrize(("function", "reason"), [("MD5", "no such"), ("HALF", "than integers")])
def test_a_query_that_cannot_be_sharded_is_read_whole(connect, caplog, function, reason):
    dataset = data.read_sql("SELECT n FROM t;", connect, shard_keys=["n"], shard_hash_fn=function)
    assert column(dataset, "n") == list(range(300))
    assert reason in caplog.text


@one_engine
def test_sql_faults_are_explained_and_only_names_go_into_a_query(connect):
    assert data.read_sql("SELECT * FROM t WHERE n < 0", connect).schema().names == ["n", "key"]
    with pytest.raises(ValueError, match="'x' holds int and str"):
        data.read_sql("SELECT 1 AS x UNION SELECT 'a'", connect).take_all()
    with pytest.raises(ValueError, match="shard_keys must be names"):
        data.read_sql("SELECT * FROM t", connect, shard_keys=["n) OR (1"])
    with pytest.raises(ValueError, match="shard_hash_fn must name a function"):
        data.read_sql("SELECT * FROM t", connect, shard_keys=["n"], shard_hash_fn="1; --")


@one_engine
def test_a_format_that_is_left_out_says_what_there_is():
    with pytest.raises(
        AttributeError, match=r"does not provide read_delta\. It has .*read_parquet"
    ):
        data.read_delta("table")


@one_engine
def test_an_argument_of_another_library_is_refused_even_if_it_is_none(tmp_path):
    with pytest.raises(ValueError, match=r"read_csv\(header="):
        data.read_csv(tmp_path, header=None)


@one_engine
def test_images_without_pillow_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pillow"):
        data.read_images(tmp_path)
