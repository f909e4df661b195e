"""A built-in metric as data, for the code that measures it and for whatever draws it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Unit = Literal["bytes", "count", "milliseconds", "percent", "ratio", "seconds"]


class Definition(Struct, frozen=True):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: Unit
    description: str
    tag_keys: tuple[str, ...]
    boundaries: tuple[float, ...] = ()
    """A histogram's buckets."""
    prefix: str = "ray"
    """Only the endpoint's own metrics can have another."""

    @property
    def family_name(self) -> str:
        return f"{self.prefix}_{self.name}"

    @property
    def exported_name(self) -> str:
        """What a Prometheus query calls it. A histogram adds "_bucket", "_count" or "_sum"."""
        return self.family_name + ("_total" if self.kind == "counter" else "")
