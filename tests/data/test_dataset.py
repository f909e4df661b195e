"""Datasets from end to end, on each engine."""

import os
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sunglint
from sunglint import data

pytestmark = pytest.mark.usefixtures("shared_session")


def ids(dataset):
    return [row["id"] for row in dataset.iter_rows()]


def test_functions_run_in_workers_and_rows_keep_their_order():
    def shift(batch, by, *, times):
        return {"id": (batch["id"] + by) * times, "pid": np.full(len(batch["id"]), os.getpid())}

    dataset = data.range(1000, override_num_blocks=13)
    rows = dataset.map_batches(shift, fn_args=[1], fn_kwargs={"times": 2}).take_all()
    assert [row["id"] for row in rows] == list(range(2, 2002, 2))
    assert os.getpid() not in {row["pid"] for row in rows}


def test_a_function_may_take_and_give_any_format_and_may_yield():
    def with_pandas(frame):
        assert isinstance(frame["id"].dtype, pd.ArrowDtype)
        return frame[frame["id"].isin([0, 2, 4])]

    def with_arrow(table):
        yield table
        yield {"id": [-1]}

    dataset = data.range(6, override_num_blocks=2).map_batches(with_pandas, batch_format="pandas")
    assert ids(dataset.map_batches(with_arrow, batch_format="pyarrow")) == [0, 2, -1, 4, -1]


def test_small_blocks_are_joined_to_fill_a_batch():
    blocks = data.from_items(list(range(22)), override_num_blocks=11)
    sizes = blocks.map_batches(lambda batch: {"id": [len(batch["item"])]}, batch_size=8)
    assert ids(sizes) == [8, 8, 6]


def test_a_batch_is_writable_only_on_request_and_the_stored_rows_never_change():
    def double(batch):
        batch["id"] *= 2
        return batch

    stored = data.range(4).materialize()
    with pytest.raises(ValueError, match=r"read-only(.|\n)*zero_copy_batch=False"):
        stored.map_batches(double).take_all()
    assert ids(stored.map_batches(double, zero_copy_batch=False)) == [0, 2, 4, 6]
    assert ids(stored) == [0, 1, 2, 3]


def test_a_class_is_constructed_once_in_each_actor():
    class Stamp:
        def __init__(self, offset, *, scale):
            self.offset, self.scale, self.token = offset, scale, os.urandom(8).hex()

        def __call__(self, batch):
            values = (batch["id"] + self.offset) * self.scale
            return {"id": values, "token": [self.token] * len(values)}

    rows = (
        data.range(100, override_num_blocks=10)
        .map_batches(
            Stamp, fn_constructor_args=[1], fn_constructor_kwargs={"scale": 3}, concurrency=2
        )
        .take_all()
    )
    assert [row["id"] for row in rows] == list(range(3, 303, 3))
    assert len({row["token"] for row in rows}) <= 2


def test_tensor_columns_pass_through_tasks_batches_rows_and_frames():
    images = data.range(10).map_batches(lambda b: {"x": b["id"][:, None, None] * np.ones((2, 3))})
    images = images.materialize()
    expected = np.arange(10)[:, None, None] * np.ones((2, 3))
    assert images.schema().types == [pa.fixed_shape_tensor(pa.float64(), (2, 3))]
    batches = [batch["x"] for batch in images.iter_batches(batch_size=4)]
    assert [batch.shape for batch in batches] == [(4, 2, 3), (4, 2, 3), (2, 2, 3)]
    np.testing.assert_array_equal(np.concatenate(batches), expected)
    np.testing.assert_array_equal(images.take(2)[1]["x"], expected[1])
    np.testing.assert_array_equal(np.stack(images.to_pandas()["x"]), expected)


