"""Reading and writing files, on each engine."""

import gzip
import os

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


def test_a_stray_file_among_the_data_is_warned_of(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "notes.md").write_text("# Notes\nSome text\n")
    assert data.read_csv(tmp_path, file_extensions=["csv"]).count() == 1
    assert "in common" not in caplog.text
    data.read_csv(tmp_path).count()
    assert "notes.md has no column in common with the files before it" in caplog.text
