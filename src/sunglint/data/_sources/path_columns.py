"""The columns that come from where a row is stored, and not from its file."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sunglint.core import uris
from sunglint.data._blocks.block import Block
from sunglint.data._sources.partitioning import Partitioning, PathPartitionParser


@dataclass(frozen=True)
class PathColumns:
    partitioning: Partitioning | None = None
    include_paths: bool = False
    row_hash: bool = False
    row_id: str | None = None
    """The name of a text column that tells each row from all others, in every run."""
    types: pa.Schema | None = None
    """The user's, which outrank the partitioning's."""

    @classmethod
    def parse(
        cls,
        partitioning: Any,
        include_paths: bool,
        row_hash: bool = False,
        types: pa.Schema | None = None,
    ) -> PathColumns:
        if partitioning == "hive":
            partitioning = Partitioning("hive")
        if not isinstance(partitioning, Partitioning | None):
            raise ValueError(f"partitioning must be a Partitioning or None, not {partitioning!r}.")
        return cls(partitioning, include_paths, row_hash, types=types)

    def values(self, path: str, stored: Collection[str]) -> dict[str, Any]:
        """Those that are the same in a whole file. A column `stored` in it outranks a folder."""
        path = uris.without_secrets(path)
        folders = PathPartitionParser(self.partitioning)(path) if self.partitioning else {}
        values = {name: value for name, value in folders.items() if name not in stored}
        for name in values.keys() & (self.types.names if self.types else ()):
            try:
                values[name] = pa.scalar(values[name]).cast(self.field(name).type).as_py()
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                message = f"The folder {name!r} of {path} does not fit schema=: {error}"
                raise ValueError(message) from None
        if self.include_paths:
            if "path" in stored or "path" in values:
                raise ValueError(f"{path} has a column 'path', which include_paths would replace.")
            values["path"] = path
        return values

    def field(self, name: str) -> pa.Field:
        if self.types and name in self.types.names:
            return pa.field(name, self.types.field(name).type)
        scheme = self.partitioning
        return pa.field(name, scheme._arrow_type(name) if scheme else pa.string())

    def add_values(self, block: Block, values: dict[str, Any]) -> Block:
        for name, value in values.items():
            column = pa.repeat(pa.scalar(value, self.field(name).type), block.num_rows)
            block = block.append_column(name, column)
        return block

    def add_identities(self, block: Block, path: str, position: int) -> Block:
        """Add the columns that differ from row to row. `position` numbers the first."""
        if not (self.row_hash or self.row_id):
            return block
        path = uris.without_secrets(path)
        numbers = np.arange(position, position + block.num_rows, dtype=np.uint64)
        if self.row_hash:
            if "row_hash" in block.column_names:
                block = block.drop_columns("row_hash")
            digest = hashlib.blake2b(path.encode(), digest_size=8).digest()
            mixed = numbers + np.frombuffer(digest, "<u8")
            for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
                mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)  # SplitMix64
            block = block.append_column("row_hash", pa.array(mixed))
        if self.row_id:
            if self.row_id in block.column_names:
                raise ValueError(f"{path} has a column {self.row_id!r}. Give the ids another name.")
            ids = pc.binary_join_element_wise(path, pa.array(numbers).cast(pa.string()), "#")
            block = block.append_column(self.row_id, ids)
        return block
