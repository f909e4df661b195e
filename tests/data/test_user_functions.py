"""The steps that call a user's function, run here rather than in a worker."""

import asyncio

import numpy as np
import pyarrow as pa
import pytest

from sunglint.data import DataContext
from sunglint.data._blocks.batches import to_block, to_rows
from sunglint.data._blocks.block import concat
from sunglint.data._transforms.map_batches import AddColumn, MapBatches
from sunglint.data._transforms.map_rows import FilterRows, FlatMapRows, MapRows
from sunglint.data._transforms.user_function import UserFunction

IDS = pa.table({"id": np.arange(40)})


def applied(kind, fn, block=IDS, **fields):
    return list(kind(UserFunction.parse(fn), **fields).started().apply([block], DataContext()))


def column(blocks, name="id"):
    return [row[name] for block in blocks for row in to_rows(block)]


@pytest.mark.parametrize(
    ("kind", "fn", "message"),
    [
        (MapRows, lambda row: None, "not NoneType. Is a return missing"),
        (MapRows, lambda row: [row], "not list.*use flat_map"),
        (MapRows, lambda row: 5, "not int. Name the value"),
        (MapRows, lambda row: {}, "at least one column"),
        (FlatMapRows, lambda row: None, r"For no rows, return \[\]"),
        (FlatMapRows, lambda row: [1], "must give dicts, not int"),
        (FilterRows, lambda row: (yield), "True or False, not yield"),
        (MapBatches, lambda batch: [batch], "must be a dict of arrays.*not list"),
        (AddColumn, lambda frame: [1], "gave 1 values for 40 rows"),
    ],
)
def test_a_result_of_the_wrong_shape_is_explained(kind, fn, message):
    with pytest.raises(ValueError, match=message):
        applied(kind, fn)


@pytest.mark.parametrize("kind", [MapRows, FlatMapRows, FilterRows, MapBatches, AddColumn])
def test_a_function_is_not_called_without_rows_and_cannot_end_them_in_silence(kind):
    assert column(applied(kind, lambda _: 1 / 0, IDS[:0])) == []
    with pytest.raises(RuntimeError, match="StopIteration"):
        applied(kind, lambda _: next(iter([])))


def test_async_calls_overlap_on_one_loop_and_keep_their_order():
    class LastGoesFirst:
        def __init__(self):
            self.third_has_come = asyncio.Event()

        async def __call__(self, row):
            if row["id"] == 2:
                self.third_has_come.set()
            await asyncio.wait_for(self.third_has_come.wait(), 30)
            return row

    async def twice(batch):
        yield batch
        yield batch

    assert column(applied(MapRows, LastGoesFirst)) == list(range(40))
    assert column(applied(MapBatches, twice, IDS[:3], batch_size=2)) == [0, 1, 0, 1, 2, 2]


def test_a_generator_may_yield_one_dict_again_and_is_read_only_as_needed():
    def for_ever(row):
        while True:
            row["id"] += 1
            yield row

    first = next(FlatMapRows(UserFunction.parse(for_ever)).apply([IDS], DataContext()))
    assert column([first]) == list(range(1, first.num_rows + 1))


def test_rows_may_differ_in_their_columns_and_may_change_their_tensors():
    def change(row):
        row["x"][0] = 9
        return row | ({"extra": "yes"} if row["x"][1] else {})

    blocks = applied(MapRows, change, to_block({"x": np.eye(2)}))
    assert np.array(column(blocks, "x")).tolist() == [[9, 0], [9, 1]]
    assert column(blocks, "extra") == [None, "yes"]


def test_a_run_of_nulls_does_not_fix_the_type_of_a_column_that_is_being_converted():
    block = pa.table({"id": [None] * 30 + ["7"]})
    parsed = applied(MapRows, lambda row: {"id": row["id"] and int(row["id"])}, block)
    assert concat(parsed)["id"].to_pylist() == [None] * 30 + [7]


def test_lists_stay_lists_through_a_mask_and_become_tensors_when_padded():
    block = pa.table({"x": [[1], [2, 3]]})
    (masked,) = applied(MapBatches, lambda batch: {"x": batch["x"][[False, True]]}, block)
    assert masked.equals(block[1:])
    (padded,) = applied(MapRows, lambda row: {"x": np.resize(row["x"], 2)}, block)
    assert padded.schema.types == [pa.fixed_shape_tensor(pa.int64(), (2,))]


def test_pickling_a_column_is_warned_of_once(caplog):
    applied(MapRows, lambda row: {"mixed up": row["id"] % 2 or "even"})
    assert caplog.text.count("'mixed up' mixes types") == 1


def test_large_rows_are_made_a_few_at_a_time():
    blocks = applied(MapRows, lambda row: {"image": np.zeros(2**20, np.uint8)})
    assert [block.num_rows for block in blocks] == [16, *[4] * 6]


def test_automatic_batches_are_bounded_in_bytes():
    block = to_block({"x": np.zeros((40, 2**20), np.uint8)})
    sizes = applied(MapBatches, lambda batch: {"id": [len(batch["x"])]}, block, batch_size="auto")
    assert column(sizes) == [16, 16, 8]


@pytest.mark.parametrize(
    ("batch_format", "fn", "expected"),
    [
        ("pandas", lambda frame: frame["id"][::-1] * 2, [0, 2, 4]),
        ("pandas", lambda frame: "same", ["same"] * 3),
        ("numpy", lambda batch: batch["id"] + 1, [1, 2, 3]),
        ("pyarrow", lambda table: table["id"], [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("name", ["id", "new"])
def test_a_column_is_added_or_replaced_from_each_format(batch_format, fn, expected, name):
    (block,) = applied(AddColumn, fn, IDS[:3], column=name, batch_format=batch_format)
    assert block.to_pydict() == {"id": [0, 1, 2], name: expected}


def test_an_async_function_that_exits_does_not_leave_its_caller_waiting():
    async def leave(status):
        if status:
            raise SystemExit(status)
        return "stayed"

    with pytest.raises(SystemExit):
        list(UserFunction.parse(leave).results([3]))
    assert UserFunction.parse(leave)(0) == "stayed"
