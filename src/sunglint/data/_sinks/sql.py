"""Writes rows through a DB-API connection, as parameters and never as SQL text."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sunglint.data._blocks.block import Block
from sunglint.data._sources.sql import connected
from sunglint.data.datasource.datasink import Datasink, TaskContext

_ROWS_PER_CALL = 4096


class SQLDatasink(Datasink[None]):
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

    def write(self, blocks: Iterable[Block], ctx: TaskContext) -> None:
        batches = (b for block in blocks for b in block.to_batches(_ROWS_PER_CALL) if b.num_rows)
        with connected(self._connection_factory) as cursor:
            for batch in batches:
                columns = [column.to_pylist() for column in batch.columns]
                cursor.executemany(self.sql, list(zip(*columns, strict=True)))