def test_the_basics_agree_with_each_other():
    rows = [{"a": 1, "b": "x"}, {"a": 2}, {"a": 3, "b": "z"}]
    dataset = data.from_items(rows)
    assert dataset.take_all() == [rows[0], {"a": 2, "b": None}, rows[2]]
    assert dataset.count() == 3
    assert dataset.schema().names == ["a", "b"]
    assert str(dataset.schema()) == "Column  Type\n------  ----\na       int64\nb       string"
    assert dataset.limit(2).to_pandas()["a"].tolist() == [1, 2]
    for too_many in (dataset.take_all, dataset.to_pandas):
        with pytest.raises(ValueError, match="more than the limit of 2"):
            too_many(limit=2)
    assert data.range(7, override_num_blocks=3).materialize().num_blocks() == 3


def test_a_dataset_with_no_rows_keeps_its_schema():
    nothing = data.range(9).map_batches(lambda batch: {"id": batch["id"][:0]})
    for empty in (nothing, data.range(0), data.range(5).limit(0)):
        stored = empty.materialize()
        assert (stored.count(), stored.take(), stored.schema().names) == (0, [], ["id"])
    assert nothing.schema().types == [pa.int64()]
    assert (data.from_items([]).count(), data.from_items([]).schema()) == (0, None)


def test_a_limit_stops_the_work_behind_it():
    def refuse_late_rows(batch):
        assert batch["id"][0] < 5000
        return batch

    dataset = data.range(10_000, override_num_blocks=1000).map_batches(refuse_late_rows)
    assert ids(dataset.limit(25)) == list(range(25))


@pytest.mark.parametrize(("test_size", "kept"), [(0.25, 7), (0.3, 7), (4, 6)])
def test_a_split_keeps_the_first_rows_for_training(test_size, kept):
    train, test = data.range(10).train_test_split(test_size)
    assert (ids(train), ids(test)) == (list(range(kept)), list(range(kept, 10)))


def test_a_shuffled_split_depends_on_its_seed_and_not_on_the_blocks():
    def split(blocks, seed):
        dataset = data.range(200, override_num_blocks=blocks)
        return [ids(side) for side in dataset.train_test_split(0.2, shuffle=True, seed=seed)]

    train, test = split(3, seed=0)
    assert (len(test), sorted(train + test)) == (40, list(range(200)))
    assert {row // 50 for row in test} == {0, 1, 2, 3}
    assert [train, test] == split(7, seed=0) != split(3, seed=1)


def test_a_function_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"MapBatches\(<lambda>\) cannot be sent to a worker"):
        data.range(1).map_batches(lambda batch: lock and batch).take_all()


def test_a_dataset_can_be_read_inside_a_task():
    @sunglint.remote
    def total(dataset):
        return sum(row["id"] for row in dataset.iter_rows())

    assert sunglint.get(total.remote(data.range(5).map_batches(lambda batch: batch))) == 10


def test_a_dataset_copies_the_context_when_it_is_made(monkeypatch):
    before = data.range(1000, override_num_blocks=1)
    monkeypatch.setattr(data.DataContext.get_current(), "target_max_block_size", 800)
    after = data.range(1000, override_num_blocks=1)
    assert [each.materialize().num_blocks() for each in (before, after)] == [1, 10]


def test_a_stratified_split_takes_the_last_rows_of_each_class():
    labels = [1.0] * 8 + [float("nan"), None] * 4 + [2.0]
    rows = [{"id": n, "label": label} for n, label in enumerate(labels)]
    dataset = data.from_items(rows, override_num_blocks=5)
    train, test = dataset.train_test_split(0.25, stratify="label")
    assert (ids(train), ids(test)) == ([*range(6), *range(8, 14), 16], [6, 7, 14, 15])
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        dataset.train_test_split(0.25, stratify="lable")


def test_a_failure_in_pandas_arrow_dtypes_names_the_setting_that_avoids_them():
    dataset = data.range(4).map_batches(lambda frame: frame + "text", batch_format="pandas")
    with pytest.raises(Exception, match="enable_arrow_backed_pandas_conversion = False"):
        dataset.take_all()


