"""Filtering, computing, selecting and renaming columns, end to end."""

import functools
import http.server
import os
import threading

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.data.expressions import DataType, col, download, lit, star, udf

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
either_way = pytest.mark.parametrize("optimised", [True, False])

PEOPLE = pa.table({"name": ["ann", "bob", None], "age": [31, None, 0], "score": [1.5, 2.5, 3.5]})


@pytest.fixture
def people(shared_session, tmp_path):
    pq.write_table(PEOPLE, tmp_path / "people.parquet", row_group_size=1)
    return data.read_parquet(tmp_path / "people.parquet")


def column(ds, name):
    return [row[name] for row in ds.take_all()]


def test_columns_are_computed_filtered_renamed_and_dropped(people):
    ds = people.with_column("next", col("age") + 1).filter(expr=col("next") > 1)
    ds = ds.with_column("name", col("name").str.upper()).rename_columns({"age": "was"})
    (row,) = ds.drop_columns(["score"]).take_all()
    assert list(row.items()) == [("name", "ANN"), ("was", 31), ("next", 32)]


def test_a_filter_is_a_function_an_expression_or_text(people):
    assert column(people.filter(lambda row, n: row["score"] > n, fn_args=[3]), "age") == [0]
    assert column(people.filter(expr=col("age") >= 0), "age") == [31, 0]
    assert column(people.filter(expr="name in ['bob'] or age > 30"), "name") == ["ann", "bob"]


def test_a_udf_that_is_a_class_is_constructed_once_in_its_actor(shared_session):
    @udf(return_dtype=DataType.int64())
    class Offset:
        def __init__(self, by):
            self.by, self.mark = by, int.from_bytes(os.urandom(4), "big") * 1000

        def __call__(self, values):
            return pc.add(values, self.by + self.mark)

    ds = data.range(40, override_num_blocks=8)
    ds = ds.with_column("y", Offset(100)(col("id")), compute=data.ActorPoolStrategy(size=1))
    marks, values = zip(*(divmod(y, 1000) for y in column(ds, "y")), strict=True)
    assert (len(set(marks)), values) == (1, tuple(range(100, 140)))


@embedded_only
def test_columns_that_are_assigned_together_see_the_old_values(people):
    ds = people.with_columns({"age": col("score"), "score": col("age")}, {"one": lit(1)})
    assert ds.take(1) == [{"name": "ann", "age": 1.5, "score": 31, "one": 1}]


@embedded_only
def test_a_selection_may_compute_and_a_list_renames_by_position(people):
    twice = (col("score") * 2).alias("twice")
    assert people.select_columns([twice, "age"]).take(1) == [{"twice": 3.0, "age": 31}]
    assert people.select_columns([star(), twice]).schema().names == [*PEOPLE.column_names, "twice"]
    assert people.rename_columns(["a", "b", "c"]).take(1) == [{"a": "ann", "b": 31, "c": 1.5}]


@embedded_only
@either_way
def test_the_schema_survives_a_filter_that_leaves_nothing(people, optimised):
    people.context.enable_optimizer = optimised
    ds = people.filter(expr=col("age") > 99).with_column("n", col("name").str.len())
    ds = ds.rename_columns({"age": "years"}).sort("n").drop_columns("score").limit(5)
    assert (ds.take_all(), ds.schema().names) == ([], ["name", "years", "n"])
    assert ds.schema().types == [pa.string(), pa.int64(), pa.int32()]


@embedded_only
@either_way
@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.select_columns(["nme"]),
        lambda ds: ds.drop_columns(["nme"]).select_columns("age"),
        lambda ds: ds.rename_columns({"nme": "n"}).select_columns("age"),
        lambda ds: ds.with_column("unused", col("nme")).select_columns("age"),
        lambda ds: ds.filter(expr="age > 99 and nme == 'x'").select_columns("age"),
        lambda ds: ds.sort("age").filter(expr=col("nme") == "x").select_columns("age"),
    ],
)
def test_an_unknown_column_is_an_error_with_a_suggestion(people, optimised, build):
    people.context.enable_optimizer = optimised
    with pytest.raises(KeyError, match=r"no column 'nme'\. Did you mean 'name'\?"):
        build(people).take_all()


