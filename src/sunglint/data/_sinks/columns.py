"""Finds the column that a write's argument names."""

from __future__ import annotations

import pyarrow as pa

from sunglint.core.spelling import suggestion
from sunglint.data._blocks.block import Block


def require_column(block: Block, name: str, argument: str) -> pa.ChunkedArray:
    if name not in block.column_names:
        raise ValueError(
            f"{argument} names the column {name!r}, which the dataset does not have. "
            f"{suggestion(name, block.column_names)}"
        )
    return block[name]
