"""The form in which the endpoint's two sources of metrics describe themselves."""

from __future__ import annotations

from msgspec import Struct

Labels = tuple[tuple[str, str], ...]


class Family(Struct):
    """One metric. A counter's `name` lacks "_total", which its samples carry as their suffix."""

    name: str
    kind: str
    description: str
    samples: list[tuple[str, Labels, float]]
    """Each is a suffix to the name, labels and a value."""