@embedded_only
@either_way
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.with_column("q", 1 / col("age")).filter(expr="age > 0"), "divide by zero"),
        (lambda ds: ds.filter(expr="age > 0 and 1 / age > 0"), "divide by zero"),
        (lambda ds: ds.filter(expr="age > 99 and name > 1"), "from string and int64"),
        (lambda ds: ds.rename_columns({"name": "score"}), "two columns the name 'score'"),
        (lambda ds: ds.rename_columns(["age"]), "a name for each of"),
        (lambda ds: ds.drop_columns(PEOPLE.column_names), "would leave no column"),
    ],
)
def test_an_error_is_raised_though_its_rows_or_columns_are_not_wanted(
    people, optimised, build, message
):
    people.context.enable_optimizer = optimised
    with pytest.raises((ValueError, TypeError), match=message):
        build(people).select_columns("age").take_all()


@embedded_only
def test_a_function_sees_only_the_rows_that_a_limit_will_keep(shared_session):
    ds = data.range(1000, override_num_blocks=1).map(lambda row: {"x": 12 // (3 - row["id"])})
    assert column(ds.limit(3), "x") == [4, 6, 12]


@embedded_only
def test_what_a_plan_does_not_use_is_never_decoded(shared_session, tmp_path):
    path = tmp_path / "damaged.parquet"
    pq.write_table(PEOPLE, path, row_group_size=1)
    footer = pq.read_metadata(path)
    with path.open("r+b") as file:
        for group, index in [(0, 0), (1, 0), (2, 0), (0, 1), (0, 2)]:
            file.seek(footer.row_group(group).column(index).data_page_offset)
            file.write(b"\xff" * 16)
    ds = data.read_parquet(path).filter(expr=col("score") > 2).select_columns("age")
    assert column(ds, "age") == [None, 0]
    ds.context.enable_optimizer = False
    with pytest.raises(ValueError, match=r"damaged\.parquet"):
        ds.take_all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: ds.filter(), ValueError, "exactly one of fn and expr"),
        (lambda ds: ds.filter(col("a") > 1), ValueError, r"filter\(expr=col\('a'\) > 1\)"),
        (lambda ds: ds.filter(expr="a > 1", fn_args=[1]), ValueError, "need fn"),
        (lambda ds: ds.filter(expr=len), TypeError, "use udf"),
        (lambda ds: ds.with_column("a", 1), TypeError, "Use col or lit"),
        (lambda ds: ds.with_columns([col("a")]), TypeError, "takes dicts"),
        (lambda ds: ds.select_columns([]), ValueError, "at least one column"),
        (lambda ds: ds.select_columns(["a", "a"]), ValueError, "'a' 2 times"),
        (lambda ds: ds.select_columns([col("a") + 1]), ValueError, "alias"),
        (lambda ds: ds.drop_columns([0]), ValueError, "0 is not a str"),
        (lambda ds: ds.rename_columns({"a": "c", "b": "c"}), ValueError, "'c' 2 times"),
        (lambda ds: ds.rename_columns("a"), TypeError, "a dict or a list"),
        (lambda ds: ds.select_columns("a", num_cpu=1), ValueError, "num_cpus"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(call, error, message):
    with pytest.raises(error, match=message):
        call(data.range(1))


def downloaded(uris, **options):
    ds = data.from_arrow(pa.table({"uri": pa.array(uris, pa.string())}))
    return ds.with_column("bytes", download("uri", **options))


def test_download_reads_each_file_as_it_is_and_gives_null_for_the_rest(shared_session, tmp_path):
    (tmp_path / "a b.gz").write_bytes(b"not unpacked")
    uris = [str(tmp_path / "a b.gz"), None, str(tmp_path / "gone"), (tmp_path / "a b.gz").as_uri()]
    assert column(downloaded(uris), "bytes") == [b"not unpacked", None, None, b"not unpacked"]


@embedded_only
def test_download_cuts_its_output_into_blocks_and_takes_a_filesystem(shared_session, tmp_path):
    for number in range(40):
        (tmp_path / str(number)).write_bytes(bytes([number]) * 1000)
    folder = pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem())
    ds = downloaded(list(map(str, range(40))), filesystem=folder)
    ds.context.target_max_block_size = 5000
    assert column(ds, "bytes") == [bytes([number]) * 1000 for number in range(40)]
    assert ds.materialize().num_blocks() >= 8


@embedded_only
def test_download_fetches_over_http(shared_session, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"hello")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            found = column(downloaded([f"{root}/a.txt?v=1", f"{root}/gone"]), "bytes")
        finally:
            server.shutdown()
    assert found == [b"hello", None]


@embedded_only
def test_download_reads_from_an_object_store(shared_session, s3):
    root = s3.new_path()
    for name in "ab":
        with s3.filesystem.open_output_stream(f"{root}/{name}") as file:
            file.write(name.encode())
    uris = [s3.uri(f"{root}/{name}") for name in ("a", "gone", "b")]
    assert column(downloaded(uris), "bytes") == [b"a", None, b"b"]
