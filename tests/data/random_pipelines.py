"""Builds a random pipeline twice over: as calls on a dataset, and as tables in DuckDB."""

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sunglint import data
from sunglint.data.aggregate import Count, Max, Min, Sum
from sunglint.data.expressions import DataType, Expr, col, lit

NAMES = "abcdefgh"
VALUES = {
    int: [-3, -2, -1, 0, 1, 2, 3, 7],
    float: [-1.5, -0.0, 0.0, 0.25, 1.0, 2.5, math.nan],
    str: ["", "a", "ab", "B", "ba", "é"],
    bool: [True, False],
}
ARROW = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}
SQL = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR", bool: "BOOLEAN"}
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
JOINS = {
    "inner": "l JOIN r",
    "left_outer": "l LEFT JOIN r",
    "right_outer": "l RIGHT JOIN r",
    "full_outer": "l FULL JOIN r",
    "left_semi": "l SEMI JOIN r",
    "left_anti": "l ANTI JOIN r",
    "right_semi": "r SEMI JOIN l",
    "right_anti": "r ANTI JOIN l",
}


class Term(NamedTuple):
    expr: Expr
    sql: str
    zero_divisors: tuple[str, ...] = ()
    """SQL that is true of a row on which the expression must raise."""


@dataclass(frozen=True)
class Pipeline:
    build: Callable
    """Makes the dataset afresh, under the current context."""
    table: str
    """In DuckDB, with the rows' order in `_n`."""
    columns: dict[str, type]
    story: tuple[str, ...]
    ordered: bool = True
    """Whether DuckDB knows the order of its rows."""
    repeatable: bool = True
    """Whether that order, known or not, is promised to be the same in every run."""
    fails: bool = False
    changed: tuple[str, ...] = ()
    """The columns to which the last call gave new values."""


def constant(value, kind):
    return f"CAST({'NULL' if value is None else repr(str(value))} AS {SQL[kind]})"


def combined(function, template, *terms):
    expr = function(*(term.expr for term in terms))
    sql = template.format(*(term.sql for term in terms))
    return Term(expr, f"({sql})", sum((term.zero_divisors for term in terms), ()))


@functools.cache
def database():
    return duckdb.connect(config={"threads": 1})


