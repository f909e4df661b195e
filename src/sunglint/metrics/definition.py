"""A library's metric as data, for the code that measures it and for whatever draws it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Definition(Struct, frozen=True):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: Literal["bytes", "count", "milliseconds", "percent", "ratio", "seconds"]
    description: str
    tag_keys: tuple[str, ...]
    boundaries: tuple[float, ...] = ()
    """A histogram's buckets."""

    @property
    def exported_name(self) -> str:
        """What a Prometheus query calls it. A histogram adds "_bucket", "_count" or "_sum"."""
        return f"ray_{self.name}_total" if self.kind == "counter" else f"ray_{self.name}"
