"""What the optimiser rewrites, and what it must leave alone. Nothing runs."""

import datetime
from dataclasses import dataclass
from math import nan

import pyarrow as pa
import pytest

from sunglint.data import ActorPoolStrategy, DataContext, Dataset, TaskPoolStrategy
from sunglint.data._plan.compute import Request
from sunglint.data._plan.explanation import explain
from sunglint.data._plan.nodes import Partition, Read, Scan, name_of, walk
from sunglint.data._plan.optimizer import optimize, rewrite
from sunglint.data._plan.pushdown import Bounds, Pushdown
from sunglint.data.expressions import DataType, col, udf

a, b = col("a"), col("b")
same = udf(DataType.int64())(lambda column: column)


@dataclass
class Table:
    name: str = "Read"

    def narrowed(self, pushdown):
        raise AssertionError("Rewriting a plan reads nothing.")


def read():
    return Dataset(Read(Table()), DataContext())


def scan(partitions=4):
    parts = [Partition(list, rows=10)] * partitions
    return Dataset(Scan("Read", parts, TaskPoolStrategy(), Request(), 2), DataContext())


def names(plan):
    return [name_of(node) for node in walk(plan)]


def advice(ds):
    reads = [node for node in walk(rewrite(ds._plan)) if isinstance(node, Read)]
    return [getattr(node.source, "pushdown", Pushdown()) for node in reads]


class Model:
    def __call__(self, batch):
        return batch


def test_a_read_and_its_maps_become_one_operator():
    plan = optimize(scan().map_batches(min).map_batches(max)._plan)
    assert names(plan) == ["Read->MapBatches(min)->MapBatches(max)"]


@pytest.mark.parametrize(
    "different", [{"num_cpus": 2}, {"label_selector": {"zone": "a"}}, {"concurrency": 1}]
)
def test_operators_that_run_differently_are_not_fused(different):
    assert len(walk(optimize(scan().map_batches(min, **different)._plan))) == 2
    assert len(walk(optimize(scan().select_columns("a", **different)._plan))) == 2


def test_nothing_is_fused_into_a_pool():
    plan = optimize(scan().map_batches(Model).map_batches(Model).select_columns("a")._plan)
    assert len(walk(plan)) == 4


def test_a_function_over_one_file_is_left_free_to_use_every_cpu():
    plan = optimize(scan(partitions=1).select_columns("a").map_batches(min)._plan)
    assert names(plan) == ["Read->Select(a)", "MapBatches(min)"]


def test_a_limit_skips_the_partitions_that_it_cannot_reach_unless_a_map_may_drop_rows():
    plan = optimize(rewrite(scan().limit(15).limit(35)._plan))
    assert (plan.rows, len(plan.input.partitions)) == (15, 2)
    assert len(optimize(rewrite(scan().map_batches(min).limit(15)._plan)).input.partitions) == 4


def test_a_limit_goes_ahead_of_what_keeps_rows_and_no_further():
    ds = read().filter(expr=a > 1).limit(9).map(min).select_columns("a").limit(5)
    assert names(rewrite(ds._plan))[1:] == [
        "Filter(col('a') > 1)",
        "Limit(5)",
        "Map(min)",
        "Select(a)",
    ]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda ds: ds, None),
        (lambda ds: ds.select_columns(["a", "b"]).select_columns("a"), "a"),
        (lambda ds: ds.filter(expr=b > 1).limit(3).select_columns("a"), "ab"),
        (lambda ds: ds.with_column("c", a + b).select_columns(["c", "d"]), "abd"),
        (lambda ds: ds.with_column("c", a / b).select_columns("d"), "abd"),
        (lambda ds: ds.rename_columns({"a": "b", "b": "a"}).select_columns("a"), "b"),
        (lambda ds: ds.sort("b").select_columns("a"), "ab"),
        (lambda ds: ds.groupby("a").mean("b"), "ab"),
        (lambda ds: ds.select_columns("a").map(min), "a"),
        (lambda ds: ds.map(min).select_columns("a"), None),
        (lambda ds: ds.filter(any).select_columns("a"), None),
    ],
)
def test_a_read_is_told_which_columns_are_used(build, expected):
    (told,) = advice(build(read()))
    assert told.columns == (expected and frozenset(expected))


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda ds: ds, ["col('a') > 1"]),
        (lambda ds: ds.select_columns("a"), ["col('a') > 1"]),
        (lambda ds: ds.with_column("c", b % 2), ["col('a') > 1"]),
        (lambda ds: ds.rename_columns({"b": "a"}), ["col('b') > 1"]),
        (lambda ds: ds.sort("b"), ["col('a') > 1"]),
        (lambda ds: ds.filter(expr=b & ~b), ["col('b')", "~col('b')", "col('a') > 1"]),
        (lambda ds: ds.with_column("a", a + 1), []),
        (lambda ds: ds.rename_columns({"a": "b"}), []),
        (lambda ds: ds.drop_columns("a"), []),
        (lambda ds: ds.select_columns("b"), []),
        (lambda ds: ds.limit(5), []),
        (lambda ds: ds.map(min), []),
        (lambda ds: ds.filter(any), []),
        (lambda ds: ds.random_sample(0.5, seed=1), []),
        (lambda ds: ds.random_shuffle(seed=1), []),
        (lambda ds: ds.zip(scan()), []),
        (lambda ds: ds.with_column("c", same(b)), []),
        (lambda ds: ds.with_column("c", 1 / b), []),
        (lambda ds: ds.filter(expr=b.cast(DataType.bool())), []),
    ],
)
def test_a_filter_reaches_a_read_only_through_what_cannot_notice(between, expected):
    (told,) = advice(between(read()).filter(expr=a > 1))
    assert list(map(repr, told.conditions)) == expected


