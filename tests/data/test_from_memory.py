"""Datasets made from, and turned into, what a program holds."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sunglint
from sunglint import data

pytestmark = pytest.mark.usefixtures("shared_session")


def column(dataset, name):
    return [np.asarray(row[name]).tolist() for row in dataset.iter_rows()]


def test_frames_tables_and_arrays_become_blocks():
    frame = pd.DataFrame(
        {"a": pd.array([2**60 + 1, None], "Int64"), "b": ["x", None]}, index=[7, 8]
    )
    rows = [{"a": 2**60 + 1, "b": "x"}, {"a": None, "b": None}]
    table = pa.Table.from_pylist(rows)
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    for dataset, blocks in [
        (data.from_pandas([frame, frame]), 2),
        (data.from_pandas([frame, frame], override_num_blocks=4), 4),
        (data.from_arrow([table, stream.getvalue().to_pybytes()]), 2),
        (data.from_blocks([table, frame]), 2),
    ]:
        assert (dataset.take_all(), dataset.num_blocks()) == (rows * 2, blocks)
    arrays = [np.ones((1, 2), int), np.zeros((2, 1), int)]
    assert column(data.from_numpy(arrays), "data") == [[1, 1], [0], [0]]
    assert column(data.range_tensor(3, shape=(1, 2)), "data") == [[[n, n]] for n in range(3)]
    with pytest.raises(TypeError, match="Expected a NumPy array, not a DataFrame"):
        data.from_numpy(frame)


def test_refs_go_out_and_come_back_with_only_their_own_rows():
    dataset = data.range(10, override_num_blocks=2).split_at_indices([3])[1]
    expected = list(range(3, 10))
    assert column(data.from_arrow_refs(dataset.to_arrow_refs()), "id") == expected
    assert column(data.from_pandas_refs(dataset.to_pandas_refs()), "id") == expected
    assert column(data.from_numpy_refs(dataset.to_numpy_refs(column="id")), "data") == expected
    assert sunglint.get(dataset.to_numpy_refs()[0])["id"].tolist() == [3, 4]


def test_building_from_memory_starts_no_task(monkeypatch):
    frame = sunglint.put(pd.DataFrame({"a": [1]}))
    for door in ("task", "actor"):
        monkeypatch.delattr(data._execution.submitter.Submitter, door)
    built = [data.from_pandas_refs(frame), data.from_items([1]), data.from_torch([1])]
    monkeypatch.undo()
    assert [dataset.take_all() for dataset in built] == [[{"a": 1}], [{"item": 1}], [{"item": 1}]]


def test_a_map_style_dataset_is_shared_out_and_an_iterable_one_is_streamed():
    class Pairs:
        def __len__(self):
            return 7

        def __getitem__(self, position):
            return position / 2, position

    class Stream:
        def __iter__(self):
            return iter(range(100))

    pairs = [row["item"] for row in data.from_torch(Pairs(), local_read=True).take_all()]
    assert repr(pairs) == repr([(n / 2, n) for n in range(7)])
    assert column(data.from_torch(Stream()), "item") == list(range(100))


@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_hugging_face_datasets_keep_their_selection_and_their_arrays():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {
            "n": datasets.Value("int32"),
            "grid": datasets.Array2D((1, 2), "int8"),
            "frames": datasets.Array2D((None, 1), "int8"),
        }
    )
    rows = [{"n": n, "grid": [[n, n]], "frames": [[n]] * (n + 1)} for n in range(4)]
    source = datasets.Dataset.from_list(rows, features)
    dataset = data.from_huggingface(source.select([3, 1]))
    assert dataset.schema().types[:2] == [pa.int32(), pa.fixed_shape_tensor(pa.int8(), (1, 2))]
    for name in features:
        assert column(dataset, name) == [rows[3][name], rows[1][name]]
    streamed = source.to_iterable_dataset(num_shards=2).map(lambda row: {"n": row["n"] * 2})
    assert column(data.from_huggingface(streamed), "n") == [0, 2, 4, 6]
    with pytest.raises(TypeError, match=r"Choose one of \['train'\]"):
        data.from_huggingface(datasets.DatasetDict(train=source))
    with pytest.raises(ValueError, match="has a transform"):
        data.from_huggingface(source.with_transform(dict))
