"""A dataset's column names and types."""

from __future__ import annotations

import pyarrow as pa


class Schema:
    """`names` and `types` are lists in column order; `base_schema` is the Arrow schema."""

    def __init__(self, base_schema: pa.Schema) -> None:
        self.base_schema = base_schema

    @property
    def names(self) -> list[str]:
        """The columns' names, in order."""
        return list(self.base_schema.names)

    @property
    def types(self) -> list[pa.DataType]:
        """The columns' Arrow types, in the order of `names`."""
        return list(self.base_schema.types)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and (self.names, self.types) == (other.names, other.types)

    def __repr__(self) -> str:
        rows = [("Column", "Type"), ("------", "----")]
        rows += zip(self.names, map(str, self.types), strict=True)
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {kind}" for name, kind in rows)
