"""Reads the result of a query through any DB-API 2 connection, in shards if the database can."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from sunglint.core import uris
from sunglint.data._blocks.block import Block, conform, widen
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Partition, Summary
from sunglint.data._sources.survey import without_resources

logger = logging.getLogger("sunglint.data")

_FETCHED_ROWS = 16_384
_FEWEST_ROWS_PER_SHARD = 50
_NAME = r"[^\W\d][\w$]*"
_COLUMN = re.compile(rf'{_NAME}|"[\w $-]+"|`[\w $-]+`|\[[\w $-]+\]')
_FUNCTION = re.compile(rf"{_NAME}(\.{_NAME})*")


class Connection(Protocol):
    """A connection as Python's DB-API 2 describes it."""

    def cursor(self) -> Any: ...
    def commit(self) -> Any: ...
    def close(self) -> Any: ...


@contextlib.contextmanager
def connected(connection_factory: Callable[[], Connection]) -> Iterator[Any]:
    """A cursor on a new connection, whose work is committed unless it raises."""
    connection = connection_factory()
    for method in ("cursor", "commit", "close"):
        if not hasattr(connection, method):
            raise ValueError(
                f"connection_factory must return a DB-API 2 connection, such as sqlite3.connect() "
                f"does. It returned a {type(connection).__name__}, which has no {method}()."
            )
    # Closing a connection rolls back what was not committed.
    with contextlib.closing(connection):
        yield connection.cursor()
        connection.commit()


@dataclass(frozen=True, eq=False)
class SqlSource:
    sql: str
    connection_factory: Callable[[], Connection]
    parameters: Any = None
    shard_keys: Sequence[str] | None = None
    hash_function: str = "MD5"
    name = "ReadSQL"

    def __post_init__(self) -> None:
        if not isinstance(self.sql, str):
            raise TypeError(f"sql must be a string, not a {type(self.sql).__name__}.")
        if hasattr(self.connection_factory, "cursor") and not isinstance(
            self.connection_factory, type
        ):
            raise TypeError(
                "connection_factory must be a function that opens a connection, since each task "
                "needs its own. Pass, say, lambda: sqlite3.connect(path)."
            )
        if not callable(self.connection_factory):
            raise TypeError("connection_factory must be a function that opens a connection.")
        if isinstance(self.shard_keys, str):
            raise TypeError(f"shard_keys must be a list, such as [{self.shard_keys!r}].")
        # These go into the query's text, where a driver has no placeholder for them.
        for key in self.shard_keys or ():
            if not (isinstance(key, str) and _COLUMN.fullmatch(key)):
                raise ValueError(
                    f"shard_keys must be names of the query's columns, and {key!r} is not. Quote "
                    "a name that has spaces; select an expression under a name of its own."
                )
        if not _FUNCTION.fullmatch(self.hash_function):
            raise ValueError(f"shard_hash_fn must name a function, not {self.hash_function!r}.")

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        return Summary()

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        count = count or submitter.grain.parallelism
        if self.shard_keys and count > 1:
            light = without_resources(request)
            (rows,) = submitter.run_each(_count_rows, "CountRows", light, [(self, count)])
            if isinstance(rows, str):
                logger.warning("read_sql uses one task, as its query cannot be sharded: %s", rows)
            elif (count := min(count, math.ceil(rows / _FEWEST_ROWS_PER_SHARD))) > 1:
                query = f"{self.query('*')} WHERE {self.shard_of_row(count)} = "
                return [
                    Partition(functools.partial(self.read, f"{query}{n}")) for n in range(count)
                ]
        return [Partition(functools.partial(self.read, self.sql))]

    def query(self, columns: str) -> str:
        # The line break ends a comment on the query's last line.
        return f"SELECT {columns} FROM ({self.sql.rstrip().rstrip(';')}\n) T"

    def shard_of_row(self, shards: int) -> str:
        keys = self.shard_keys or ()
        key = keys[0] if len(keys) == 1 else f"CONCAT({', '.join(keys)})"
        # A null key's hash is null, and would be in no shard.
        return f"COALESCE(MOD(ABS({self.hash_function}({key})), {shards}), 0)"

    def execute(self, cursor: Any, query: str) -> None:
        cursor.execute(query, *(() if self.parameters is None else (self.parameters,)))

    def read(self, query: str) -> Iterator[Block]:
        with connected(self.connection_factory) as cursor:
            self.execute(cursor, query)
            # A cursor that stays on the server may describe itself only after a fetch.
            rows = cursor.fetchmany(_FETCHED_ROWS)
            if cursor.description is None:
                raise ValueError("read_sql needs a query that returns rows, such as a SELECT.")
            names = [column[0] for column in cursor.description]
            if len(set(names)) < len(names):
                raise ValueError(f"The query's columns need different names, and are {names}.")
            yield (block := _to_block(rows, names))
            while rows := cursor.fetchmany(_FETCHED_ROWS):
                later = _to_block(rows, names)
                schema = widen(block.schema, later.schema, "the query's rows")
                yield (block := conform(later, schema))


def _count_rows(source: SqlSource, shards: int) -> int | str:
    """How many rows the query has, or why it cannot be sharded."""
    numbers = ", ".join(map(str, range(shards)))
    placed = f"CASE WHEN {source.shard_of_row(shards)} IN ({numbers}) THEN 1 END"
    with connected(source.connection_factory):
        pass  # A failure to connect is an error, and no reason to go on with one task.
    try:
        with connected(source.connection_factory) as cursor:
            source.execute(cursor, source.query(f"COUNT(*) AS a, COUNT({placed}) AS b"))
            rows, in_shards = _values(cursor.fetchone())
    except Exception as error:
        return uris.scrub(f"{type(error).__name__}: {error}")
    return int(rows) if rows == in_shards else f"{source.hash_function} gives other than integers."


def _values(row: Any) -> Any:
    return row.values() if isinstance(row, dict) else row


def _to_block(rows: Sequence[Any], names: Sequence[str]) -> Block:
    columns = zip(*map(_values, rows), strict=True) if rows else [()] * len(names)
    arrays = {}
    for name, values in zip(names, columns, strict=True):
        try:
            arrays[name] = pa.array(values)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
            kinds = sorted({type(value).__name__ for value in values if value is not None})
            raise ValueError(
                f"The query's column {name!r} holds {' and '.join(kinds)}, which do not fit one "
                f"type: {error}. CAST it in the query."
            ) from None
    return pa.table(arrays)
