"""Reading and writing files, on each engine."""

import gzip
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.csv import ReadOptions

from sunglint import data
from sunglint.exceptions import RayTaskError

pytestmark = pytest.mark.usefixtures("shared_session")


def save(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored_ids(folder):
    return pq.read_table(folder)["id"].to_pylist()


def test_a_compressed_csv_with_no_header_is_read_and_spread_over_blocks(tmp_path):
    path = tmp_path / "digits.csv.gz"
    path.write_bytes(gzip.compress("".join(f"0,{n}\n" for n in range(50)).encode()))
    options = ReadOptions(column_names=["zero", "n"])
    stored = data.read_csv(path, read_options=options, override_num_blocks=5).materialize()
    assert stored.take_all() == [{"zero": 0, "n": n} for n in range(50)]
    assert stored.num_blocks() == 5


def test_a_folder_is_read_in_name_order_without_its_markers_and_with_its_partitions(tmp_path):
    save(tmp_path / "city=New%20York" / "b.PARQUET", id=[2])
    save(tmp_path / "city=Lima" / "a.parquet", id=[1])
    save(tmp_path / "_temporary" / "c.parquet", id=[3])
    (tmp_path / "README.txt").write_text("Not data.")
    expected = [{"id": 1, "city": "Lima"}, {"id": 2, "city": "New York"}]
    assert data.read_parquet(tmp_path).take_all() == expected
    assert data.read_parquet(f"file://{tmp_path}", columns=["city"]).take(1) == [{"city": "Lima"}]
    globbed = data.read_parquet(
        tmp_path / "**" / "*.parquet", partitioning=None, include_paths=True
    )
    assert globbed.take_all() == [{"id": 1, "path": str(tmp_path / "city=Lima" / "a.parquet")}]


def test_files_that_differ_get_one_schema(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n")
    (tmp_path / "b.csv").write_text("y;x\nhi;0,5\n")
    (tmp_path / "c.csv").write_text("")
    save(tmp_path / "a.parquet", x=[1])
    save(tmp_path / "b.parquet", y=["hi"], x=[0.5])
    for dataset in (data.read_csv(tmp_path, file_extensions=["csv"]), data.read_parquet(tmp_path)):
        assert (dataset.count(), dataset.schema().types) == (2, [pa.float64(), pa.string()])
        assert repr(dataset.take_all()) == "[{'x': 1.0, 'y': None}, {'x': 0.5, 'y': 'hi'}]"


def test_types_that_cannot_be_reconciled_name_the_file_the_column_and_both_types(tmp_path):
    save(tmp_path / "a.parquet", x=[1], y=[1])
    save(tmp_path / "b.parquet", x=["one"], y=[2])
    with pytest.raises(ValueError, match=r"'x' has types.*b\.parquet: int64 and string"):
        data.read_parquet(tmp_path).take()
    assert data.read_parquet(tmp_path, columns=["y"]).take() == [{"y": 1}, {"y": 2}]


def test_what_cannot_be_read_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=rf"no files ending in \.parquet.* in {tmp_path}"):
        data.read_parquet(tmp_path).count()
    save(tmp_path / "cut.parquet", id=[1])
    with pytest.raises(ValueError, match=r"No file has the column 'idd'\. Did you mean 'id'"):
        data.read_parquet(tmp_path, columns=["idd"]).count()
    os.truncate(tmp_path / "cut.parquet", 40)
    with pytest.raises(ValueError, match=r"cut\.parquet cannot be read as Parquet"):
        data.read_parquet(tmp_path).count()


def test_a_large_file_is_read_by_row_groups(tmp_path):
    pq.write_table(
        pa.table({"id": np.arange(2_000_000)}), tmp_path / "a.pq", row_group_size=250_000
    )
    sizes = data.read_parquet(tmp_path).map_batches(
        lambda b: {"first": b["id"][:1], "n": [len(b["id"])]}
    )
    rows = sizes.take_all()
    assert len(rows) > 1
    assert [row["first"] for row in rows] == np.cumsum([0, *(r["n"] for r in rows)])[:-1].tolist()
    assert sum(row["n"] for row in rows) == 2_000_000


def test_a_functions_error_keeps_its_type_and_names_the_operator_and_the_file(tmp_path):
    def check(batch):
        return {"id": batch["missing" if 2 in batch["id"] else "id"]}

    save(tmp_path / "good.parquet", id=[1])
    save(tmp_path / "poor.parquet", id=[2])
    with pytest.raises(KeyError) as caught:
        data.read_parquet(tmp_path).map_batches(check).take_all()
    assert isinstance(caught.value, RayTaskError)
    assert "in check" in str(caught.value)
    assert "_steps.py" not in str(caught.value)
    assert f"MapBatches(check) failed on rows from {tmp_path}/poor.parquet." in str(caught.value)


def test_what_is_written_reads_back_in_order_with_its_tensors(tmp_path):
    dataset = data.range(100, override_num_blocks=2)
    dataset = dataset.map_batches(lambda b: {"id": b["id"], "x": np.outer(b["id"], [1, 2])})
    dataset.write_parquet(tmp_path / "new" / "out", max_rows_per_file=30, compression="zstd")
    footers = [pq.read_metadata(path) for path in sorted((tmp_path / "new" / "out").iterdir())]
    assert [footer.num_rows for footer in footers] == [30, 20, 30, 20]
    assert footers[0].row_group(0).column(0).compression == "ZSTD"
    (batch,) = data.read_parquet(tmp_path / "new" / "out").iter_batches()
    np.testing.assert_array_equal(batch["x"], np.outer(range(100), [1, 2]), strict=True)


def test_small_blocks_are_joined_to_fill_a_file(tmp_path):
    data.range(100, override_num_blocks=10).write_parquet(tmp_path, min_rows_per_file=40)
    assert [pq.read_metadata(path).num_rows for path in sorted(tmp_path.iterdir())] == [40, 40, 20]


def test_all_files_of_a_write_have_one_schema(tmp_path):
    def uneven(batch):
        return {"x": [0.5], "note": ["hi"]} if batch["id"][0] else {"x": [1], "note": [None]}

    data.range(2).map_batches(uneven).write_parquet(tmp_path)
    assert len(contents(tmp_path)) == 2
    assert pq.read_table(tmp_path).to_pydict() == {"x": [1, 0.5], "note": [None, "hi"]}


def test_an_empty_dataset_is_written_as_its_schema(tmp_path):
    data.range(0).write_parquet(tmp_path)
    assert pq.read_table(tmp_path).equals(pa.table({"id": pa.array([], pa.int64())}))


def test_each_mode_treats_old_files_as_it_says(tmp_path):
    data.range(2).write_parquet(tmp_path, mode="error")
    data.range(1).write_parquet(tmp_path)
    data.range(9).write_parquet(tmp_path, mode="ignore")
    with pytest.raises(ValueError, match="already exists"):
        data.range(9).write_parquet(tmp_path, mode=data.SaveMode.ERROR)
    assert sorted(stored_ids(tmp_path)) == [0, 0, 1]
    in_place = data.read_parquet(tmp_path).map_batches(lambda batch: {"id": batch["id"] + 5})
    in_place.write_parquet(tmp_path, mode="overwrite")
    assert sorted(stored_ids(tmp_path)) == [5, 5, 6]


def test_a_failed_write_leaves_the_old_output_whole_and_nothing_else(tmp_path):
    def fail_late(batch):
        if 99 in batch["id"]:
            raise ZeroDivisionError
        return batch

    data.range(3).write_parquet(tmp_path / "old")
    before = contents(tmp_path)
    failing = data.range(100, override_num_blocks=20).map_batches(fail_late)
    for folder in ("old", "new"):
        with pytest.raises(ZeroDivisionError):
            failing.write_parquet(tmp_path / folder, mode="overwrite")
    assert contents(tmp_path) == before


def test_each_row_is_written_once_when_a_worker_dies_between_files(tmp_path):
    def die_once(batch):
        if 90 in batch["id"] and not (tmp_path / "died").exists():
            (tmp_path / "died").write_text(str(len(list(tmp_path.glob("out/_*/*")))))
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    dataset = data.range(100, override_num_blocks=1).map_batches(die_once, batch_size=10)
    dataset.context.target_max_block_size = 80
    dataset.write_parquet(tmp_path / "out", max_rows_per_file=10)
    assert int((tmp_path / "died").read_text()) > 1
    assert stored_ids(tmp_path / "out") == list(range(100))
    assert len(contents(tmp_path / "out")) == 10


def test_appended_rows_are_read_back_after_the_earlier_ones(tmp_path):
    for number in range(6):
        data.from_items([number]).write_parquet(tmp_path)
    assert [row["item"] for row in data.read_parquet(tmp_path).take_all()] == list(range(6))


def test_a_stray_file_among_the_data_is_warned_of(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "notes.md").write_text("# Notes\nSome text\n")
    assert data.read_csv(tmp_path, file_extensions=["csv"]).count() == 1
    assert "in common" not in caplog.text
    data.read_csv(tmp_path).count()
    assert "notes.md has no column in common with the files before it" in caplog.text
