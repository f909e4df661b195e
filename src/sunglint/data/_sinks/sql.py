"""Writes rows through a DB-API connection, as parameters and never as SQL text."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from sunglint.data._blocks.block import Block
from sunglint.data._sources.sql import connected
from sunglint.data.datasource.datasink import Datasink, TaskContext, WriteResult

_ROWS_PER_CALL = 4096


class SQLDatasink(Datasink[list[str]]):
    """Each task is one transaction."""

    def __init__(self, sql: str, connection_factory: Callable[[], Any]) -> None:
        if not isinstance(sql, str) or not sql.strip():
            raise ValueError(f"sql must be a statement with a place for each column, not {sql!r}.")
        # A sqlite3 connection is itself callable.
        if not callable(connection_factory) or hasattr(connection_factory, "cursor"):
            raise TypeError(
                "connection_factory must be a function that opens a connection, as each task "
                f"needs its own. This is a {type(connection_factory).__name__}."
            )
        self.sql = sql
        self._connection_factory = connection_factory

    def write(self, blocks: Iterable[Block], ctx: TaskContext) -> list[str]:
        """Return the columns in the order in which they were passed."""
        names: list[str] = []
        batches = (b for block in blocks for b in block.to_batches(_ROWS_PER_CALL) if b.num_rows)
        with connected(self._connection_factory) as cursor:
            for batch in batches:
                names = names or batch.schema.names
                if set(names) != set(batch.schema.names):
                    raise _unlike(names, batch.schema.names)
                columns = [batch[name].to_pylist() for name in names]
                cursor.executemany(self.sql, list(zip(*columns, strict=True)))
        return names

    def on_write_complete(self, write_result: WriteResult[list[str]]) -> None:
        for one, other in itertools.pairwise(filter(None, write_result.write_returns)):
            if one != other:
                raise _unlike(one, other)


def _unlike(one: list[str], other: list[str]) -> ValueError:
    return ValueError(
        f"write_sql passes values by position, and some rows have the columns {one} while others "
        f"have {other}. Rows that are committed may have values in the wrong columns. Delete "
        "them, and fix the order with select_columns before the write."
    )
