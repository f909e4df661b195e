"""A library's metric as data, for the code that measures it and for whatever draws it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Definition(Struct, frozen=True):
    name: str
    kind: Literal["counter", "gauge"]
    unit: Literal["bytes", "count", "ratio", "seconds"]
    description: str
    tag_keys: tuple[str, ...]

    @property
    def exported_name(self) -> str:
        """What a Prometheus query calls it."""
        return f"ray_{self.name}_total" if self.kind == "counter" else f"ray_{self.name}"
