"""What each aggregate computes, however its rows are cut into blocks. No session is needed."""

import datetime as dt
import itertools
import math
import statistics
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from sunglint.data._aggregation.arguments import aggregation
from sunglint.data._blocks.batches import to_block, to_rows
from sunglint.data.aggregate import (
    AbsMax,
    AggregateFn,
    AggregateFnV2,
    AsList,
    Count,
    CountDistinct,
    Max,
    Mean,
    Min,
    Quantile,
    Std,
    Sum,
    Unique,
    ValueCounter,
)
from sunglint.data.block import BlockAccessor

NAN = float("nan")


def grouped(keys, aggs, *blocks):
    plan = aggregation(tuple(keys), aggs)
    (result,) = plan.finish(*(plan.partial(pa.table(block)) for block in blocks))
    return result


def whole(agg, *columns):
    """The result over the column x, which is checked against that of a group among others."""
    plan = aggregation((), [agg])
    (value,) = plan.values(plan.partial(pa.table({"x": column})) for column in columns)
    twice = [
        {"k": pa.array([key] * len(column), pa.int8()), "x": column}
        for column in columns
        for key in (1, 2)
    ]
    paired = [pa.concat_tables(map(pa.table, twice[at : at + 2])) for at in range(0, len(twice), 2)]
    for result in grouped("k", [agg], *paired)[agg.name].to_pylist():
        assert result == value or repr(result) == repr(value)
    return value


def spelled(table):
    """NaN equals NaN, and -0.0 differs from 0.0."""
    return repr([tuple(row.values()) for row in table.to_pylist()])


def test_nan_null_and_zero_are_one_key_each_in_key_order():
    other_nan = np.array([0xFFF8000000000001], np.uint64).view(np.float64)[0]
    blocks = {"k": [None, -0.0, NAN]}, {"k": [0.0, other_nan, None]}, {"k": [-1.0]}
    assert spelled(grouped("k", [Count()], *blocks)) == "[(-1.0, 1), (0.0, 2), (nan, 2), (None, 2)]"


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        (pa.array([1, 2], pa.int8()), [2, 300], {1: 1, 2: 2, 300: 1}),
        ([1, 2], [2.0, 2.5], {1: 1, 2: 2, 2.5: 1}),
        ([None], ["a"], {"a": 1, None: 1}),
        (pa.array(["b", "a"]).dictionary_encode(), ["b"], {"a": 1, "b": 2}),
        (pa.array([127, -128] * 99, pa.int8()), [-(2**63)], {-(2**63): 1, -128: 99, 127: 99}),
    ],
)
def test_keys_whose_types_differ_between_blocks_meet(first, second, counts):
    result = grouped("k", [Count()], {"k": first}, {"k": second})
    assert result.to_pydict() == {"k": list(counts), "count()": list(counts.values())}


def test_keys_that_cannot_meet_are_refused_by_name():
    with pytest.raises(ValueError, match=r"'k'.*int64 and string"):
        grouped("k", [Count()], {"k": [1]}, {"k": ["1"]})
    with pytest.raises(ValueError, match=r"'k' is list.*cannot be a key"):
        grouped("k", [Count()], {"k": [[1]]})


@pytest.mark.parametrize(
    "columns",
    [
        ([2**53, 1], [1, 1]),
        ([2**63 - 1] * 3, [2**63 - 1]),
        ([-(2**63)] * 2, [-1]),
        ([2**63 - 1] * 2, [-(2**63)] * 2),
        (pa.array([2**64 - 1] * 2, pa.uint64()), [-5]),
        (pa.array([127] * 3, pa.int8()), [True, False]),
    ],
)
def test_integer_sums_are_exact(columns):
    total = whole(Sum("x"), *columns)
    assert type(total) is int
    assert total == sum(sum(pa.array(column).to_pylist()) for column in columns)


def test_sums_stay_int64_until_one_overflows():
    fitting = grouped("k", [Sum("x")], {"k": [1, 1], "x": [2**63 - 2, 1]})
    overflowing = grouped("k", [Sum("x")], {"k": [1, 1], "x": [2**63 - 1, 1]})
    assert fitting["sum(x)"].type == pa.int64()
    assert overflowing["sum(x)"].type == pa.decimal128(38, 0)


def test_numbers_of_different_types_add_up():
    assert whole(Sum("x"), [1, 2], [None], [0.5]) == 3.5
    assert whole(Mean("x"), [2**63 - 1] * 2, [2**63 - 1]) == 2.0**63
    prices = [Decimal("9.99")] * 200, [Decimal("0.001"), None]
    assert whole(Sum("x"), *prices) == Decimal("1998.001")
    assert whole(Sum("x"), *prices, [2]) == Decimal("2000.001")
    assert whole(Mean("x"), [Decimal("1.5")], [Decimal("2.50")]) == 2.0


def test_a_deviation_is_accurate_for_large_values_that_vary_little():
    values = (1e12 + np.random.default_rng(0).random(300) / 100).tolist()
    found = whole(Std("x"), values[:7], [None], values[7:200], values[200:])
    assert found == pytest.approx(statistics.stdev(values), rel=1e-12)
    assert whole(Std("x"), [0.1] * 7, [0.1] * 3) == 0
    assert whole(Std("x", ddof=0), [4]) == 0
    assert math.isnan(whole(Std("x"), [4]))


