"""Keys, their order and their hashes, on tables in this process."""

import datetime
import decimal
import math
import random

import numpy as np
import pyarrow as pa
import pytest

from sunglint.data._exchange.keys import group_codes, hash_rows
from sunglint.data._exchange.ordering import SortKey, argsort, equality_codes, sort_indices
from sunglint.data._exchange.partitioning import choose_cuts
from sunglint.data._exchange.scatter import Layout

MB = 2**20
DAY = datetime.datetime(1969, 12, 31)
VALUES = {
    pa.int8(): [-128, -1, 0, 127],
    pa.int64(): [-(2**63), -1, 0, 1, 2**53, 2**53 + 1, 2**63 - 1],
    pa.uint64(): [0, 1, 2**63, 2**64 - 2, 2**64 - 1],
    pa.float64(): [-math.inf, -1.0, -0.0, 0.0, 5e-324, 1.0, 1 + 2**-52, math.inf, math.nan],
    pa.float32(): [-1.5, -0.0, 0.0, 2.0, math.nan, -math.nan],
    pa.bool_(): [False, True],
    pa.string(): ["", "a", "a\0", "ab", "ba", "Z", "é"],
    pa.string_view(): ["", "a", "a much longer value than twelve bytes"],
    pa.binary(): [b"", b"\0", b"\xff"],
    pa.dictionary(pa.int8(), pa.string()): ["z", "a", "m"],
    pa.timestamp("us"): [DAY, DAY + datetime.timedelta(2)],
    pa.date32(): [DAY.date(), datetime.date(2020, 1, 1)],
    pa.decimal128(5, 2): [decimal.Decimal("-1.50"), decimal.Decimal("0.25")],
    pa.null(): [None],
}


def drawn(chance, kind, rows):
    pool = VALUES[kind] + [None] * chance.randrange(2)
    return pa.array([chance.choice(pool) for _ in range(rows + 2)], kind).slice(2)


def identity(value):
    return "nan" if value != value else value


def python_order(table, order):
    rows = list(range(table.num_rows))
    for column, descending in reversed(order):
        values = table[column].to_pylist()
        plain = [row for row in rows if values[row] is not None and values[row] == values[row]]
        nans = [row for row in rows if values[row] != values[row]]
        nulls = [row for row in rows if values[row] is None]
        rows = sorted(plain, key=values.__getitem__, reverse=descending) + nans + nulls
    return rows


@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_rows_sort_stably_with_nan_and_then_null_last_in_either_direction(kind):
    chance = random.Random(str(kind))
    for rows in (0, 1, 2, 3, *[60] * 8):
        kinds = [kind, *chance.sample(list(VALUES), chance.randrange(3))]
        table = pa.table({f"k{i}": drawn(chance, each, rows) for i, each in enumerate(kinds)})
        order = [SortKey(name, chance.random() < 0.5) for name in table.column_names]
        assert sort_indices(table, order).tolist() == python_order(table, order)


def test_numbers_that_differ_only_in_their_lowest_bits_are_told_apart():
    chance = np.random.default_rng(0)
    ranks = chance.integers(0, 4, 5000, np.uint64) << np.uint64(62)
    ranks |= chance.integers(0, 100, 5000, np.uint64)
    assert argsort(ranks).tolist() == np.argsort(ranks, kind="stable").tolist()


@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_rows_share_a_hash_and_a_group_exactly_when_their_keys_are_equal(kind):
    chance = random.Random(str(kind))
    columns = [drawn(chance, kind, 200), drawn(chance, pa.string(), 200)]
    keys = list(zip(*(map(identity, column.to_pylist()) for column in columns), strict=True))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    codes, count = group_codes(columns)
    assert (codes.tolist(), count) == ([numbers[key] for key in keys], len(numbers))
    codes, count = equality_codes(columns)
    assert len(set(codes)) == len(set(zip(codes, keys, strict=True))) == count == len(numbers)
    hashes = hash_rows(columns).tolist()
    assert len(set(hashes)) == len(set(zip(hashes, keys, strict=True))) == count


def test_text_hashes_alike_in_any_block_and_process():
    words = ["x" * 700_000, "", "needle", "y" * 900_000, "z" * 2_000_000, "needle"]
    hashes = hash_rows([pa.array(words)]).tolist()
    assert hashes == [int(hash_rows([pa.array([word])])[0]) for word in words]
    assert hashes[2] == 6876975345812484862  # What another process gave.


def test_a_key_that_fills_a_partition_gets_one_to_itself():
    keys = pa.table({"k": [*range(100), *[40] * 300]})
    router, alone = choose_cuts(keys, [SortKey("k")], 8)
    indices, ends = router.arrange(keys)
    parts = np.split(keys["k"].to_numpy()[indices], ends[:-1])
    assert [parts[index].tolist() for index in alone] == [[40] * 301]
    assert max(len(part) for index, part in enumerate(parts) if index not in alone) <= 50


@pytest.mark.parametrize("sliced", [True, False])
def test_the_parts_of_a_round_grow_no_faster_than_the_rows(sliced):
    layout = Layout(32 * MB, 32 * MB, sliced)
    for partitions in (2, 100, 1_000, 100_000):
        fan_out, run_bytes = layout.round(partitions)
        assert 2 <= fan_out <= partitions
        assert run_bytes // fan_out >= (MB // 8 if sliced else MB)