class Generator:
    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.folder = folder
        self.db = database().cursor()
        self.numbers = itertools.count()

    def pipeline(self):
        pipeline = self.source()
        moves = [self.filter, self.with_column, self.rename, self.sort, self.limit, self.join] * 2
        moves += [self.select, self.drop, self.guarded_division, self.map, self.union]
        moves += [self.filter_rows, self.group, self.repartition, self.shuffle]
        for _ in range(self.random.randint(1, 4)):
            pipeline = self.random.choice(moves)(pipeline)
            if self.random.random() < 0.6:
                pipeline = self.pushable_filter(pipeline)
        return self.select(pipeline) if self.random.random() < 0.6 else pipeline

    def expected(self, pipeline):
        query = f"SELECT {', '.join(pipeline.columns)} FROM {pipeline.table} ORDER BY _n"
        return self.db.execute(query).fetchall()

    # Tables

    def source(self, columns=None):
        names = self.random.sample(NAMES, self.random.randint(3, 5))
        columns = columns or dict(zip(names, [int, float, str, int, bool], strict=False))
        sizes = self.random.choices([0, 1, 3, 8, 15], k=self.random.randint(2, 5))
        blocks = [self.block(columns, rows) for rows in sizes]
        whole, table = pa.concat_tables(blocks), f"t{next(self.numbers)}"
        self.db.register("given", whole.append_column("_n", pa.array(range(len(whole)), "int64")))
        self.db.execute(f"CREATE TEMP TABLE {table} AS FROM given")
        if self.random.random() < 0.4:
            return Pipeline(lambda: data.from_arrow(blocks), table, columns, (f"memory {sizes}",))
        (folder := self.folder / table).mkdir(parents=True)
        for number, block in enumerate(blocks):
            pq.write_table(block, folder / f"{number}.parquet", row_group_size=3)
        return Pipeline(lambda: data.read_parquet(folder), table, columns, (f"{folder} {sizes}",))

    def block(self, columns, rows):
        # Few values in each, so that statistics can rule a block out.
        pools = {
            name: self.random.sample([*VALUES[kind], None], self.random.randint(1, 3))
            for name, kind in columns.items()
        }
        schema = pa.schema((name, ARROW[kind]) for name, kind in columns.items())
        return pa.table({n: self.random.choices(pool, k=rows) for n, pool in pools.items()}, schema)

    def then(self, before, story, call, query, **changes):
        table = f"t{next(self.numbers)}"
        self.db.execute(f"CREATE TEMP TABLE {table} AS {query.replace('@', before.table)}")
        changes.setdefault("changed", ())
        build = lambda: call(before.build())  # noqa: E731
        return replace(before, build=build, table=table, story=(*before.story, story), **changes)

    # Expressions

    def literal(self, kind):
        value = self.random.choice(VALUES[kind])
        return Term(lit(value), constant(value, kind))

    def column(self, columns, kind):
        names = [name for name in columns if columns[name] is kind]
        if not names:
            return self.literal(kind)
        name = self.random.choice(names)
        return Term(col(name), name)

    def term(self, columns, kind, depth):
        if kind is bool:
            return self.condition(columns, depth)
        if not depth or self.random.random() < 0.5:
            return self.column(columns, kind)
        left, right = (self.term(columns, kind, depth - 1) for _ in range(2))
        if kind is str:
            choices = [(operator.add, "{} || {}"), (lambda a, b: a.str.lower(), "lower({})")]
            function, template = self.random.choice(choices)
            return combined(function, template, left, self.column(columns, str))
        match self.random.randrange(5):
            case 0:
                return combined(operator.add, "{} + {}", left, right)
            case 1:
                return combined(operator.sub, "{} - {}", self.literal(kind), right)
            case 2:
                return combined(operator.mul, "{} * {}", left, self.literal(int))
            case 3:
                return combined(Expr.abs, "abs({})", left)
        if kind is float:
            whole = self.term(columns, int, depth - 1)
            return combined(lambda a: a.cast(DataType.float64()), "CAST({} AS DOUBLE)", whole)
        return self.division(
            left, self.random.choice([right, self.literal(int), Term(lit(2), "2")])
        )

    def division(self, left, right):
        choices = [(operator.truediv, "//"), (operator.floordiv, "//"), (operator.mod, "%")]
        function, symbol = self.random.choice(choices)
        term = combined(function, f"{{}} {symbol} nullif({{}}, 0)", left, right)
        zero = f"({left.sql} IS NOT NULL AND {right.sql} = 0)"
        return term._replace(zero_divisors=(*term.zero_divisors, zero))

    def condition(self, columns, depth):
        if depth and self.random.random() < 0.4:
            left, right = (self.condition(columns, depth - 1) for _ in range(2))
            if self.random.random() < 0.25:
                return combined(operator.invert, "NOT {}", left)
            choices = [(operator.and_, "{} AND {}"), (operator.or_, "{} OR {}")]
            return combined(*self.random.choice(choices), left, right)
        kind = self.random.choice(list(columns.values()))
        if kind is bool:
            return self.column(columns, bool)
        left = self.term(columns, kind, min(depth, 1))
        match self.random.randrange(6):
            case 0:
                return combined(Expr.is_null, "{} IS NULL", left)
            case 1:
                return combined(Expr.is_not_null, "{} IS NOT NULL", left)
            case 2:
                values = self.random.sample([*VALUES[kind], None], 2)
                tests = " OR ".join(
                    f"{{0}} IS NOT DISTINCT FROM {constant(v, kind)}" for v in values
                )
                if self.random.random() < 0.5:
                    return combined(lambda a: a.is_in(values), tests, left)
                return combined(lambda a: a.not_in(values), f"NOT ({tests})", left)
        right = self.literal(kind) if self.random.random() < 0.8 else self.column(columns, kind)
        symbol = self.random.choice(list(COMPARISONS))
        template = f"{{0}} {symbol} {{1}}"
        if kind is float:  # In DuckDB, NaN equals itself and exceeds all else.
            either = "isnan({0} + {1})"
            template = f"CASE WHEN {either} THEN {symbol == '!='} ELSE {template} END"
        return combined(COMPARISONS[symbol], template, *self.random.sample([left, right], 2))

    def raises(self, before, term):
        query = f"SELECT 1 FROM {before.table} WHERE {' OR '.join(['false', *term.zero_divisors])}"
        return before.fails or bool(self.db.execute(query).fetchall())

    # Operators

    def filter(self, before, term=None):
        term = term or self.condition(before.columns, 2)
        return self.then(
            before,
            f"filter {term.expr!r}",
            lambda ds: ds.filter(expr=term.expr),
            f"SELECT * FROM @ WHERE {term.sql}",
            fails=self.raises(before, term),
        )

    def pushable_filter(self, before):
        """A plain test that divides the rows, if one is found: it shows up a bad rewrite."""
        for _ in range(8):
            names = self.random.choice([before.changed or before.columns] * 2 + [before.columns])
            term = self.condition({name: before.columns[name] for name in names}, 0)
            query = f"SELECT count(DISTINCT coalesce({term.sql}, false)) FROM {before.table}"
            if self.db.execute(query).fetchone() == (2,):
                break
        return self.filter(before, term)

    def assigning(self, before, story, call, name, sql, kind, **changes):
        columns = before.columns | {name: kind}
        items = [f"CAST({sql} AS {SQL[kind]}) AS {n}" if n == name else n for n in columns]
        query = f"SELECT {', '.join(items)}, _n FROM @"
        return self.then(before, story, call, query, columns=columns, changed=(name,), **changes)

    def with_column(self, before, term=None):
        name = self.random.choice(self.random.choice([NAMES, list(before.columns)]))
        kind = int if term else before.columns.get(name) or self.random.choice(list(VALUES))
        term = term or self.term(before.columns, kind, 2)
        return self.assigning(
            before,
            f"with_column {name} = {term.expr!r}",
            lambda ds: ds.with_column(name, term.expr),
            *(name, term.sql, kind),
            fails=self.raises(before, term),
        )

    def guarded_division(self, before):
        dividend, divisor = (self.column(before.columns, int) for _ in range(2))
        guarded = self.filter(before, combined(lambda a: a != 0, "{} != 0", divisor))
        quotient = self.division(dividend, divisor)
        if self.random.random() < 0.5:
            return self.with_column(guarded, quotient)
        return self.filter(guarded, combined(lambda a: a >= 0, "{} >= 0", quotient))

    def some(self, before, most=8):
        count = self.random.randint(1, min(most, len(before.columns)))
        return self.random.sample(list(before.columns), count)

    def projecting(self, before, story, call, origins):
        items = ", ".join(f"{old} AS {new}" for new, old in origins.items())
        columns = {new: before.columns[old] for new, old in origins.items()}
        moved = tuple(new for new, old in origins.items() if new != old)
        query = f"SELECT {items}, _n FROM @"
        return self.then(before, story, call, query, columns=columns, changed=moved)

    def select(self, before):
        names = self.some(before)
        call = operator.methodcaller("select_columns", names)
        return self.projecting(before, f"select {names}", call, {name: name for name in names})

    def drop(self, before):
        names = self.some(before)[1:]
        kept = {name: name for name in before.columns if name not in names}
        call = operator.methodcaller("drop_columns", names)
        return self.projecting(before, f"drop {names}", call, kept)

    def rename(self, before):
        old = self.some(before, 3)
        free = [*old, *(name for name in NAMES if name not in before.columns)]
        names = dict(zip(old, self.random.sample(free, len(old)), strict=True))
        origins = {names.get(name, name): name for name in before.columns}
        call = operator.methodcaller("rename_columns", names)
        return self.projecting(before, f"rename {names}", call, origins)

    def limit(self, before):
        if before.fails:
            return before  # Whether the failing row is reached would be a race.
        before = before if before.ordered else self.sort(before, list(before.columns))
        rows = self.random.choice([0, 1, 4, 4, 9, 9])
        query = f"SELECT * FROM @ ORDER BY _n LIMIT {rows}"
        return self.then(before, f"limit {rows}", lambda ds: ds.limit(rows), query)

    def map(self, before):
        name, read = self.random.choice(NAMES), self.some(before)[0]

        def of_row(row):
            return row | {name: row[read] is None}

        def of_batch(batch):
            columns = dict(zip(batch.column_names, batch.columns, strict=True))
            return pa.table(columns | {name: pc.is_null(batch[read])})

        calls = {
            "map": lambda ds: ds.map(of_row),
            "map_batches": lambda ds: ds.map_batches(of_batch, batch_format="pyarrow"),
        }
        method = self.random.choice(list(calls))
        story = f"{method} {name} = {read} is None"
        return self.assigning(before, story, calls[method], name, f"{read} IS NULL", bool)

    def filter_rows(self, before):
        name = self.some(before)[0]
        call = operator.methodcaller("filter", lambda row: row[name] is not None)
        query = f"SELECT * FROM @ WHERE {name} IS NOT NULL"
        return self.then(before, f"filter(fn) {name} is not None", call, query)

    def union(self, before):
        other = self.source(before.columns)
        other = self.random.choice([other, self.filter(other), before])
        both = (
            f"SELECT *, 0 AS _side FROM @ UNION ALL BY NAME SELECT *, 1 AS _side FROM {other.table}"
        )
        place = "row_number() OVER (ORDER BY _side, _n)"
        return self.then(
            before,
            f"union {other.story}",
            lambda ds: ds.union(other.build()),
            f"SELECT * EXCLUDE (_side, _n), {place} AS _n FROM ({both})",
            fails=before.fails or other.fails,
        )

    def sort(self, before, keys=None):
        keys = keys or self.some(before, 2)
        descending = [self.random.random() < 0.5 for _ in keys]
        order = []
        for key, down in zip(keys, descending, strict=True):
            nan = [f"isnan({key})"] if before.columns[key] is float else []
            order += [f"{key} IS NULL", *nan, f"{key} DESC" if down else key]
        return self.then(
            before,
            f"sort {keys} {descending}",
            lambda ds: ds.sort(keys, descending),
            f"SELECT * REPLACE (row_number() OVER (ORDER BY {', '.join(order)}, _n) AS _n) FROM @",
            ordered=before.ordered or len(keys) == len(before.columns),
        )

    def group(self, before):
        keys = self.some(before, 2)
        whole = [name for name, kind in before.columns.items() if kind is int]
        if not (free := [name for name in NAMES if name not in keys]):
            return before
        name, (aggregate, sql) = self.random.choice(free), (Count, "count")
        on = self.random.choice([None, *whole])
        if on:
            aggregate, sql = self.random.choice([(Sum, "sum"), (Min, "min"), (Max, "max")])
        items = f"{', '.join(keys)}, CAST({sql}(t.{on or '_n'}) AS BIGINT) AS {name}, 0 AS _n"
        return self.then(
            before,
            f"group {keys} {name} = {sql}({on})",
            lambda ds: ds.groupby(keys).aggregate(aggregate(on, alias_name=name)),
            f"SELECT {items} FROM @ t GROUP BY {', '.join(f't.{key}' for key in keys)}",
            columns={key: before.columns[key] for key in keys} | {name: int},
            ordered=False,
        )

    def join(self, before):
        key, kind = self.some(before)[0], self.random.choice(list(JOINS))
        names = [name for name in self.random.sample(NAMES, 2) if name != key]
        extra = {name: self.random.choice(list(VALUES)) for name in names}
        other = self.source({key: before.columns[key]} | extra)
        shared, mark = extra.keys() & before.columns.keys(), f"_{next(self.numbers)}"
        suffixes = self.random.choice([(mark, None), (None, mark)]) if shared else (None, None)
        left, right = (
            {
                name + (suffix or "") * (name in shared): (f"{side}.{name}", of)
                for name, of in each.columns.items()
            }
            for side, each, suffix in zip("lr", (before, other), suffixes, strict=True)
        )
        if kind.endswith(("semi", "anti")):
            side = before if kind.startswith("left") else other
            output = {name: (name, of) for name, of in side.columns.items()}
        else:
            if kind == "right_outer":
                del left[key]  # It takes its place among the right's columns.
            output = left | right | {key: (key, before.columns[key])}
        items = ", ".join(f"{sql} AS {name}" for name, (sql, _) in output.items())
        sides = f"WITH l AS (FROM @), r AS (FROM {other.table})"
        return self.then(
            before,
            f"join {kind} on {key} {suffixes} {other.columns} {other.story}",
            lambda ds: ds.join(other.build(), kind, 2, (key,), None, *suffixes),
            f"{sides} SELECT {items}, 0 AS _n FROM {JOINS[kind]} USING ({key})",
            columns={name: of for name, (_, of) in output.items()},
            ordered=False,
            repeatable=False,
        )

    def repartition(self, before):
        count = self.random.randint(1, 4)
        return self.then(before, f"repartition {count}", lambda ds: ds.repartition(count), "FROM @")

    def shuffle(self, before):
        call = operator.methodcaller("random_shuffle", seed=1)
        return self.then(before, "shuffle", call, "FROM @", ordered=False)