@pytest.mark.parametrize(
    "ordered",
    [
        [False, False, True],
        ["", "a", "é"],
        [b"\x00", b"a", b"\xff"],
        [Decimal("-1.5"), Decimal("2.5"), Decimal("10.5")],
        [dt.datetime(year, 1, 1, tzinfo=dt.timezone.utc) for year in (1960, 2000, 2030)],
        [dt.date(year, 1, 1) for year in (1960, 2000, 2030)],
        [dt.timedelta(days) for days in (-1, 0, 1)],
        [2**53 + 1, 2**53 + 3, 2**63 - 1],
        [-math.inf, 0.0, math.inf],
    ],
)
def test_extremes_keep_their_type(ordered):
    low, middle, high = ordered
    columns = [middle, None, high], [None], [low, middle]
    found = [whole(agg("x"), *columns) for agg in (Min, Max)]
    assert [(value, type(value)) for value in found] == [(low, type(low)), (high, type(high))]


def test_the_lowest_integer_has_a_magnitude():
    assert whole(AbsMax("x"), [3], [-(2**63)]) == 2**63
    assert whole(AbsMax("x"), pa.array([5, -128], pa.int8())) == 128


@pytest.mark.parametrize("agg", [Sum, Min, Max, Mean, Std, AbsMax, Quantile])
@pytest.mark.parametrize("absent", [None, NAN])
def test_null_and_nan_are_skipped_or_else_spoil_the_result(agg, absent):
    columns = [1.0, absent], [absent], [-4.0]
    assert whole(agg("x"), *columns) == whole(agg("x"), [1.0, -4.0]) is not None
    assert whole(agg("x", ignore_nulls=False), *columns) is None
    assert whole(agg("x"), [absent]) is None


def test_values_are_listed_and_counted_in_order_of_appearance():
    columns = ["b", None, "a"], [None], ["b", "c"]
    assert whole(AsList("x"), *columns) == ["b", None, "a", None, "b", "c"]
    assert whole(AsList("x", ignore_nulls=True), *columns) == ["b", "a", "b", "c"]
    assert whole(Unique("x"), *columns) == ["b", None, "a", "c"]
    assert whole(CountDistinct("x"), *columns) == 3
    assert whole(CountDistinct("x", ignore_nulls=False), [NAN, 0.0], [NAN, -0.0, None]) == 3
    assert whole(Count("x"), *columns) == 6
    assert whole(Count("x", ignore_nulls=True), *columns) == 4
    tally = {"values": ["b", None, "a", "c"], "counts": [2, 2, 1, 1]}
    assert whole(ValueCounter("x"), *columns) == tally


def test_lists_are_distinct_whole_or_by_item():
    columns = [[1, 2], [1, 2], None], [[2, 1], [1, 2], []]
    assert whole(Unique("x"), *columns) == [[1, 2], None, [2, 1], []]
    assert whole(Unique("x", encode_lists=True), *columns) == [1, 2, None]


@pytest.mark.parametrize(
    ("a", "b"),
    [(np.eye(2), np.ones((2, 2))), (np.eye(2), np.ones((1, 3))), (1j, 2j)],
    ids=["one shape", "ragged", "objects"],
)
def test_tensors_and_objects_are_listed_as_they_were_given(a, b):
    blocks = [to_block({"k": [1] * len(values), "x": values}) for values in ([a, a], [b])]
    (row,) = to_rows(grouped("k", [AsList("x"), Unique("x"), ValueCounter("x")], *blocks))
    assert repr(list(row.values())) == repr(
        [1, [a, a, b], [a, b], {"values": [a, b], "counts": [2, 1]}]
    )


def test_vectors_of_any_length_are_listed_as_lists():
    columns = [to_block({"x": rows})["x"] for rows in ([np.arange(2)], [np.arange(3), None])]
    assert whole(AsList("x"), *columns) == [[0, 1], [0, 1, 2], None]
    assert whole(Unique("x", encode_lists=True), *columns) == [0, 1, 2, None]