def test_row_functions_chain_and_images_of_any_size_mix():
    images = (
        data.range(6, override_num_blocks=3)
        .flat_map(lambda row: [row] * (row["id"] % 2))
        .map(lambda row, depth: row | {"x": np.ones((row["id"], depth))}, fn_args=[3])
        .add_column("area", lambda frame: frame["x"].map(np.size))
    )
    batch = images.take_batch(3)
    assert [image.shape for image in batch["x"]] == [(1, 3), (3, 3), (5, 3)]
    assert batch["area"].tolist() == [3, 9, 15]


def test_after_a_filter_that_leaves_nothing_a_function_is_presumed_to_keep_its_columns():
    source = data.range(4, override_num_blocks=2).map(lambda row: row | {"name": "x"})
    nothing = source.filter(lambda row: False).map_batches(lambda batch: 1 / 0)
    assert nothing.materialize().schema().names == ["id", "name"]
    assert nothing.split(2)[1].schema().names == ["id", "name"]
    assert list(nothing.select_columns(["name"]).to_pandas().columns) == ["name"]
    assert nothing.filter(expr="added > 1").sort("added").schema().names == ["id", "name"]
    with pytest.raises(ValueError, match="The dataset is empty"):
        nothing.take_batch()

    few = source.filter(lambda row: row["id"] == 3).map(lambda row: {"new": 1})
    assert few.select_columns(["new"]).take_all() == [{"new": 1}]


def test_a_sample_follows_its_seed_and_not_the_blocks():
    def sample(blocks, seed):
        return data.range(1000, override_num_blocks=blocks).random_sample(0.2, seed=seed)

    first = ids(sample(2, seed=0))
    assert 150 < len(first) < 250
    assert first == ids(sample(7, seed=0)) != ids(sample(2, seed=1))
    unseeded = sample(2, seed=None)
    assert ids(unseeded) != ids(unseeded)


def test_shuffled_batches_keep_their_own_rows():
    shuffled = data.range(45, override_num_blocks=2).materialize().shuffle_batches(30, seed=0)
    rows = ids(shuffled)
    assert rows == ids(shuffled) != sorted(rows) == list(range(45))
    rows = ids(data.from_arrow(pa.table({"id": range(25)})).shuffle_batches(10, seed=0))
    assert [n // 10 for n in rows] == [n // 10 for n in range(25)]


def test_splits_cut_in_order_and_an_empty_part_keeps_the_schema():
    dataset = data.range(10, override_num_blocks=3).materialize()

    def sizes(parts):
        rows = [ids(part) for part in parts]
        assert [n for part in rows for n in part] == list(range(sum(map(len, rows))))
        assert all(part.schema().names == ["id"] for part in parts)
        return list(map(len, rows))

    assert sizes(dataset.split(3)) == [4, 3, 3]
    assert sizes(dataset.split(3, equal=True)) == [3, 3, 3]
    assert sizes(dataset.split_at_indices([2, 2, 50])) == [2, 0, 8, 0]
    assert sizes(dataset.split_proportionately([0.2, 0.5])) == [2, 5, 3]
    assert sizes(dataset.split_proportionately([0.5, 0.01])) == [4, 1, 5]
    with pytest.raises(ValueError, match="would leave a part of 10 rows empty"):
        dataset.split_proportionately([0.01])


@pytest.mark.parametrize("how", [{}, {"split_type": "hash", "hash_column": "id"}])
def test_a_streaming_split_puts_each_row_on_one_side(how):
    train, test = map(ids, data.range(1000).streaming_train_test_split(0.2, **how))
    assert sorted(train + test) == list(range(1000))
    assert 150 < len(test) < 250


def test_an_iterator_can_be_kept_and_counts_what_it_gave(capsys):
    iterator = data.range(3).iterator()
    assert list(iterator.iter_batches(batch_size=2, _collate_fn=lambda b: sum(b["id"]))) == [1, 2]
    assert "Epochs: 1. Rows: 3." in iterator.stats()
    iterator.materialize().show(2)
    assert capsys.readouterr().out == "{'id': 0}\n{'id': 1}\n"
