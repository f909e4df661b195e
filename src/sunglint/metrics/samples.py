"""The form in which the endpoint's two sources of metrics describe themselves."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from sunglint.metrics.definition import Definition

Labels = tuple[tuple[str, str], ...]


class Family(Struct):
    """One metric. A counter's `name` lacks "_total", which its samples carry as their suffix."""

    name: str
    kind: str
    description: str
    samples: list[tuple[str, Labels, float]]
    """Each is a suffix to the name, labels and a value."""


def family_of(definition: Definition, values: Mapping[Labels, float]) -> Family:
    """For a counter or a gauge."""
    suffix = definition.exported_name.removeprefix(definition.family_name)
    samples = [(suffix, labels, value) for labels, value in values.items()]
    return Family(definition.family_name, definition.kind, definition.description, samples)