@pytest.mark.parametrize("blocks", [[], [pa.table({"x": pa.nulls(0, pa.int64())})]])
def test_without_keys_no_rows_are_still_one_group(blocks):
    expected = dict.fromkeys(agg("x") for agg in (Sum, Min, Mean, Std, AbsMax, Quantile, Range))
    expected |= {Count(): 0, CountDistinct("x"): 0, AsList("x"): [], Unique("x"): []}
    expected[AggregateFn(lambda key: 7, max, "start", accumulate_row=max)] = 7
    plan = aggregation((), list(expected))
    assert plan.values(map(plan.partial, blocks)) == list(expected.values())


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_in_random_blocks_agree_with_plain_python(seed):
    random = np.random.default_rng(seed)
    rows = int(random.integers(1, 200))

    def column(values):
        return pa.array(values, mask=random.random(rows) < random.choice([0, 0.2, 0.9]))

    table = pa.table(
        {
            "a": column(random.integers(-5, 5, rows) * random.choice([1, 3, 10**12])),
            "b": column(random.choice(["p", "q"], rows)),
            "x": column(random.integers(-9, 9, rows) * random.choice([1, 0.37]).item()),
        }
    )
    keys = ["a", "b"][: seed % 3]
    references = {
        Count("x", ignore_nulls=True): len,
        CountDistinct("x"): lambda values: len(set(values)),
        Sum("x"): sum,
        Min("x"): min,
        Max("x"): max,
        AbsMax("x"): lambda values: max(map(abs, values)),
        Mean("x"): statistics.mean,
        Std("x", ddof=0): statistics.pstdev,
        Quantile("x", q=0.3): lambda values: np.quantile(values, 0.3),
    }
    groups = {}
    for row in table.to_pylist():
        values = groups.setdefault(tuple(row[key] for key in keys), [])
        values += [] if row["x"] is None else [row["x"]]

    plan = aggregation(tuple(keys), list(references))
    cuts = [0, *sorted(random.integers(0, rows + 1, 6)), rows]
    partials = (plan.partial(table[start:stop]) for start, stop in itertools.pairwise(cuts))
    (result,) = plan.finish(*plan.condense(partials, random.choice([1, 2000, 10**9])))
    in_order = sorted(groups, key=lambda key: [(part is None, part) for part in key])
    for key, row in zip(in_order, result.to_pylist(), strict=True):
        expected = [fn(groups[key]) for fn in references.values()] if groups[key] else [0, 0]
        expected += [None] * (len(references) - len(expected))
        assert tuple(row.values())[: len(keys)] == key
        assert list(row.values())[len(keys) :] == pytest.approx(expected, abs=1e-9)


def test_partials_that_do_not_shrink_are_let_go_as_they_come():
    plan, made = aggregation(("k",), [Count()]), []

    def partials():
        for start in range(0, 10_000, 100):
            made.append(start)
            yield plan.partial(pa.table({"k": np.arange(start, start + 100)}))

    assert next(plan.condense(partials(), most_bytes=8000)).nbytes <= 8000
    assert len(made) <= 5


def test_no_rows_give_the_columns_and_types_that_some_rows_would():
    aggs = [agg("x") for agg in (Sum, Min, Mean, Std, Quantile, AsList, Unique, CountDistinct)]
    table = pa.table({"k": ["a"], "x": [1]})
    assert grouped("k", aggs, table[:0]).schema == grouped("k", aggs, table).schema


def test_a_name_that_is_taken_gets_a_number():
    aggs = [Sum("x"), Sum("x"), Max("x", alias_name="k")]
    names = grouped("k", aggs, {"k": [1], "x": [1]}).column_names
    assert names == ["k", "sum(x)", "sum(x)_2", "k_2"]


class Range(AggregateFnV2):
    def __init__(self, on, ignore_nulls=True):
        super().__init__(f"range({on})", list, on=on, ignore_nulls=ignore_nulls)

    def aggregate_block(self, block):
        rows, on = BlockAccessor.for_block(block), self.get_target_column()
        least = rows.min(on, self._ignore_nulls)
        return None if least is None else (least, rows.max(on, self._ignore_nulls))

    def combine(self, current, new):
        return min(current[0], new[0]), max(current[1], new[1])

    def finalize(self, accumulator):
        return accumulator[1] - accumulator[0]


def test_a_users_class_never_sees_a_null_accumulator():
    assert whole(Range("x"), [3, 4], pa.nulls(1, pa.int64()), [10]) == 7
    assert whole(Range("x", ignore_nulls=False), [3, 4], [None, 1], [10]) is None


def test_a_users_functions_get_the_key_and_the_rows_in_order():
    agg = AggregateFn(
        init=lambda key: [key],
        accumulate_row=lambda seen, row: [*seen, row["x"]],
        merge=lambda earlier, later: earlier + later[1:],
        finalize="".join,
        name="joined",
    )
    blocks = {"k": ["B", "A", "B"], "x": ["1", "2", "3"]}, {"k": ["B"], "x": ["4"]}
    assert grouped("k", [agg], *blocks)["joined"].to_pylist() == ["A2", "B134"]


def test_an_override_of_a_built_in_is_honoured():
    class Doubled(Sum):
        def finalize(self, accumulator):
            return 2 * super().finalize(accumulator)

    assert whole(Doubled("x"), [1, 2], [3]) == 12


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: whole(Sum("x"), ["a"]), ValueError, r"sum\(x\) needs numbers.*'x' is string"),
        (lambda: whole(Min("x"), [[1]]), ValueError, r"min\(x\) needs.*is list"),
        (lambda: whole(Sum("xx"), [1]), ValueError, "no column 'xx'.*'x'"),
        (Sum, ValueError, "sum needs the name of one column"),
        (lambda: Quantile("x", q=50), ValueError, "between 0 and 1"),
        (lambda: Unique("x", encode_lists="HASH"), ValueError, "encode_lists"),
        (lambda: aggregation((), [[Sum("x")]]), TypeError, "each as an argument of its own"),
        (lambda: AggregateFn(list, max, "name"), ValueError, "exactly one of"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