def test_a_guard_is_pushed_and_what_it_protects_is_not():
    (told,) = advice(read().filter(expr=b != 0).filter(expr=(a > 1) & (a / b > 1)))
    assert list(map(repr, told.conditions)) == ["col('b') != 0"]


def test_advice_reaches_every_side_of_a_union():
    told = advice(read().union(read()).filter(expr=a > 1).select_columns("b"))
    assert [(each.columns, each.tested) for each in told] == [({"a", "b"}, {"a"})] * 2


def test_a_sort_is_given_only_the_rows_and_columns_that_are_used_however_often_it_is_rewritten():
    plan = rewrite(read().sort("b").filter(expr=a > 1).select_columns("a")._plan)
    assert names(plan)[1:3] == ["Prefilter(col('a') > 1)", "Keep(a, b)"]
    assert names(rewrite(plan)) == names(plan)


def test_a_plan_of_any_depth_is_optimised():
    ds = scan()
    plan, step = ds._plan, ds.with_column("a", a + 1)._plan
    for _ in range(1500):
        plan = type(step)(plan, step.steps, step.compute, step.request)
    assert len(optimize(rewrite(plan)).steps) == 1500


def test_explain_shows_the_plan_before_and_after():
    scored = read().filter(expr=a > 1).select_columns("b")
    ds = scored.union(read()).map_batches(Model, compute=ActorPoolStrategy(size=2), num_cpus=2)
    assert explain(ds._plan, ds.context).split("\n\n")[1].splitlines()[1:] == [
        "  MapBatches(Model)  [ActorPoolStrategy(min_size=2, max_size=2); num_cpus=2]",
        "  Union",
        "    - + Select(b)",
        "      + Filter(col('a') > 1)",
        "      Read  [columns: a, b; skips by: col('a') > 1]",
        "    - Read",
    ]
    ds.context.enable_optimizer = False
    assert "Optimised" not in explain(ds._plan, ds.context)


LOW, MIDDLE, HIGH = Bounds(0, 4, nulls=False), Bounds(5, 5), Bounds(6, 9, nulls=False)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (a > 5, "  h"),
        (a >= 5, " mh"),
        (a < 5, "l  "),
        (a <= 4.5, "l  "),
        (a == 5, " m "),
        (a.is_in([1, 7]), "l h"),
        (a.is_in(range(6, 500)), "  h"),
        (a.is_in([1, None]), "lmh"),
        (a.is_null(), " m "),
        ((a < 2) | (a > 8), "l h"),
        ((a < 2) | (b > 8), "lmh"),
        ((a < 2) & (b > 8), "l  "),
        (a != 5, "lmh"),
        (a > "text", "lmh"),
        (col("unknown") > 5, "lmh"),
    ],
)
def test_bounds_rule_out_the_parts_where_no_row_can_pass(condition, expected):
    schema = pa.schema({"a": pa.int64(), "b": pa.int64()})
    parts = [{"a": LOW}, {"a": MIDDLE}, {"a": HIGH}, {}]
    kept = Pushdown(conditions=(condition,)).may_match(schema, parts)
    assert kept == [letter != " " for letter in expected] + [True]


@pytest.mark.parametrize("condition", [a != 1, ~(a <= 1), a.is_nan(), a.is_in([nan])])
def test_a_nan_may_hide_between_any_bounds(condition):
    parts = [{"a": Bounds(1.0, 1.0, nulls=False)}]
    assert Pushdown(conditions=(condition,)).may_match(pa.schema({"a": "double"}), parts) == [True]


def test_any_condition_is_tried_on_a_partitions_value():
    parts = [{"a": Bounds.exactly(value)} for value in ("2024-01", "2023-12", None)]
    parts.append({"a": Bounds("2023", "2025")})
    pushdown = Pushdown(conditions=(a.str.starts_with("2024"),))
    assert pushdown.may_match(pa.schema({"a": "string"}), parts) == [True, False, False, True]


def test_bounds_are_compared_in_the_columns_own_type():
    days = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    pushdown = Pushdown(conditions=(a > datetime.datetime(2024, 1, 2, 12),))
    parts = [{"a": Bounds(days[0], high)} for high in days[1:]]
    assert pushdown.may_match(pa.schema({"a": pa.date32()}), parts) == [False, True]
