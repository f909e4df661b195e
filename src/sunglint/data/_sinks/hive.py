"""Divides rows among `key=value` folders. Any text is a safe name there, and reads back equal."""

from __future__ import annotations

import urllib.parse
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from sunglint.data._blocks.block import Block
from sunglint.data._sinks.columns import require_column
from sunglint.data._sources.partitioning import NULL_PARTITION


def partitions(block: Block, keys: Sequence[str]) -> Iterator[tuple[str, Block]]:
    """Each folder, with a slash at its end, and its rows in their order without the `keys`."""
    if not keys:
        yield "", block
    if not (keys and block.num_rows):
        return
    texts = {str(index): _as_text(block, key) for index, key in enumerate(keys)}
    if len(keys) == block.num_columns:
        raise ValueError("partition_cols names every column, which leaves none for the files.")
    numbered = pa.table({**texts, "row": np.arange(block.num_rows)})
    groups = numbered.group_by(list(texts), use_threads=False).aggregate([("row", "list")])
    rows = groups["row_list"].combine_chunks()
    grouped = block.drop_columns(list(keys)).take(rows.flatten())
    starts = rows.offsets.to_pylist()
    for index, values in enumerate(zip(*(groups[key].to_pylist() for key in texts), strict=True)):
        folder = "".join(map(folder_name, keys, values))
        yield folder, grouped[starts[index] : starts[index + 1]]


def folder_name(key: str, value: str | None) -> str:
    key = urllib.parse.quote(key, safe="")
    if key.startswith("."):
        key = f"%2E{key[1:]}"  # Readers would skip the folder as hidden.
    if value == NULL_PARTITION:
        return f"{key}=%5F{NULL_PARTITION[1:]}/"
    return f"{key}={NULL_PARTITION if value is None else urllib.parse.quote(value, safe='')}/"


def _as_text(block: Block, key: str) -> pa.ChunkedArray:
    column = require_column(block, key, "partition_cols")
    try:
        return column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ValueError(
            f"The column {key!r} is {column.type}, which cannot name a folder. "
            "Leave it out of partition_cols, or convert it to text."
        ) from None
